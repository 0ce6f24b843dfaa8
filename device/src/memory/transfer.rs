//! Payloads: the one copy from guest to guest, and gathering and scattering.

use std::cell::RefCell;

use ehca_qp::{Payload, Span};

use super::access::{Unreachable, Why};
use super::cache::room_aligned_like;
use super::copier;
use super::direct::{Gone, Readable, Writable};
use super::held;
use super::maps::{Map, Place};
use super::process::Remote;
use super::space::Memory;

/// What a copy needs if it is made by system calls, or if a recording has to see it.
#[derive(Default)]
pub(crate) struct Staging {
    room: RefCell<Vec<u8>>,
}

/// Where the payloads of an arriving batch are. All of them are known before the first is copied.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    /// Still in the sender's memory.
    Guest {
        /// With none, the sender is the receiver's own adapter.
        memory: Option<&'a Memory>,
        spans: &'a [Span],
        staging: &'a Staging,
    },
    /// In a packet that owns its bytes.
    Bytes(&'a [u8]),
}

/// Which side of a copy failed.
pub(crate) enum CopyFailure {
    Source(Unreachable),
    Target(Unreachable),
}

/// Removes `count` bytes from the start of a span.
fn skip(span: &mut Span, count: u32) {
    span.address = span.address.wrapping_add(count.into());
    span.length -= count;
}

/// The runs that hold a payload. None is empty.
fn runs(spans: &[Span], payload: Payload) -> impl Iterator<Item = Span> {
    let (only, spans, mut offset) = match payload.first_span {
        Some(first) => (None, &spans[first as usize..], payload.start as u32),
        None => (
            Some(Span {
                address: payload.start,
                length: payload.length,
            }),
            &[][..],
            0,
        ),
    };
    let mut left = payload.length;
    let cut = move |mut span: Span| {
        let is_wanted = left > 0;
        let skipped = offset.min(span.length);
        skip(&mut span, skipped);
        span.length = span.length.min(left);
        (offset, left) = (offset - skipped, left - span.length);
        is_wanted.then_some(span)
    };
    let spans = only.into_iter().chain(spans.iter().copied());
    spans.map_while(cut).filter(|span| span.length > 0)
}

#[inline(always)]
fn copy_range(
    (source, from): (Readable, u64),
    (target, to): (Writable, u64),
) -> Result<(), CopyFailure> {
    target.copy_from(source).map_err(|gone| match gone {
        Gone::Source => CopyFailure::Source(Why::Gone.at(from)),
        Gone::Target => CopyFailure::Target(Why::Gone.at(to)),
    })
}

fn remote(map: &Map, address: u64) -> Option<Remote> {
    match &map.place {
        Place::Process(process) => process.remote(address - map.first),
        Place::Direct(_) | Place::Absent => None,
    }
}

