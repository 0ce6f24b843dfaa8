//! Posting random requests. The model carries each one out at once, in posting order.

use std::ops::Range;

use ehca_driver::*;

use crate::keys::Loan;
use crate::world::{Host, LONGEST_SEND, Message, NOISE, QKEY, Request, Weather, World};

const LONGEST_RDMA: usize = 20_000;

/// A request before it is posted.
#[derive(Default)]
struct Plan {
    operation: Operation,
    /// Its scatter list, in the local buffer.
    local: Vec<Range<usize>>,
    remote: Range<usize>,
    /// What to compare or add, and what to swap in.
    operands: [u64; 2],
    immediate: Option<u32>,
    /// The peer's key that it gives back.
    invalidates: Option<u32>,
    /// What stands for its buffer's L_Key.
    own_key: Option<u32>,
    inline: bool,
    fenced: bool,
    signalled: bool,
    bad_key: bool,
}

impl Plan {
    fn consumes_a_receive(&self) -> bool {
        self.operation == Operation::SEND || self.immediate.is_some()
    }
}

impl Host {
    fn operand_bytes(&self, value: u64) -> [u8; 8] {
        match self.has(Features::LITTLE_ENDIAN_ATOMICS) {
            true => value.to_le_bytes(),
            false => value.to_be_bytes(),
        }
    }

    fn operand_at(&self, range: Range<usize>) -> u64 {
        let as_stored = u64::from_be_bytes(self.image[range].try_into().unwrap());
        u64::from_be_bytes(self.operand_bytes(as_stored))
    }

    fn gather(&self, list: &[Range<usize>]) -> Vec<u8> {
        let pieces: Vec<_> = list
            .iter()
            .map(|piece| &self.image[piece.clone()])
            .collect();
        pieces.concat()
    }
}

impl World {
    pub(crate) fn post_random_request(&mut self, end: usize) -> Result<()> {
        if self.hosts.iter().any(|host| host.room() < 2 * LONGEST_RDMA) {
            return Ok(());
        }
        let transport = self.ends[end].qp.transport();
        let choices = match transport {
            Transport::Ud => 3,
            Transport::Uc => 6,
            Transport::Rc => 10,
        };
        let mut plan = match self.random.u8(..choices) {
            0..3 => self.plan_send(end),
            3..6 => self.plan_write(end),
            6..8 => self.plan_read(end),
            _ => self.plan_atomic(end),
        };
        plan.signalled = self.random.u8(..4) != 0;
        let may_fail = self.weather == Weather::Storm && transport == Transport::Rc;
        plan.bad_key = may_fail && !plan.remote.is_empty() && self.random.u8(..100) == 0;
        if transport != Transport::Rc && plan.consumes_a_receive() && !self.make_room(end)? {
            return Ok(());
        }
        if let Loan::Valid(key) = self.loan_of(end ^ 1)
            && plan.operation == Operation::SEND
            && plan.immediate.is_none()
        {
            // The fence lets earlier reads finish with the key.
            (plan.invalidates, plan.fenced) = (Some(key), true);
            self.set_loan(end ^ 1, Loan::Returning(key));
        }
        let own_key = self.register_own_key(end)?;
        plan.own_key = own_key.filter(|_| self.random.bool());
        self.post(end, &plan)?;
        own_key.map_or(Ok(()), |key| {
            self.invalidate_own_key(end, key, plan.own_key.is_some())
        })
    }

    /// Posts a signalled request, whose completion ends those before it.
    pub(crate) fn post_last_request(&mut self, end: usize) -> Result<()> {
        let is_datagram = self.ends[end].address.is_some();
        if is_datagram {
            self.subnet.settle();
            self.poll()?;
            self.make_room(end)?;
        }
        let operation = if is_datagram {
            Operation::SEND
        } else {
            Operation::RDMA_WRITE
        };
        self.post(
            end,
            &Plan {
                operation,
                signalled: true,
                ..Plan::default()
            },
        )
    }

