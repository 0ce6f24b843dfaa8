//! A queue pair: its state, and the calls that drive it.

use ehca_mmio::completion::Status;
use ehca_mmio::control::QpState;
use ehca_mmio::event::EventCode;
use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::{QpKind, SignalType};
use ehca_mmio::qpedmm::HipzQpedmm;
use ehca_mmio::query::ErrorCause;

use crate::path::Path;
use crate::requester::Requester;
use crate::responder::{Arrival, Responder};
use crate::{Batch, Body, Burst, Discard, Header, Host, Limit, Nanos, Request, Service, Transport};

/// Flush completions written in one call, so that a long queue cannot hold up the others.
pub(crate) const FLUSH_BATCH: usize = 64;

/// What is fixed when a queue pair is allocated.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The queue pair's number.
    pub number: u32,
    /// Its transport.
    pub transport: Transport,
    /// Where its receives come from.
    pub kind: QpKind,
    /// Whether it may register fast regions, whose requests name DMA addresses.
    pub is_privileged: bool,
    /// Which sends get a completion.
    pub signalling: SignalType,
    /// The scatter count that gives the size of a send entry.
    pub send_sges: usize,
    /// The same for a receive entry.
    pub receive_sges: usize,
    /// The extensions that the driver accepted.
    pub features: Features,
    /// The most reads and atomics that a driver may allow at once. It is at most 16.
    pub max_reads: u32,
    /// The most requests that have started and not completed.
    pub send_window: usize,
}

/// What [`QueuePair::transmit`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Nothing: it had no work.
    Idle,
    /// Work that sends nothing.
    NoPacket,
    /// It flushed a batch of entries.
    Flushed,
    /// It filled the batch.
    Batch,
}

/// What [`QueuePair::receive`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    /// How many bursts it has dealt with: at least one.
    pub bursts: usize,
    /// How many packets those are.
    pub packets: u32,
    /// Why the last of them had no effect, or not all of it.
    pub discard: Option<Discard>,
}

/// The transport state of one queue pair.
#[derive(Clone, Debug)]
pub struct QueuePair {
    pub(crate) config: Config,
    /// The port whose QP1 or QP0 this is.
    pub(crate) alias_port: Option<u8>,
    pub(crate) is_qp0: bool,
    pub(crate) state: QpState,
    pub(crate) enabled: bool,
    pub(crate) cause: ErrorCause,
    pub(crate) primary: Path,
    pub(crate) destination_qp: u32,
    pub(crate) qkey: u32,
    /// The path MTU in bytes; 0 until it is set.
    pub(crate) mtu: u32,
    /// Whose turn it is when both sides have packets.
    pub(crate) requester_next: bool,
    pub(crate) requester: Requester,
    pub(crate) responder: Responder,
    /// The only copy of the GRHs, the alternate path and the read slots.
    pub(crate) registers: HipzQpedmm,
}

