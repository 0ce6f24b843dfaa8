//! A ring of work queue entries, its doorbell, and how far it has completed.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::sync::{Mutex, MutexGuard};

use ehca_mmio::completion::Cqe;
use ehca_mmio::extension::QpShadow;
use ehca_mmio::qptemm::{qpx_rqa, qpx_sqa};
use ehca_mmio::work::{Header, SGE_OFFSET};
use zerocopy::FromZeros;

use crate::dma::RawDma;
use crate::error::require;
use crate::{CompletionFlags, Error, Page, Result, Sge, Status, lock};

/// How many entries ahead of the one being written the cache is filled.
const WRITE_AHEAD: u32 = 8;

/// What polling tells posting about one queue pair.
#[derive(FromZeros)]
pub(crate) struct Progress {
    /// The slot after the last completed send. Its completion retires unsignalled sends before it too.
    pub(crate) send_tail: AtomicU32,
    /// Receives completed, modulo 2^32.
    pub(crate) receives_done: AtomicU32,
    /// The number of the queue that this one's receives come from.
    pub(crate) receives_from: AtomicU32,
}

/// [`Progress`] by queue pair number, so that polling needs no lock or search to find it.
pub(crate) struct ProgressTable(Box<[Progress; 1 << 16]>);

impl ProgressTable {
    pub(crate) fn new() -> Self {
        Self(<[Progress; _]>::new_box_zeroed().expect("out of memory"))
    }

    #[inline]
    pub(crate) fn of(&self, qp: u32) -> &Progress {
        &self.0[usize::from(qp as u16)]
    }

    /// Frees the entries that `entry` completes. False if they were completed already.
    #[inline]
    pub(crate) fn retire(&self, entry: &Cqe) -> bool {
        let qp = entry.local_qp_number.get();
        let progress = self.of(qp);
        if entry.w_completion_flags & CompletionFlags::RECEIVE.bits() != 0 {
            let source = progress.receives_from.load(Ordering::Relaxed);
            let done = &self.of(source).receives_done;
            if source == qp {
                // Only one completion queue counts these, under its lock, so no atomic addition is needed.
                done.store(
                    done.load(Ordering::Relaxed).wrapping_add(1),
                    Ordering::Release,
                );
            } else {
                done.fetch_add(1, Ordering::Release);
            }
            return true;
        }
        // Stock recovery from SQE completes the failed send a second time.
        let tail = u32::from(entry.wqe_count.get()) + 1;
        let repeated =
            entry.status == Status::PURGED.0 && progress.send_tail.load(Ordering::Relaxed) == tail;
        progress.send_tail.store(tail, Ordering::Release);
        !repeated
    }
}

/// Where one queue's doorbell is, in the register page and in the shadow.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell {
    register: u64,
    total: usize,
    kick: usize,
}

impl Doorbell {
    pub(crate) const SEND: Self = Self {
        register: qpx_sqa::OFFSET,
        total: offset_of!(QpShadow, sq_total),
        kick: offset_of!(QpShadow, sq_kick),
    };
    pub(crate) const RECEIVE: Self = Self {
        register: qpx_rqa::OFFSET,
        total: offset_of!(QpShadow, rq_total),
        kick: offset_of!(QpShadow, rq_kick),
    };
}

/// The doorbells of a queue pair or shared receive queue.
pub(crate) struct Doorbells {
    pub(crate) page: Page,
    pub(crate) shadow: Option<RawDma>,
}

impl Doorbells {
    /// Fetches what [`Self::ring`] will need, so that its cache misses overlap the writing of entries.
    #[inline]
    pub(crate) fn warm(&self, bell: Doorbell) {
        if let Some(shadow) = &self.shadow {
            shadow.prefetch_to_read(bell.total);
            shadow.prefetch_to_read(bell.kick);
        }
    }

    #[inline]
    fn ring(&self, bell: Doorbell, total: u32, added: u32) -> Result<()> {
        let Some(shadow) = &self.shadow else {
            fence(Ordering::Release);
            return self.page.store(bell.register, added.into());
        };
        (shadow.atomic32(bell.total)).store(total.to_be(), Ordering::SeqCst);
        match shadow.atomic32(bell.kick).load(Ordering::SeqCst) {
            0 => Ok(()),
            _ => self.page.store(bell.register, 0),
        }
    }

    pub(crate) fn rewind(&self) {
        if let Some(shadow) = &self.shadow {
            for bell in [Doorbell::SEND, Doorbell::RECEIVE] {
                shadow.atomic32(bell.total).store(0, Ordering::Release);
            }
        }
    }
}

/// Where the next entry goes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Head {
    pub(crate) slot: u32,
    /// Entries posted, modulo 2^32.
    pub(crate) total: u32,
}

pub(crate) struct WorkQueue {
    pub(crate) ring: RawDma,
    pub(crate) entry_size: usize,
    pub(crate) slots: u32,
    /// How many entries may be outstanding: fewer than `slots`.
    pub(crate) depth: u32,
    pub(crate) head: Mutex<Head>,
}

