//! Starting sends and writes of one packet, which make up most batches.
//!
//! Such a request cannot have to wait and is never cut, so a row of them needs few of the checks in
//! `transmit`. Any other entry, good or bad, is left to that.

use ehca_mmio::completion::Status;
use ehca_mmio::work::{Operation, SGE_OFFSET, Sge, WorkFlags, WqeFlags};

use super::Started;
use crate::{Access, Batch, Body, Burst, Host, Payload, Psn, QueuePair, Request, Transport};

/// What is the same for each request of a row.
#[derive(Clone, Copy)]
struct Rules {
    longest_inline: u32,
    /// Whether an entry gets a completion, without its own flag and with it.
    is_signalled: [bool; 2],
    is_reliable: bool,
}

impl QueuePair {
    /// Starts up to `most` of a connected queue pair's next entries, and says how many.
    #[inline(never)]
    pub(super) fn start_small_requests(
        &mut self,
        most: usize,
        batch: &mut Batch,
        host: &mut impl Host,
    ) -> usize {
        let requester = &self.requester;
        let in_flight =
            (requester.window.first()).map_or(0, |front| requester.next_psn.since(front.first_psn));
        let most = most.min((Psn::WINDOW - in_flight) as usize);
        let (first, psn) = (
            requester.completed + requester.window.len() as u64,
            requester.next_psn,
        );
        let rules = Rules {
            longest_inline: self
                .mtu
                .min((self.config.send_sges * size_of::<Sge>()) as u32),
            is_signalled: [WorkFlags::empty(), WorkFlags::SIGNALLED]
                .map(|it| self.is_signalled(it)),
            is_reliable: self.config.transport == Transport::Rc,
        };
        let mut count = 0;
        while count < most
            && (self.start_small(
                first + count as u64,
                psn + count as u32,
                &rules,
                batch,
                host,
            ))
            .is_some()
        {
            count += 1;
        }
        self.requester.next_psn = psn + count as u32;
        self.requester.cursor += count;
        count
    }

    #[inline(always)]
    fn start_small(
        &mut self,
        number: u64,
        psn: Psn,
        rules: &Rules,
        batch: &mut Batch,
        host: &mut impl Host,
    ) -> Option<()> {
        let address = self.requester.copy.fetch(number, host).ok()?;
        let copy = &self.requester.copy;
        let header = copy.header();
        let (operation, flags) = (
            Operation(header.optype),
            WorkFlags::from_bits_retain(header.wr_flag),
        );
        if flags.intersects(WorkFlags::FENCE | WorkFlags::INVALIDATE)
            || header.wqef & WqeFlags::PURGE.bits() != 0
        {
            return None;
        }
        let payload = if flags.contains(WorkFlags::INLINE) {
            let length = header.resync_psn_sqp.get();
            (length <= rules.longest_inline)
                .then_some(Payload::run(address + SGE_OFFSET as u64, length))?
        } else {
            let sge = Some(copy.first_sge())
                .filter(|sge| header.nr_of_data_seg == 1 && sge.length <= self.mtu)?;
            (host.gather(&[sge], Access::Send, 0, sge.length, &mut batch.spans)).ok()?
        };
        let immediate = copy.immediate();
        let burst = |request, may_solicit: bool| Burst {
            payload,
            solicited: may_solicit && flags.contains(WorkFlags::SOLICITED),
            ack_request: rules.is_reliable,
            ..Burst::only(psn, Body::Request(request))
        };
        if operation == Operation::SEND {
            let extra = immediate.into();
            batch.push(burst(Request::Send { extra }, true));
        } else if operation == Operation::RDMA_WRITE {
            let target = copy.remote_range(payload.length);
            batch.push(burst(
                Request::Write { immediate, target },
                immediate.is_some(),
            ));
        } else {
            return None;
        }
        let started = Started {
            id: header.work_request_id.get(),
            first_psn: psn,
            packets: 1,
            length: payload.length,
            status: Status::SUCCESS,
            operation,
            signalled: rules.is_signalled[usize::from(flags.contains(WorkFlags::SIGNALLED))],
        };
        self.requester.window.push(started);
        host.started(started.id, operation, started.length);
        Some(())
    }
}
