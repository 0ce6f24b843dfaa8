//! Subnet management packets. Performance management shares their first 24 bytes, and the place of their data.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub(crate) const LID_ROUTED: u8 = 0x01;
pub(crate) const PERFORMANCE: u8 = 0x04;
pub(crate) const DIRECTED: u8 = 0x81;

/// The LID of a packet that follows a directed route.
pub(crate) const PERMISSIVE_LID: u16 = 0xffff;
/// The Q_Key of every QP1.
pub(crate) const MANAGEMENT_QKEY: u32 = 0x8001_0000;

const GET: u8 = 0x01;
const SET: u8 = 0x02;
const TRAP: u8 = 0x05;
const GET_RESPONSE: u8 = 0x81;
const NOTICE: u16 = 0x02;
/// The bit of the status that marks a directed route's way back.
const RETURNING: u16 = 0x8000;

/// A reply's status, when it is not success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    BadVersion = 0x0004,
    Unsupported = 0x000c,
    BadValue = 0x001c,
}

/// An attribute, padded with zeros.
pub(crate) type Data = [u8; 64];

pub(crate) fn data(attribute: &(impl IntoBytes + Immutable + ?Sized)) -> Data {
    let (mut data, bytes) = ([0; _], attribute.as_bytes());
    data[..bytes.len()].copy_from_slice(bytes);
    data
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Smp {
    base_version: u8,
    pub class: u8,
    class_version: u8,
    method: u8,
    status: U16,
    pub hop_pointer: u8,
    pub hop_count: u8,
    transaction: U64,
    pub attribute: U16,
    reserved: U16,
    pub modifier: U32,
    pub key: U64,
    /// Where the directed part of the route starts and ends, if a part by LID comes before or after it.
    pub directed_slid: U16,
    pub directed_dlid: U16,
    reserved_too: [u8; 28],
    pub data: Data,
    /// The port by which each hop leaves, from index 1.
    pub initial_path: [u8; 64],
    /// The port by which each has arrived.
    pub return_path: [u8; 64],
}

impl Smp {
    pub(crate) fn trap(transaction: u64, key: U64, notice: Data) -> Self {
        Self {
            base_version: 1,
            class: LID_ROUTED,
            class_version: 1,
            method: TRAP,
            transaction: transaction.into(),
            attribute: NOTICE.into(),
            key,
            data: notice,
            ..Self::new_zeroed()
        }
    }

    pub(crate) fn is_subnet_management(&self) -> bool {
        matches!(self.class, LID_ROUTED | DIRECTED)
    }

    /// Whether an agent owes it an answer.
    pub(crate) fn is_request(&self) -> bool {
        matches!(self.method, GET | SET) && !self.is_returning()
    }

    pub(crate) fn is_set(&self) -> bool {
        self.method == SET
    }

    pub(crate) fn is_returning(&self) -> bool {
        self.class == DIRECTED && self.status.get() & RETURNING != 0
    }

    pub(crate) fn check_versions(&self) -> Result<(), Refusal> {
        ((self.base_version, self.class_version) == (1, 1))
            .then_some(())
            .ok_or(Refusal::BadVersion)
    }

    /// Makes this request its own reply, with the data that it has now.
    pub(crate) fn turn_round(&mut self, refusal: Option<Refusal>) {
        let direction = if self.class == DIRECTED { RETURNING } else { 0 };
        self.method = GET_RESPONSE;
        self.status
            .set(direction | refusal.map_or(0, |it| it as u16));
    }

    pub(crate) fn answer(&mut self, outcome: Result<Data, Refusal>) {
        self.data = outcome.unwrap_or(self.data);
        self.turn_round(outcome.err());
    }
}
