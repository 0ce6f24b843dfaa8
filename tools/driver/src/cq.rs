//! Completion queues.

use std::mem::offset_of;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ehca_mmio::completion::{Cqe, VALID};
use ehca_mmio::cqtemm::{cqx_feca, cqx_n0, cqx_n1};
use ehca_mmio::extension::CqShadow;
use ehca_mmio::hypercall::{Opcode, QueueType, ResourceType};

use crate::dma::PAGE;
use crate::dma::RawDma;
use crate::error::require;
use crate::event::Source;
use crate::firmware::Resource;
use crate::page::CQ_BLOCKS;
use crate::{CompletionFlags, Context, Error, Features, Operation, Page, Result, Status, lock};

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
    ring: RawDma,
    shadow: Option<RawDma>,
    cursor: Mutex<Cursor>,
    page: Page,
    token: u32,
    capacity: u32,
    context: Context,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.context.shared.events.forget(self.token);
    }
}

impl Cq {
    pub(crate) fn new(context: &Context, entries: u32) -> Result<Self> {
        let allowed = 1..=context.shared.limits.max_cqe.get();
        require(
            allowed.contains(&entries),
            "a completion queue needs from 1 to max_cqe entries",
        )?;
        let (firmware, events) = (context.firmware(), &context.shared.events);
        let token = events.new_token();
        let kind = ResourceType::CQ.0.into();
        let args = [kind, events.handle, token.into(), entries.into()];
        let (mut resource, outputs) = firmware.create(Opcode::H_ALLOC_RESOURCE, &args)?;
        resource.force = true;
        let ring = resource.supply(QueueType::PRIMARY, outputs.r(8) as usize * PAGE)?;
        let shadow = (context.has(Features::SHADOW_DOORBELLS))
            .then(|| resource.supply(QueueType::SHADOW, size_of::<CqShadow>()))
            .transpose()?;
        let page = outputs.r(9);
        events.listen(token, Source::Cq { page });
        Ok(Self(Arc::new(Inner {
            resource,
            ring,
            shadow,
            cursor: Mutex::new(Cursor {
                offset: 0,
                valid: VALID,
                consumed: 0,
            }),
            page: firmware.page(page, CQ_BLOCKS),
            token,
            capacity: outputs.r(7) as u32,
            context: context.clone(),
        })))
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
        let mut cursor = lock(&self.0.cursor);
        let mut count = 0;
        while count < most
            && let Some(entry) = self.0.peek(*cursor)
        {
            self.0.advance(&mut cursor);
            // Before `each` runs, since it may post work that needs the entry.
            self.0.release(&cursor, 1)?;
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
        self.0.context.wait_until(timeout, || self.poll())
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
        self.0.capacity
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
        let mut cursor = lock(&queue.cursor);
        let mut scan = *cursor;
        while let Some(entry) = queue.peek(scan) {
            if entry.local_qp_number == qp && entry.optype != WITHDRAWN {
                queue.context.shared.progress.retire(&entry);
                (queue.ring).put(scan.offset + offset_of!(Cqe, optype), &WITHDRAWN);
            }
            queue.advance(&mut scan);
        }
        let mut freed = 0;
        while (queue.peek(*cursor)).is_some_and(|entry| entry.optype == WITHDRAWN) {
            queue.advance(&mut cursor);
            freed += 1;
        }
        match freed {
            0 => Ok(()),
            _ => queue.release(&cursor, freed),
        }
    }
}

impl Inner {
    #[inline]
    fn peek(&self, at: Cursor) -> Option<Cqe> {
        const LAST_WORD: usize = ENTRY - 8;
        let word = self.ring.atomic64(at.offset + LAST_WORD);
        let flags =
            word.load(Ordering::Acquire).to_ne_bytes()[offset_of!(Cqe, cqe_flags) - LAST_WORD];
        (flags & VALID == at.valid).then(|| self.ring.get(at.offset))
    }

    #[inline]
    fn advance(&self, cursor: &mut Cursor) {
        cursor.consumed = cursor.consumed.wrapping_add(1);
        cursor.offset += ENTRY;
        if cursor.offset == self.ring.size() {
            cursor.offset = 0;
            cursor.valid ^= VALID;
        }
    }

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
