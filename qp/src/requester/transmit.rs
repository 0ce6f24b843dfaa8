//! From send entries to packets.

use ehca_mmio::completion::Status;
use ehca_mmio::control::QpState;
use ehca_mmio::extension::Features;
use ehca_mmio::query::ErrorCause;
use ehca_mmio::work::{LNH_GRH, Operation, WorkFlags, WqeFlags, av_grh};

use super::{Started, Timer};
use crate::path::gid;
use crate::work::fetches;
use crate::{Denied, Grh, Host, Kind, MAX_BURST, Packet, Psn, QueuePair, Transport};

impl QueuePair {
    #[inline(always)]
    pub(crate) fn has_request(&self) -> bool {
        let requester = &self.requester;
        if self.state == QpState::SQE {
            return self.has(Features::FLUSH_COMPLETIONS) && self.outstanding_sends() > 0;
        }
        if matches!(requester.timer, Timer::Rnr(_)) {
            return false;
        }
        match requester.window.get(requester.cursor) {
            Some(started) => started.status == Status::SUCCESS,
            None => {
                self.state == QpState::RTS
                    && !requester.blocked
                    && requester.window.len() < self.config.send_window
                    && self.outstanding_sends() > requester.window.len() as u64
            }
        }
    }

    #[inline(always)]
    pub(crate) fn next_request(
        &mut self,
        transport: Transport,
        packet: &mut Packet,
        host: &mut impl Host,
    ) -> Option<()> {
        let cursor = self.requester.cursor;
        let started = match self.requester.window.get(cursor) {
            None => self.start_request(transport, host)?,
            Some(&started) => match self.load_started(cursor, host) {
                Ok(()) => started,
                Err(status) => return self.fail_at_cursor(status, host),
            },
        };
        if let Err(status) = self.build_request(transport, &started, packet, host) {
            return self.fail_at_cursor(status, host);
        }
        let requester = &mut self.requester;
        requester.next_psn = packet.psn + packet.count();
        if packet.last {
            requester.next_psn = started.end_psn();
            requester.cursor += 1;
        }
        if requester.next_psn.since(requester.unacked) > requester.high_psn.since(requester.unacked)
        {
            requester.high_psn = requester.next_psn;
        }
        if transport == Transport::Rc && requester.timer == Timer::Off {
            self.restart_ack_timer(host);
        }
        Some(())
    }

    #[cold]
    fn fail_at_cursor(&mut self, status: Status, host: &mut impl Host) -> Option<()> {
        self.requester.window[self.requester.cursor].status = status;
        self.retire(host);
        None
    }

    /// Puts the next entry in the window, unless it must wait or needs no packet.
    #[inline(always)]
    fn start_request(&mut self, transport: Transport, host: &mut impl Host) -> Option<Started> {
        let requester = &mut self.requester;
        let entry = requester.completed + requester.window.len() as u64;
        if requester.request.load(entry, transport, host).is_err() {
            self.fail(ErrorCause::DMA, host);
            return None;
        }
        let request = &requester.request;
        let operation = request.operation();
        let purged = request.header().wqef & WqeFlags::PURGE.bits() != 0;
        let is_local = purged
            || request.malformed.is_some()
            || operation == Operation::BIND_MW
            || (fetches(operation) && requester.depth == 0);
        let packets = if transport == Transport::Ud || request.length <= self.mtu {
            1
        } else {
            request.length.div_ceil(self.mtu)
        };
        requester.blocked = requester.window.front().is_some_and(|front| {
            is_local
                || (request.flags().contains(WorkFlags::FENCE) && requester.fetching > 0)
                || (fetches(operation) && requester.fetching >= requester.depth)
                || requester.next_psn.since(front.first_psn) + packets > Psn::WINDOW
        });
        if requester.blocked {
            return None;
        }
        host.started(
            request.header().work_request_id.get(),
            operation,
            request.length,
        );
        if is_local {
            self.finish_locally(purged, host);
            return None;
        }
        let started = requester.describe(self.config.signalling, packets);
        requester.fetching += u8::from(fetches(operation));
        requester.window.push_back(started);
        Some(started)
    }

    /// Completes the loaded request, which is the oldest and sends nothing.
    #[inline(never)]
    fn finish_locally(&mut self, purged: bool, host: &mut impl Host) {
        let started = self.requester.describe(self.config.signalling, 0);
        let request = &self.requester.request;
        if purged {
            self.complete_send(&started, Status::PURGED, host);
        } else if let Some((status, rule)) = request.malformed {
            host.malformed(rule);
            self.fail_send(started, status, host);
        } else if started.operation != Operation::BIND_MW {
            host.malformed("a read or atomic needs rdma_atomic_outst_dest_qp of at least 1");
            self.fail_send(started, Status::LOCAL_OPERATION, host);
        } else if host.bind(request.bind()).is_ok() {
            self.complete_send(&started, Status::SUCCESS, host);
        } else {
            self.fail_send(started, Status::BIND_ERROR, host);
        }
    }

