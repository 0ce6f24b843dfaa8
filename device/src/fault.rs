//! Fault rules, and which of them fire.

use std::fmt;
use std::time::Duration;

use ehca_mmio::event::{Notification, neqe};
use ehca_mmio::hypercall::{Opcode, ReturnCode};
use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{Error, Kind};

const MAX_FAULTS: usize = 256;
const MAX_DELAY: Duration = Duration::from_secs(3600);

/// What a fault does when it fires.
// Recordings hold these by position, so new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// Loses a packet.
    Drop,
    /// Holds a packet back for so long.
    Delay(Duration),
    /// Delivers a packet twice.
    Duplicate,
    /// Lets the queue pair's next packet overtake.
    Reorder,
    /// Flips a bit of a packet, so that its CRC fails.
    Corrupt,
    /// Makes a hypercall return `code` without running.
    FailHypercall {
        /// Only this hypercall.
        opcode: Option<u64>,
        /// What it returns.
        code: i64,
    },
    /// Swallows an interrupt. Its event stays in the queue.
    LoseInterrupt,
    /// Writes an entry to the notification queue, once and at once. Nothing else changes.
    Notify {
        /// A [`Notification`].
        code: u8,
        /// The port that it is about.
        port: u8,
        /// Bits 16 to 23 of the entry.
        detail: u8,
    },
}

impl Action {
    fn hits_packets(self) -> bool {
        !matches!(
            self,
            Self::FailHypercall { .. } | Self::LoseInterrupt | Self::Notify { .. }
        )
    }
}

/// A rule: an action, and what it hits. With nothing else set, it hits everything that it can.
///
/// Each rule counts and draws by itself. Where several hit one packet, the first added acts.
///
/// ```
/// use ehca_device::{Action, Fault, Subnet};
///
/// let subnet = Subnet::new();
/// let third_packet = subnet.inject(Fault::new(Action::Drop).adapter(0).qp(8).nth(3))?;
/// assert_eq!(subnet.fired(third_packet), 0);
/// # Ok::<(), ehca_device::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fault {
    /// What it does.
    pub action: Action,
    /// The share of matches that it hits, from 0 to 1.
    pub rate: Option<f64>,
    /// The same seed hits the same places in the same traffic.
    pub seed: u64,
    /// It hits only this match, counted from 1.
    pub nth: Option<u64>,
    /// It stops after so many hits.
    pub limit: Option<u64>,
    /// It matches only this adapter; for a packet, the sender.
    pub adapter: Option<usize>,
    /// It matches only packets that this queue pair sends.
    pub qp: Option<u32>,
    /// It matches only this kind of packet.
    pub kind: Option<Kind>,
}

macro_rules! setters {
    ($($name:ident: $type:ty),*) => {$(
        #[doc = concat!("Sets [`", stringify!($name), "`](field@Self::", stringify!($name), ").")]
        #[must_use]
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = $name.into();
            self
        }
    )*};
}

impl Fault {
    /// A rule that hits every time.
    pub fn new(action: Action) -> Self {
        Self {
            action,
            rate: None,
            seed: 0,
            nth: None,
            limit: None,
            adapter: None,
            qp: None,
            kind: None,
        }
    }

    setters!(rate: f64, seed: u64, nth: u64, limit: u64, adapter: usize, qp: u32, kind: Kind);

