//! What a subnet's adapters offer their drivers, and the pace at which they work.
//!
//! A driver reads the offer and acts on it, and the pace decides the order of packets, and so which of
//! them a fault hits. A recording therefore names both, and a replay uses what it names. Whatever a later
//! release adds to or raises in the offer must be a member here, with its old value in `record`.

use ehca_mmio::PAGE_SIZE;
use ehca_mmio::bar0::BAR2_SIZE;
use ehca_mmio::extension::{DEEP_READ_LIMIT, Features};
use ehca_mmio::query::{Capabilities, PageSizes};
use ehca_mmio::work::MAX_SGES;
use ehca_qp::READ_SLOTS;

pub(crate) const MAX_ADAPTERS: usize = 256;
/// The lowest number of a driver's queue pair. Numbers 2 and 3 are those of the firmware's own agents.
pub(crate) const FIRST_QP: u32 = 4;
pub(crate) const LAST_QP: u32 = FIRST_QP + Offer::CURRENT.queue_pairs - 1;

/// The feature bits and limits of each adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    pub(crate) features: Features,
    pub(crate) capabilities: Capabilities,
    /// The page sizes of regions that H_QUERY_HCA names.
    pub(crate) page_sizes: PageSizes,
    pub(crate) queue_pairs: u32,
    pub(crate) completion_queues: u32,
    pub(crate) regions: u32,
    pub(crate) windows: u32,
    /// The pages of all rings and regions together.
    pub(crate) pages: u32,
    pub(crate) eq_entries: u32,
    pub(crate) cq_entries: u32,
    /// The slots of one work queue.
    pub(crate) work_slots: u32,
    /// The scatter entries of one work request.
    pub(crate) sges: u32,
    /// The reads and atomics that one queue pair may have outstanding, in each direction.
    pub(crate) reads: u32,
    pub(crate) multicast_groups: u32,
    /// The queue pairs attached to one multicast group.
    pub(crate) group_members: u32,
    /// Whether the `wake_to_flush` quirk covers work that is posted after the queue pair has failed.
    pub(crate) wakes_for_late_work: bool,
    pub(crate) pace: Pace,
}

/// How the work of a subnet is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pace {
    /// The most requests of one queue pair that have started and not completed.
    pub(crate) send_window: u32,
    /// The work in one queue pair's turn, counted in packets.
    pub(crate) turn: u32,
    /// The work in one step, counted in packets.
    pub(crate) step: u32,
}

impl Pace {
    pub(crate) const CURRENT: Self = Self {
        send_window: 64,
        turn: 128,
        step: 512,
    };
}

impl Offer {
    /// What this release offers, which is also the most that it can.
    pub(crate) const CURRENT: Self = Self {
        // An adapter adds RoCE by itself, if it has been given an address.
        features: Features::all().difference(Features::ROCE),
        capabilities: Capabilities::ATOMIC
            .union(Capabilities::AUTO_PATH_MIG)
            .union(Capabilities::BAD_P_KEY_CTR)
            .union(Capabilities::SQD_RTS_PORT_CHANGE)
            .union(Capabilities::PORT_ACTIVE_EVENT)
            .union(Capabilities::Q_KEY_VIOL_CTR)
            .union(Capabilities::SHUTDOWN_PORT)
            .union(Capabilities::SRQ)
            .union(Capabilities::MINI_QP),
        // 16 MiB pages work, but IBM's driver passes them ambiguously.
        page_sizes: PageSizes::all().difference(PageSizes::SIZE_16M),
        queue_pairs: 32768,
        completion_queues: 32768,
        regions: 1 << 18,
        windows: 1 << 16,
        // 64 GiB of 4 KiB pages, in 128 MiB of lists.
        pages: 1 << 24,
        eq_entries: 1 << 20,
        cq_entries: 1 << 22,
        work_slots: 1 << 15,
        sges: MAX_SGES as u32,
        reads: READ_SLOTS as u32,
        multicast_groups: 1024,
        group_members: 64,
        wakes_for_late_work: true,
        pace: Pace::CURRENT,
    };

    /// `reads`, for a driver that has accepted these extensions.
    pub(crate) fn reads_with(&self, accepted: Features) -> u32 {
        match accepted.contains(Features::DEEP_READS) {
            true => DEEP_READ_LIMIT,
            false => self.reads,
        }
    }
}

impl Offer {
    /// Few enough queues that BAR2 fits the 2 MiB that firmware reserves behind an empty hot-plug port.
    pub(crate) const SMALL_BAR: Self = Self {
        queue_pairs: 256 - FIRST_QP,
        completion_queues: 255,
        ..Self::CURRENT
    };

    /// A queue pair's register page is at its number, and a completion queue's this much further.
    #[inline]
    pub(crate) const fn cq_pages(&self) -> u64 {
        (FIRST_QP + self.queue_pairs).next_power_of_two() as u64
    }

    /// The size of BAR2.
    pub(crate) fn pages_size(&self) -> u64 {
        const SMALL_SIZE: u64 = 2 << 20;
        let pages = self.cq_pages() + u64::from(self.completion_queues) + 1;
        match pages * PAGE_SIZE <= SMALL_SIZE {
            true => SMALL_SIZE,
            false => BAR2_SIZE,
        }
    }
}

impl Default for Offer {
    fn default() -> Self {
        Self::CURRENT
    }
}
