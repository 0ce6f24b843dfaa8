//! Requests to the subnet administrator, each repeated until it is answered or its time is up.

use std::collections::BTreeMap;
use std::time::Duration;

use super::host::{Host, Port, Refusal, Result, Route};
use super::timers::Timers;
use super::wire::Mad;
use super::wire::administration::Member;

const RESEND_INTERVAL: Duration = Duration::from_millis(100);

/// What an answer is wanted for. There is at most one query for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    /// The route of an id.
    Route(u32),
    /// A program's multicast join, by the number of its membership.
    Join(u32),
    Leave(Member),
    IpoibBroadcast,
    IpoibSolicitations,
}

struct Query {
    to: Route,
    request: Mad,
    deadline: Duration,
}

#[derive(Default)]
pub(super) struct Queries {
    open: BTreeMap<Purpose, Query>,
    by_transaction: BTreeMap<u64, Purpose>,
    timers: Timers<Purpose>,
    sequence: u32,
}

impl Queries {
    pub(super) fn ask(
        &mut self,
        host: &mut impl Host,
        port: &Port,
        purpose: Purpose,
        mut request: Mad,
        timeout: Duration,
    ) {
        self.cancel(purpose);
        self.sequence = self.sequence.wrapping_add(1);
        // The random half keeps out replies to an earlier owner of our LID.
        let transaction = u64::from(host.random()) << 32 | u64::from(self.sequence);
        request.transaction.set(transaction);
        let to = port.route_to(port.sm_lid, 0xffff);
        host.send(to, &request);
        let deadline = host.now() + timeout;
        self.open.insert(
            purpose,
            Query {
                to,
                request,
                deadline,
            },
        );
        self.by_transaction.insert(transaction, purpose);
        self.timers.set(purpose, host.now() + RESEND_INTERVAL);
    }

    pub(super) fn cancel(&mut self, purpose: Purpose) {
        if let Some(query) = self.open.remove(&purpose) {
            self.by_transaction.remove(&query.request.transaction.get());
            self.timers.cancel(purpose);
        }
    }

    pub(super) fn receive(&mut self, from: Route, reply: &Mad) -> Option<(Purpose, Result<Mad>)> {
        let purpose = *self.by_transaction.get(&reply.transaction.get())?;
        let query = self.open.get(&purpose)?;
        if (from.lid, reply.attribute) != (query.to.lid, query.request.attribute) {
            return None;
        }
        self.cancel(purpose);
        let refusal = Refusal(libc::EINVAL, "the subnet administrator has refused");
        Some((
            purpose,
            (reply.status == 0).then_some(*reply).ok_or(refusal),
        ))
    }

    pub(super) fn next_deadline(&self) -> Option<Duration> {
        self.timers.next_deadline()
    }

    /// Resends the queries that are due. Stops at the first that has timed out, and returns it.
    pub(super) fn expire(&mut self, host: &mut impl Host) -> Option<(Purpose, Result<Mad>)> {
        let now = host.now();
        while let Some(purpose) = self.timers.take_due(now) {
            let query = &self.open[&purpose];
            if now >= query.deadline {
                self.cancel(purpose);
                let refusal = Refusal(libc::ETIMEDOUT, "the subnet administrator has not answered");
                return Some((purpose, Err(refusal)));
            }
            host.send(query.to, &query.request);
            self.timers.set(purpose, now + RESEND_INTERVAL);
        }
        None
    }
}