impl QueuePair {
    /// A queue pair in RESET.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            alias_port: None,
            is_qp0: false,
            state: QpState::RESET,
            enabled: false,
            cause: ErrorCause::NONE,
            primary: Path::default(),
            destination_qp: 0,
            qkey: 0,
            mtu: 0,
            requester_next: false,
            requester: Requester::new(config.send_sges),
            responder: Responder::new(config.receive_sges),
            registers: HipzQpedmm::default(),
        }
    }

    /// What it was allocated with.
    #[inline]
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Its state.
    #[inline]
    pub fn state(&self) -> QpState {
        self.state
    }

    /// Why it is in the error state.
    pub fn cause(&self) -> ErrorCause {
        self.cause
    }

    /// The port that it sends on.
    #[inline]
    pub fn port(&self) -> u8 {
        self.primary.port
    }

    /// The port whose QP1 or QP0 this is.
    pub fn alias_port(&self) -> Option<u8> {
        self.alias_port
    }

    /// Makes this the QP1 of `port`.
    pub fn set_alias_port(&mut self, port: u8) {
        self.alias_port = Some(port);
        if self.state != QpState::RESET {
            self.primary.port = port;
        }
    }

    /// Whether it is the QP0 of its port.
    pub fn is_qp0(&self) -> bool {
        self.is_qp0
    }

    /// Makes this the QP0 of `port`.
    pub fn make_qp0(&mut self, port: u8) {
        self.set_alias_port(port);
        self.is_qp0 = true;
    }

    /// Stops all sending and receiving.
    pub fn disable(&mut self) {
        self.enabled = false;
    }

    #[inline]
    pub(crate) fn has(&self, feature: Features) -> bool {
        self.config.features.contains(feature)
    }

    /// Whether [`Self::transmit`] has anything to do.
    #[inline]
    pub fn has_work(&self) -> bool {
        if self.state == QpState::ERR {
            return self.has(Features::FLUSH_COMPLETIONS)
                && (self.outstanding_sends() > 0 || self.responder.must_flush);
        }
        self.enabled && (self.has_response() || self.has_request())
    }

    /// Does one piece of work, which may be to fill `batch`.
    ///
    /// The caller delivers the batch. Then it calls [`Self::unreadable`] if a payload could not be read,
    /// and otherwise [`Self::sent`], which on RC has nothing to do.
    pub fn transmit(
        &mut self,
        batch: &mut Batch,
        mut limit: Limit,
        host: &mut impl Host,
    ) -> Progress {
        if self.state == QpState::ERR {
            return self.flush(host);
        }
        let request = match (self.enabled, self.has_request(), self.has_response()) {
            (false, ..) | (_, false, false) => return Progress::Idle,
            (_, true, true) => {
                // The two sides alternate, so that neither holds the other up.
                limit.bursts = 1;
                self.requester_next
            }
            (_, request, _) => request,
        };
        self.requester_next = !request;
        batch.restart(self.port());
        if !request {
            self.transmit_response(batch, host);
        } else if self.state == QpState::SQE {
            self.flush_sends(host);
            return Progress::Flushed;
        } else {
            self.transmit_requests(batch, limit, host);
        }
        match batch.bursts.is_empty() {
            true => Progress::NoPacket,
            false => Progress::Batch,
        }
    }

    #[cold]
    fn flush(&mut self, host: &mut impl Host) -> Progress {
        if !self.has_work() {
            return Progress::Idle;
        }
        self.flush_sends(host);
        self.flush_receives(host);
        Progress::Flushed
    }

    /// Finishes the batch from [`Self::transmit`], once it has been delivered or lost.
    pub fn sent(&mut self, host: &mut impl Host) {
        if self.state != QpState::ERR {
            self.requests_sent(host);
        }
    }

    /// Finishes a batch that got no further than burst `index`, whose payload could not be read.
    pub fn unreadable(&mut self, batch: &Batch, index: usize, host: &mut impl Host) {
        let burst = &batch.bursts[index];
        match burst.body {
            Body::Request(_) | Body::Response(_) if self.state == QpState::ERR => {}
            Body::Request(_) => self.request_unreadable(batch, index, host),
            Body::Response(_) => self.response_unreadable(burst.psn, host),
        }
    }

    /// Takes the bursts of a batch that has reached `port`, in order. There is at least one.
    ///
    /// It stops after a burst that it discards, or that the adapter may have to act on. The caller then
    /// calls again with the rest.
    pub fn receive<'a, H: Host>(
        &mut self,
        (header, bursts): (&'a Header, &[Burst]),
        source: H::Source<'a>,
        port: u8,
        host: &mut H,
    ) -> Received {
        let pkey_index = match self.admit(header, port, host) {
            Ok(index) => index,
            Err(discard) => {
                let discard = Some(discard);
                return Received {
                    bursts: 1,
                    packets: bursts[0].packets,
                    discard,
                };
            }
        };
        let arrival = Arrival::new(header, source, self.destination_qp, pkey_index);
        let (is_datagram, mut done) = (self.config.transport == Transport::Ud, 0);
        let mut packets = 0;
        loop {
            let (burst, alone) = (&bursts[done], |outcome: Result<(), Discard>| Received {
                bursts: 1,
                packets: bursts[done].packets,
                discard: outcome.err(),
            });
            let received = if is_datagram {
                alone(self.receive_datagram(&arrival, burst, host))
            } else if burst.packets > 1 {
                alone(self.receive_burst(&arrival, burst, host))
            } else if matches!(burst.body, Body::Request(Request::Send { .. }))
                && let Some(received) = self.try_small_sends(&arrival, &bursts[done..], host)
            {
                received
            } else {
                alone(self.receive_packet(&arrival, burst, host))
            };
            (done, packets) = (done + received.bursts, packets + received.packets);
            if done == bursts.len()
                || received.discard.is_some()
                || host.has_failed()
                || self.state == QpState::ERR
            {
                return Received {
                    bursts: done,
                    packets,
                    ..received
                };
            }
        }
    }

    /// Checks that packets are for this queue pair, and gives the index of the P_Key that they match.
    #[inline]
    fn admit(&mut self, header: &Header, port: u8, host: &mut impl Host) -> Result<u16, Discard> {
        if !self.enabled || matches!(self.state, QpState::RESET | QpState::INIT | QpState::ERR) {
            return Err(Discard::Other("the queue pair is not ready to receive"));
        }
        if header.service.transport() != self.config.transport || self.config.kind == QpKind::SRQ {
            return Err(Discard::Other("the queue pair has another transport"));
        }
        match header.service {
            Service::Ud { qkey, .. } => self.admit_datagrams(header, qkey, port, host),
            Service::Rc | Service::Uc => {
                self.admit_from_peer(header, port, host)?;
                Ok(self.primary.pkey_index)
            }
        }
    }

    /// Takes several packets in one copy. Anything unusual is left to the rules for single packets, so a
    /// burst has none of its own.
    #[inline(never)]
    fn receive_burst<H: Host>(
        &mut self,
        arrival: &Arrival<H>,
        burst: &Burst,
        host: &mut H,
    ) -> Result<(), Discard> {
        let taken_whole = burst.mtu == self.mtu
            && match &burst.body {
                Body::Request(request) => self.try_request_burst(arrival, (burst, request), host),
                Body::Response(_) => self.try_response_burst(burst, arrival.source, host),
            };
        let mut outcome = Ok(());
        if !taken_whole {
            for packet in burst.singles() {
                if self.state != QpState::ERR {
                    outcome = outcome.and(self.receive_packet(arrival, &packet, host));
                }
            }
        }
        outcome
    }

    #[inline]
    fn receive_packet<H: Host>(
        &mut self,
        arrival: &Arrival<H>,
        packet: &Burst,
        host: &mut H,
    ) -> Result<(), Discard> {
        match &packet.body {
            Body::Request(request) => self.receive_request(arrival, (packet, request), host),
            Body::Response(response) => {
                self.receive_response(packet, response, arrival.source, host)
            }
        }
    }

    /// When [`Self::expire`] is due.
    #[inline]
    pub fn deadline(&self) -> Option<Nanos> {
        self.requester.timer.deadline().filter(|_| self.enabled)
    }

    /// Moves to the error state for a reason that no completion has reported.
    pub fn fail(&mut self, cause: ErrorCause, host: &mut impl Host) {
        if !matches!(self.state, QpState::RESET | QpState::ERR) {
            self.enter_error(cause, Status::RECEIVE_FLUSHED, host);
        }
    }

    /// Enters the error state. A receive in progress completes with `receive_status`.
    pub(crate) fn enter_error(
        &mut self,
        cause: ErrorCause,
        receive_status: Status,
        host: &mut impl Host,
    ) {
        (self.state, self.cause) = (QpState::ERR, cause);
        self.requester.stop();
        self.stop_responding();
        let shares_receives = self.config.kind == QpKind::SRQ_BASE;
        let flushes = self.has(Features::FLUSH_COMPLETIONS);
        let unreported = !matches!(cause, ErrorCause::NONE | ErrorCause::WORK_REQUEST);
        let at_fault = receive_status != Status::RECEIVE_FLUSHED;
        let completed = (at_fault || unreported || flushes || shares_receives)
            && self.abort_receive(receive_status, host);
        if flushes {
            self.responder.must_flush = !shares_receives;
        } else if unreported && !completed {
            // IBM's driver starts its own flushing only when it polls an error completion.
            if shares_receives || !self.flush_one_receive(host) {
                self.flush_one_send(host);
            }
        }
        if unreported {
            host.raise(EventCode::QP_ERROR);
        } else if shares_receives {
            host.raise(EventCode::LAST_WQE_REACHED);
        }
    }

    /// Why work that has been posted, or a request that has arrived, is not moving.
    pub fn stall(&self) -> Option<&'static str> {
        if self.held_read().is_some() {
            Some("hold_reads in qpedx_hcr keeps a read waiting")
        } else if self.outstanding_sends() == 0 {
            None
        } else if self.state == QpState::ERR {
            Some("it is in the error state: move it through RESET")
        } else if self.state == QpState::SQE {
            Some("a send failed: move it back to RTS")
        } else if !matches!(self.state, QpState::RTS | QpState::SQD) {
            Some("sends wait until it reaches RTS")
        } else if !self.enabled {
            Some("it is not enabled: set qp_enable with H_MODIFY_QP")
        } else {
            self.requester_stall()
        }
    }

    /// The 8 bytes that hold an atomic operand in this adapter's memory.
    pub(crate) fn operand_bytes(&self, value: u64) -> [u8; 8] {
        if self.has(Features::LITTLE_ENDIAN_ATOMICS) {
            value.to_le_bytes()
        } else {
            value.to_be_bytes()
        }
    }

    /// The inverse of [`Self::operand_bytes`].
    pub(crate) fn operand_value(&self, bytes: [u8; 8]) -> u64 {
        u64::from_be_bytes(self.operand_bytes(u64::from_be_bytes(bytes)))
    }
}