    /// Where nothing may be lost, sees that the peer has a receive for one more message.
    fn make_room(&mut self, end: usize) -> Result<bool> {
        let queue = self.ends[end ^ 1].receives;
        self.post_receive(queue)?;
        let on_the_way = self.ends[end]
            .sent
            .len()
            .saturating_sub(self.ends[end].delivered);
        Ok(!self.is_exact(end) || self.queues[queue].posted.len() > on_the_way)
    }

    /// Mostly short or at a packet boundary.
    fn length(&mut self, end: usize, longest: usize) -> usize {
        let length = match self.random.u8(..10) {
            0 => 0,
            1..4 => self.random.usize(..70),
            4..7 => self.ends[end].mtu * self.random.usize(1..=3) + self.random.usize(..3) - 1,
            7..9 => self.random.usize(..3000),
            _ => longest - self.random.usize(..longest / 4),
        };
        length.min(longest)
    }

    fn split(&mut self, range: Range<usize>) -> Vec<Range<usize>> {
        let mut cuts = vec![range.start, range.end];
        cuts.extend((0..self.random.u8(..4)).map(|_| self.random.usize(range.start..=range.end)));
        cuts.sort_unstable();
        cuts.windows(2).map(|cut| cut[0]..cut[1]).collect()
    }

    fn plan_outgoing(&mut self, operation: Operation, length: usize) -> Plan {
        let pieces = self.split(0..length).into_iter();
        let scatter = |piece: Range<usize>| {
            let start = self.random.usize(..NOISE - piece.len());
            start..start + piece.len()
        };
        Plan {
            operation,
            local: pieces.map(scatter).collect(),
            immediate: self.random.bool().then(|| self.random.u32(..)),
            inline: length <= 64 && self.random.bool(),
            ..Plan::default()
        }
    }

    fn plan_send(&mut self, end: usize) -> Plan {
        let is_datagram = self.ends[end].address.is_some();
        let length = self.length(end, if is_datagram { 4096 } else { LONGEST_SEND });
        self.plan_outgoing(Operation::SEND, length)
    }

    /// Half of RC's writes cover the one before, so that a repeated or late write shows.
    fn plan_write(&mut self, index: usize) -> Plan {
        let length = self.length(index, LONGEST_RDMA);
        let peer = &mut self.hosts[self.ends[index ^ 1].host];
        let end = &mut self.ends[index];
        if end.qp.transport() == Transport::Uc || end.written.is_empty() || self.random.bool() {
            (end.written, end.needs_fence) = (peer.allocate(length), false);
        }
        let (remote, fenced) = (end.written.clone(), std::mem::take(&mut end.needs_fence));
        let plan = self.plan_outgoing(Operation::RDMA_WRITE, remote.len());
        Plan {
            remote,
            fenced,
            ..plan
        }
    }

    fn plan_read(&mut self, end: usize) -> Plan {
        let remote = if self.random.bool() {
            self.ends[end].needs_fence = true;
            self.ends[end].written.clone()
        } else {
            let start = self.random.usize(..NOISE - LONGEST_RDMA);
            start..start + self.length(end, LONGEST_RDMA)
        };
        self.plan_fetch(end, Operation::RDMA_READ, remote)
    }

    fn plan_atomic(&mut self, end: usize) -> Plan {
        let counter = self.ends[end].counter.clone();
        let value = self.hosts[self.ends[end ^ 1].host].operand_at(counter.clone());
        let (operation, first) = match self.random.u8(..4) {
            0 => (Operation::COMP_SWAP, value),
            1 => (Operation::COMP_SWAP, !value),
            _ => (Operation::FETCH_ADD, self.random.u64(..)),
        };
        let operands = [first, self.random.u64(..)];
        Plan {
            operands,
            ..self.plan_fetch(end, operation, counter)
        }
    }

    fn plan_fetch(&mut self, end: usize, operation: Operation, remote: Range<usize>) -> Plan {
        let into = self.hosts[self.ends[end].host].allocate(remote.len());
        Plan {
            operation,
            local: self.split(into),
            remote,
            ..Plan::default()
        }
    }

