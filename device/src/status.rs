//! A snapshot of a subnet, for people and for tests.

use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Fault, FaultId, Mistake};

const NOTES: usize = 5;

/// Everything on a subnet.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// By ascending index.
    pub adapters: Vec<AdapterStatus>,
    /// The rules in force.
    pub faults: Vec<FaultStatus>,
    /// Packets that have reached an adapter since the subnet began, apart from management datagrams.
    #[serde(default)]
    pub data_packets: u64,
    /// Its place on an IP network, if it has one.
    #[serde(default)]
    pub roce: Option<RoceStatus>,
}

/// The address at which a subnet speaks RoCE.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RoceStatus {
    /// The address that its Ethernet ports share.
    pub address: IpAddr,
    /// The network interface that has the address.
    pub interface: String,
    /// The ports' MTU, in bytes.
    pub mtu: u32,
    /// Totals since it began.
    pub counters: RoceCounters,
}

/// Datagrams to and from other machines. Those that a queue pair refuses count as its adapter's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RoceCounters {
    /// Given to the kernel.
    pub sent: u64,
    /// Not sent, because of their addresses or length, or because the kernel refused them.
    pub unsent: u64,
    /// Received, whatever became of them.
    pub received: u64,
    /// Dropped because they are no packet that the adapter knows.
    pub malformed: u64,
    /// Dropped for their invariant CRC.
    pub bad_crcs: u64,
    /// Dropped because no adapter can have their queue pair.
    pub unclaimed: u64,
}

/// One adapter.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AdapterStatus {
    /// Its place in the subnet.
    pub index: usize,
    /// Whether its VMM has paused it.
    pub paused: bool,
    /// Whether a mistake in strict mode has halted it.
    pub halted: bool,
    /// The names of the extensions that its driver has accepted.
    pub features: Vec<String>,
    /// Its two ports, or its one Ethernet port.
    pub ports: Vec<PortStatus>,
    /// How many event queues it has, the notification queue included.
    pub event_queues: usize,
    /// How many completion queues.
    pub completion_queues: usize,
    /// How many memory regions.
    pub regions: usize,
    /// How many memory windows.
    pub windows: usize,
    /// Its queue pairs and shared receive queues.
    pub queue_pairs: Vec<QpStatus>,
    /// Its completion queues.
    #[serde(default)]
    pub cqs: Vec<CqStatus>,
    /// Its event queues.
    #[serde(default)]
    pub eqs: Vec<EqStatus>,
    /// Its first 4,096 regions, and as many windows.
    #[serde(default)]
    pub keys: Vec<KeyStatus>,
    /// Registers of which a store has written only the upper half.
    #[serde(default)]
    pub half_written: Vec<String>,
    /// The latest 16 failures of queue pairs that have since been reset or freed.
    #[serde(default)]
    pub past_failures: Vec<String>,
    /// Totals since it was attached.
    pub counters: Counters,
    /// The latest 64 different driver mistakes.
    pub mistakes: Vec<Mistake>,
}

/// One port.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortStatus {
    /// 1 or 2.
    pub number: u8,
    /// Its LID.
    pub lid: u16,
    /// Its GID, in IPv6 notation.
    pub gid: std::net::Ipv6Addr,
    /// `DOWN`, `INIT` or `ACTIVE`.
    pub state: String,
    /// Packets dropped for their P_Key.
    pub pkey_violations: u32,
    /// Datagrams dropped for their Q_Key.
    pub qkey_violations: u32,
}

