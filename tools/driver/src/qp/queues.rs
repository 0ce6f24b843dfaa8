//! What queue pairs and shared receive queues have in common: to the adapter both are queue pairs.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use ehca_mmio::Field;
use ehca_mmio::control::{QpBlock, QpMask};
use ehca_mmio::extension::QpShadow;
use ehca_mmio::hypercall::{
    Opcode, QpKind, QueueType, ResourceType, ServiceType, SignalType, alloc_controls,
    alloc_qp_owner, alloc_qp_pages, alloc_qp_sges, alloc_qp_sizes, alloc_qp_wqes,
};

use crate::dma::PAGE;
use crate::error::require;
use crate::event::Source;
use crate::firmware::Resource;
use crate::page::QP_BLOCKS;
use crate::roster::{Rewind, Stateful, rewind};
use crate::work_queue::{Doorbell, Doorbells, Progress, WorkQueue};
use crate::{Error, Features, Gid, Modify, Pd, QpState, ReceiveBatch, Result, lock};

/// What H_ALLOC_RESOURCE is asked for. The arrays hold the send side, then the receive side.
pub(crate) struct Request {
    pub(crate) kind: QpKind,
    pub(crate) service: ServiceType,
    pub(crate) cqs: [u64; 2],
    pub(crate) depths: [u32; 2],
    pub(crate) sges: [u32; 2],
    pub(crate) srq: Option<u32>,
    pub(crate) is_privileged: bool,
}

impl Request {
    fn args(&self, pd: &Pd, token: u32) -> Result<[u64; 8]> {
        let shared = &pd.context().shared;
        let most_wqes = shared.limits.max_wqes_wq.get();
        require(
            self.depths.iter().all(|&depth| depth <= most_wqes),
            "a queue's depth exceeds max_wqes_wq",
        )?;
        require(
            (self.sges.iter()).all(|&sges| sges as usize <= ehca_mmio::work::MAX_SGES),
            "too many scatter entries, or too much inline data",
        )?;
        let controls = alloc_controls::KIND.put(self.kind.0.into())
            | alloc_controls::SERVICE_TYPE.put(self.service.0.into())
            | alloc_controls::SIGNAL_TYPE.put(SignalType::BY_WQE.0.into())
            | alloc_controls::PRIVILEGED.put(self.is_privileged.into())
            | alloc_controls::RESOURCE_TYPE.put(ResourceType::QP.0.into());
        let token = alloc_qp_owner::TOKEN.put(token.into());
        // One slot of each ring stays empty.
        let sizes = alloc_qp_sizes::SEND_WQES.put(u64::from(self.depths[0]) + 1)
            | alloc_qp_sizes::RECV_WQES.put(u64::from(self.depths[1]) + 1)
            | alloc_qp_sizes::SEND_SGES.put(self.sges[0].into())
            | alloc_qp_sizes::RECV_SGES.put(self.sges[1].into());
        Ok([
            controls,
            self.cqs[0],
            self.cqs[1],
            shared.events.handle,
            token | alloc_qp_owner::PD.put(pd.number().into()),
            sizes,
            self.srq.map_or(0, |_| token),
            self.srq.unwrap_or(0).into(),
        ])
    }
}

pub(crate) struct Queues {
    pub(crate) resource: Resource,
    pub(crate) send: Option<WorkQueue>,
    pub(crate) receive: Option<WorkQueue>,
    pub(crate) doorbells: Doorbells,
    pub(crate) number: u32,
    /// The last state that the driver set or saw, so that posting need not ask the adapter.
    pub(crate) state: AtomicU8,
    /// The last Q_Key that the driver set.
    pub(crate) qkey: AtomicU32,
    /// The multicast groups that it is attached to.
    pub(crate) groups: Mutex<Vec<(Gid, u16)>>,
    token: u32,
    pub(crate) pd: Pd,
}

impl Stateful for Queues {
    fn save(self: Arc<Self>) -> Rewind {
        let heads: Vec<_> = self.rings().map(|queue| *lock(&queue.head)).collect();
        let words = self.saved_words().map(|word| word.load(Ordering::Relaxed));
        let state = self.state.load(Ordering::Relaxed);
        let groups = lock(&self.groups).clone();
        rewind(&self, move |queues| {
            (queues.rings().zip(&heads)).for_each(|(queue, &head)| *lock(&queue.head) = head);
            for (word, value) in queues.saved_words().into_iter().zip(words) {
                word.store(value, Ordering::Relaxed);
            }
            queues.state.store(state, Ordering::Relaxed);
            lock(&queues.groups).clone_from(&groups);
        })
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        self.pd.context().shared.events.forget(self.token);
    }
}

