//! The slow lane of the switch, for packets that a fault hits or a capture needs the bytes of.

use std::collections::BTreeMap;
use std::time::Duration;

use ehca_qp::{Nanos, Packet, wire};

use super::{Fabric, QpId};
use crate::Action;
use crate::subnet::nanos;

/// The most packets held at once: 64 MiB of payload. More are lost.
const MAX_HELD: usize = 16384;
/// How long a reordered packet waits for another to overtake it.
const OVERTAKE_TIME: Nanos = 50_000;

/// A packet that owns its bytes.
struct Parcel {
    packet: Packet,
    bytes: Vec<u8>,
    sender: Option<QpId>,
    /// It has yet to meet the faults and the capture.
    is_new: bool,
}

/// When a parcel is due, and a serial number that keeps ties in order.
type Ticket = (Nanos, u64);

#[derive(Default)]
pub(super) struct Held {
    parcels: BTreeMap<Ticket, Parcel>,
    last_serial: u64,
    /// The reordered packet that the next of its sender releases.
    overtaken: Option<(Ticket, Option<QpId>)>,
}

impl Held {
    #[inline]
    pub(super) fn next_release(&self) -> Option<Nanos> {
        self.parcels.first_key_value().map(|(ticket, _)| ticket.0)
    }

    /// Whether the next packet of `sender` is to overtake one.
    #[inline]
    fn awaits(&self, sender: Option<QpId>) -> bool {
        (self.overtaken)
            .is_some_and(|(ticket, owner)| owner == sender && self.parcels.contains_key(&ticket))
    }
}

impl Fabric {
    /// Sends a packet that no adapter made, at the next step.
    pub(crate) fn originate(&mut self, packet: Packet, payload: &[u8]) {
        self.hold(
            0,
            Parcel {
                packet,
                bytes: payload.to_vec(),
                sender: None,
                is_new: true,
            },
        );
    }

    fn hold(&mut self, time: Nanos, parcel: Parcel) -> Option<Ticket> {
        let held = &mut self.switch.held;
        if held.parcels.len() == MAX_HELD {
            self.lose(
                &parcel.packet,
                parcel.sender,
                "the switch holds too many packets",
            );
            return None;
        }
        held.last_serial += 1;
        let ticket = (self.bus.now + time, held.last_serial);
        held.parcels.insert(ticket, parcel);
        Some(ticket)
    }

    #[inline]
    pub(super) fn release_held_packets(&mut self) {
        while self.spent < self.offer.pace.step as usize
            && let Some(first) = self.switch.held.parcels.first_entry()
            && first.key().0 <= self.bus.now
        {
            let parcel = first.remove();
            self.spent += 1;
            self.release(parcel);
        }
    }

    fn release(&mut self, parcel: Parcel) {
        let interrupted = self.bus.payload.copy.replace(parcel.bytes);
        match parcel.is_new {
            true => self.send_disturbed(&parcel.packet, parcel.sender),
            false => self.deliver(&parcel.packet, parcel.sender),
        }
        self.bus.payload.copy = interrupted;
    }

    /// Lets the faults judge each packet of a burst. Those that they spare still travel together.
    pub(super) fn send_disturbed(&mut self, burst: &Packet, sender: Option<QpId>) {
        let (mut first_spared, count) = (0, burst.count());
        let aim = sender.map(|id| (id.adapter.into(), id.number));
        for index in 0..count {
            let action = self.bus.faults.on_packet(aim, burst.kind);
            if action.is_some() || self.switch.capture.is_some() || self.switch.held.awaits(sender)
            {
                self.deliver_part(burst, first_spared..index, sender);
                first_spared = index + 1;
                let (packet, start) = burst.part(index, 1);
                self.bus.payload.start = start as usize;
                self.send_single(packet, sender, action);
            }
        }
        self.deliver_part(burst, first_spared..count, sender);
    }

    fn deliver_part(
        &mut self,
        burst: &Packet,
        packets: std::ops::Range<u32>,
        sender: Option<QpId>,
    ) {
        if !packets.is_empty() {
            let (part, start) = burst.part(packets.start, packets.end - packets.start);
            self.bus.payload.start = start as usize;
            self.deliver(&part, sender);
        }
    }

    fn send_single(&mut self, packet: Packet, sender: Option<QpId>, action: Option<Action>) {
        let is_lost = matches!(action, Some(Action::Drop | Action::Corrupt));
        if is_lost {
            let is_corrupt = action == Some(Action::Corrupt);
            self.lose(
                &packet,
                sender,
                if is_corrupt {
                    "a fault made its CRC wrong"
                } else {
                    "a fault dropped it"
                },
            );
            if self.switch.capture.is_none() {
                return;
            }
        }
        let Some(bytes) = self.bus.read_payload(packet.length) else {
            return;
        };
        if let Some(capture) = &mut self.switch.capture {
            let wire = &mut self.switch.wire;
            wire::encode(&packet, &bytes, wire);
            if action == Some(Action::Corrupt) {
                // The last byte before the two CRCs.
                let last = wire.len() - 7;
                wire[last] ^= 1;
            }
            capture.write(Duration::from_nanos(self.bus.now), wire);
        }
        let parcel = |bytes| Parcel {
            packet,
            bytes,
            sender,
            is_new: false,
        };
        let overtakes = self.switch.held.awaits(sender);
        match action {
            _ if is_lost => return,
            Some(Action::Delay(time)) => {
                self.hold(nanos(time), parcel(bytes));
                return;
            }
            Some(Action::Reorder) if !overtakes => {
                self.switch.held.overtaken = self
                    .hold(OVERTAKE_TIME, parcel(bytes))
                    .map(|ticket| (ticket, sender));
                return;
            }
            Some(Action::Duplicate) => self.release(parcel(bytes.clone())),
            _ => {}
        }
        self.release(parcel(bytes));
        let held = &mut self.switch.held;
        if let Some(parcel) = (held.overtaken.take_if(|_| overtakes))
            .and_then(|(ticket, _)| held.parcels.remove(&ticket))
        {
            self.release(parcel);
        }
    }
}
