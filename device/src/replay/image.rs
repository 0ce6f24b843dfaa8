//! The scattered bytes of a guest's memory that a replay knows.

use std::collections::BTreeMap;
use std::sync::Arc;

const LINE: usize = 256;
/// 64 MiB of bytes, if the lines are full.
const MAX_LINES: usize = 1 << 18;

#[derive(Clone, Default, PartialEq)]
pub(super) struct Image {
    /// By adapter and line number. Clones share a line until one of them writes to it.
    lines: BTreeMap<(usize, u64), Arc<[Option<u8>; LINE]>>,
}

/// Cuts a range into blocks of `SIZE`, and gives each block's number, its part, and that part's offset in the range.
pub(super) fn pieces<const SIZE: usize>(
    address: u64,
    length: usize,
) -> impl Iterator<Item = (u64, std::ops::Range<usize>, usize)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (at, offset) = (address.wrapping_add(done as u64), done);
        let start = at as usize % SIZE;
        let count = (length - done).min(SIZE - start);
        done += count;
        (count > 0).then_some((at / SIZE as u64, start..start + count, offset))
    })
}

impl Image {
    /// The bytes that it takes.
    pub(super) fn size(&self) -> usize {
        self.lines.len() * size_of::<[Option<u8>; LINE]>()
    }

    /// When it is full it forgets everything, so that a replay's memory is bounded.
    pub(super) fn write(&mut self, adapter: usize, address: u64, bytes: &[u8]) {
        if self.lines.len() > MAX_LINES {
            self.lines.clear();
        }
        for (line, part, offset) in pieces::<LINE>(address, bytes.len()) {
            let line = self
                .lines
                .entry((adapter, line))
                .or_insert_with(|| Arc::new([None; LINE]));
            Arc::make_mut(line)[part]
                .iter_mut()
                .zip(&bytes[offset..])
                .for_each(|(known, &byte)| *known = Some(byte));
        }
    }

    /// Bytes that it does not know read as 0.
    pub(super) fn read(&self, adapter: usize, address: u64, into: &mut [u8]) {
        into.fill(0);
        for (line, part, offset) in pieces::<LINE>(address, into.len()) {
            let known = self
                .lines
                .get(&(adapter, line))
                .map_or(&[][..], |line| &line[part]);
            into[offset..]
                .iter_mut()
                .zip(known)
                .for_each(|(byte, known)| *byte = known.unwrap_or(0));
        }
    }

    /// Marks the bytes of a range that it knows.
    pub(super) fn mark_known(&self, adapter: usize, address: u64, known: &mut [bool]) {
        for (line, part, offset) in pieces::<LINE>(address, known.len()) {
            let bytes = self
                .lines
                .get(&(adapter, line))
                .map_or(&[][..], |line| &line[part]);
            (known[offset..].iter_mut().zip(bytes)).for_each(|(mark, byte)| *mark = byte.is_some());
        }
    }

    /// Whether `other` has every byte that this one has.
    pub(super) fn is_part_of(&self, other: &Self) -> bool {
        self.lines.iter().all(|(key, line)| {
            other.lines.get(key).is_some_and(|others| {
                (line.iter().zip(others.iter()))
                    .all(|(byte, other)| byte.is_none() || byte == other)
            })
        })
    }

    /// The lowest adapter and address at which two images differ, with the byte of each.
    pub(super) fn first_difference(&self, other: &Self) -> Option<(usize, u64, [Option<u8>; 2])> {
        let differs = |key: &&(usize, u64)| self.lines.get(key) != other.lines.get(key);
        let key = [self, other]
            .into_iter()
            .filter_map(|image| image.lines.keys().find(differs))
            .min()?;
        let bytes = |index: usize| {
            [self, other].map(|image| image.lines.get(key).and_then(|line| line[index]))
        };
        let index = (0..LINE).find(|&index| bytes(index)[0] != bytes(index)[1])?;
        Some((key.0, key.1 * LINE as u64 + index as u64, bytes(index)))
    }
}
