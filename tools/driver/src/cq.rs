//! Completion queues.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ehca_mmio::completion::{Cqe, VALID};
use ehca_mmio::cqtemm::{cqx_feca, cqx_n0, cqx_n1};
use ehca_mmio::extension::CqShadow;
use ehca_mmio::hypercall::{Opcode, QueueType, ResourceType};

use crate::dma::{PAGE, RawDma};
use crate::error::require;
use crate::event::Source;
use crate::firmware::{Outputs, Resource};
use crate::page::CQ_BLOCKS;
use crate::roster::{Rewind, Stateful, rewind};
use crate::{
    CompletionFlags, Context, Error, Features, Operation, Page, Result, Status, lock, notes,
};

const ENTRY: usize = size_of::<Cqe>();
/// The `optype` that the driver gives to an entry whose queue pair was reset or freed.
const WITHDRAWN: u8 = 0;

/// The outcome of one work request. After a failure only the first four members are meaningful.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The work request's id.
    pub id: u64,
    /// How it ended.
    pub status: Status,
    /// What it was.
    pub operation: Operation,
    /// The number of its queue pair.
    pub qp: u32,
    /// Whether it is a receive, and what came with it.
    pub flags: CompletionFlags,
    /// Bytes transferred. A datagram's include [`GRH_SPACE`](crate::GRH_SPACE).
    pub length: u32,
    /// Immediate data. Its most significant byte is the first on the wire.
    pub immediate: Option<u32>,
    /// The key that a received send has invalidated.
    pub invalidated: Option<u32>,
    /// A datagram's sender.
    pub source_qp: u32,
    /// A datagram's source LID.
    pub source_lid: u16,
    /// The index of the P_Key that a datagram matched.
    pub pkey_index: u16,
    /// A datagram's service level.
    pub service_level: u8,
    /// A datagram's destination path bits.
    pub path_bits: u8,
}

impl Completion {
    /// The completion if it succeeded, and otherwise [`Error::Failed`].
    #[inline]
    pub fn ok(self) -> Result<Self> {
        let Self { id, qp, status, .. } = self;
        match status {
            Status::SUCCESS => Ok(self),
            _ => Err(Error::Failed { id, qp, status }),
        }
    }

    /// Whether it comes from a receive queue.
    #[inline]
    pub fn is_receive(&self) -> bool {
        self.flags.contains(CompletionFlags::RECEIVE)
    }

    #[inline]
    fn decode(entry: &Cqe) -> Self {
        let flags = CompletionFlags::from_bits_retain(entry.w_completion_flags);
        Self {
            id: entry.work_request_id.get(),
            status: Status(entry.status.get()),
            operation: Operation(entry.optype),
            qp: entry.local_qp_number.get(),
            flags,
            length: entry.nr_bytes_transferred.get(),
            immediate: (flags.contains(CompletionFlags::IMMEDIATE))
                .then_some(entry.immediate_data.get()),
            invalidated: (flags.contains(CompletionFlags::INVALIDATED))
                .then_some(entry.immediate_data.get()),
            source_qp: entry.remote_qp_number.get(),
            source_lid: entry.rlid.get(),
            pkey_index: entry.pkey_index.get(),
            service_level: entry.service_level,
            path_bits: entry.dlid.get() as u8,
        }
    }
}

/// Which completion raises the next [`Event::Completion`](crate::Event::Completion).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notify {
    /// Any.
    Any,
    /// A solicited receive, or a failure.
    Solicited,
}

#[derive(Clone, Copy)]
struct Cursor {
    offset: usize,
    /// The valid bit of this lap.
    valid: u8,
    consumed: u32,
}

/// A completion queue. Clones share it.
#[derive(Clone)]
pub struct Cq(Arc<Inner>);

struct Inner {
    resource: Resource,
    reader: Mutex<(RawDma, Cursor)>,
    shadow: Option<RawDma>,
    page: Page,
    token: u32,
    capacity: AtomicU32,
    context: Context,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.context.shared.events.forget(self.token);
    }
}

impl Stateful for Inner {
    fn save(self: Arc<Self>) -> Rewind {
        let cursor = lock(&self.reader).1;
        rewind(&self, move |queue| lock(&queue.reader).1 = cursor)
    }
}

