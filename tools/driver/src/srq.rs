//! Shared receive queues.

use std::sync::Arc;

use ehca_mmio::control::{QpBlock, QpMask, event_log};
use ehca_mmio::hypercall::{QpKind, ServiceType};
use ehca_mmio::work::SGE_OFFSET;

use crate::error::require;
use crate::qp::{Queues, Request};
use crate::{Modify, Page, Pd, QpState, ReceiveBatch, Result, Sge};

/// Receives that several queue pairs draw on. Clones share it.
#[derive(Clone)]
pub struct Srq(pub(crate) Arc<Queues>);

impl Srq {
    /// The most scatter entries that a receive can have.
    pub const MAX_SGES: u32 = 4;

    pub(crate) fn new(pd: &Pd, depth: u32, sges: u32) -> Result<Self> {
        require(
            sges <= Self::MAX_SGES,
            "a shared receive has at most 4 scatter entries",
        )?;
        let request = Request {
            kind: QpKind::SRQ,
            service: ServiceType::RC,
            cqs: [0; 2],
            depths: [0, depth],
            sges: [0, sges],
            srq: None,
            is_privileged: false,
        };
        let queues = Queues::new(pd, &request)?;
        queues.modify(&Modify::to(QpState::INIT))?;
        queues.enable()?;
        queues.modify(&Modify::to(QpState::RTR))?;
        Ok(Self(queues))
    }

    /// Posts one receive.
    #[inline]
    pub fn post_receive(&self, id: u64, sges: &[Sge]) -> Result<()> {
        let mut batch = self.receives()?;
        batch.push(id, sges)?;
        batch.submit()
    }

    /// Starts a batch of receives.
    #[inline]
    pub fn receives(&self) -> Result<ReceiveBatch<'_>> {
        self.0.receives()
    }

    /// Asks for one [`Event::SrqLimitReached`](crate::Event::SrqLimitReached) when fewer than
    /// `limit` receives are left. 0 disarms.
    pub fn arm(&self, limit: u32) -> Result<()> {
        require(limit <= self.depth(), "the limit exceeds the queue's depth")?;
        self.0.modify(&Modify {
            mask: QpMask::CURR_SRQ_LIMIT | QpMask::QP_AFF_ASYN_EV_LOG_REG,
            block: QpBlock {
                curr_srq_limit: limit.into(),
                qp_aff_asyn_ev_log_reg: event_log::ARM_SRQ_LIMIT.put(1).into(),
                ..QpBlock::default()
            },
        })
    }

    /// The armed limit, or 0.
    pub fn limit(&self) -> Result<u32> {
        Ok(self.0.query()?.curr_srq_limit.get())
    }

    /// How many receives may be outstanding.
    pub fn depth(&self) -> u32 {
        self.0.receive.as_ref().map_or(0, |queue| queue.depth)
    }

    /// How many scatter entries a receive may have.
    pub fn sges(&self) -> u32 {
        (self.0.receive.as_ref()).map_or(0, |queue| (queue.entry_size - SGE_OFFSET) as u32 / 16)
    }

    /// Its number, which it draws from those of queue pairs.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// Its handle, for raw hypercalls.
    pub fn handle(&self) -> u64 {
        self.0.resource.handle
    }

    /// Its registers.
    pub fn page(&self) -> &Page {
        &self.0.doorbells.page
    }
}