impl Queues {
    pub(crate) fn new(pd: &Pd, request: &Request) -> Result<Arc<Self>> {
        let context = pd.context();
        let token = context.shared.events.new_token();
        let (resource, outputs) =
            (context.firmware()).create(Opcode::H_ALLOC_RESOURCE, &request.args(pd, token)?)?;
        let has_shadow = context.has(Features::SHADOW_DOORBELLS);
        let ring = |queue, wqes: Field, sges: Field, pages: Field| {
            let length = pages.get(outputs.r(8)) as usize * PAGE;
            let ring = resource.supply_ring(queue, length, has_shadow)?;
            let (sges, wqes) = (sges.get(outputs.r(7)), wqes.get(outputs.r(6)));
            Ok::<_, Error>(WorkQueue::new(ring, sges, wqes))
        };
        let send = (request.kind != QpKind::SRQ).then(|| {
            ring(
                QueueType::PRIMARY,
                alloc_qp_wqes::SEND,
                alloc_qp_sges::SEND,
                alloc_qp_pages::SEND,
            )
        });
        let send = send.transpose()?;
        let receive = (request.kind != QpKind::SRQ_BASE).then(|| {
            ring(
                QueueType::RECEIVE,
                alloc_qp_wqes::RECV,
                alloc_qp_sges::RECV,
                alloc_qp_pages::RECV,
            )
        });
        let receive = receive.transpose()?;
        let shadow = has_shadow
            .then(|| resource.supply(QueueType::SHADOW, size_of::<QpShadow>()))
            .transpose()?;

        let number = outputs.r(5) as u32;
        context.shared.events.listen(token, Source::Qp { number });
        let page = context.firmware().page(outputs.r(10), QP_BLOCKS);
        let queues = Arc::new(Self {
            resource,
            send,
            receive,
            doorbells: Doorbells { page, shadow },
            number,
            state: QpState::RESET.0.into(),
            qkey: 0.into(),
            groups: Mutex::default(),
            token,
            pd: pd.clone(),
        });
        queues.resource.set_owner(&queues);
        let source = request.srq.unwrap_or(number);
        (queues.progress().receives_from).store(source, Ordering::Relaxed);
        queues.clear_progress();
        Ok(queues)
    }

    pub(super) fn rings(&self) -> impl Iterator<Item = &WorkQueue> {
        self.send.iter().chain(&self.receive)
    }

    fn saved_words(&self) -> [&AtomicU32; 3] {
        let progress = self.progress();
        [&self.qkey, &progress.send_tail, &progress.receives_done]
    }

    #[inline]
    pub(crate) fn progress(&self) -> &Progress {
        self.pd.context().shared.progress.of(self.number)
    }

    pub(crate) fn clear_progress(&self) {
        self.progress().send_tail.store(0, Ordering::Release);
        self.progress().receives_done.store(0, Ordering::Release);
    }

    #[inline]
    pub(crate) fn receives(&self) -> Result<ReceiveBatch<'_>> {
        let Some(queue) = &self.receive else {
            return Err(Error::Invalid(
                "the queue pair takes its receives from a shared queue",
            ));
        };
        self.doorbells.warm(Doorbell::RECEIVE);
        Ok(ReceiveBatch {
            draft: queue.draft(),
            doorbells: &self.doorbells,
            progress: self.progress(),
        })
    }

    pub(crate) fn query(&self) -> Result<QpBlock> {
        (self.resource.firmware).query(Opcode::H_QUERY_QP, &[self.resource.handle])
    }

    pub(crate) fn modify(&self, change: &Modify) -> Result<()> {
        let Resource {
            firmware, handle, ..
        } = &self.resource;
        firmware.with_block(&change.block, |block| {
            let args = [*handle, change.mask.bits(), block];
            firmware.call(Opcode::H_MODIFY_QP, &args).map(drop)
        })
    }

    pub(crate) fn enable(&self) -> Result<()> {
        self.modify(&Modify {
            mask: QpMask::QP_ENABLE,
            block: QpBlock {
                qp_enable: 1.into(),
                ..QpBlock::default()
            },
        })
    }
}