    fn post(&mut self, index: usize, plan: &Plan) -> Result<()> {
        self.last_id += 1;
        let (end, peer) = (&self.ends[index], &self.ends[index ^ 1]);
        let host = &self.hosts[end.host];
        let bytes = host.gather(&plan.local);
        let sges: Vec<_> = plan
            .local
            .iter()
            .map(|piece| host.buffer.sge(piece.clone()))
            .map(|sge| plan.own_key.map_or(sge, |key| Sge { key, ..sge }))
            .collect();
        let data = if plan.inline {
            Data::Inline(&bytes)
        } else {
            Data::List(&sges)
        };
        let mut remote = self.hosts[peer.host].buffer.remote(plan.remote.start);
        if let Loan::Valid(key) = self.loan_of(index ^ 1) {
            remote.key = key;
        }
        remote.key ^= u32::from(plan.bad_key);
        let [first, second] = plan.operands;
        let work = match (plan.operation, &end.address) {
            (_, Some(address)) => Work::datagram(data, address, peer.qp.number(), QKEY),
            (Operation::SEND, _) => Work::send(data),
            (Operation::RDMA_WRITE, _) => Work::write(data, remote),
            (Operation::RDMA_READ, _) => Work::read(data, remote),
            (Operation::FETCH_ADD, _) => Work::fetch_add(data, remote, first),
            _ => Work::compare_swap(data, remote, first, second),
        };
        let work = plan.immediate.map_or(work, |value| work.immediate(value));
        let work = plan.invalidates.map_or(work, |key| work.invalidating(key));
        (end.qp).post(
            work.id(self.last_id)
                .fenced(plan.fenced)
                .signalled(plan.signalled),
        )?;

        self.ends[index].doomed |= plan.bad_key;
        let mut request = Request {
            id: self.last_id,
            operation: plan.operation,
            signalled: plan.signalled,
            doomed: self.ends[index].doomed,
            changes: Vec::new(),
            fetched: None,
            messages: 0,
        };
        if !request.doomed {
            self.model(index, plan, bytes, &mut request);
        }
        request.messages = self.ends[index].sent.len();
        self.ends[index].requests.push_back(request);
        Ok(())
    }

    /// Carries a request out on the images. `outgoing` is what its scatter list holds.
    fn model(&mut self, end: usize, plan: &Plan, outgoing: Vec<u8>, request: &mut Request) {
        let (local, remote) = (self.ends[end].host, self.ends[end ^ 1].host);
        let (at, target) = (plan.remote.start, plan.remote.clone());
        let (stored, fetched) = match plan.operation {
            Operation::SEND => (None, None),
            Operation::RDMA_WRITE => (Some(outgoing.clone()), None),
            Operation::RDMA_READ => (None, Some(self.hosts[remote].image[target].to_vec())),
            atomic => {
                let old = self.hosts[remote].operand_at(target);
                let new = match plan.operands {
                    [add, _] if atomic == Operation::FETCH_ADD => old.wrapping_add(add),
                    [compare, swap] if compare == old => swap,
                    _ => old,
                };
                let stored = self.hosts[remote].operand_bytes(new);
                (
                    Some(stored.into()),
                    Some(self.hosts[local].operand_bytes(old).into()),
                )
            }
        };
        request.fetched = fetched.map(|bytes| (plan.local[0].start, bytes));
        for (host, change) in [
            (remote, &stored.map(|bytes| (at, bytes))),
            (local, &request.fetched),
        ] {
            if let Some((at, bytes)) = change {
                let range = *at..at + bytes.len();
                self.hosts[host].image[range.clone()].copy_from_slice(bytes);
                request.changes.push((host, range));
            }
        }
        if plan.consumes_a_receive() {
            let length = outgoing.len();
            let (operation, data) = match plan.operation {
                Operation::SEND => (Operation::RECV, outgoing),
                _ => (Operation::RECV_RDMA_WITH_IMM, Vec::new()),
            };
            let immediate = plan.immediate;
            self.ends[end].sent.push(Message {
                operation,
                immediate,
                invalidated: plan.invalidates,
                length,
                data,
            });
        }
    }
}
