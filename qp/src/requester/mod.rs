//! The requester: the send queue, from posting to completion.
//!
//! `transmit` turns requests into packets, with `small` for the commonest, `responses` retires them, and `timer` retries.
//! `flow` paces a connection to another machine.

mod flow;
mod responses;
mod saved;
mod small;
mod timer;
mod transmit;

use ehca_mmio::completion::{Cqe, Status};
use ehca_mmio::control::QpState;
use ehca_mmio::event::EventCode;
use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::SignalType;
use ehca_mmio::query::ErrorCause;
use ehca_mmio::work::{Operation, WorkFlags};

use crate::queue_pair::FLUSH_BATCH;
use crate::work::{SendCopy, SendEntry, Work, changes_a_key, fetches};
use crate::{FailedRequest, Host, Psn, QueuePair, Request, Transport};
use flow::Flow;
use timer::Timer;

/// A request that has been given its PSNs.
#[derive(Clone, Copy, Debug)]
struct Started {
    id: u64,
    first_psn: Psn,
    /// 0 for a change of a key, which has been made and only waits to complete in order.
    packets: u32,
    length: u32,
    /// A local failure, which is reported when every earlier request has completed.
    status: Status,
    operation: Operation,
    signalled: bool,
}

impl Started {
    #[inline]
    fn covers(&self, psn: Psn) -> bool {
        psn.since(self.first_psn) < self.packets
    }
}

/// Why a request that has started cannot go on from its entry.
enum Lost<E> {
    Unreadable(E),
    Changed,
}