    /// Loads the entry at `index` of the window, which must still be the request that was started.
    #[inline(never)]
    pub(super) fn load_started(
        &mut self,
        index: usize,
        host: &mut impl Host,
    ) -> Result<(), Status> {
        let requester = &mut self.requester;
        let (started, request) = (&requester.window[index], &mut requester.request);
        let loaded = request.load(
            requester.completed + index as u64,
            self.config.transport,
            host,
        );
        loaded.map_err(|Denied| Status::LOCAL_PROTECTION)?;
        if request.malformed.is_some()
            || (request.operation(), request.length) != (started.operation, started.length)
        {
            host.malformed("a send entry must not change until it completes");
            return Err(Status::LOCAL_OPERATION);
        }
        Ok(())
    }

    /// Makes the packet or burst of the loaded request that starts at `next_psn`.
    #[inline(always)]
    fn build_request(
        &self,
        transport: Transport,
        started: &Started,
        packet: &mut Packet,
        host: &mut impl Host,
    ) -> Result<(), Status> {
        let requester = &self.requester;
        let (request, remote) = (&requester.request, requester.request.remote());
        let done = requester.next_psn.since(started.first_psn);
        let offset = done * self.mtu;
        match transport {
            Transport::Ud => *packet = self.datagram(host),
            _ => {
                *packet = Packet {
                    transport,
                    ..self.packet_to_peer(host)
                }
            }
        }
        packet.psn = requester.next_psn;
        packet.kind = match started.operation {
            Operation::SEND => Kind::Send,
            Operation::RDMA_WRITE => Kind::Write,
            Operation::RDMA_READ => Kind::ReadRequest,
            Operation::COMP_SWAP => Kind::CompareSwap,
            _ => Kind::FetchAdd,
        };
        if !fetches(started.operation) {
            let count = (started.packets - done).min(MAX_BURST);
            (packet.first, packet.last) = (done == 0, done + count == started.packets);
            packet.length = if packet.last {
                started.length - offset
            } else {
                count * self.mtu
            };
            packet.burst_mtu = if count > 1 { self.mtu } else { 0 };
            host.lend(request.source(transport), offset, packet.length)
                .map_err(|Denied| Status::LOCAL_PROTECTION)?;
            if packet.last {
                let flags = request.flags();
                packet.immediate = flags
                    .contains(WorkFlags::IMMEDIATE)
                    .then(|| request.header().immediate_data.get());
                packet.solicited = flags.contains(WorkFlags::SOLICITED)
                    && (packet.kind == Kind::Send || packet.immediate.is_some());
            }
        }
        packet.ack_request = packet.last && transport == Transport::Rc;
        if packet.first && packet.kind != Kind::Send {
            packet.address = remote
                .remote_virtual_address
                .get()
                .wrapping_add(offset.into());
            packet.rkey = remote.rkey.get();
            match packet.kind {
                Kind::FetchAdd => packet.operand = remote.atomic_1st_op_dma_len.get(),
                Kind::CompareSwap => {
                    packet.compare = remote.atomic_1st_op_dma_len.get();
                    packet.operand = remote.atomic_2nd_op.get();
                }
                _ => packet.dma_length = started.length - offset,
            }
        }
        Ok(())
    }

    /// A packet to where the loaded request's address vector points.
    fn datagram(&self, host: &impl Host) -> Packet {
        let request = &self.requester.request;
        let (header, vector) = (request.header(), request.address_vector());
        let (source_qp, pkey_index) = match self.alias_port {
            Some(_) => (1, header.pkeyi.get()),
            None => (self.config.number, self.primary.pkey_index),
        };
        let (slid, pkey) = Self::source(self.primary.port, pkey_index, host);
        let (word, qkey) = (vector.grh_word_0.get(), header.local_ee_context_qkey.get());
        Packet {
            slid,
            dlid: vector.dlid.get(),
            service_level: vector.sl & 0xf,
            grh: (vector.lnh & LNH_GRH != 0).then(|| Grh {
                traffic_class: av_grh::TRAFFIC_CLASS.get(word) as u8,
                flow_label: av_grh::FLOW_LABEL.get(word) as u32,
                hop_limit: av_grh::HOP_LIMIT.get(word) as u8,
                source_gid: gid(vector.grh_word_1, vector.grh_word_2),
                destination_gid: gid(vector.grh_word_3, vector.grh_word_4),
            }),
            transport: Transport::Ud,
            migrated: true,
            pkey,
            destination_qp: header.destination_qp_number.get() >> 8,
            // Only a queue pair that has a controlled Q_Key may send one.
            qkey: if qkey >> 31 == 0 { qkey } else { self.qkey },
            source_qp,
            ..Packet::default()
        }
    }

    pub(crate) fn request_sent(&mut self, packet: &Packet, readable: bool, host: &mut impl Host) {
        let requester = &mut self.requester;
        if !readable {
            if let Some(started) = requester
                .window
                .iter_mut()
                .find(|started| started.covers(packet.psn))
            {
                started.status = Status::LOCAL_PROTECTION;
                // Later requests must not overtake it.
                requester.seek(packet.psn);
            }
        } else if self.config.transport != Transport::Rc {
            requester.unacked = requester.next_psn;
        }
        self.retire(host);
    }
}
