//! From send entries to a batch of packets.
//!
//! An entry that must wait, sends nothing or fails ends the batch before it, with no other effect. It
//! is dealt with when it comes first in a later call. So a long batch does just what several short
//! ones would.

use ehca_mmio::completion::Status;
use ehca_mmio::control::QpState;
use ehca_mmio::extension::Features;
use ehca_mmio::qpedmm::qpedx_phh;
use ehca_mmio::query::ErrorCause;
use ehca_mmio::work::{LNH_GRH, LNH_WIRE_GRH, WorkFlags, av_grh};

use super::{Started, Timer};
use crate::path::gid;
use crate::work::{SendEntry, Work, fetches};
use crate::{
    Access, Batch, Body, Burst, Grh, Header, Host, Limit, Payload, Psn, QueuePair, Request,
    Service, Transport,
};

impl QueuePair {
    #[inline]
    pub(crate) fn has_request(&self) -> bool {
        if self.state == QpState::SQE {
            return self.has(Features::FLUSH_COMPLETIONS) && self.outstanding_sends() > 0;
        }
        let requester = &self.requester;
        if matches!(requester.timer, Timer::Rnr(_)) || requester.is_held_back() {
            return false;
        }
        match requester.window.get(requester.cursor) {
            Some(started) => started.status == Status::SUCCESS,
            None => self.startable() > 0,
        }
    }

    /// How many more entries may enter the window.
    #[inline]
    fn startable(&self) -> usize {
        let requester = &self.requester;
        if self.state != QpState::RTS || requester.blocked {
            return 0;
        }
        let outstanding = self.outstanding_sends() as usize;
        outstanding.min(self.config.send_window) - requester.window.len()
    }

    /// Fills an empty batch with requests, when [`Self::has_request`] holds.
    pub(crate) fn transmit_requests(
        &mut self,
        batch: &mut Batch,
        mut limit: Limit,
        host: &mut impl Host,
    ) {
        batch.earlier_high_psn = self.requester.high_psn;
        let is_connected = self.config.transport != Transport::Ud;
        if is_connected {
            batch.header = self.header_to_peer(host);
            limit.bursts = limit.bursts.min(host.batch_limit(&batch.header));
        }
        let mut packets = 0;
        while packets <= limit.packets && batch.bursts.len() < limit.bursts.max(1) {
            if self.requester.flow.is_some() {
                match self.requester.room() {
                    0 => break,
                    room => limit.packets = limit.packets.min(packets + room - 1),
                }
            }
            let added = if self.requester.cursor < self.requester.window.len() {
                self.resume_request(batch, host)
            } else {
                let room = (limit.bursts.max(1) - batch.bursts.len())
                    .min(((limit.packets - packets) as usize).saturating_add(1));
                match self.startable().min(room) {
                    0 => None,
                    most if is_connected
                        && let small @ 1.. = self.start_small_requests(most, batch, host) =>
                    {
                        Some(small as u32)
                    }
                    _ => self.start_request(batch, host),
                }
            };
            let Some(added) = added else {
                break;
            };
            if !is_connected && packets == 0 {
                limit.bursts = limit.bursts.min(host.batch_limit(&batch.header));
            }
            packets += added;
        }
        if packets > 0 {
            let requester = &mut self.requester;
            requester.raise_high_psn(requester.next_psn);
            if let Some(flow) = &mut requester.flow {
                flow.sent(requester.next_psn.since(requester.unacked));
            }
            if self.config.transport == Transport::Rc && self.requester.timer == Timer::Off {
                self.restart_ack_timer(host);
            }
        }
    }

    /// Puts the next entry in the window and its first burst in the batch. Gives the packets added.
    #[inline(never)]
    fn start_request(&mut self, batch: &mut Batch, host: &mut impl Host) -> Option<u32> {
        let is_first = batch.bursts.is_empty();
        let requester = &mut self.requester;
        let number = requester.completed + requester.window.len() as u64;
        let entry = match requester.copy.read(number, &self.config, host) {
            Ok(entry) => entry,
            Err(error) => {
                if is_first {
                    host.report(error);
                    self.fail(ErrorCause::DMA, host);
                }
                return None;
            }
        };
        let is_fetch = fetches(entry.operation);
        let request = match entry.work {
            Work::Request(request) if !entry.is_purged && (!is_fetch || requester.depth > 0) => {
                request
            }
            Work::Request(_) | Work::Bind | Work::Key | Work::Malformed(_) => {
                if is_first {
                    self.finish_locally(entry, host);
                }
                return None;
            }
        };
        let is_datagram = self.config.transport == Transport::Ud;
        let packets = match is_datagram || entry.length <= self.mtu {
            true => 1,
            false => entry.length.div_ceil(self.mtu),
        };
        let must_wait = (requester.fetching > 0 && entry.flags.contains(WorkFlags::FENCE))
            || (is_fetch && (requester.fetching >= requester.depth || requester.has_all_fetches()))
            || (requester.window.first()).is_some_and(|front| {
                requester.next_psn.since(front.first_psn) + packets > Psn::WINDOW
            });
        if must_wait {
            requester.blocked = is_first;
            return None;
        }
        if is_datagram {
            let header = self.datagram_header(host);
            if !is_first && header != batch.header {
                return None;
            }
            batch.header = header;
        }
        let started = self.describe(&entry, packets);
        let added = self.add_burst(&started, (&entry, request), 0, batch, host);
        if added.is_err() && !is_first {
            return None;
        }
        host.started(started.id, started.operation, started.length);
        self.requester.fetching += u8::from(is_fetch);
        self.requester.window.push(started);
        added.map_err(|error| self.deny_at_cursor(error, host)).ok()
    }

