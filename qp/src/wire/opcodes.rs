//! What each opcode of the base transport header means, and which headers follow it.

use super::WireError;
use crate::{Kind, Packet, Transport};

/// Where a packet stands in its message: (first, last).
type Place = (bool, bool);
const FIRST: Place = (true, false);
const MIDDLE: Place = (false, false);
const LAST: Place = (false, true);
const ONLY: Place = (true, true);

/// Kind, place, and whether there is immediate data, by the opcode's low five bits.
const OPERATIONS: [(Kind, Place, bool); 21] = [
    (Kind::Send, FIRST, false),
    (Kind::Send, MIDDLE, false),
    (Kind::Send, LAST, false),
    (Kind::Send, LAST, true),
    (Kind::Send, ONLY, false),
    (Kind::Send, ONLY, true),
    (Kind::Write, FIRST, false),
    (Kind::Write, MIDDLE, false),
    (Kind::Write, LAST, false),
    (Kind::Write, LAST, true),
    (Kind::Write, ONLY, false),
    (Kind::Write, ONLY, true),
    (Kind::ReadRequest, ONLY, false),
    (Kind::ReadResponse, FIRST, false),
    (Kind::ReadResponse, MIDDLE, false),
    (Kind::ReadResponse, LAST, false),
    (Kind::ReadResponse, ONLY, false),
    (Kind::Acknowledge, ONLY, false),
    (Kind::AtomicAcknowledge, ONLY, false),
    (Kind::CompareSwap, ONLY, false),
    (Kind::FetchAdd, ONLY, false),
];

/// The two opcodes with an invalidate header, which only RC has.
const SEND_LAST_WITH_INVALIDATE: u8 = 0x16;
const SEND_ONLY_WITH_INVALIDATE: u8 = 0x17;

/// The opcode of the base transport header.
pub fn opcode(packet: &Packet) -> u8 {
    if packet.key_to_invalidate().is_some() {
        return match packet.first {
            true => SEND_ONLY_WITH_INVALIDATE,
            false => SEND_LAST_WITH_INVALIDATE,
        };
    }
    let place = match packet.kind {
        Kind::Send | Kind::Write | Kind::ReadResponse => (packet.first, packet.last),
        Kind::ReadRequest
        | Kind::Acknowledge
        | Kind::AtomicAcknowledge
        | Kind::CompareSwap
        | Kind::FetchAdd => ONLY,
    };
    let operation = (packet.kind, place, Headers::of(packet).immediate);
    let low_bits = OPERATIONS.iter().position(|&listed| listed == operation);
    let service = match packet.transport {
        Transport::Rc => 0x00,
        Transport::Uc => 0x20,
        Transport::Ud => 0x60,
    };
    service | low_bits.expect("every kind is listed in each of its places") as u8
}

/// Sets the members of `packet` that `opcode` decides. Immediate data or a key becomes `Some(0)`.
pub(super) fn apply(opcode: u8, packet: &mut Packet) -> Result<(), WireError> {
    packet.transport = match opcode {
        0x00..=0x14 => Transport::Rc,
        SEND_LAST_WITH_INVALIDATE | SEND_ONLY_WITH_INVALIDATE => {
            (packet.transport, packet.kind) = (Transport::Rc, Kind::Send);
            (packet.first, packet.last) = (opcode == SEND_ONLY_WITH_INVALIDATE, true);
            packet.invalidate = Some(0);
            return Ok(());
        }
        0x20..=0x2b => Transport::Uc,
        0x64 | 0x65 => Transport::Ud,
        _ => return Err(WireError::Opcode(opcode)),
    };
    let (kind, place, immediate) = OPERATIONS[usize::from(opcode & 0x1f)];
    packet.kind = kind;
    (packet.first, packet.last) = place;
    packet.immediate = immediate.then_some(0);
    Ok(())
}

/// The extended transport headers that a packet has, in wire order.
pub(super) struct Headers {
    pub datagram: bool,
    pub rdma: bool,
    pub atomic: bool,
    pub ack: bool,
    pub atomic_ack: bool,
    pub immediate: bool,
    pub invalidate: bool,
}

impl Headers {
    pub(super) fn of(packet: &Packet) -> Self {
        let kind = packet.kind;
        let middle = kind == Kind::ReadResponse && !packet.first && !packet.last;
        let may_have_immediate = matches!(kind, Kind::Send | Kind::Write) && packet.last;
        Self {
            datagram: packet.transport == Transport::Ud,
            rdma: kind == Kind::ReadRequest || kind == Kind::Write && packet.first,
            atomic: matches!(kind, Kind::CompareSwap | Kind::FetchAdd),
            ack: kind.is_response() && !middle,
            atomic_ack: kind == Kind::AtomicAcknowledge,
            immediate: may_have_immediate && packet.immediate.is_some(),
            invalidate: packet.key_to_invalidate().is_some(),
        }
    }

    pub(super) fn size(&self) -> usize {
        usize::from(self.datagram) * 8
            + usize::from(self.rdma) * 16
            + usize::from(self.atomic) * 28
            + usize::from(self.ack) * 4
            + usize::from(self.atomic_ack) * 8
            + usize::from(self.immediate || self.invalidate) * 4
    }
}
