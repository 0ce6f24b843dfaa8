//! One adapter: what IBM's hardware and firmware are together.
//!
//! A driver comes in through `firmware` (hypercalls) and `registers` (MMIO). The fabric comes in through
//! `queue_pairs` and `circuit`, which run the transport with `host` as its view of `regions`, `completions`
//! and `events`. Whatever reaches beyond one adapter goes through the [`Bus`].

mod circuit;
mod completions;
mod doorbells;
mod events;
mod firmware;
mod host;
mod inspect;
mod ports;
mod queue_pairs;
mod quirks;
mod regions;
mod registers;
mod ring;
mod stall;
mod table;
mod warm;

use std::collections::BTreeMap;

use ehca_mmio::bar0::MSIX_VECTORS;
use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::ResourceType;
use ehca_mmio::query::ErrorCause;

use crate::fabric::Bus;
use crate::memory::{Unreachable, Why};
use crate::mistake::Mistakes;
use crate::offer::Offer;
use crate::trace::Subject;
use crate::{Bar, Counters, Mistake, Traced};
pub(crate) use circuit::Circuit;
use completions::Cq;
pub(crate) use doorbells::MAX_WATCHED;
use events::Eq;
use ports::Ports;
pub(crate) use ports::{MANAGER_LID, MULTICAST_LIDS, locate};
use queue_pairs::Qp;
use regions::{Region, Window};
pub(crate) use registers::place_name;
use table::Table;

/// Numbers 2 and 3 are those of the firmware's own agents.
const FIRST_QP: u32 = 4;
pub(crate) const LAST_QP: u32 = FIRST_QP + Offer::CURRENT.queue_pairs - 1;
/// A queue pair's register page is at its number, and a completion queue's this much further.
const CQ_PAGES: u64 = 1 << 16;

pub(crate) struct Hca {
    index: usize,
    offer: Offer,
    paused: bool,
    halted: bool,
    ports: Ports,
    setup: Setup,
    qps: Table<Qp>,
    cqs: Table<Cq>,
    eqs: Table<Eq>,
    regions: Table<Region>,
    windows: Table<Window>,
    /// The queue pairs in each multicast group, by GID and MLID.
    groups: BTreeMap<([u8; 16], u16), Vec<u32>>,
    /// Pages that rings and regions have been promised.
    promised_pages: u64,
    /// Queue pairs that must fail once the transport has returned.
    doomed: Vec<(u32, ErrorCause)>,
    /// Completion queues with a shadow that have had completions since the last notification.
    unannounced: Vec<u32>,
    /// The vectors to raise at the next notification.
    raised: u16,
    pub(crate) counters: Counters,
    pub(crate) mistakes: Mistakes,
}

/// What the driver has stored in BAR0.
#[derive(Default)]
struct Setup {
    features: Features,
    page_base: u64,
    ist_base: u64,
    quirks: u64,
    /// r4 to r12, and r3.
    mailbox: [u64; 10],
    /// Upper halves that wait for their lower ones.
    halves: BTreeMap<(Bar, u64), u32>,
}

impl Hca {
    pub(crate) fn new(index: usize, offer: Offer) -> Self {
        Self {
            index,
            offer,
            paused: false,
            halted: false,
            ports: Ports::new(index),
            setup: Setup::default(),
            qps: Table::new(
                ResourceType::QP,
                FIRST_QP..=FIRST_QP + offer.queue_pairs - 1,
            ),
            cqs: Table::new(ResourceType::CQ, 1..=offer.completion_queues),
            eqs: Table::new(ResourceType::EQ, 1..=MSIX_VECTORS.into()),
            regions: Table::new(ResourceType::MR, 1..=offer.regions),
            windows: Table::new(
                ResourceType::MW,
                offer.regions + 1..=offer.regions + offer.windows,
            ),
            groups: BTreeMap::new(),
            promised_pages: 0,
            doomed: Vec::new(),
            unannounced: Vec::new(),
            raised: 0,
            counters: Counters::default(),
            mistakes: Mistakes::default(),
        }
    }

    /// What r4 of each hypercall must hold.
    fn handle(&self) -> u64 {
        0x1000_0000_0000_0001 + self.index as u64
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        !self.paused && !self.halted
    }

    pub(crate) fn reset(&mut self, bus: &mut Bus) {
        bus.forget(self.index);
        bus.memories[self.index].refresh();
        let old = std::mem::replace(self, Self::new(self.index, self.offer));
        (self.paused, self.counters, self.mistakes) = (old.paused, old.counters, old.mistakes);
        // The subnet manager's settings are not the adapter's to lose.
        self.ports.addresses = old.ports.addresses;
        for port in &self.ports.addresses {
            bus.administrator.port_left(port.lid);
        }
    }

    pub(crate) fn set_paused(&mut self, bus: &mut Bus, paused: bool) {
        let was_paused = std::mem::replace(&mut self.paused, paused);
        // Each shadow needs a full look, which lets go of a paused adapter's.
        bus.watched
            .iter_mut()
            .for_each(|watched| watched.idle = None);
        if was_paused && !paused {
            bus.memories[self.index].refresh();
            self.release_notifications(bus);
            self.resume_queue_pairs(bus);
        }
    }

    #[inline]
    fn trace(&self, bus: &mut Bus, subject: Subject, what: impl FnOnce() -> Traced) {
        bus.trace(self.index, subject, what);
    }

    #[cold]
    fn report(&mut self, bus: &mut Bus, subject: Subject, mistake: Mistake) {
        self.trace(bus, subject, || Traced::Mistake {
            mistake: mistake.clone().into(),
        });
        self.counters.mistakes += 1;
        self.mistakes.add(self.index, bus.now, mistake);
        if bus.strict && !std::mem::replace(&mut self.halted, true) {
            log::error!(
                "adapter {}: halted by a driver mistake in strict mode",
                self.index
            );
        }
    }

    #[cold]
    fn report_on_qp(
        &mut self,
        bus: &mut Bus,
        number: u32,
        place: &str,
        rule: impl std::fmt::Display,
        cure: &str,
    ) {
        let mistake = Mistake::new(place, format_args!("QP {number}"), rule, cure);
        self.report(bus, Subject::new(number, None), mistake);
    }

    #[cold]
    pub(crate) fn report_dma(&mut self, bus: &mut Bus, number: u32, failure: Unreachable) {
        if failure.why == Why::Ended {
            // Its peers must meet silence, as they will once the adapter is detached, and no NAK.
            self.halted = true;
            return;
        }
        self.report_on_qp(bus, number, "DMA", failure, failure.why.cure());
    }
}