impl<E> Lost<E> {
    /// Tells the driver, and gives the status that the request fails with.
    #[cold]
    fn report(self, host: &mut impl Host<Error = E>) -> Status {
        match self {
            Self::Unreadable(error) => {
                host.report(error);
                Status::LOCAL_PROTECTION
            }
            Self::Changed => {
                host.malformed("a send entry must not change until it completes");
                Status::LOCAL_OPERATION
            }
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Requester {
    /// Entries posted since RESET.
    posted: u64,
    /// Entries completed since RESET: the number of the front of `window`.
    completed: u64,
    /// The requests that have started, oldest first. It grows with use, up to the send window.
    window: Vec<Started>,
    /// The index in `window` of the request that `next_psn` belongs to.
    cursor: usize,
    /// Reads and atomics in `window`.
    fetching: u8,
    /// The next entry may not start until an earlier one completes.
    blocked: bool,
    /// The oldest PSN not acknowledged.
    unacked: Psn,
    pub(crate) next_psn: Psn,
    /// One past the highest PSN sent.
    high_psn: Psn,
    /// Retries since the last progress.
    retries: u8,
    rnr_retries: u8,
    /// The packets from `unacked` have been sent again because of a response, so more responses that
    /// say the same are stale.
    resent: bool,
    /// SQD was entered, and its event is still owed.
    draining: bool,
    pub(crate) timer: Timer,
    /// The most reads and atomics outstanding.
    pub(crate) depth: u8,
    pub(crate) total_retries: u64,
    copy: SendCopy,
    /// Only a reliable connection to another machine has one.
    flow: Option<Box<Flow>>,
}

impl Requester {
    pub(crate) fn new(sges: usize) -> Self {
        Self {
            posted: 0,
            completed: 0,
            window: Vec::new(),
            cursor: 0,
            fetching: 0,
            blocked: false,
            unacked: Psn::default(),
            next_psn: Psn::default(),
            high_psn: Psn::default(),
            retries: 0,
            rnr_retries: 0,
            resent: false,
            draining: false,
            timer: Timer::Off,
            depth: 0,
            total_retries: 0,
            copy: SendCopy::new(sges),
            flow: None,
        }
    }

    pub(crate) fn start_at(&mut self, psn: Psn) {
        (self.unacked, self.next_psn, self.high_psn) = (psn, psn, psn);
    }

    /// Forgets what was in flight. The entries stay outstanding, to be flushed.
    pub(crate) fn stop(&mut self) {
        self.window.clear();
        self.copy.forget();
        (self.cursor, self.fetching, self.blocked, self.timer) = (0, 0, false, Timer::Off);
        self.start_at(self.high_psn);
    }

    /// How many requests at the front of the window have every packet acknowledged.
    #[inline]
    fn acknowledged(&self) -> usize {
        let is_awaited = |started: &Started| started.covers(self.unacked);
        match self.window.last() {
            // One ACK usually answers the whole batch, which then needs no search.
            Some(last) if last.first_psn + last.packets == self.unacked => self.window.len(),
            _ => (self.window.iter().position(is_awaited)).unwrap_or(self.window.len()),
        }
    }

    /// Follows the removal of requests from the window.
    #[inline]
    fn recount_fetches(&mut self) {
        if self.fetching > 0 {
            let fetching = self
                .window
                .iter()
                .filter(|started| fetches(started.operation));
            self.fetching = fetching.count() as u8;
        }
    }

    /// Notes that the packets before `end` have been sent.
    #[inline]
    fn raise_high_psn(&mut self, end: Psn) {
        if end.since(self.unacked) > self.high_psn.since(self.unacked) {
            self.high_psn = end;
        }
    }
}

impl QueuePair {
    /// The next entry, as it would stand in the window.
    #[inline]
    fn describe(&self, entry: &SendEntry, packets: u32) -> Started {
        Started {
            id: entry.id,
            first_psn: self.requester.next_psn,
            packets,
            length: entry.length,
            status: Status::SUCCESS,
            operation: entry.operation,
            signalled: self.is_signalled(entry.flags),
        }
    }

    #[inline]
    fn is_signalled(&self, flags: WorkFlags) -> bool {
        match self.config.signalling {
            SignalType::BY_WQE => flags.contains(WorkFlags::SIGNALLED),
            other => other == SignalType::EVERY,
        }
    }

    /// Reads the entry at `index` of the window, which must still be the request that was started.
    fn read_started<H: Host>(
        &mut self,
        index: usize,
        host: &H,
    ) -> Result<(SendEntry, Request), Lost<H::Error>> {
        let requester = &mut self.requester;
        let (started, number) = (requester.window[index], requester.completed + index as u64);
        let entry = requester
            .copy
            .read(number, &self.config, host)
            .map_err(Lost::Unreadable)?;
        let is_same = (entry.operation, entry.length) == (started.operation, started.length);
        match entry.work {
            Work::Request(request) if is_same => Ok((entry, request)),
            Work::Request(_) | Work::Bind | Work::Key | Work::Malformed(_) => Err(Lost::Changed),
        }
    }

    /// Send entries posted since RESET.
    #[inline]
    pub fn posted_sends(&self) -> u64 {
        self.requester.posted
    }

    /// Send entries posted and not completed.
    #[inline]
    pub fn outstanding_sends(&self) -> u64 {
        self.requester.posted - self.requester.completed
    }

    /// The numbers of the send entries that have started and not completed.
    pub fn started_sends(&self) -> std::ops::Range<u64> {
        let completed = self.requester.completed;
        completed..completed + self.requester.window.len() as u64
    }

    /// The oldest PSN that has not been acknowledged, and the one after the highest that has been sent.
    pub fn unacknowledged(&self) -> (Psn, Psn) {
        (self.requester.unacked, self.requester.high_psn)
    }

    /// Announces `count` new send entries. The caller has checked that the ring holds them.
    #[inline]
    pub fn post_sends(&mut self, count: u64) {
        self.requester.posted += count;
    }

    /// How often packets have been sent again since RESET, for any reason.
    pub fn retries(&self) -> u64 {
        self.requester.total_retries
    }

    /// The id of the started request that `psn` belongs to.
    pub fn work_request_at(&self, psn: Psn) -> Option<u64> {
        self.requester
            .window
            .iter()
            .find(|started| started.covers(psn))
            .map(|started| started.id)
    }

    /// Completes the oldest outstanding entry, which `started` describes.
    #[inline]
    fn complete_send(&mut self, started: &Started, status: Status, host: &mut impl Host) {
        self.requester.completed += 1;
        if started.signalled || status != Status::SUCCESS {
            self.write_completion(self.requester.completed - 1, started, status, host);
        }
    }

    #[inline(never)]
    fn write_completion(
        &self,
        entry: u64,
        started: &Started,
        status: Status,
        host: &mut impl Host,
    ) {
        let is_send_side = match changes_a_key(started.operation) {
            true => self.has(Features::FAST_REGISTRATION),
            false => started.operation.name().is_some() && started.operation >= Operation::BIND_MW,
        };
        host.complete(Cqe {
            work_request_id: started.id.into(),
            // IBM's driver drops a completion whose operation it does not know.
            optype: if is_send_side {
                started.operation.0
            } else {
                Operation::SEND.0
            },
            nr_bytes_transferred: if status == Status::SUCCESS {
                started.length
            } else {
                0
            }
            .into(),
            status: status.0.into(),
            wqe_count: host.send_slot(entry).into(),
            ..Cqe::default()
        });
    }

    /// Completes the oldest outstanding entry in error, and stops the queue.
    #[cold]
    fn fail_send(&mut self, started: Started, status: Status, host: &mut impl Host) {
        host.failed(FailedRequest {
            id: started.id,
            operation: started.operation,
            status,
            unacknowledged: self.requester.unacked,
        });
        self.complete_send(&started, status, host);
        if self.config.transport == Transport::Rc {
            return self.enter_error(ErrorCause::WORK_REQUEST, Status::RECEIVE_FLUSHED, host);
        }
        self.state = QpState::SQE;
        self.requester.stop();
        if !self.has(Features::FLUSH_COMPLETIONS) {
            // IBM's recovery asks for the failed entry's address, and has it processed again.
            self.requester.completed -= 1;
        }
    }

    /// Completes each request at the front of the window that is acknowledged or has failed.
    fn retire(&mut self, host: &mut impl Host) {
        let done = self.requester.acknowledged();
        for (place, started) in self.requester.window[..done].iter().enumerate() {
            if started.signalled {
                let entry = self.requester.completed + place as u64;
                self.write_completion(entry, started, Status::SUCCESS, host);
            }
        }
        let requester = &mut self.requester;
        requester.window.drain(..done);
        requester.completed += done as u64;
        requester.cursor = requester.cursor.saturating_sub(done);
        requester.blocked &= done == 0;
        requester.recount_fetches();
        match requester.window.first() {
            Some(&front) if front.status != Status::SUCCESS => {
                self.fail_send(front, front.status, host)
            }
            Some(_) => {}
            None => self.announce_drain(host),
        }
    }

    pub(crate) fn begin_drain(&mut self, host: &mut impl Host) {
        self.requester.draining = true;
        self.announce_drain(host);
    }

    #[inline]
    fn announce_drain(&mut self, host: &mut impl Host) {
        if self.state == QpState::SQD && self.requester.draining && self.requester.window.is_empty()
        {
            self.requester.draining = false;
            host.raise(EventCode::SQ_DRAINED);
        }
    }

    /// Prepares the send queue for the move from SQE to RTS.
    pub(crate) fn recover_send_queue(&mut self, host: &mut impl Host) {
        if self.has(Features::FLUSH_COMPLETIONS) {
            while self.flush_one_send(host) {}
        } else if self.config.transport == Transport::Ud {
            // IBM's driver marks the entries from the failed one as purged, and rings for all but one.
            self.requester.posted = self.requester.completed + 1;
        } else {
            self.requester.completed = self.requester.posted;
        }
        self.requester.copy.forget();
    }

    pub(crate) fn flush_sends(&mut self, host: &mut impl Host) {
        for _ in 0..FLUSH_BATCH {
            self.flush_one_send(host);
        }
    }

    /// Flushes the oldest outstanding entry, and says whether there was one.
    pub(crate) fn flush_one_send(&mut self, host: &mut impl Host) -> bool {
        if self.outstanding_sends() == 0 {
            return false;
        }
        let requester = &mut self.requester;
        match requester.copy.read(requester.completed, &self.config, host) {
            Ok(entry) => self.complete_send(&self.describe(&entry, 0), Status::FLUSHED, host),
            Err(error) => {
                host.report(error);
                requester.completed += 1;
            }
        }
        true
    }

    pub(crate) fn requester_stall(&self) -> Option<&'static str> {
        let requester = &self.requester;
        if self.state == QpState::SQD && requester.window.is_empty() {
            Some("its send queue is drained: move it back to RTS")
        } else if requester.rnr_retries > 0 {
            Some("the peer has no receive posted")
        } else if requester.retries > 0 {
            Some("the peer does not answer, and packets are being sent again")
        } else if self.has_request() {
            None
        } else if self.primary.timeout == 0 {
            Some("it waits for a response, and with ACK timeout 0 will never retry")
        } else {
            Some("it waits for a response")
        }
    }
}
