//! Queue pairs.

mod attributes;
mod connect;
mod post;
mod queues;
mod state;

use std::sync::Arc;

use ehca_device::Transport;
use ehca_mmio::hypercall::{GetcFunction, Opcode, QpKind, ServiceType};
use ehca_mmio::qptemm::qpx_aer;
use ehca_mmio::query::ErrorCause;
use ehca_mmio::work::SGE_OFFSET;

pub use attributes::{Modify, QpAttributes};
pub use connect::{Connection, Endpoint};
pub use post::SendBatch;
pub(crate) use queues::{Queues, Request};

use crate::error::require;
use crate::path::halves;
use crate::work::data_offset;
use crate::work_queue::WorkQueue;
use crate::{Context, Cq, Features, Gid, Page, Pd, QpState, Result, Srq, lock};

/// What a new queue pair must at least offer. [`Qp::capacity`] says what it got.
#[derive(Clone)]
pub struct QpOptions {
    pub(crate) transport: Transport,
    send_depth: u32,
    receive_depth: u32,
    send_sges: u32,
    receive_sges: u32,
    inline: u32,
    privileged: bool,
    srq: Option<Srq>,
}

impl Default for QpOptions {
    fn default() -> Self {
        Self {
            transport: Transport::Rc,
            send_depth: 127,
            receive_depth: 127,
            send_sges: 4,
            receive_sges: 4,
            inline: 64,
            privileged: true,
            srq: None,
        }
    }
}

impl QpOptions {
    setters! {
        /// Default RC.
        transport: Transport,
        /// Outstanding sends. Default 127.
        send_depth: u32,
        /// Outstanding receives. Default 127.
        receive_depth: u32,
        /// Scatter entries in a send. Default 4.
        send_sges: u32,
        /// Scatter entries in a receive. Default 4.
        receive_sges: u32,
        /// Bytes of inline data. Default 64.
        inline: u32,
        /// Whether it may post [`Work::fast_register`](crate::Work::fast_register). Default true.
        privileged: bool,
    }

    /// Takes receives from a shared queue. For RC and UD.
    #[must_use]
    pub fn srq(self, srq: &Srq) -> Self {
        let srq = Some(srq.clone());
        Self { srq, ..self }
    }

    /// Enough entries for both queues, however the adapter rounds their sizes up.
    pub(crate) fn most_completions(&self) -> u32 {
        let rounded = |depth: u32| (depth.clamp(31, 1 << 16) + 1).next_power_of_two();
        rounded(self.send_depth) + rounded(self.receive_depth)
    }

    fn request(&self, cqs: [u64; 2], context: &Context) -> Request {
        let vector_sges = (data_offset(self.transport) - SGE_OFFSET) as u32 / 16;
        let send_sges = (self.send_sges.max(self.inline.div_ceil(16))).saturating_add(vector_sges);
        let (kind, receive_depth, receive_sges) = match self.srq {
            Some(_) => (QpKind::SRQ_BASE, 0, 0),
            None => (QpKind::NORMAL, self.receive_depth, self.receive_sges),
        };
        Request {
            kind,
            service: match self.transport {
                Transport::Rc => ServiceType::RC,
                Transport::Uc => ServiceType::UC,
                Transport::Ud => ServiceType::UD,
            },
            cqs,
            depths: [self.send_depth, receive_depth],
            sges: [send_sges, receive_sges],
            srq: self.srq.as_ref().map(Srq::number),
            is_privileged: self.privileged && context.has(Features::FAST_REGISTRATION),
        }
    }
}

/// What a queue pair's rings hold. See [`QpOptions`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "as in QpOptions")]
pub struct Capacity {
    pub send_depth: u32,
    pub receive_depth: u32,
    pub send_sges: u32,
    pub receive_sges: u32,
    pub inline: u32,
}

/// A queue pair. Dropping or resetting it withdraws its unpolled completions.
pub struct Qp {
    queues: Arc<Queues>,
    transport: Transport,
    send_cq: Cq,
    receive_cq: Cq,
    srq: Option<Srq>,
}

