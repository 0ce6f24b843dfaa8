//! Changing and reading a queue pair's state.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use ehca_mmio::control::QpMask;
use ehca_mmio::hypercall::GetcFunction;
use ehca_mmio::qptemm::{qpx_c, qpx_sqa};
use ehca_mmio::work::{Header, WqeFlags};

use crate::work_queue::Head;
use crate::{Error, Features, Modify, Qp, QpAttributes, QpState, Result, Rights, lock};

/// What IBM's driver always puts in `rdma_atomic_ctrl`.
const STOCK_ALLOW_ALL: u32 = 3;

impl Qp {
    /// Changes its state or attributes.
    pub fn modify(&self, change: &Modify) -> Result<()> {
        let mut change = *change;
        if !self.context().has(Features::QP_ACCESS_FLAGS) {
            change.block.rdma_atomic_ctrl.set(STOCK_ALLOW_ALL);
        }
        match change.state() {
            Some(QpState::RESET) => self.reset(&change)?,
            // One call can also enable the queue pair. With no extensions we make two, as IBM's driver does.
            Some(QpState::INIT) if !self.context().features().is_empty() => {
                change.mask |= QpMask::QP_ENABLE;
                change.block.qp_enable.set(1);
                self.queues.modify(&change)?;
            }
            Some(QpState::INIT) => {
                self.queues.modify(&change)?;
                self.queues.enable()?;
            }
            Some(QpState::RTS)
                if !self.context().has(Features::FLUSH_COMPLETIONS)
                    && self.state()? == QpState::SQE =>
            {
                self.recover_as_stock(&change)?;
            }
            _ => self.queues.modify(&change)?,
        }
        if let Some(state) = change.state() {
            self.queues.state.store(state.0, Ordering::Relaxed);
        }
        if change.mask.contains(QpMask::QKEY) {
            self.queues
                .qkey
                .store(change.block.qkey.get(), Ordering::Relaxed);
        }
        Ok(())
    }

    /// Its state and attributes, as the adapter has them.
    pub fn query(&self) -> Result<QpAttributes> {
        let mut attributes = QpAttributes::decode(&self.queues.query()?);
        if !self.context().has(Features::QP_ACCESS_FLAGS) {
            attributes.access = Rights::REMOTE_WRITE | Rights::REMOTE_READ | Rights::REMOTE_ATOMIC;
        }
        Ok(attributes)
    }

    /// Its state, as the adapter has it.
    pub fn state(&self) -> Result<QpState> {
        let state = self.page().field(qpx_c::Value::STATE)? as u8;
        self.queues.state.store(state, Ordering::Relaxed);
        Ok(QpState(state))
    }

    fn reset(&self, change: &Modify) -> Result<()> {
        self.queues.modify(change)?;
        self.queues.state.store(QpState::RESET.0, Ordering::Relaxed);
        self.withdraw_completions()?;
        for queue in self.queues.rings() {
            *lock(&queue.head) = Head::default();
        }
        self.queues.doorbells.rewind();
        self.queues.clear_progress();
        Ok(())
    }

    /// A stock eHCA flushes nothing in SQE. On leaving it, it runs the queue again from the failed
    /// entry, so the driver marks that entry and those after it to be purged.
    fn recover_as_stock(&self, change: &Modify) -> Result<()> {
        let queue = self.send_queue();
        let head = lock(&queue.head);
        let offset = |slot: u32| (slot % queue.slots) as usize * queue.entry_size;
        let address = self.disable_and_get(GetcFunction::GET_SQ_WQE)?;
        let failed = (0..queue.slots)
            .find(|&slot| queue.ring.address(offset(slot)) == address)
            .ok_or(Error::Invalid(
                "the adapter's failed entry is not in the ring",
            ))?;
        let count = queue.distance(failed, head.slot);
        for slot in failed..failed + count {
            let flags = offset(slot) + offset_of!(Header, wqef);
            queue.ring.put(flags, &WqeFlags::PURGE.bits());
        }
        self.queues.modify(change)?;
        (self.page()).store(qpx_sqa::OFFSET, count.saturating_sub(1).into())
    }
}
