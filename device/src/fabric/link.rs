//! The link between the ports and the switch: faults, the packets that they hold back, and the capture.
//!
//! A batch that none of these concerns passes whole. In any other, the packets that they spare still
//! travel together.

use std::collections::BTreeMap;
use std::time::Duration;

use ehca_qp::wire::roce::Envelope;
use ehca_qp::{Burst, Header, Kind, Nanos, Packet, Payload, Volume, wire};

use super::adapters::QpId;
use super::switch::{Data, Switch, Transit};
use super::topology::Place;
use crate::capture::{Capture, Framing};
use crate::fault::{Action, Faults};
use crate::hca::Unreadable;
use crate::memory::Unreachable;
use crate::time::{NEVER, nanos};

/// The most packets held at once: 64 MiB of payload. More are lost.
const MAX_HELD: usize = 16384;
/// The most packets that wait for stopped adapters. More are lost.
const MAX_WAITING: usize = 4096;
/// How long a reordered packet waits for another to overtake it.
const OVERTAKE_TIME: Nanos = 50_000;

/// A packet that owns its bytes.
pub(super) struct Parcel {
    pub(super) header: Header,
    pub(super) packet: [Burst; 1],
    pub(super) bytes: Vec<u8>,
    pub(super) sender: Option<QpId>,
    pub(super) origin: Option<Place>,
    pub(super) work_request: Option<u64>,
    /// It has yet to meet the faults and the capture.
    pub(super) is_new: bool,
}

impl Parcel {
    /// A copy of one packet, which has met the faults and the capture.
    fn copy(switch: &mut Switch, transit: &Transit) -> Result<Self, Unreachable> {
        let mut packet = transit.bursts[0];
        packet.payload = Payload::run(0, packet.payload.length);
        Ok(Self {
            header: *transit.header,
            packet: [packet],
            bytes: switch.read_payload(transit)?,
            sender: transit.sender,
            origin: transit.origin,
            work_request: transit.work_request,
            is_new: false,
        })
    }

    fn transit(&self) -> Transit<'_> {
        Transit {
            header: &self.header,
            bursts: &self.packet,
            data: Data::Bytes(&self.bytes),
            sender: self.sender,
            origin: self.origin,
            volume: Volume::of(&self.header, &self.packet),
            work_request: self.work_request,
        }
    }
}

/// When a parcel is due, and a serial number that keeps ties in order.
type Ticket = (Nanos, u64);

#[derive(Default)]
pub(super) struct Link {
    pub(super) faults: Faults,
    pub(super) capture: Option<Capture>,
    pub(super) held: BTreeMap<Ticket, Parcel>,
    pub(super) last_serial: u64,
    /// The reordered packet that the next of its sender releases.
    pub(super) overtaken: Option<(Ticket, Option<QpId>)>,
    /// Packets for adapters that are stopped.
    pub(super) waiting: Vec<Parcel>,
    /// The bytes of the packet last captured.
    pub(super) wire: Vec<u8>,
}

fn aim(sender: Option<QpId>) -> Option<(usize, u32)> {
    sender.map(|id| (id.adapter, id.number))
}

/// Makes a packet's bytes for a capture. Gives its framing, and the size of the CRCs at its end.
fn encode(packet: &Packet, payload: &[u8], out: &mut Vec<u8>) -> (Framing, usize) {
    let Some(grh) = packet.grh.filter(|_| packet.is_on_ethernet()) else {
        wire::encode(packet, payload, out);
        return (Framing::Infiniband, 6);
    };
    let envelope = Envelope::of(&grh);
    envelope.encode_with_headers(packet, payload, out);
    (
        if envelope.is_ipv4() {
            Framing::Ipv4
        } else {
            Framing::Ipv6
        },
        4,
    )
}

impl Link {
    /// Carries a batch to the switch.
    #[inline]
    pub(super) fn carry(
        &mut self,
        switch: &mut Switch,
        transit: &Transit,
    ) -> Result<(), Unreadable> {
        let may_hit = !self.faults.is_empty()
            && (self.faults.may_hit(aim(transit.sender)) || self.is_overtaking(transit.sender));
        match may_hit || self.capture.is_some() {
            true => self.judge(switch, transit),
            false => self.deliver(switch, transit),
        }
    }

