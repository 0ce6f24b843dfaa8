//! Carrying out an RC or UC request that is next in order.
//!
//! A request that is refused leaves the sequence state as it was.

use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::Rights;

use super::{Fatal, Incoming, Refusal};
use crate::{
    Denied, Host, Kind, MAX_MESSAGE, Packet, PlaceError, QueuePair, Sge, Syndrome, Transport,
};

/// The refusal for a failed copy, where a destination out of reach means `denied`.
pub(super) fn refusal(error: PlaceError, denied: Fatal) -> Refusal {
    match error {
        PlaceError::Denied => denied.into(),
        PlaceError::Source => Refusal::Unreadable,
    }
}

impl QueuePair {
    /// Carries out a packet or burst, whose payload starts at `from`.
    #[inline(always)]
    pub(super) fn execute(
        &mut self,
        packet: &Packet,
        from: u32,
        host: &mut impl Host,
    ) -> Result<(), Refusal> {
        let is_idle = matches!(self.responder.incoming, Incoming::Nothing);
        let room = packet.count() * self.mtu;
        let fills_its_packets = match (packet.first, packet.last) {
            (_, false) => packet.length == room,
            (false, true) => (1..=room).contains(&packet.length),
            (true, true) => packet.length <= room,
        };
        if packet.first != is_idle || !fills_its_packets {
            return Err(Fatal::INVALID.into());
        }
        let msn = (self.responder.msn + u32::from(packet.last)) & 0xff_ffff;
        let packets = match packet.kind {
            Kind::Send => self
                .execute_send(packet, from, host)
                .map(|()| packet.count())?,
            Kind::Write => self
                .execute_write(&packet.spill(), from, host)
                .map(|()| packet.count())?,
            _ if packet.transport != Transport::Rc => return Err(Fatal::INVALID.into()),
            Kind::ReadRequest => self.accept_read(&packet.spill(), msn, host)?,
            _ => self
                .execute_atomic(&packet.spill(), msn, host)
                .map(|()| 1)?,
        };
        let responder = &mut self.responder;
        (responder.expected, responder.msn, responder.nak_sent) =
            (packet.psn + packets, msn, false);
        if packet.last {
            responder.incoming = Incoming::Nothing;
        }
        // The answer to a read or atomic acknowledges everything before it.
        let needs_ack =
            packet.transport == Transport::Rc && matches!(packet.kind, Kind::Send | Kind::Write);
        responder.acknowledge = needs_ack.then_some((responder.expected.previous(), Syndrome::Ack));
        Ok(())
    }

    #[inline(always)]
    fn execute_send(
        &mut self,
        packet: &Packet,
        from: u32,
        host: &mut impl Host,
    ) -> Result<(), Refusal> {
        let received = match self.responder.incoming {
            Incoming::Nothing => 0,
            Incoming::Send { received } => received,
            Incoming::Write { .. } => return Err(Fatal::INVALID.into()),
        };
        let receive = &mut self.responder.receive;
        receive.hold(host)?;
        if packet.length > receive.capacity - received {
            return Err(Fatal::TOO_LONG.into());
        }
        host.place(
            from..from + packet.length,
            &receive.list,
            received,
            Rights::LOCAL_WRITE,
        )
        .map_err(|error| refusal(error, Fatal::BAD_BUFFER))?;
        let received = received + packet.length;
        self.responder.incoming = Incoming::Send { received };
        if packet.last {
            self.complete_receive(packet, received, self.primary.pkey_index, host);
        }
        Ok(())
    }

    #[inline(never)]
    fn execute_write(
        &mut self,
        packet: &Packet,
        from: u32,
        host: &mut impl Host,
    ) -> Result<(), Refusal> {
        let (target, received) = match self.responder.incoming {
            Incoming::Nothing => (
                Sge {
                    address: packet.address,
                    key: packet.rkey,
                    length: packet.dma_length,
                },
                0,
            ),
            Incoming::Write { target, received } => (target, received),
            Incoming::Send { .. } => return Err(Fatal::INVALID.into()),
        };
        let left = target.length - received;
        if target.length > MAX_MESSAGE
            || packet.length > left
            || packet.last != (packet.length == left)
        {
            return Err(Fatal::INVALID.into());
        }
        self.allow(Rights::REMOTE_WRITE)?;
        // The whole range is checked before the first byte moves. With no bytes, key and address mean nothing.
        if packet.first && (!packet.last || packet.immediate.is_some()) && target.length > 0 {
            host.check(target, Rights::REMOTE_WRITE)
                .map_err(|Denied| self.refuse_write(packet, host))?;
        }
        if packet.immediate.is_some() {
            self.responder.receive.hold(host)?;
        }
        host.place(
            from..from + packet.length,
            &[target],
            received,
            Rights::REMOTE_WRITE,
        )
        .map_err(|error| refusal(error, Fatal::ACCESS))?;
        self.responder.incoming = Incoming::Write {
            target,
            received: received + packet.length,
        };
        if packet.immediate.is_some() {
            self.complete_receive(packet, target.length, self.primary.pkey_index, host);
        }
        Ok(())
    }

    /// A write whose one packet has immediate data consumes a receive even so, to report the bad key.
    fn refuse_write(&mut self, packet: &Packet, host: &mut impl Host) -> Fatal {
        let reports = packet.immediate.is_some()
            && packet.count() == 1
            && packet.transport == Transport::Rc
            && self.has(Features::FLUSH_COMPLETIONS)
            && self.responder.receive.hold(host).is_ok();
        match reports {
            true => Fatal::ACCESS_WITH_IMMEDIATE,
            false => Fatal::ACCESS,
        }
    }

    #[inline(never)]
    fn execute_atomic(
        &mut self,
        packet: &Packet,
        msn: u32,
        host: &mut impl Host,
    ) -> Result<(), Fatal> {
        self.check_depth()?;
        if !packet.address.is_multiple_of(8) {
            return Err(Fatal::INVALID);
        }
        self.allow(Rights::REMOTE_ATOMIC)?;
        let update = |bytes| {
            let value = self.operand_value(bytes);
            self.operand_bytes(match packet.kind {
                Kind::FetchAdd => value.wrapping_add(packet.operand),
                _ if value == packet.compare => packet.operand,
                _ => value,
            })
        };
        let target = Sge {
            address: packet.address,
            key: packet.rkey,
            length: 8,
        };
        let original = host
            .update(target, &update)
            .map_err(|Denied| Fatal::ACCESS)?;
        self.remember_atomic(packet.psn, self.operand_value(original), msn);
        Ok(())
    }

    /// Checks the queue pair's own access flags, where the driver has accepted that extension.
    #[inline]
    pub(super) fn allow(&self, right: Rights) -> Result<(), Fatal> {
        let denied =
            self.has(Features::QP_ACCESS_FLAGS) && self.responder.access & right.bits() == 0;
        if denied { Err(Fatal::INVALID) } else { Ok(()) }
    }
}