    /// Adds the next burst of a request that is long, or that is being sent again.
    #[inline(never)]
    fn resume_request(&mut self, batch: &mut Batch, host: &mut impl Host) -> Option<u32> {
        let (is_first, index) = (batch.bursts.is_empty(), self.requester.cursor);
        let started = self.requester.window[index];
        if started.status != Status::SUCCESS {
            return None;
        }
        if started.packets == 0 {
            // A key is changed only once.
            self.requester.cursor += usize::from(is_first);
            return None;
        }
        let (entry, request) = match self.read_started(index, host) {
            Ok(read) => read,
            Err(lost) => {
                if is_first {
                    let status = lost.report(host);
                    self.fail_at_cursor(status, host);
                }
                return None;
            }
        };
        let done = self.requester.next_psn.since(started.first_psn);
        let added = self.add_burst(&started, (&entry, request), done, batch, host);
        if added.is_err() && !is_first {
            return None;
        }
        added.map_err(|error| self.deny_at_cursor(error, host)).ok()
    }

    /// Adds the burst of a request that follows its first `done` packets, and moves on past it.
    #[inline]
    fn add_burst<H: Host>(
        &mut self,
        started: &Started,
        (entry, request): (&SendEntry, Request),
        done: u32,
        batch: &mut Batch,
        host: &H,
    ) -> Result<u32, H::Error> {
        let mut burst = Burst::only(started.first_psn, Body::Request(request));
        burst.ack_request = self.config.transport == Transport::Rc;
        // How many of the request's packets have been sent or asked for, with this burst.
        let mut end = started.packets;
        match request {
            Request::Send { .. } | Request::Write { .. } => {
                (burst.packets, burst.mtu) = (started.packets, self.mtu);
                burst.payload.length = started.length;
                burst.solicited =
                    entry.flags.contains(WorkFlags::SOLICITED) && burst.consumes_a_receive();
                end = end.min(done + self.requester.burst_limit());
                if end - done < started.packets {
                    burst = burst.part(done, end - done);
                    burst.ack_request |= self.requester.flow.is_some();
                }
                let Payload { start, length, .. } = burst.payload;
                burst.payload = match entry.inline {
                    Some(address) => Payload::run(address + start, length),
                    None => {
                        let list = self.requester.copy.list.as_slice();
                        host.gather(list, Access::Send, start as u32, length, &mut batch.spans)?
                    }
                };
            }
            // A read that is sent again asks only for what has not come.
            Request::Read { mut source } => {
                let offset = done * self.mtu;
                source.address = source.address.wrapping_add(offset.into());
                end = self.requester.read_end(done, end);
                source.length = source.length.min(end * self.mtu) - offset;
                (burst.psn, burst.body) =
                    (burst.psn + done, Body::Request(Request::Read { source }));
            }
            Request::Atomic { .. } => {}
        }
        let requester = &mut self.requester;
        requester.next_psn = started.first_psn + end;
        requester.cursor += usize::from(end == started.packets);
        if let Some(flow) = &mut requester.flow
            && fetches(started.operation)
        {
            flow.fetch(requester.next_psn);
        }
        batch.push(burst);
        Ok(burst.packets)
    }

    #[cold]
    fn deny_at_cursor<H: Host>(&mut self, error: H::Error, host: &mut H) {
        host.report(error);
        self.fail_at_cursor(Status::LOCAL_PROTECTION, host);
    }

    #[cold]
    fn fail_at_cursor(&mut self, status: Status, host: &mut impl Host) {
        self.requester.window[self.requester.cursor].status = status;
        self.retire(host);
    }

    /// Changes a key while earlier requests are outstanding, and says whether it could. A change that
    /// fails has no effect, so it is tried again, and reported, once it is the oldest.
    fn change_key_early(&mut self, entry: SendEntry, host: &mut impl Host) -> bool {
        let is_changed = matches!(entry.work, Work::Key)
            && !entry.is_purged
            && !entry.flags.contains(WorkFlags::FENCE)
            && host.change_key(self.requester.copy.key_request()).is_ok();
        if is_changed {
            let started = self.describe(&entry, 0);
            host.started(started.id, started.operation, started.length);
            self.requester.window.push(started);
            self.requester.cursor += 1;
        }
        is_changed
    }

