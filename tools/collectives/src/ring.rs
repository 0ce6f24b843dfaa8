//! All-reduce on a ring.
//!
//! The array is cut into one segment for each rank, and each segment into pieces of one message.
//! In step `s`, rank `r` sends segment `r - s` and receives segment `r - s - 1`. For the first
//! `ranks - 1` steps it folds what it receives into its own; after them it keeps it. A piece goes on
//! as soon as it is folded, so the adapter moves some pieces while the back end folds others.

use std::collections::VecDeque;
use std::ops::Range;

use ehca_driver::{Completion, Connection, Context, Cq, Endpoint, Qp, QpOptions, Work};
use ehca_payload::{Backend, Dst, RedOpDesc, Shape};

use crate::collective::{begin, expect_message};
use crate::error::require;
use crate::registered::{Incoming, Outgoing};
use crate::{Collective, Result};

/// Messages in flight in each direction.
const SLOTS: usize = 8;

/// One rank of a ring: an RC connection to the next rank, and one from the previous.
pub struct Ring {
    to_next: Qp,
    from_previous: Qp,
    cq: Cq,
    outgoing: Outgoing,
    incoming: Incoming,
    /// Receives not yet used. The previous rank may already be in the next operation.
    arrived: VecDeque<Completion>,
    rank: usize,
    ranks: usize,
    chunk: usize,
    busy: bool,
}

impl Ring {
    /// Makes rank `rank` of `ranks`. Messages hold at most `chunk` bytes, the same on every rank.
    pub fn new(
        context: &Context,
        backend: &Backend,
        rank: usize,
        ranks: usize,
        chunk: usize,
    ) -> Result<Self> {
        require(rank < ranks && ranks <= 1 << 16, || {
            format!("there is no rank {rank} of {ranks}; a ring has at most 65536")
        })?;
        require((1..=256 << 20).contains(&chunk), || {
            format!("a chunk holds from 1 byte to 256 MiB, not {chunk} bytes")
        })?;
        let (pd, cq) = (context.create_pd(), context.create_cq(4 * SLOTS as u32)?);
        let options = QpOptions::default()
            .send_depth(SLOTS as u32)
            .receive_depth(SLOTS as u32);
        Ok(Self {
            to_next: pd.create_qp(&cq, &cq, &options)?,
            from_previous: pd.create_qp(&cq, &cq, &options)?,
            cq,
            outgoing: Outgoing::new(backend, &pd, SLOTS * chunk)?,
            incoming: Incoming::new(backend, &pd, SLOTS * chunk)?,
            arrived: VecDeque::with_capacity(SLOTS),
            rank,
            ranks,
            chunk,
            busy: false,
        })
    }

    /// What the previous rank passes to [`connect`](Self::connect) as `next`.
    pub fn endpoint_for_previous(&self) -> Result<Endpoint> {
        Ok(self.from_previous.endpoint()?)
    }

    /// What the next rank passes to [`connect`](Self::connect) as `previous`.
    pub fn endpoint_for_next(&self) -> Result<Endpoint> {
        Ok(self.to_next.endpoint()?)
    }

    /// Connects to both neighbours. `settings` must have unlimited RNR retries, as the default does.
    pub fn connect(
        &self,
        previous: &Endpoint,
        next: &Endpoint,
        settings: &Connection,
    ) -> Result<()> {
        self.to_next.connect(next, settings)?;
        self.from_previous.connect(previous, settings)?;
        (0..SLOTS).try_for_each(|slot| self.post_receive(slot))
    }

    /// Connects a whole ring that is in this process, given in order of rank.
    pub fn connect_all(ranks: &[Self], settings: &Connection) -> Result<()> {
        for (rank, ring) in ranks.iter().enumerate() {
            let [previous, next] = [ranks.len() - 1, 1].map(|by| &ranks[(rank + by) % ranks.len()]);
            ring.connect(
                &previous.endpoint_for_next()?,
                &next.endpoint_for_previous()?,
                settings,
            )?;
        }
        Ok(())
    }

    /// Starts to replace `data`, on every rank, by the fold of all ranks' data.
    ///
    /// The fold must be commutative. Every rank ends with the same bits, floats included.
    pub fn all_reduce<'a>(
        &'a mut self,
        operator: &'a RedOpDesc,
        data: impl Into<Dst<'a>>,
    ) -> Result<AllReduce<'a>> {
        let (data, size) = (data.into(), operator.operator().identity()?.len());
        let cuts = Cuts::new(data.size(), size, self.ranks, self.chunk)?;
        let messages = 2 * (self.ranks - 1) * cuts.pieces;
        begin(&mut self.busy)?;
        self.busy = messages > 0;
        Ok(AllReduce {
            ring: self,
            operator,
            data,
            cuts,
            messages,
            posted: 0,
            sent: 0,
            received: 0,
        })
    }

    fn slot(&self, slot: usize, len: usize) -> Range<usize> {
        slot * self.chunk..slot * self.chunk + len
    }

    fn post_receive(&self, slot: usize) -> Result<()> {
        let sge = self.incoming.sge(self.slot(slot, self.chunk));
        Ok(self.from_previous.post_receive(slot as u64, &[sge])?)
    }
}