impl Memory {
    /// Copies a payload that is in this memory to some part of `room`, and gives that part.
    pub(crate) fn gather_in<'a>(
        &self,
        spans: &[Span],
        payload: Payload,
        room: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], Unreachable> {
        let first = runs(spans, payload).next().unwrap_or_default();
        let bytes = room_aligned_like(room, first.address, payload.length as usize);
        self.gather_into(spans, payload, bytes)?;
        Ok(bytes)
    }

    /// Copies a payload that is in this memory to room that is just as long.
    fn gather_into(
        &self,
        spans: &[Span],
        payload: Payload,
        mut rest: &mut [u8],
    ) -> Result<(), Unreachable> {
        for span in runs(spans, payload) {
            let part;
            (part, rest) = rest.split_at_mut(span.length as usize);
            self.read(span.address, part)?;
        }
        Ok(())
    }

    /// Writes bytes to spans that are just as long.
    pub(crate) fn scatter(&self, spans: &[Span], mut bytes: &[u8]) -> Result<(), Unreachable> {
        spans.iter().try_for_each(|span| {
            let part;
            (part, bytes) = bytes.split_at(span.length as usize);
            self.write(span.address, part)
        })
    }

    /// [`Self::update`] for 8 bytes that may lie in two pages.
    pub(crate) fn update_spans(
        &self,
        spans: &[Span],
        update: &dyn Fn([u8; 8]) -> [u8; 8],
    ) -> Result<[u8; 8], Unreachable> {
        if let [span] = spans {
            return self.update(span.address, update);
        }
        let whole = Payload {
            first_span: Some(0),
            ..Payload::run(0, 8)
        };
        let mut old = [0; 8];
        self.gather_into(spans, whole, &mut old)?;
        self.scatter(spans, &update(old)).map(|()| old)
    }

    /// Copies a payload, which is not empty, to one run of this memory.
    #[inline(always)]
    pub(crate) fn copy_to_run(
        &self,
        source: &Source,
        payload: &Payload,
        to: u64,
    ) -> Result<(), CopyFailure> {
        let Payload {
            start,
            length,
            first_span,
        } = *payload;
        self.prefetch_next_buffer(to);
        if let (Source::Guest { memory, .. }, None) = (source, first_span)
            && let Some(source) = memory
                .unwrap_or(self)
                .recent_readable(start, length as usize)
            && let Some(target) = self.maps.recent_writable(to, length as usize)
        {
            return copy_range((source, start), (target, to));
        }
        std::hint::cold_path();
        self.copy_to_run_anywhere(source, *payload, to)
    }

    #[inline(never)]
    fn copy_to_run_anywhere(
        &self,
        source: &Source,
        payload: Payload,
        address: u64,
    ) -> Result<(), CopyFailure> {
        let Payload { start, length, .. } = payload;
        if let (Source::Guest { .. }, None) = (source, payload.first_span)
            && (self.held).hold_from_last_page(&self.maps, start, address, length as usize)
        {
            return Ok(());
        }
        self.copy_to_spans(source, payload, &[Span { address, length }])
    }

    /// Copies a payload to spans of this memory that are just as long, in ascending order.
    #[inline(never)]
    pub(crate) fn copy_to_spans(
        &self,
        source: &Source,
        payload: Payload,
        target: &[Span],
    ) -> Result<(), CopyFailure> {
        let (memory, spans, staging) = match *source {
            Source::Guest {
                memory,
                spans,
                staging,
            } => (memory.unwrap_or(self), spans, staging),
            Source::Bytes(bytes) => {
                let bytes = &bytes[payload.start as usize..][..payload.length as usize];
                return self.scatter(target, bytes).map_err(CopyFailure::Target);
            }
        };
        let (mut pieces, mut to) = (target.iter().copied(), Span::default());
        for mut from in runs(spans, payload) {
            while from.length > 0 {
                if to.length == 0 {
                    to = pieces.next().expect("the target is as long as the payload");
                }
                let length = from.length.min(to.length) as usize;
                let moved = self.copy_piece((memory, from.address), to.address, length, staging)?;
                skip(&mut from, moved as u32);
                skip(&mut to, moved as u32);
            }
        }
        Ok(())
    }

    /// Copies up to `length` bytes, and says how many.
    #[inline]
    fn copy_piece(
        &self,
        (source, from): (&Self, u64),
        to: u64,
        length: usize,
        staging: &Staging,
    ) -> Result<usize, CopyFailure> {
        if source.tap.is_none() && self.tap.is_none() {
            let (from_map, length) = source
                .maps
                .find(from, length)
                .map_err(CopyFailure::Source)?;
            let (to_map, length) = self.maps.find(to, length).map_err(CopyFailure::Target)?;
            let [from_process, to_process] =
                [from_map, to_map].map(|map| matches!(map.place, Place::Process(_)));
            // A batch from this same adapter may read what it has just written, so none of it is held.
            if (from_process || to_process)
                && length <= held::LONGEST
                && self.held.is_open()
                && self.may_bypass_writes()
                && !std::ptr::eq(source, self)
            {
                let bytes = &mut staging.room.borrow_mut();
                let bytes = room_aligned_like(bytes, from, length);
                let read_page = |page, into: &mut [u8]| source.read(page, into).is_ok();
                if !(from_process && self.held.read_ahead(from, bytes, read_page)) {
                    source.read(from, bytes).map_err(CopyFailure::Source)?;
                }
                if !(to_process && self.held.hold_payload(&self.maps, to, bytes)) {
                    self.write(to, bytes).map_err(CopyFailure::Target)?;
                    if to_process {
                        self.held.prove(to + (length as u64 - 1));
                    }
                }
                return Ok(length);
            }
            self.held.release(&self.maps);
            if let (Place::Direct(source), Place::Direct(target)) = (&from_map.place, &to_map.place)
                && let Some(source) = source.readable(from - from_map.first, length)
                && let Some(target) = target.writable(to - to_map.first, length)
            {
                return copy_range((source, from), (target, to)).map(|()| length);
            }
            if length >= copier::SHORTEST
                && self.may_bypass_writes()
                && let Some(copier) = &self.maps.copier
                && let Some((from, to)) = remote(from_map, from).zip(remote(to_map, to))
                && copier.copy(from, to, length)
            {
                return Ok(length);
            }
        }
        let room = &mut staging.room.borrow_mut();
        let bytes = room_aligned_like(room, from, length);
        source.read(from, bytes).map_err(CopyFailure::Source)?;
        self.write(to, bytes).map_err(CopyFailure::Target)?;
        Ok(length)
    }

    /// A dirty log has to see each write.
    fn may_bypass_writes(&self) -> bool {
        self.maps.log.is_none()
    }
}