/// One queue pair or shared receive queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QpStatus {
    /// Its number.
    pub number: u32,
    /// Its handle.
    pub handle: u64,
    /// Where its register page is in BAR2.
    pub page: u64,
    /// `RC`, `UC`, `UD` or `SRQ`.
    pub transport: String,
    /// `RESET`, `INIT`, `RTR`, `RTS`, `SQD`, `SQE` or `ERR`.
    pub state: String,
    /// Why it is in the error state, unless the driver put it there.
    pub cause: Option<String>,
    /// The status of its first failed completion since RESET.
    pub first_failure: Option<String>,
    /// The port that it uses, or 0.
    pub port: u8,
    /// The LID and queue pair that it is connected to.
    pub peer: Option<(u16, u32)>,
    /// On an Ethernet port, the address that it is connected to.
    #[serde(default)]
    pub peer_address: Option<IpAddr>,
    /// Sends posted and not completed.
    pub sends: u64,
    /// Receives known to be posted, and not taken.
    pub receives: u64,
    /// How often it has gone back to send packets again.
    pub retries: u64,
    /// Why its work is not moving.
    pub stall: Option<String>,
    /// Why it last dropped a packet or refused an access.
    pub last_refusal: Option<String>,
    /// Its protection domain.
    #[serde(default)]
    pub pd: u32,
    /// Its completion queues, for sends and for receives.
    #[serde(default)]
    pub cqs: Option<[u32; 2]>,
    /// Which request stopped it, and why the peer refused that.
    #[serde(default)]
    pub failure: Option<String>,
    /// Why its latest request has ended with no completion.
    #[serde(default)]
    pub no_completion: Option<String>,
}

/// One completion queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CqStatus {
    /// Its number.
    pub number: u32,
    /// Its handle.
    pub handle: u64,
    /// Where its register page is in BAR2.
    pub page: u64,
    /// The number of its event queue.
    pub eq: u32,
    /// How many entries its ring has.
    pub slots: u32,
    /// Entries written to that ring.
    pub written: u64,
    /// Entries that the driver has not given back.
    pub unread: u32,
    /// `any` or `solicited`, if it is armed.
    pub armed: Option<String>,
    /// Whether it has raised an event, and `cqx_ep` has not been cleared.
    pub event_pending: bool,
    /// Why it has failed.
    pub cause: Option<String>,
    /// Why its latest completions have raised no event.
    pub no_event: Option<String>,
}

/// One event queue, or the notification queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EqStatus {
    /// Its number.
    pub number: u32,
    /// Its handle.
    pub handle: u64,
    /// Whether it is the notification queue.
    pub is_notification_queue: bool,
    /// Its MSI-X vector.
    pub vector: u16,
    /// How many entries its ring has.
    pub slots: u32,
    /// Entries written. The adapter is never told how many have been read.
    pub written: u64,
}

/// One memory region or window.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KeyStatus {
    /// Its handle.
    pub handle: u64,
    /// Whether it is a window.
    pub is_window: bool,
    /// Its L_Key and R_Key.
    pub key: u32,
    /// Its protection domain.
    pub pd: u32,
    /// Its virtual address.
    pub address: u64,
    /// Its length in bytes.
    pub length: u64,
    /// The names of its rights. Local read needs none.
    pub rights: Vec<String>,
    /// Why the key gives no access, as when its region is half-registered or its window is not bound.
    pub defect: Option<String>,
}

/// What an adapter has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    /// Hypercalls made.
    pub hypercalls: u64,
    /// Stores to send and receive doorbells.
    pub doorbells: u64,
    /// Packets sent.
    pub packets_sent: u64,
    /// Packets that arrived.
    pub packets_received: u64,
    /// Packets that arrived and were dropped. A burst counts whole.
    pub packets_dropped: u64,
    /// Bytes of payload sent.
    pub bytes_sent: u64,
    /// Bytes of payload written to guest memory.
    pub bytes_received: u64,
    /// Completions written.
    pub completions: u64,
    /// Interrupts raised.
    pub interrupts: u64,
    /// Driver mistakes.
    pub mistakes: u64,
}

/// One fault rule.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FaultStatus {
    /// What [`Subnet::inject`](crate::Subnet::inject) gave.
    pub id: FaultId,
    /// The rule.
    pub fault: Fault,
    /// How often it has fired.
    pub fired: u64,
}