    /// Sends a packet that no adapter made, at the next step.
    pub(super) fn originate(
        &mut self,
        switch: &mut Switch,
        origin: Option<Place>,
        packet: &Packet,
        payload: &[u8],
    ) {
        let (header, packet) = packet.parts();
        let parcel = Parcel {
            header,
            packet: [packet],
            bytes: payload.to_vec(),
            sender: None,
            origin,
            work_request: None,
            is_new: true,
        };
        self.hold(switch, 0, parcel);
    }

    /// When the next held packet is due, or [`NEVER`].
    #[inline]
    pub(super) fn next_release(&self) -> Nanos {
        self.held
            .first_key_value()
            .map_or(NEVER, |(ticket, _)| ticket.0)
    }

    /// Sends on the held packet that is due first.
    pub(super) fn release_next(&mut self, switch: &mut Switch) {
        if let Some((_, parcel)) = self.held.pop_first() {
            self.release(switch, &parcel);
        }
    }

    fn release(&mut self, switch: &mut Switch, parcel: &Parcel) {
        // Bytes that a parcel owns can always be read.
        _ = match parcel.is_new {
            true => self.judge(switch, &parcel.transit()),
            false => self.deliver(switch, &parcel.transit()),
        };
    }

    fn hold(&mut self, switch: &mut Switch, time: Nanos, parcel: Parcel) -> Option<Ticket> {
        if self.held.len() == MAX_HELD {
            switch.lose(&parcel.transit(), "the switch holds too many packets");
            return None;
        }
        self.last_serial += 1;
        let ticket = (switch.adapters.now + time, self.last_serial);
        self.held.insert(ticket, parcel);
        Some(ticket)
    }

    /// Whether the next packet of `sender` is to overtake one.
    #[inline]
    fn is_overtaking(&self, sender: Option<QpId>) -> bool {
        (self.overtaken)
            .is_some_and(|(ticket, owner)| owner == sender && self.held.contains_key(&ticket))
    }

    #[inline]
    fn deliver(&mut self, switch: &mut Switch, transit: &Transit) -> Result<(), Unreadable> {
        if switch.is_stopped(transit.header.dlid) {
            return self.keep_waiting(switch, transit);
        }
        let outcome = switch.deliver(transit);
        self.take_replies(switch);
        outcome
    }

    /// Sends what the administrator and the agents have made, at the next step.
    #[inline]
    pub(super) fn take_replies(&mut self, switch: &mut Switch) {
        if !switch.replies.is_empty() {
            self.hold_replies(switch);
        }
    }

    #[cold]
    fn keep_waiting(&mut self, switch: &mut Switch, transit: &Transit) -> Result<(), Unreadable> {
        for (burst, whole) in transit.bursts.iter().enumerate() {
            for packet in whole.singles().map(|packet| [packet]) {
                let transit = transit.with(&packet);
                if self.waiting.len() >= MAX_WAITING {
                    switch.lose(&transit, "too many packets wait for stopped adapters");
                    continue;
                }
                let parcel = Parcel::copy(switch, &transit);
                (self.waiting).push(parcel.map_err(|failure| Unreadable { burst, failure })?);
            }
        }
        Ok(())
    }

    /// Sends on what has waited for these LIDs, at the next step.
    pub(super) fn release_waiting(&mut self, switch: &mut Switch, lids: [u16; 2]) {
        let is_due = |parcel: &mut Parcel| lids.contains(&parcel.header.dlid);
        for parcel in self.waiting.extract_if(.., is_due).collect::<Vec<_>>() {
            self.hold(switch, 0, parcel);
        }
    }

    #[cold]
    fn hold_replies(&mut self, switch: &mut Switch) {
        for reply in std::mem::take(&mut switch.replies) {
            self.originate(switch, reply.origin, &reply.packet, &reply.datagram);
        }
    }

    /// Delivers the bursts of a batch that have these indices.
    #[inline(never)]
    fn deliver_range(
        &mut self,
        switch: &mut Switch,
        transit: &Transit,
        range: std::ops::Range<usize>,
    ) -> Result<(), Unreadable> {
        if range.is_empty() {
            return Ok(());
        }
        let part = match range.len() == transit.bursts.len() {
            true => *transit,
            false => transit.with(&transit.bursts[range.clone()]),
        };
        let delivered = self.deliver(switch, &part);
        delivered.map_err(|unreadable| Unreadable {
            burst: range.start + unreadable.burst,
            ..unreadable
        })
    }