impl WorkQueue {
    pub(crate) fn new(ring: RawDma, sges: u64, depth: u64) -> Self {
        let entry_size = SGE_OFFSET + 16 * sges as usize;
        let slots = (ring.size() / entry_size) as u32;
        Self {
            ring,
            entry_size,
            slots,
            depth: (depth as u32).min(slots - 1),
            head: Mutex::default(),
        }
    }

    #[inline]
    pub(crate) fn draft(&self) -> Draft<'_> {
        let posted = lock(&self.head);
        for ahead in 0..WRITE_AHEAD {
            self.prefetch(posted.slot + ahead);
        }
        Draft {
            queue: self,
            next: *posted,
            posted,
        }
    }

    #[inline(always)]
    fn prefetch(&self, slot: u32) {
        let offset = slot.checked_sub(self.slots).unwrap_or(slot) as usize * self.entry_size;
        self.ring.prefetch(offset);
        self.ring.prefetch(offset + SGE_OFFSET);
    }

    /// Entries from slot `from` up to slot `to`, either of which may be one past the last.
    #[inline]
    pub(crate) fn distance(&self, from: u32, to: u32) -> u32 {
        if from <= to {
            to - from
        } else {
            to + self.slots - from
        }
    }
}

/// The entries from slot `tail` up to slot `head`.
#[derive(Clone, Copy)]
pub(crate) struct Outstanding<'a> {
    pub(crate) queue: &'a WorkQueue,
    pub(crate) tail: u32,
    pub(crate) head: u32,
}

impl<'a> Outstanding<'a> {
    /// The ring, and each entry's offset in it.
    pub(crate) fn newest_first(self) -> impl Iterator<Item = (&'a RawDma, usize)> {
        let Self { queue, tail, head } = self;
        let slots = (tail..tail + queue.distance(tail, head)).rev();
        slots.map(move |slot| {
            (
                &queue.ring,
                (slot % queue.slots) as usize * queue.entry_size,
            )
        })
    }
}

/// Entries that are written but not yet announced.
pub(crate) struct Draft<'a> {
    pub(crate) queue: &'a WorkQueue,
    pub(crate) next: Head,
    posted: MutexGuard<'a, Head>,
}

impl Draft<'_> {
    /// Where the next entry starts, if `outstanding` leaves room for it.
    #[inline]
    pub(crate) fn offset(&self, outstanding: u32) -> Result<usize> {
        if outstanding >= self.queue.depth {
            return Err(Error::QueueFull);
        }
        self.queue.prefetch(self.next.slot + WRITE_AHEAD);
        Ok(self.next.slot as usize * self.queue.entry_size)
    }

    #[inline]
    pub(crate) fn advance(&mut self) {
        self.next.total = self.next.total.wrapping_add(1);
        self.next.slot += 1;
        if self.next.slot == self.queue.slots {
            self.next.slot = 0;
        }
    }

    #[inline(always)]
    pub(crate) fn submit(mut self, doorbells: &Doorbells, bell: Doorbell) -> Result<()> {
        let added = self.next.total.wrapping_sub(self.posted.total);
        *self.posted = self.next;
        match added {
            0 => Ok(()),
            _ => doorbells.ring(bell, self.next.total, added),
        }
    }
}

/// Writes a scatter list at `offset`, if it fits in `room` bytes, and gives its length.
#[inline]
pub(crate) fn write_sges(ring: &RawDma, offset: usize, room: usize, sges: &[Sge]) -> Result<u8> {
    require(sges.len() <= room / 16, "too many scatter entries")?;
    for (index, sge) in sges.iter().enumerate() {
        let entry = ehca_mmio::work::Sge {
            vaddr: sge.address.into(),
            lkey: sge.key.into(),
            length: sge.length.into(),
        };
        ring.put(offset + 16 * index, &entry);
    }
    Ok(sges.len() as u8)
}

/// Receives that share one doorbell. The queue is locked until this is submitted, or dropped, which
/// posts nothing. Meanwhile, do not poll a queue whose [`poll_each`](crate::Cq::poll_each) posts here.
#[must_use = "nothing is posted until `submit`"]
pub struct ReceiveBatch<'a> {
    pub(crate) draft: Draft<'a>,
    pub(crate) doorbells: &'a Doorbells,
    pub(crate) progress: &'a Progress,
}

impl ReceiveBatch<'_> {
    /// Adds a receive. An error leaves the batch as it was.
    #[inline]
    pub fn push(&mut self, id: u64, sges: &[Sge]) -> Result<()> {
        let done = self.progress.receives_done.load(Ordering::Acquire);
        let offset = (self.draft).offset(self.draft.next.total.wrapping_sub(done))?;
        let queue = self.draft.queue;
        let room = queue.entry_size - SGE_OFFSET;
        let header = Header {
            work_request_id: id.into(),
            nr_of_data_seg: write_sges(&queue.ring, offset + SGE_OFFSET, room, sges)?,
            ..Header::default()
        };
        queue.ring.put(offset, &header);
        self.draft.advance();
        Ok(())
    }

    /// Posts the receives.
    #[inline]
    pub fn submit(self) -> Result<()> {
        self.draft.submit(self.doorbells, Doorbell::RECEIVE)
    }
}