impl Status {
    /// Lines that may explain why a test failed: the last five errors, stalls and refusals. If the test has
    /// `waited` in vain, up to five reasons follow why no completion or event came. Driver mistakes are left
    /// out.
    pub fn notes(&self, waited: bool) -> Vec<String> {
        let (mut troubles, mut silences) = (Vec::new(), Vec::new());
        for adapter in &self.adapters {
            let note = |of: fmt::Arguments, words: &str, fact: &Option<String>| {
                (fact.as_ref()).map(|fact| format!("hca{}{of}{words} {fact}", adapter.index))
            };
            let past = adapter.past_failures.iter().cloned().map(Some);
            troubles.extend(
                past.filter_map(|it| note(format_args!(" "), "had an earlier failure:", &it)),
            );
            let halves = adapter.half_written.iter().cloned().map(Some);
            troubles.extend(
                halves.filter_map(|it| {
                    note(format_args!(" "), "has had only the upper half of", &it)
                }),
            );
            for qp in &adapter.queue_pairs {
                let of = format_args!(" QP {}", qp.number);
                let cause = qp.cause.clone().filter(|_| qp.failure.is_none());
                troubles.extend(note(of, " is in the error state for", &cause));
                troubles.extend(note(of, ":", &qp.failure));
                troubles.extend(note(of, " is stalled:", &qp.stall));
                troubles.extend(note(of, " last refused a packet because", &qp.last_refusal));
                silences.extend(note(of, ":", &qp.no_completion).filter(|_| waited));
            }
            for cq in &adapter.cqs {
                let of = format_args!(" CQ {}", cq.number);
                troubles.extend(note(of, " is in the error state for", &cq.cause));
                silences.extend(note(of, ":", &cq.no_event).filter(|_| waited));
            }
        }
        let last = |notes: Vec<String>| notes[notes.len().saturating_sub(NOTES)..].to_vec();
        [last(troubles), last(silences)].concat()
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        (self.roce.iter()).try_for_each(|roce| roce.fmt(f))?;
        (self.adapters.iter()).try_for_each(|adapter| adapter.fmt(f))?;
        (self.faults.iter()).try_for_each(|fault| writeln!(f, "{fault}"))
    }
}

impl Display for RoceStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (address, interface, mtu, c) =
            (self.address, &self.interface, self.mtu, &self.counters);
        writeln!(
            f,
            "RoCE at {address} on {}, MTU {mtu}",
            interface.escape_debug()
        )?;
        writeln!(f, "  Sent: {} datagrams, {} not sent", c.sent, c.unsent)?;
        writeln!(
            f,
            "  Received: {} datagrams, {} malformed, {} with a bad CRC, {} for no adapter",
            c.received, c.malformed, c.bad_crcs, c.unclaimed
        )
    }
}

impl Display for AdapterStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let condition = match (self.halted, self.paused) {
            (true, _) => ", halted by a mistake",
            (_, true) => ", paused",
            _ => "",
        };
        writeln!(f, "Adapter {}{condition}", self.index)?;
        for port in &self.ports {
            let (number, state, lid, gid) = (port.number, &port.state, port.lid, port.gid);
            write!(f, "  Port {number}: {state}, LID {lid}, GID {gid}")?;
            match (port.pkey_violations, port.qkey_violations) {
                (0, 0) => writeln!(f),
                (pkey, qkey) => writeln!(f, ", {pkey} P_Key and {qkey} Q_Key violations"),
            }?;
        }
        if !self.features.is_empty() {
            writeln!(f, "  Extensions: {}", self.features.join(", "))?;
        }
        let c = &self.counters;
        let (qps, cqs, eqs) = (
            self.queue_pairs.len(),
            self.completion_queues,
            self.event_queues,
        );
        let (regions, windows) = (self.regions, self.windows);
        writeln!(
            f,
            "  Resources: {qps} QPs, {cqs} CQs, {eqs} EQs, {regions} regions, {windows} windows"
        )?;
        writeln!(
            f,
            "  Sent: {} packets, {} bytes",
            c.packets_sent, c.bytes_sent
        )?;
        let (packets, bytes, dropped) = (c.packets_received, c.bytes_received, c.packets_dropped);
        writeln!(
            f,
            "  Received: {packets} packets, {bytes} bytes, {dropped} packets dropped"
        )?;
        writeln!(
            f,
            "  Driver: {} hypercalls, {} doorbells, {} completions, {} interrupts, {} mistakes",
            c.hypercalls, c.doorbells, c.completions, c.interrupts, c.mistakes
        )?;
        (self.queue_pairs.iter()).try_for_each(|qp| writeln!(f, "  {qp}"))?;
        (self.cqs.iter()).try_for_each(|cq| writeln!(f, "  {cq}"))?;
        (self.eqs.iter()).try_for_each(|eq| writeln!(f, "  {eq}"))?;
        (self.keys.iter()).try_for_each(|key| writeln!(f, "  {key}"))?;
        if let unlisted @ 1.. = (regions + windows).saturating_sub(self.keys.len()) {
            writeln!(f, "  {unlisted} more regions and windows are not listed")?;
        }
        (self.half_written.iter())
            .try_for_each(|it| writeln!(f, "  Only its upper half is written: {it}"))?;
        (self.past_failures.iter()).try_for_each(|it| writeln!(f, "  Earlier failure: {it}"))?;
        (self.mistakes.iter()).try_for_each(|mistake| writeln!(f, "  Mistake: {mistake}"))
    }
}

