//! Carrying out an RC or UC request that is next in order.
//!
//! A request that is refused leaves the sequence state as it was.

use ehca_mmio::extension::Features;
use ehca_mmio::work::Operation;

use super::{Arrival, Fatal, Incoming, Refusal};
use crate::{
    Access, Atomic, Body, Burst, Denied, Extra, Host, MAX_MESSAGE, Psn, QueuePair, Request, Sge,
    Syndrome, Transport, UpdateError,
};

impl QueuePair {
    pub(super) fn execute<H: Host>(
        &mut self,
        arrival: &Arrival<H>,
        (burst, request): (&Burst, &Request),
        host: &mut H,
    ) -> Result<(), Refusal> {
        let is_idle = matches!(self.responder.incoming, Incoming::Nothing);
        let (length, room) = (burst.payload.length, burst.packets * self.mtu);
        let fills_its_packets = match (burst.first, burst.last) {
            (_, false) => length == room,
            (false, true) => (1..=room).contains(&length),
            (true, true) => length <= room,
        };
        if burst.first != is_idle {
            return Err(Fatal::OUT_OF_TURN.into());
        } else if !fills_its_packets {
            return Err(Fatal::invalid("its length does not fit the path MTU").into());
        }
        let is_reliable = self.config.transport == Transport::Rc;
        let msn = (self.responder.msn + u32::from(burst.last)) & 0xff_ffff;
        // The answer to a read or atomic acknowledges everything before it.
        let (packets, needs_ack) = match *request {
            Request::Send { extra } => {
                let received = match self.responder.incoming {
                    Incoming::Nothing => 0,
                    Incoming::Send { received } => received,
                    Incoming::Write { .. } => return Err(Fatal::OUT_OF_TURN.into()),
                };
                self.execute_send(arrival, burst, (received, extra), host)?;
                (burst.packets, is_reliable && self.owes_ack_after(burst))
            }
            Request::Write { target, immediate } => {
                self.execute_write(arrival, burst, (target, immediate), host)?;
                (burst.packets, is_reliable && self.owes_ack_after(burst))
            }
            Request::Read { .. } | Request::Atomic { .. } if !is_reliable => {
                return Err(Fatal::invalid("reads and atomics need RC").into());
            }
            Request::Read { source } => (self.accept_read(burst.psn, source, msn, host)?, false),
            Request::Atomic {
                address,
                key,
                operation,
            } => {
                self.execute_atomic(burst.psn, (address, key), operation, msn, host)?;
                (1, false)
            }
        };
        self.responder.advance(burst.psn + packets, msn, needs_ack);
        Ok(())
    }

    /// Whether a burst needs an ACK. Across a network packets may come one by one, so in mid-message only those
    /// that ask get one.
    #[inline]
    fn owes_ack_after(&self, burst: &Burst) -> bool {
        burst.last
            || burst.ack_request
            || !self.requester.crosses_a_network()
            || matches!(self.responder.acknowledge, Some((_, Syndrome::Ack)))
    }

    /// Carries out the first bursts for as long as each is a whole send of one packet and next in order,
    /// between messages. Most are, and then need few of the checks of [`Self::execute`]. It says how many
    /// it has carried out, and gives the refusal of the one after if it has tried that.
    #[inline(never)]
    pub(super) fn execute_small_sends<H: Host>(
        &mut self,
        arrival: &Arrival<H>,
        bursts: &[Burst],
        host: &mut H,
    ) -> (usize, Result<(), Refusal>) {
        let (first, mut count, mut outcome) = (self.responder.expected, 0, Ok(()));
        for burst in bursts {
            let is_small =
                burst.first && burst.last && burst.packets == 1 && burst.payload.length <= self.mtu;
            let (Body::Request(Request::Send { extra }), true) =
                (burst.body, is_small && burst.psn == first + count)
            else {
                break;
            };
            if let Err(refusal) = self.execute_send(arrival, burst, (0, extra), host) {
                outcome = Err(refusal);
                break;
            }
            count += 1;
            if host.has_failed() {
                break;
            }
        }
        if count > 0 {
            let msn = (self.responder.msn + count) & 0xff_ffff;
            (self.responder).advance(first + count, msn, self.config.transport == Transport::Rc);
        }
        (count as usize, outcome)
    }

    /// Adds a burst to the `received` bytes of a send.
    #[inline(always)]
    fn execute_send<H: Host>(
        &mut self,
        arrival: &Arrival<H>,
        burst: &Burst,
        (received, extra): (u32, Extra),
        host: &mut H,
    ) -> Result<(), Refusal> {
        let receive = &mut self.responder.receive;
        receive.hold(host)?;
        if burst.payload.length > receive.capacity - received {
            return Err(Fatal::TOO_LONG.into());
        }
        let list = receive.list.as_slice();
        (host.place(
            arrival.source,
            &burst.payload,
            list,
            Access::Receive,
            received,
        ))
        .map_err(|error| Refusal::of_copy(error, |_| Fatal::BAD_BUFFER))?;
        let received = received + burst.payload.length;
        if burst.last {
            if let Extra::Invalidate(key) = extra {
                self.invalidate(key, host)?;
            }
            self.responder.incoming = Incoming::Nothing;
            let message = (Operation::RECV, received);
            self.complete_receive(arrival, message, extra, burst.solicited, host);
        } else {
            self.responder.incoming = Incoming::Send { received };
        }
        Ok(())
    }