    /// Completes an entry that sends nothing, or has it wait until it is the oldest.
    #[cold]
    fn finish_locally(&mut self, entry: SendEntry, host: &mut impl Host) {
        if !self.requester.window.is_empty() {
            self.requester.blocked = !self.change_key_early(entry, host);
            return;
        }
        let started = self.describe(&entry, 0);
        host.started(started.id, started.operation, started.length);
        if entry.is_purged {
            return self.complete_send(&started, Status::PURGED, host);
        }
        let (status, rule) = match entry.work {
            Work::Bind => {
                return match host.bind(self.requester.copy.bind()) {
                    Ok(()) => self.complete_send(&started, Status::SUCCESS, host),
                    Err(_) => self.fail_send(started, Status::BIND_ERROR, host),
                };
            }
            Work::Key => {
                return match host.change_key(self.requester.copy.key_request()) {
                    Ok(()) => self.complete_send(&started, Status::SUCCESS, host),
                    Err(error) => {
                        host.report(error);
                        self.fail_send(started, Status::BIND_ERROR, host)
                    }
                };
            }
            Work::Malformed(malformed) => malformed.describe(),
            Work::Request(_) => (
                Status::LOCAL_OPERATION,
                "a read or atomic needs rdma_atomic_outst_dest_qp of at least 1",
            ),
        };
        host.malformed(rule);
        self.fail_send(started, status, host);
    }

    /// The header of a datagram to where the last entry's address vector points.
    #[inline]
    fn datagram_header(&self, host: &impl Host) -> Header {
        let (header, vector) = (
            self.requester.copy.header(),
            self.requester.copy.address_vector(),
        );
        let (source_qp, pkey_index) = match self.alias_port {
            Some(_) => ((!self.is_qp0).into(), header.pkeyi.get()),
            None => (self.config.number, self.primary.pkey_index),
        };
        let (slid, pkey) = Self::source(self.primary.port, pkey_index, host);
        let (word, qkey) = (vector.grh_word_0.get(), header.local_ee_context_qkey.get());
        // Only a queue pair that has a controlled Q_Key may send one.
        let qkey = if qkey >> 31 == 0 { qkey } else { self.qkey };
        let class_and_label =
            || match vector.lnh & LNH_WIRE_GRH != 0 && self.has(Features::WIDE_FLOW_LABELS) {
                true => (
                    qpedx_phh::TRAFFIC_CLASS.get(word),
                    qpedx_phh::FLOW_LABEL.get(word),
                ),
                false => (
                    av_grh::TRAFFIC_CLASS.get(word),
                    av_grh::FLOW_LABEL.get(word),
                ),
            };
        Header {
            slid,
            dlid: self.usable_lid(vector.dlid.get()),
            service_level: vector.sl & 0xf,
            grh: (vector.lnh & LNH_GRH != 0)
                .then(class_and_label)
                .map(|(class, label)| Grh {
                    traffic_class: class as u8,
                    flow_label: label as u32,
                    hop_limit: av_grh::HOP_LIMIT.get(word) as u8,
                    source_gid: gid(vector.grh_word_1, vector.grh_word_2),
                    destination_gid: gid(vector.grh_word_3, vector.grh_word_4),
                }),
            service: Service::Ud { qkey, source_qp },
            migrated: true,
            pkey,
            destination_qp: header.destination_qp_number.get() >> 8,
        }
    }

    /// UC and UD requests are complete once they have left.
    pub(crate) fn requests_sent(&mut self, host: &mut impl Host) {
        if self.config.transport != Transport::Rc {
            self.requester.unacked = self.requester.next_psn;
            self.retire(host);
        }
    }

    /// Fails the request of a burst whose payload could not be read, and takes back those after it.
    pub(crate) fn request_unreadable(&mut self, batch: &Batch, index: usize, host: &mut impl Host) {
        let (requester, psn) = (&mut self.requester, batch.bursts[index].psn);
        if let Some(unsent) = batch.bursts.get(index + 1) {
            requester.high_psn = batch.earlier_high_psn;
            requester.raise_high_psn(unsent.psn);
            let high_psn = requester.high_psn;
            (requester.window).retain(|it| it.packets == 0 || it.first_psn.is_before(high_psn));
            requester.recount_fetches();
        }
        if let Some(started) = (requester.window.iter_mut()).find(|started| started.covers(psn)) {
            started.status = Status::LOCAL_PROTECTION;
            // Later requests must not overtake it.
            requester.seek(psn);
        }
        if self.config.transport != Transport::Rc {
            requester.unacked = psn;
        }
        self.retire(host);
    }
}