impl Display for QpStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "QP {}: {} in {}",
            self.number, self.transport, self.state
        )?;
        if let Some(cause) = &self.cause {
            write!(f, " for {cause}")?;
        }
        if self.port != 0 {
            write!(f, ", port {}", self.port)?;
        }
        match (self.peer, self.peer_address) {
            (Some((_, qp)), Some(address)) => write!(f, ", to {address} QP {qp}")?,
            (Some((lid, qp)), None) => write!(f, ", to LID {lid} QP {qp}")?,
            (None, _) => {}
        }
        write!(f, ", PD {}", self.pd)?;
        match self.cqs {
            Some([sends, receives]) if sends == receives => write!(f, ", CQ {sends}")?,
            Some([sends, receives]) => write!(f, ", CQs {sends} and {receives}")?,
            None => {}
        }
        let (sends, receives, retries) = (self.sends, self.receives, self.retries);
        write!(f, ", {sends} sends, {receives} receives, {retries} retries")?;
        remark(f, "First failed completion", &self.first_failure)?;
        remark(f, "Stopped", &self.failure)?;
        remark(f, "Stalled", &self.stall)?;
        remark(f, "No completion", &self.no_completion)?;
        remark(f, "Last packet refused", &self.last_refusal)
    }
}

fn remark(f: &mut Formatter<'_>, heading: &str, fact: &Option<String>) -> fmt::Result {
    (fact.iter()).try_for_each(|fact| write!(f, "\n    {heading}: {fact}"))
}

impl Display for CqStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self {
            number,
            slots,
            written,
            unread,
            eq,
            ..
        } = self;
        write!(
            f,
            "CQ {number}: {slots} slots, {written} written, {unread} unread, EQ {eq}"
        )?;
        match &self.armed {
            Some(level) => write!(f, ", armed for {level} completions")?,
            None => write!(f, ", not armed")?,
        }
        if self.event_pending {
            write!(f, ", an event is pending")?;
        }
        remark(f, "Failed", &self.cause)?;
        remark(f, "No event", &self.no_event)
    }
}

impl Display for EqStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self {
            number,
            slots,
            written,
            vector,
            ..
        } = self;
        let kind = if self.is_notification_queue {
            ", for notifications"
        } else {
            ""
        };
        write!(
            f,
            "EQ {number}: {slots} slots, {written} written, vector {vector}{kind}"
        )
    }
}

impl Display for KeyStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self {
            key,
            pd,
            address,
            length,
            ..
        } = self;
        let (kind, number) = (if self.is_window { "MW" } else { "MR" }, key >> 8);
        write!(
            f,
            "{kind} {number}: key {key:#x}, PD {pd}, {length} bytes at {address:#x}"
        )?;
        if !self.rights.is_empty() {
            write!(f, ", {}", self.rights.join(" | "))?;
        }
        (self.defect.iter()).try_for_each(|defect| write!(f, ", {defect}"))
    }
}

impl Display for FaultStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Fault {}: {}; fired {} times",
            self.id, self.fault, self.fired
        )
    }
}