/// How an array is cut into segments of nearly equal pieces.
pub(crate) struct Cuts {
    elements: usize,
    element_size: usize,
    ranks: usize,
    /// In each segment.
    pieces: usize,
}

impl Cuts {
    pub(crate) fn new(
        bytes: usize,
        element_size: usize,
        ranks: usize,
        chunk: usize,
    ) -> Result<Self> {
        require(bytes.is_multiple_of(element_size), || {
            format!("{bytes} bytes are not a whole number of {element_size}-byte elements")
        })?;
        require(chunk >= element_size, || {
            format!("a chunk of {chunk} bytes cannot hold one {element_size}-byte element")
        })?;
        let elements = bytes / element_size;
        let pieces = elements.div_ceil(ranks).div_ceil(chunk / element_size);
        Ok(Self {
            elements,
            element_size,
            ranks,
            pieces,
        })
    }

    /// The byte at which a piece starts, counting pieces through all segments.
    fn start(&self, piece: usize) -> usize {
        let all_pieces = (self.ranks * self.pieces).max(1);
        (self.elements as u128 * piece as u128 / all_pieces as u128) as usize * self.element_size
    }

    /// The bytes that rank `segment` is the first to send.
    pub(crate) fn segment(&self, segment: usize) -> Range<usize> {
        self.start(segment * self.pieces)..self.start((segment + 1) * self.pieces)
    }

    /// The bytes of `rank`'s message number `message`.
    fn message(&self, rank: usize, message: usize) -> Range<usize> {
        let segment = (rank + 2 * self.ranks - message / self.pieces) % self.ranks;
        let piece = segment * self.pieces + message % self.pieces;
        self.start(piece)..self.start(piece + 1)
    }
}

/// One rank's share of an all-reduce.
#[must_use = "nothing happens until it is polled"]
pub struct AllReduce<'a> {
    ring: &'a mut Ring,
    operator: &'a RedOpDesc,
    data: Dst<'a>,
    cuts: Cuts,
    /// In each direction.
    messages: usize,
    posted: usize,
    sent: usize,
    received: usize,
}

impl AllReduce<'_> {
    /// Every message carries this, so that ranks with different arrays find out at once.
    fn tag(&self) -> u32 {
        self.cuts.elements as u32
    }

    /// Posts every piece that is ready and has a slot. After the first step, that is a piece that
    /// has been received.
    fn send_ready(&mut self) -> Result<()> {
        while self.posted
            < self
                .messages
                .min(self.received + self.cuts.pieces)
                .min(self.sent + SLOTS)
        {
            let (tag, ring) = (self.tag(), &mut *self.ring);
            let piece = self.cuts.message(ring.rank, self.posted);
            let slot = ring.slot(self.posted % SLOTS, piece.len());
            let piece = self.data.as_src().range(piece)?;
            self.operator
                .backend()
                .copy(ring.outgoing.bytes_mut(slot.clone()), piece)?;
            let sge = [ring.outgoing.sge(slot)];
            // A scatter entry of length 0 is not portable.
            let sges = &sge[..usize::from(piece.size() > 0)];
            ring.to_next.post(Work::send(sges).immediate(tag))?;
            self.posted += 1;
        }
        Ok(())
    }

    fn take(&mut self, completion: &Completion) -> Result<()> {
        let (ring, slot) = (&*self.ring, completion.id as usize);
        let piece = self.cuts.message(ring.rank + ring.ranks - 1, self.received);
        expect_message(completion, piece.len(), self.tag())?;
        // SAFETY: the slot's receive has completed, and is posted again only below.
        let theirs = unsafe { ring.incoming.bytes(ring.slot(slot, piece.len())) };
        let ours = self.data.reborrow().range(piece)?;
        if self.received < self.messages / 2 {
            let size = self.cuts.element_size;
            self.operator
                .fold(ours, theirs, &Shape::plain(theirs.len() / size, size, size))?;
        } else {
            self.operator.backend().copy(ours, theirs)?;
        }
        self.received += 1;
        ring.post_receive(slot)
    }
}

impl Collective for AllReduce<'_> {
    fn poll(&mut self) -> Result<bool> {
        let before = self.posted + self.sent + self.received;
        // Once this operation is done, further completions belong to the next, even failed ones.
        while self.ring.busy
            && let Some(completion) = self.ring.cq.poll()?
        {
            match completion.ok()?.is_receive() {
                true => self.ring.arrived.push_back(completion),
                false => self.sent += 1,
            }
        }
        self.send_ready()?;
        while self.received < self.messages
            && let Some(completion) = self.ring.arrived.pop_front()
        {
            self.take(&completion)?;
            self.send_ready()?;
        }
        self.ring.busy = self.sent + self.received < 2 * self.messages;
        Ok(self.posted + self.sent + self.received > before)
    }

    fn progress(&self) -> (usize, usize) {
        (self.sent + self.received, 2 * self.messages)
    }

    fn context(&self) -> &Context {
        self.ring.cq.context()
    }
}