impl Cq {
    pub(crate) fn new(context: &Context, entries: u32, vector: u8) -> Result<Self> {
        let (firmware, events) = (context.firmware(), &context.shared.events);
        let token = events.new_token();
        let eq = events.queue_of(firmware, vector)?;
        let (resource, ring, outputs) = allocate(context, eq, token, entries)?;
        let shadow = (context.has(Features::SHADOW_DOORBELLS))
            .then(|| resource.supply(QueueType::SHADOW, size_of::<CqShadow>()))
            .transpose()?;
        let page = outputs.r(9);
        events.listen(token, Source::Cq { page });
        let cursor = Cursor {
            offset: 0,
            valid: VALID,
            consumed: 0,
        };
        let inner = Arc::new(Inner {
            resource,
            reader: Mutex::new((ring, cursor)),
            shadow,
            page: firmware.page(page, CQ_BLOCKS),
            token,
            capacity: AtomicU32::new(outputs.r(7) as u32),
            context: context.clone(),
        });
        inner.resource.set_owner(&inner);
        Ok(Self(inner))
    }

    /// Takes one completion, if there is one. Polling never moves virtual time.
    #[inline]
    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut found = None;
        self.poll_each(1, |completion| found = Some(completion))?;
        Ok(found)
    }

    /// Gives up to `most` completions to `each`, and says how many. The queue is locked meanwhile,
    /// so `each` may post, but must not poll this queue or reset or drop one of its queue pairs.
    #[inline]
    pub fn poll_each(&self, most: usize, mut each: impl FnMut(Completion)) -> Result<usize> {
        let (ring, cursor) = &mut *lock(&self.0.reader);
        let mut count = 0;
        while count < most
            && let Some(entry) = cursor.peek(ring)
        {
            cursor.advance(ring);
            // Before `each` runs, since it may post work that needs the entry.
            self.0.release(cursor, 1)?;
            if entry.optype != WITHDRAWN && self.0.context.shared.progress.retire(&entry) {
                each(Completion::decode(&entry));
                count += 1;
            }
        }
        Ok(count)
    }

    /// Waits for a completion, successful or not. It gives up after
    /// [`Options::timeout`](crate::Options::timeout).
    pub fn wait(&self) -> Result<Completion> {
        (self.wait_for(self.0.context.shared.timeout)?).ok_or(Error::Timeout)
    }

    /// Waits for a completion, or gives `None` after `timeout`. It polls, and takes no events.
    pub fn wait_for(&self, timeout: Duration) -> Result<Option<Completion>> {
        let context = &self.0.context;
        let found = context.wait_until(timeout, || self.poll())?;
        // Gathering notes looks at every queue of the subnet, which is too slow on real time.
        if let Err(error) = found.map_or(Err(Error::Timeout), Completion::ok)
            && context.link().virtual_time().is_some()
        {
            notes::attach(&error, notes::gather(context.link(), found.is_none()));
        }
        Ok(found)
    }

    /// Asks for one event. Poll again afterwards, for completions that came just before.
    pub fn arm(&self, notify: Notify) -> Result<()> {
        let (total, register) = match notify {
            Notify::Any => (offset_of!(CqShadow, arm_any_total), cqx_n1::OFFSET),
            Notify::Solicited => (offset_of!(CqShadow, arm_solicited_total), cqx_n0::OFFSET),
        };
        let Some(shadow) = &self.0.shadow else {
            return self.0.page.store(register, cqx_n1::ARM.put(1));
        };
        let add_one = |total| (u32::from_be(total).wrapping_add(1)).to_be();
        (shadow.atomic32(total)).update(Ordering::SeqCst, Ordering::SeqCst, add_one);
        fence(Ordering::SeqCst);
        Ok(())
    }

    /// What events call this queue. It is unique on its adapter.
    pub fn id(&self) -> u32 {
        self.0.token
    }

    /// How many completions it holds.
    pub fn capacity(&self) -> u32 {
        self.0.capacity.load(Ordering::Relaxed)
    }

    /// Makes it hold at least `entries`, with the `RESIZE_CQ` extension. No completion is lost or
    /// reordered. It fails and changes nothing if the unread ones would not fit.
    pub fn resize(&self, entries: u32) -> Result<()> {
        let context = self.context();
        require(
            context.has(Features::RESIZE_CQ),
            "the RESIZE_CQ extension is not in use",
        )?;
        // The adapter takes the new ring from a temporary queue, the donor. After an error the donor
        // must be freed before its ring, and locals drop in the reverse order of their declaration.
        let (new_ring, donor, outputs);
        (donor, new_ring, outputs) = allocate(context, context.shared.events.handle, 0, entries)?;
        let (ring, cursor) = &mut *lock(&self.0.reader);
        let mut scan = *cursor;
        let is_overfull =
            (0..=entries).all(|_| scan.peek(ring).inspect(|_| scan.advance(ring)).is_some());
        require(
            !is_overfull,
            "more completions are unread than the queue is to hold",
        )?;
        let args = [self.handle(), donor.handle];
        let unread = (context.firmware().call(Opcode::H_RESIZE_CQ, &args)?).r(4) as usize;
        // The adapter goes on at the start of the new ring. So the unread entries move to its end, with
        // the valid bit of the lap before, and the cursor reads them and then wraps round.
        let (mut old, start) = (*cursor, new_ring.size() - unread * ENTRY);
        for offset in (start..new_ring.size()).step_by(ENTRY) {
            let entry: Cqe = ring.get(old.offset);
            new_ring.put(
                offset,
                &Cqe {
                    cqe_flags: 0,
                    ..entry
                },
            );
            old.advance(ring);
        }
        (cursor.offset, cursor.valid) = if unread == 0 { (0, VALID) } else { (start, 0) };
        (self.0.capacity).store(outputs.r(7) as u32, Ordering::Relaxed);
        drop(donor);
        *ring = new_ring;
        Ok(())
    }

    /// Its handle, for raw hypercalls.
    pub fn handle(&self) -> u64 {
        self.0.resource.handle
    }

    /// Its registers.
    pub fn page(&self) -> &Page {
        &self.0.page
    }

    /// Its adapter.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Withdraws the unpolled completions of a queue pair that the adapter has reset or stopped.
    pub(crate) fn withdraw(&self, qp: u32) -> Result<()> {
        let queue = &*self.0;
        let (ring, cursor) = &mut *lock(&queue.reader);
        let mut scan = *cursor;
        while let Some(entry) = scan.peek(ring) {
            if entry.local_qp_number == qp && entry.optype != WITHDRAWN {
                queue.context.shared.progress.retire(&entry);
                ring.put(scan.offset + offset_of!(Cqe, optype), &WITHDRAWN);
            }
            scan.advance(ring);
        }
        let mut freed = 0;
        while (cursor.peek(ring)).is_some_and(|entry| entry.optype == WITHDRAWN) {
            cursor.advance(ring);
            freed += 1;
        }
        match freed {
            0 => Ok(()),
            _ => queue.release(cursor, freed),
        }
    }
}