    fn check(&self, has_wide_numbers: bool) -> Result<(), Error> {
        let is_share = |rate| (0.0..=1.0).contains(&rate);
        require(self.rate.is_none_or(is_share), "a rate is from 0 to 1")?;
        require(self.nth != Some(0), "nth is counted from 1")?;
        require(
            self.limit != Some(0),
            "with a limit of 0 it would never fire",
        )?;
        let has_both = self.rate.is_some() && self.nth.is_some();
        require(
            !has_both,
            "a fault has a rate or hits the nth match, not both",
        )?;
        let is_adapter = |adapter| adapter < crate::offer::MAX_ADAPTERS;
        require(
            self.adapter.is_none_or(is_adapter),
            "no adapter can have that index",
        )?;
        let is_number = |qp| qp <= crate::offer::LAST_QP || has_wide_numbers && qp < 1 << 24;
        require(
            self.qp.is_none_or(is_number),
            "no queue pair can have that number",
        )?;
        require(
            self.action.hits_packets() || (self.qp.is_none() && self.kind.is_none()),
            "only a fault on packets can be aimed at a queue pair or a kind of packet",
        )?;
        match self.action {
            Action::Delay(time) => require(
                !time.is_zero() && time <= MAX_DELAY,
                "a delay is more than nothing and at most an hour",
            ),
            Action::FailHypercall { code, .. } => {
                require(code != 0, "a failing hypercall cannot return H_SUCCESS")
            }
            Action::Notify { port, .. } if !matches!(port, 1 | 2) => Err(Error::NoPort(port)),
            Action::Notify { code, .. } => require(
                neqe::CODE.get(u64::MAX) >= code.into(),
                "a notification's code has 6 bits",
            ),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.action {
            Action::Drop => write!(f, "drop"),
            Action::Delay(time) => write!(f, "delay {time:?}"),
            Action::Duplicate => write!(f, "duplicate"),
            Action::Reorder => write!(f, "reorder"),
            Action::Corrupt => write!(f, "corrupt"),
            Action::LoseInterrupt => write!(f, "lose interrupt"),
            Action::Notify { code, port, detail } => {
                write!(
                    f,
                    "notify {} of port {port}, detail {detail:#x}",
                    Notification(code)
                )
            }
            Action::FailHypercall { opcode, code } => {
                let name = opcode.map_or("any hypercall".into(), |code| Opcode(code).to_string());
                write!(f, "fail {name} with {}", ReturnCode(code))
            }
        }?;
        let conditions = [
            (self.adapter).map(|adapter| format!("adapter {adapter}")),
            self.qp.map(|qp| format!("QP {qp}")),
            self.kind.map(|kind| format!("{kind:?} packets")),
            (self.rate).map(|rate| format!("rate {rate}, seed {}", self.seed)),
            self.nth.map(|nth| format!("match {nth}")),
            self.limit.map(|limit| format!("at most {limit}")),
        ];
        (conditions.iter().flatten()).try_for_each(|condition| write!(f, ", {condition}"))
    }
}

/// Names a fault that has been injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FaultId(pub(crate) u64);

impl FaultId {
    /// For the C library.
    #[doc(hidden)]
    pub fn number(self) -> u64 {
        self.0
    }
}

impl fmt::Display for FaultId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

pub(crate) struct Rule {
    pub(crate) id: FaultId,
    pub(crate) fault: Fault,
    pub(crate) matched: u64,
    pub(crate) fired: u64,
}

impl Rule {
    /// Counts a match, and says whether it is a hit.
    #[inline]
    fn hits(&mut self) -> bool {
        self.matched += 1;
        let fault = &self.fault;
        fault.limit.is_none_or(|limit| self.fired < limit)
            && fault.nth.is_none_or(|nth| nth == self.matched)
            && (fault.rate).is_none_or(|rate| draw(fault.seed, self.matched) < rate)
    }
}

/// Output `index` of SplitMix64, from 0 to 1. Recordings rely on it, so it is no library's to change.
#[inline]
fn draw(seed: u64, index: u64) -> f64 {
    let mut z = seed.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((z ^ z >> 31) >> 11) as f64 / (1_u64 << 53) as f64
}

/// The rules in force.
#[derive(Default)]
pub(crate) struct Faults {
    pub(crate) rules: Vec<Rule>,
    pub(crate) last_id: u64,
    /// Queue pair numbers have all 24 bits, as on a subnet that speaks RoCE.
    pub(crate) has_wide_numbers: bool,
}

impl Faults {
    pub(crate) fn add(&mut self, fault: Fault) -> Result<FaultId, Error> {
        fault.check(self.has_wide_numbers)?;
        let has_room = self.rules.len() < MAX_FAULTS;
        require(
            has_room,
            "a subnet has at most 256 faults: clear them first",
        )?;
        self.last_id += 1;
        let id = FaultId(self.last_id);
        self.rules.push(Rule {
            id,
            fault,
            matched: 0,
            fired: 0,
        });
        Ok(id)
    }

    pub(crate) fn clear(&mut self) {
        self.rules.clear();
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub(crate) fn fired(&self, id: FaultId) -> u64 {
        let rule = self.rules.iter().find(|rule| rule.id == id);
        rule.map_or(0, |rule| rule.fired)
    }

    /// Each rule, and how often it has fired.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (FaultId, &Fault, u64)> {
        (self.rules.iter()).map(|rule| (rule.id, &rule.fault, rule.fired))
    }

    #[inline]
    fn decide(
        &mut self,
        adapter: Option<usize>,
        matches: impl Fn(&Fault) -> bool,
    ) -> Option<Action> {
        let mut action = None;
        for rule in &mut self.rules {
            let is_aimed_here = rule.fault.adapter.is_none() || rule.fault.adapter == adapter;
            if is_aimed_here && matches(&rule.fault) && rule.hits() && action.is_none() {
                rule.fired += 1;
                action = Some(rule.fault.action);
            }
        }
        action
    }

    /// Whether any rule could match a packet of this sender.
    #[inline]
    pub(crate) fn may_hit(&self, sender: Option<(usize, u32)>) -> bool {
        let (adapter, qp) = sender.unzip();
        self.rules.iter().any(|Rule { fault, .. }| {
            (fault.adapter.is_none() || fault.adapter == adapter)
                && (fault.qp.is_none() || fault.qp == qp)
                && fault.action.hits_packets()
        })
    }

    /// `sender` is an adapter and a queue pair, unless the packet is the subnet's own or was injected.
    #[inline]
    pub(crate) fn on_packet(&mut self, sender: Option<(usize, u32)>, kind: Kind) -> Option<Action> {
        let (adapter, qp) = sender.unzip();
        self.decide(adapter, |fault| {
            fault.action.hits_packets()
                && (fault.qp.is_none() || fault.qp == qp)
                && fault.kind.is_none_or(|wanted| wanted == kind)
        })
    }

    pub(crate) fn on_hypercall(&mut self, adapter: usize, called: Opcode) -> Option<ReturnCode> {
        let matches = |fault: &Fault| match fault.action {
            Action::FailHypercall { opcode, .. } => opcode.is_none_or(|opcode| opcode == called.0),
            _ => false,
        };
        match self.decide(Some(adapter), matches)? {
            Action::FailHypercall { code, .. } => Some(ReturnCode(code)),
            _ => None,
        }
    }

    /// Whether the rule that was added last hits this adapter.
    pub(crate) fn newest_hits(&mut self, adapter: usize) -> bool {
        self.rules.last_mut().is_some_and(|rule| {
            let hits = rule.fault.adapter.is_none_or(|aim| aim == adapter) && rule.hits();
            rule.fired += u64::from(hits);
            hits
        })
    }

    pub(crate) fn loses_interrupt(&mut self, adapter: usize) -> bool {
        let matches = |fault: &Fault| fault.action == Action::LoseInterrupt;
        self.decide(Some(adapter), matches).is_some()
    }
}
