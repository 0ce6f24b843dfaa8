//! What a queue pair needs from the adapter around it.

use ehca_mmio::completion::{Cqe, Status};
use ehca_mmio::event::EventCode;
use ehca_mmio::hypercall::Rights;
use ehca_mmio::work::{Bind, FastRegister, Operation};

use crate::{Header, PKEYS, Payload, Psn, Span};

/// Entries are read in pieces as large as the smallest entry.
pub const ENTRY_PIECE: usize = 128;

/// A time, in nanoseconds from any fixed origin.
pub type Nanos = u64;

/// A run of virtual addresses in the region or window that `key` names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "described above")]
pub struct Sge {
    pub address: u64,
    pub key: u32,
    pub length: u32,
}

/// What memory is reached for. It decides the protection domain and the rights that a key must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The data of a send or a write.
    Send,
    /// The result of a read or an atomic.
    Fetch,
    /// The buffer of a receive, which may be a shared receive queue's.
    Receive,
    /// A peer's read.
    RemoteRead,
    /// A peer's write.
    RemoteWrite,
    /// A peer's atomic.
    RemoteAtomic,
}

impl Access {
    /// The rights that it needs.
    #[inline]
    pub fn rights(self) -> Rights {
        match self {
            Self::Send => Rights::empty(),
            Self::Fetch | Self::Receive => Rights::LOCAL_WRITE,
            Self::RemoteRead => Rights::REMOTE_READ,
            Self::RemoteWrite => Rights::REMOTE_WRITE,
            Self::RemoteAtomic => Rights::REMOTE_ATOMIC,
        }
    }
}

/// Memory is out of reach for this reason: a key does not grant it, or it is not mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Denied(pub &'static str);

/// Why a payload was not copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlaceError {
    /// The destination is out of reach.
    Denied(Denied),
    /// The sender's memory failed, which is the sender's error.
    Source,
}

/// Why an atomic was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpdateError {
    /// The target is out of reach.
    Denied(Denied),
    /// A CPU kept changing the target. Nothing was stored, and a later attempt may succeed.
    Contended,
}

/// Why an arriving packet had no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Discard {
    /// Its P_Key does not match.
    BadPkey,
    /// Its Q_Key does not match.
    BadQkey,
    /// Another reason, in words.
    Other(&'static str),
}

impl Discard {
    /// It came after a request that the responder has refused for good.
    pub const AFTER_FAILURE: Self = Self::Other("the responder has failed");
}

/// A send request that has stopped its queue.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "they are as in its completion")]
pub struct FailedRequest {
    pub id: u64,
    pub operation: Operation,
    pub status: Status,
    /// The oldest PSN that was not acknowledged.
    pub unacknowledged: Psn,
}

/// A request of the fast registration extension, which changes a key and sends nothing.
#[derive(Clone, Copy, Debug)]
pub enum KeyRequest<'a> {
    /// Makes a fast region valid.
    Register(&'a FastRegister),
    /// Binds a type 2 window.
    Bind(&'a Bind),
    /// Invalidates the fast region or type 2 window that has this key.
    Invalidate(u32),
}

/// What a port is called on the subnet.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "InfiniBand's own names")]
pub struct Port {
    pub lid: u16,
    pub gid: [u8; 16],
    pub pkeys: [u16; PKEYS],
}

/// The adapter, as one queue pair sees it during one call.
///
/// A method that gives [`Denied`] has already told the driver, if the driver is at fault. One that gives
/// [`Self::Error`] has changed nothing, because a batch may simply end before the entry that failed. The
/// transport passes such an error to [`Self::report`] when it acts on it.
pub trait Host {
    /// Where the payloads of arriving packets are.
    type Source<'a>: Copy;
    /// Why a ring or a scatter list is out of reach, or a key cannot be changed.
    type Error;

    /// The present time.
    fn now(&self) -> Nanos;

    /// The port with this number, from 1.
    fn port(&self, number: u8) -> Option<&Port>;

    /// The most bursts that may travel together with this header.
    fn batch_limit(&self, header: &Header) -> usize;

    /// Whether something has failed that the adapter must act on before the next packet.
    fn has_failed(&self) -> bool;

    /// The DMA address of a send entry that has been posted. Entries are numbered from 0 at RESET.
    fn send_address(&self, entry: u64) -> u64;

    /// The place of a send entry in its ring.
    fn send_slot(&self, entry: u64) -> u16;

    /// Takes the oldest posted receive, if there is one, and gives its DMA address.
    fn take_receive(&mut self) -> Option<u64>;

    /// Copies a piece of a send or receive entry.
    fn read_entry(&self, address: u64, into: &mut [u8; ENTRY_PIECE]) -> Result<(), Self::Error>;

    /// Finds `length` bytes from `offset` of `list`. If they lie in several runs, it adds those to `spans`.
    fn gather(
        &self,
        list: &[Sge],
        access: Access,
        offset: u32,
        length: u32,
        spans: &mut Vec<Span>,
    ) -> Result<Payload, Self::Error>;

    /// Tells the driver of an error, if it is the driver's.
    fn report(&mut self, error: Self::Error) -> Denied;

    /// Checks a whole range without touching it.
    fn check(&mut self, range: Sge, access: Access) -> Result<(), Denied>;

    /// Copies an arriving payload to `offset` of `list`.
    fn place(
        &mut self,
        source: Self::Source<'_>,
        payload: &Payload,
        list: &[Sge],
        access: Access,
        offset: u32,
    ) -> Result<(), PlaceError>;

    /// Writes `bytes` to the start of `list`.
    fn write(&mut self, bytes: &[u8], list: &[Sge], access: Access) -> Result<(), Denied>;

    /// Atomically replaces 8 bytes by `update` of them, and gives what they were.
    fn update(
        &mut self,
        target: Sge,
        update: &dyn Fn([u8; 8]) -> [u8; 8],
    ) -> Result<[u8; 8], UpdateError>;

    /// Binds a type 1 window.
    fn bind(&mut self, request: &Bind) -> Result<(), Denied>;

    /// Carries out a request that changes a key.
    fn change_key(&mut self, request: KeyRequest) -> Result<(), Self::Error>;

    /// Invalidates the key that an arriving send names.
    fn invalidate_for_peer(&mut self, key: u32) -> Result<(), Denied>;

    /// Tells of a send request that starts.
    fn started(&mut self, work_request_id: u64, operation: Operation, length: u32);

    /// Tells of a send request that fails.
    fn failed(&mut self, _request: FailedRequest) {}

    /// Tells why a read that was accepted is refused after all.
    fn refused(&mut self, _reason: &'static str) {}

    /// Tells of an entry that breaks `rule`.
    fn malformed(&mut self, rule: &'static str);

    /// Writes a completion. The host fills in the queue pair's number and token, and the valid bit.
    fn complete(&mut self, completion: Cqe);

    /// Raises an event of this queue pair.
    fn raise(&mut self, event: EventCode);
}
