//! The stored form of one adapter's own state, and of its PCI function.

use ehca_qp::saved::{List, Service, TransportState};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::management::Agent;

/// The longest list of anything numbered. It is above every limit of an offer.
const NUMBERS: usize = 1 << 20;
/// The same for queues, which take more memory each.
const QUEUES: usize = 1 << 16;

/// DMA addresses of 64 big-endian bits each.
pub(crate) type Addresses = ByteBuf;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Hca {
    pub(crate) identity: Identity,
    pub(crate) paused: bool,
    pub(crate) halted: bool,
    pub(crate) counters: Counters,
    pub(crate) setup: Setup,
    pub(crate) ports: [Port; 2],
    /// The queue pairs that are attached to multicast groups.
    pub(crate) groups: List<Attachment, 4096>,
    pub(crate) event_queues: Table<Eq, 64>,
    pub(crate) completion_queues: Table<Cq, QUEUES>,
    pub(crate) queue_pairs: Table<Qp, QUEUES>,
    pub(crate) page_lists: List<PageList, NUMBERS>,
    pub(crate) regions: Table<Region, NUMBERS>,
    pub(crate) windows: Table<Window, NUMBERS>,
    pub(crate) schedule: Schedule,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Identity {
    pub(crate) handle: u64,
    pub(crate) node_guid: u64,
    pub(crate) port_guids: [u64; 2],
    pub(crate) lids: [u16; 2],
    pub(crate) manager_lid: u16,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Counters {
    pub(crate) hypercalls: u64,
    pub(crate) doorbells: u64,
    pub(crate) packets_sent: u64,
    pub(crate) packets_received: u64,
    pub(crate) packets_dropped: u64,
    pub(crate) bytes_sent: u64,
    pub(crate) bytes_received: u64,
    pub(crate) completions: u64,
    pub(crate) interrupts: u64,
    pub(crate) mistakes: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Setup {
    pub(crate) features: u64,
    pub(crate) page_base: u64,
    pub(crate) ist_base: u64,
    pub(crate) quirks: u64,
    pub(crate) mailbox: [u64; 10],
    /// Whether it is in BAR2, the offset, and the upper half.
    pub(crate) halves: List<(bool, u64, u32), 1024>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Port {
    pub(crate) pkeys: [u16; 16],
    pub(crate) down: bool,
    pub(crate) capabilities: u32,
    pub(crate) pkey_violations: u32,
    pub(crate) qkey_violations: u32,
    #[serde(default)]
    pub(crate) agent: Agent,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Attachment {
    pub(crate) gid: [u8; 16],
    pub(crate) lid: u16,
    pub(crate) queue_pairs: List<u32, 256>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Table<T, const N: usize> {
    /// One for each number that has ever been used, from the lowest.
    pub(crate) generations: List<u32, N>,
    /// Those of them that are free, in the order in which they will be used again.
    pub(crate) free: List<u32, N>,
    /// What the others name, by ascending number.
    pub(crate) values: List<T, N>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Ring {
    pub(crate) size: u32,
    pub(crate) entry_size: u32,
    pub(crate) pages: Addresses,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Eq {
    pub(crate) ring: Ring,
    pub(crate) vector: u16,
    pub(crate) is_notification_queue: bool,
    pub(crate) produced: u64,
    pub(crate) withheld: List<u64, QUEUES>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Level {
    Any,
    Solicited,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Cq {
    pub(crate) ring: Ring,
    pub(crate) eq: u32,
    pub(crate) token: u32,
    pub(crate) cause: u8,
    pub(crate) shadow: Option<u64>,
    pub(crate) armed: Option<Level>,
    pub(crate) pending: bool,
    pub(crate) failed_users: List<u32, QUEUES>,
    pub(crate) produced: u64,
    pub(crate) consumed: u32,
    pub(crate) total_offset: u32,
    pub(crate) owed: bool,
    pub(crate) armings: u64,
    /// Completions since the last one that it was armed for.
    #[serde(default)]
    pub(crate) unannounced: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Qp {
    pub(crate) service: Service,
    pub(crate) kind: u8,
    pub(crate) is_privileged: bool,
    pub(crate) signalling: u8,
    pub(crate) features: u64,
    pub(crate) transport: TransportState,
    pub(crate) eq: u32,
    pub(crate) token: u32,
    pub(crate) pd: u32,
    pub(crate) cqs: Option<[u32; 2]>,
    pub(crate) srq: Option<u32>,
    pub(crate) send: Option<Ring>,
    pub(crate) receive: Option<ReceiveQueue>,
    pub(crate) shadow: Option<u64>,
    pub(crate) first_failure: u32,
    pub(crate) watch: Watch,
    pub(crate) timer: Option<u64>,
    pub(crate) wakes_on_timer: bool,
    pub(crate) has_late_sends: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ReceiveQueue {
    pub(crate) ring: Ring,
    pub(crate) posted: u64,
    pub(crate) taken: u64,
    pub(crate) limit: u32,
    pub(crate) early: Option<u64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Watch {
    Off,
    Active,
    IdleSince(u64),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Grant {
    pub(crate) key: u32,
    pub(crate) pd: u32,
    pub(crate) address: u64,
    pub(crate) length: u64,
    pub(crate) rights: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PageList {
    pub(crate) addresses: Addresses,
    pub(crate) needed: u64,
    pub(crate) promised: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) enum RegionKind {
    Ordinary,
    Fast { is_valid: bool },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) enum WindowKind {
    Type1,
    Type2 { qp: u32 },
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Region {
    pub(crate) grant: Grant,
    pub(crate) kind: RegionKind,
    pub(crate) page_size: u8,
    pub(crate) start: u64,
    /// Its place in `page_lists`. Shared regions have the same.
    pub(crate) pages: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Window {
    pub(crate) grant: Grant,
    pub(crate) kind: WindowKind,
    pub(crate) start: u64,
    pub(crate) region: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Schedule {
    pub(crate) ready: List<u32, QUEUES>,
    /// Deadlines with their queue pairs. Stale ones are kept, since they decide when steps come.
    pub(crate) timers: List<(u64, u32), NUMBERS>,
    pub(crate) timers_after_last_sweep: u32,
    pub(crate) watched: List<Watched, 4096>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Watched {
    pub(crate) number: u32,
    pub(crate) input: u64,
    /// The total that its shadow had when it became idle, and when that was.
    pub(crate) idle: Option<(u32, u64)>,
}

/// What a PCI function has beside its adapter.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Function {
    pub(crate) config: ByteBuf,
    pub(crate) mastering_revoked: bool,
    pub(crate) msix_table: ByteBuf,
    pub(crate) msix_pending: u64,
    /// The vectors that a vfio-user client was listening to.
    pub(crate) msix_routed: u64,
}