/// A completion queue with its ring registered.
fn allocate(
    context: &Context,
    eq: u64,
    token: u32,
    entries: u32,
) -> Result<(Resource, RawDma, Outputs)> {
    let allowed = 1..=context.shared.limits.max_cqe.get();
    require(
        allowed.contains(&entries),
        "a completion queue needs from 1 to max_cqe entries",
    )?;
    let args = [ResourceType::CQ.0.into(), eq, token.into(), entries.into()];
    let (mut resource, outputs) = (context.firmware()).create(Opcode::H_ALLOC_RESOURCE, &args)?;
    resource.frees_by_force = true;
    let ring = resource.supply(QueueType::PRIMARY, outputs.r(8) as usize * PAGE)?;
    Ok((resource, ring, outputs))
}

impl Cursor {
    #[inline]
    fn peek(&self, ring: &RawDma) -> Option<Cqe> {
        const LAST_WORD: usize = ENTRY - 8;
        let word = ring.atomic64(self.offset + LAST_WORD);
        let flags =
            word.load(Ordering::Acquire).to_ne_bytes()[offset_of!(Cqe, cqe_flags) - LAST_WORD];
        (flags & VALID == self.valid).then(|| ring.get(self.offset))
    }

    #[inline]
    fn advance(&mut self, ring: &RawDma) {
        self.consumed = self.consumed.wrapping_add(1);
        self.offset += ENTRY;
        if self.offset == ring.size() {
            self.offset = 0;
            self.valid ^= VALID;
        }
    }
}

impl Inner {
    /// Gives the adapter the `count` entries just before `cursor`.
    #[inline]
    fn release(&self, cursor: &Cursor, count: u64) -> Result<()> {
        let Some(shadow) = &self.shadow else {
            return self.page.store(cqx_feca::OFFSET, count);
        };
        let total = shadow.atomic32(offset_of!(CqShadow, consumed_total));
        total.store(cursor.consumed.to_be(), Ordering::Release);
        Ok(())
    }
}