    /// Lets the faults judge each packet, in the order of the wire.
    #[inline(never)]
    fn judge(&mut self, switch: &mut Switch, transit: &Transit) -> Result<(), Unreadable> {
        let mut first_waiting = 0;
        for (index, burst) in transit.bursts.iter().enumerate() {
            let Some(hit) = self.next_hit(transit.sender, burst, 0) else {
                continue;
            };
            self.deliver_range(switch, transit, first_waiting..index)?;
            first_waiting = index + 1;
            (self.take_apart(switch, transit, burst, hit)).map_err(|failure| Unreadable {
                burst: index,
                failure,
            })?;
        }
        self.deliver_range(switch, transit, first_waiting..transit.bursts.len())
    }

    /// The first packet of a burst, from number `start` on, that has to be sent by itself.
    #[inline]
    fn next_hit(
        &mut self,
        sender: Option<QpId>,
        burst: &Burst,
        start: u32,
    ) -> Option<(u32, Option<Action>)> {
        let (kind, is_singled_out) = (
            Kind::of(&burst.body),
            self.capture.is_some() || self.is_overtaking(sender),
        );
        (start..burst.packets)
            .map(|index| (index, self.faults.on_packet(aim(sender), kind)))
            .find(|(_, action)| action.is_some() || is_singled_out)
    }

    /// Sends all of a burst whose first hit is known. It gives the first failure to read its payload.
    fn take_apart(
        &mut self,
        switch: &mut Switch,
        transit: &Transit,
        burst: &Burst,
        first_hit: (u32, Option<Action>),
    ) -> Result<(), Unreachable> {
        let (mut start, mut hit, mut outcome) = (0, Some(first_hit), Ok(()));
        loop {
            let end = hit.map_or(burst.packets, |(index, _)| index);
            if start < end {
                let spared = self.deliver_range(
                    switch,
                    &transit.with(&[burst.part(start, end - start)]),
                    0..1,
                );
                outcome = outcome.and(spared.map_err(|unreadable| unreadable.failure));
            }
            let Some((index, action)) = hit else {
                return outcome;
            };
            outcome = outcome.and(self.send_single(
                switch,
                &transit.with(&[burst.part(index, 1)]),
                action,
            ));
            start = index + 1;
            hit = self.next_hit(transit.sender, burst, start);
        }
    }

    fn send_single(
        &mut self,
        switch: &mut Switch,
        transit: &Transit,
        action: Option<Action>,
    ) -> Result<(), Unreachable> {
        let is_corrupt = action == Some(Action::Corrupt);
        let is_lost = is_corrupt || action == Some(Action::Drop);
        if is_lost {
            let reason = if is_corrupt {
                switch.count_damaged(transit);
                "a fault made its CRC wrong"
            } else {
                switch.count_dropped(transit);
                "a fault dropped it"
            };
            switch.lose(transit, reason);
            if self.capture.is_none() {
                return Ok(());
            }
        }
        let parcel = Parcel::copy(switch, transit)?;
        if let Some(capture) = &mut self.capture {
            let packet = Packet::new(&parcel.header, &parcel.packet[0]);
            let (framing, crcs) = encode(&packet, &parcel.bytes, &mut self.wire);
            let last = self.wire.len() - crcs - 1;
            self.wire[last] ^= u8::from(is_corrupt);
            capture.write(
                Duration::from_nanos(switch.adapters.now),
                framing,
                &self.wire,
            );
        }
        if !is_lost {
            self.disturb(switch, parcel, action);
        }
        Ok(())
    }

    /// Holds a packet back, or delivers it and then any that it was to overtake.
    fn disturb(&mut self, switch: &mut Switch, parcel: Parcel, action: Option<Action>) {
        let (sender, overtakes) = (parcel.sender, self.is_overtaking(parcel.sender));
        if let Some(Action::Delay(time)) = action {
            self.hold(switch, nanos(time), parcel);
            return;
        }
        if action == Some(Action::Reorder) && !overtakes {
            self.overtaken =
                (self.hold(switch, OVERTAKE_TIME, parcel)).map(|ticket| (ticket, sender));
            return;
        }
        if action == Some(Action::Duplicate) {
            self.release(switch, &parcel);
        }
        self.release(switch, &parcel);
        let overtaken = self.overtaken.take_if(|_| overtakes);
        if let Some(parcel) = overtaken.and_then(|(ticket, _)| self.held.remove(&ticket)) {
            self.release(switch, &parcel);
        }
    }
}