    /// Invalidates the key that a send names. To a stock eHCA that is an unknown opcode.
    #[inline(never)]
    fn invalidate(&self, key: u32, host: &mut impl Host) -> Result<(), Fatal> {
        if !self.has(Features::FAST_REGISTRATION) {
            return Err(Fatal::invalid(
                "it invalidates a key, and fast registration has not been accepted",
            ));
        }
        (host.invalidate_for_peer(key)).map_err(Fatal::access_with_receive)
    }

    #[inline(never)]
    fn execute_write<H: Host>(
        &mut self,
        arrival: &Arrival<H>,
        burst: &Burst,
        (named, immediate): (Sge, Option<u32>),
        host: &mut H,
    ) -> Result<(), Refusal> {
        let (target, received) = match self.responder.incoming {
            Incoming::Nothing => (named, 0),
            Incoming::Write { target, received } => (target, received),
            Incoming::Send { .. } => return Err(Fatal::OUT_OF_TURN.into()),
        };
        let (length, left) = (burst.payload.length, target.length - received);
        if target.length > MAX_MESSAGE {
            return Err(Fatal::OVERSIZED.into());
        } else if length > left || burst.last != (length == left) {
            return Err(Fatal::invalid("its packets do not add up to the write's length").into());
        }
        self.allow(Access::RemoteWrite)?;
        // The whole range is checked before the first byte moves. With no bytes, key and address mean nothing.
        if burst.first && (!burst.last || immediate.is_some()) && target.length > 0 {
            (host.check(target, Access::RemoteWrite))
                .map_err(|denied| self.refuse_write(burst, denied, host))?;
        }
        if immediate.is_some() {
            self.responder.receive.hold(host)?;
        }
        (host.place(
            arrival.source,
            &burst.payload,
            &[target],
            Access::RemoteWrite,
            received,
        ))
        .map_err(|error| Refusal::of_copy(error, |it| self.refuse_write(burst, it, host)))?;
        self.responder.incoming = match burst.last {
            true => Incoming::Nothing,
            false => Incoming::Write {
                target,
                received: received + length,
            },
        };
        if immediate.is_some() {
            let message = (Operation::RECV_RDMA_WITH_IMM, target.length);
            self.complete_receive(arrival, message, immediate.into(), burst.solicited, host);
        }
        Ok(())
    }

    /// The failure of a write with a bad key. With immediate data it also consumes a receive, to report the
    /// key.
    #[cold]
    fn refuse_write(&mut self, burst: &Burst, denied: Denied, host: &mut impl Host) -> Fatal {
        let reports = burst.consumes_a_receive()
            && burst.packets == 1
            && self.config.transport == Transport::Rc
            && self.has(Features::FLUSH_COMPLETIONS)
            && self.responder.receive.hold(host).is_ok();
        match reports {
            true => Fatal::access_with_receive(denied),
            false => Fatal::access(denied),
        }
    }

    #[inline(never)]
    fn execute_atomic(
        &mut self,
        psn: Psn,
        (address, key): (u64, u32),
        operation: Atomic,
        msn: u32,
        host: &mut impl Host,
    ) -> Result<(), Refusal> {
        self.check_depth()?;
        if !address.is_multiple_of(8) {
            return Err(Fatal::invalid("the atomic's address is not aligned to 8 bytes").into());
        }
        self.allow(Access::RemoteAtomic)?;
        let update = |bytes| {
            let value = self.operand_value(bytes);
            self.operand_bytes(match operation {
                Atomic::FetchAdd { add } => value.wrapping_add(add),
                Atomic::CompareSwap { compare, swap } if value == compare => swap,
                Atomic::CompareSwap { .. } => value,
            })
        };
        let target = Sge {
            address,
            key,
            length: 8,
        };
        let original = host.update(target, &update).map_err(|error| match error {
            UpdateError::Denied(denied) => Fatal::access(denied).into(),
            UpdateError::Contended => Refusal::Contended,
        })?;
        self.remember_atomic(psn, self.operand_value(original), msn);
        Ok(())
    }

    /// Checks the queue pair's own access flags, where the driver has accepted that extension. A breach
    /// is an invalid request, as in `check_op_valid` of Linux's rxe.
    #[inline]
    pub(super) fn allow(&self, access: Access) -> Result<(), Fatal> {
        let is_forbidden = self.has(Features::QP_ACCESS_FLAGS)
            && self.responder.access & access.rights().bits() == 0;
        if is_forbidden {
            Err(Fatal::FORBIDDEN)
        } else {
            Ok(())
        }
    }
}