impl Qp {
    pub(crate) fn new(pd: &Pd, send_cq: &Cq, receive_cq: &Cq, options: &QpOptions) -> Result<Self> {
        let srq_context = options.srq.as_ref().map(|srq| srq.0.pd.context());
        for context in [send_cq.context(), receive_cq.context()]
            .into_iter()
            .chain(srq_context)
        {
            pd.context().require_same(context)?;
        }
        let request = options.request([send_cq.handle(), receive_cq.handle()], pd.context());
        Ok(Self {
            queues: Queues::new(pd, &request)?,
            transport: options.transport,
            send_cq: send_cq.clone(),
            receive_cq: receive_cq.clone(),
            srq: options.srq.clone(),
        })
    }

    /// Receives the datagrams of a multicast group. Attaching twice is the same as once.
    pub fn attach(&self, gid: Gid, lid: u16) -> Result<()> {
        let mut groups = lock(&self.queues.groups);
        if !groups.contains(&(gid, lid)) {
            self.multicast(Opcode::H_ATTACH_MCQP, gid, lid)?;
            groups.push((gid, lid));
        }
        Ok(())
    }

    /// Leaves a multicast group.
    pub fn detach(&self, gid: Gid, lid: u16) -> Result<()> {
        let mut groups = lock(&self.queues.groups);
        require(
            groups.contains(&(gid, lid)),
            "the queue pair is not attached to that group",
        )?;
        self.multicast(Opcode::H_DETACH_MCQP, gid, lid)?;
        groups.retain(|group| *group != (gid, lid));
        Ok(())
    }

    fn multicast(&self, opcode: Opcode, gid: Gid, lid: u16) -> Result<()> {
        let [prefix, guid] = halves(gid);
        let args = [self.handle(), lid.into(), guid.get(), prefix.get()];
        self.context().firmware().call(opcode, &args).map(drop)
    }

    /// Why it is in the error state.
    pub fn error_cause(&self) -> Result<ErrorCause> {
        let cause = self.page().field(qpx_aer::Value::CAUSE)?;
        Ok(ErrorCause(cause as u8))
    }

    /// What its rings hold.
    pub fn capacity(&self) -> Capacity {
        let (send, receive) = (self.send_queue(), self.queues.receive.as_ref());
        let inline = (send.entry_size - data_offset(self.transport)) as u32;
        Capacity {
            send_depth: send.depth,
            receive_depth: receive.map_or(0, |queue| queue.depth),
            send_sges: inline / 16,
            receive_sges: receive.map_or(0, |queue| (queue.entry_size - SGE_OFFSET) as u32 / 16),
            inline,
        }
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        self.queues.number
    }

    /// Its transport.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// Its handle, for raw hypercalls.
    pub fn handle(&self) -> u64 {
        self.queues.resource.handle
    }

    /// Its registers: `hipz_qptemm` and `hipz_qpedmm`.
    pub fn page(&self) -> &Page {
        &self.queues.doorbells.page
    }

    /// Where its sends complete.
    pub fn send_cq(&self) -> &Cq {
        &self.send_cq
    }

    /// Where its receives complete.
    pub fn receive_cq(&self) -> &Cq {
        &self.receive_cq
    }

    /// Where its receives come from, if it has none of its own.
    pub fn srq(&self) -> Option<&Srq> {
        self.srq.as_ref()
    }

    /// Its protection domain.
    pub fn pd(&self) -> &Pd {
        &self.queues.pd
    }

    /// Its adapter.
    pub fn context(&self) -> &Context {
        self.pd().context()
    }

    #[inline]
    fn send_queue(&self) -> &WorkQueue {
        (self.queues.send.as_ref()).expect("only a shared receive queue has no send queue")
    }

    fn disable_and_get(&self, function: GetcFunction) -> Result<u64> {
        let args = [function.0, self.handle()];
        let outputs = (self.context().firmware()).call(Opcode::H_DISABLE_AND_GETC, &args)?;
        Ok(outputs.r(4))
    }

    fn withdraw_completions(&self) -> Result<()> {
        self.send_cq.withdraw(self.number())?;
        self.receive_cq.withdraw(self.number())
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        // If any of this fails so does the free that follows, which reports it.
        for &(gid, lid) in lock(&self.queues.groups).iter() {
            let _ = self.multicast(Opcode::H_DETACH_MCQP, gid, lid);
        }
        // Stop it first: once it is freed, another queue pair may take its number.
        let _ = self.queues.modify(&Modify::to(QpState::RESET));
        let _ = self.withdraw_completions();
    }
}
