//! A guest's memory in a replay.
//!
//! A guest on real time changes its memory while a step runs, so one byte can have several values in one
//! event. Each read of a byte gets the next value that was recorded for it, whatever the size of the read
//! and its place among the others. When those run out, it gets the last that is known.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::image::{Image, pieces};
use crate::lock;
use crate::memory::tap::{Event, Log, StandIn};
use crate::memory::{Unreachable, Why};

const PAGE: usize = 4096;
/// The most recorded accesses that one search looks at. A step makes fewer to any page.
const SEARCH_LIMIT: usize = 4096;

/// Part of a recorded access, within one page.
struct Piece {
    /// The access's place among those of its event.
    order: usize,
    start: usize,
    bytes: Vec<u8>,
}

/// The recorded reads or writes of an event that the adapter has yet to make, by page and in order.
#[derive(Default)]
struct Pending(BTreeMap<u64, VecDeque<Piece>>);

/// A range of a page that a piece supplies, with that piece's place in the page's list.
type Supply = (usize, Range<usize>);

/// Finds the earliest piece for each byte in a range of a page. The result follows the list's order.
fn supplies(list: &VecDeque<Piece>, wanted: Range<usize>) -> Vec<Supply> {
    let (mut gaps, mut found) = (vec![wanted], Vec::new());
    for (index, piece) in list.iter().enumerate().take(SEARCH_LIMIT) {
        let (start, end) = (piece.start, piece.start + piece.bytes.len());
        while let Some(at) = gaps
            .iter()
            .position(|gap| gap.start < end && start < gap.end)
        {
            let gap = gaps.remove(at);
            found.push((index, gap.start.max(start)..gap.end.min(end)));
            let sides = [gap.start..start, end..gap.end];
            gaps.splice(at..at, sides.into_iter().filter(|side| !side.is_empty()));
        }
        if gaps.is_empty() {
            break;
        }
    }
    found
}

impl Pending {
    fn add(&mut self, order: usize, address: u64, bytes: &[u8]) {
        for (page, part, offset) in pieces::<PAGE>(address, bytes.len()) {
            let (start, bytes) = (part.start, bytes[offset..][..part.len()].to_vec());
            let list = self.0.entry(page).or_default();
            list.push_back(Piece {
                order,
                start,
                bytes,
            });
        }
    }

    /// Visits the next value of each byte that has one, with its offset in the range and its access's order.
    fn visit(&self, address: u64, length: usize, mut visit: impl FnMut(usize, &[u8], usize)) {
        for (page, part, offset) in pieces::<PAGE>(address, length) {
            let Some(list) = self.0.get(&page) else {
                continue;
            };
            for (index, range) in supplies(list, part.clone()) {
                let piece = &list[index];
                let bytes = &piece.bytes[range.start - piece.start..][..range.len()];
                visit(offset + range.start - part.start, bytes, piece.order);
            }
        }
    }

    /// Drops the next value of each byte.
    fn consume(&mut self, address: u64, length: usize) {
        for (page, part, _) in pieces::<PAGE>(address, length) {
            let Some(list) = self.0.get_mut(&page) else {
                continue;
            };
            // From the back, so that what is left to do keeps its place.
            for (index, range) in supplies(list, part).into_iter().rev() {
                let piece = &mut list[index];
                let (order, start) = (piece.order, range.end);
                let bytes = piece.bytes.split_off(range.end - piece.start);
                piece.bytes.truncate(range.start - piece.start);
                let is_spent = piece.bytes.is_empty();
                if !bytes.is_empty() {
                    list.insert(
                        index + 1,
                        Piece {
                            order,
                            start,
                            bytes,
                        },
                    );
                }
                if is_spent {
                    list.remove(index);
                }
            }
        }
    }
}

/// A recorded access that found the memory out of reach.
struct Failure {
    order: usize,
    address: u64,
    length: usize,
    why: Why,
}

/// What the present event holds for one adapter.
#[derive(Default)]
struct Script {
    reads: Pending,
    /// Kept only beside failures, to tell which writes succeeded.
    writes: Pending,
    failures: Vec<Failure>,
}

/// Fails an access if the recorded one did, given the `successes` of its kind.
fn check(
    failures: &mut Vec<Failure>,
    successes: &Pending,
    address: u64,
    length: usize,
) -> Result<(), Unreachable> {
    if failures.is_empty() {
        return Ok(());
    }
    let (mut covered, mut first_success) = (0, usize::MAX);
    successes.visit(address, length, |_, bytes, order| {
        (covered, first_success) = (covered + bytes.len(), first_success.min(order));
    });
    take_failure(failures, address, length, first_success)?;
    // An access of another size fails where it meets a failure with bytes that no success vouches for.
    let overlaps = |failure: &&Failure| {
        failure.address.wrapping_sub(address) < length as u64
            || address.wrapping_sub(failure.address) < failure.length as u64
    };
    match failures.iter().find(overlaps) {
        Some(failure) if covered < length => Err(failure.why.at(address)),
        _ => Ok(()),
    }
}

/// Uses up the failure of this very range, if one was recorded before the access numbered `before`.
fn take_failure(
    failures: &mut Vec<Failure>,
    address: u64,
    length: usize,
    before: usize,
) -> Result<(), Unreachable> {
    let matches = |it: &Failure| (it.address, it.length) == (address, length) && it.order < before;
    let found = failures.iter().position(matches);
    found.map_or(Ok(()), |index| Err(failures.remove(index).why.at(address)))
}

/// The memory of all of a replay's guests.
#[derive(Default)]
pub(super) struct Guests {
    /// By adapter index.
    scripts: BTreeMap<usize, Script>,
    /// What the adapters have read and written lately.
    pub(super) image: Image,
}

impl Guests {
    /// Lays out what an adapter is to meet in the present event.
    pub(super) fn expect(&mut self, adapter: usize, log: &Log) {
        let script = self.scripts.entry(adapter).or_default();
        let has_failures = (log.iter()).any(|(event, _)| matches!(event, Event::Failure { .. }));
        for (order, (event, bytes)) in log.iter().enumerate() {
            match event {
                Event::Read { address } => script.reads.add(order, address, bytes),
                Event::Write { address } if has_failures => {
                    script.writes.add(order, address, bytes)
                }
                Event::Failure {
                    address,
                    length,
                    why,
                } if script.failures.len() < SEARCH_LIMIT => {
                    script.failures.push(Failure {
                        order,
                        address,
                        length,
                        why,
                    });
                }
                _ => {}
            }
        }
    }

    /// Ends an event. What was recorded and has not been read stays known, for an adapter that reads it later.
    pub(super) fn end_event(&mut self) {
        for (adapter, script) in std::mem::take(&mut self.scripts) {
            for (page, list) in script.reads.0 {
                for piece in list {
                    let address = page * PAGE as u64 + piece.start as u64;
                    self.image.write(adapter, address, &piece.bytes);
                }
            }
        }
    }

    /// Where the first byte of a range lies that the recording does not hold.
    fn first_unknown(&self, adapter: usize, address: u64, length: usize) -> Option<u64> {
        let mut known = vec![false; length];
        self.image.mark_known(adapter, address, &mut known);
        if let Some(script) = self.scripts.get(&adapter) {
            (script.reads).visit(address, length, |offset, bytes, _| {
                known[offset..][..bytes.len()].fill(true)
            });
        }
        let offset = known.iter().position(|&is_known| !is_known)?;
        Some(address.wrapping_add(offset as u64))
    }

    fn recall(&self, adapter: usize, address: u64, into: &mut [u8]) {
        self.image.read(adapter, address, into);
        if let Some(script) = self.scripts.get(&adapter) {
            script.reads.visit(address, into.len(), |offset, bytes, _| {
                into[offset..][..bytes.len()].copy_from_slice(bytes);
            });
        }
    }
}

/// One adapter's view of [`Guests`].
pub(super) struct Guest {
    pub(super) adapter: usize,
    pub(super) all: Arc<Mutex<Guests>>,
}

impl StandIn for Guest {
    fn probe(&mut self, address: u64, length: usize) -> Result<(), Unreachable> {
        // A check that succeeded left no trace, so only a failure of the same range can fail one.
        match lock(&self.all).scripts.get_mut(&self.adapter) {
            Some(script) => take_failure(&mut script.failures, address, length, usize::MAX),
            None => Ok(()),
        }
    }

    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), Unreachable> {
        let guests = &mut *lock(&self.all);
        guests.recall(self.adapter, address, into);
        if let Some(script) = guests.scripts.get_mut(&self.adapter) {
            check(&mut script.failures, &script.reads, address, into.len())?;
            script.reads.consume(address, into.len());
        }
        guests.image.write(self.adapter, address, into);
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Unreachable> {
        let guests = &mut *lock(&self.all);
        if let Some(script) = guests.scripts.get_mut(&self.adapter) {
            check(&mut script.failures, &script.writes, address, bytes.len())?;
            script.writes.consume(address, bytes.len());
        }
        guests.image.write(self.adapter, address, bytes);
        Ok(())
    }

    fn recall(&self, address: u64, into: &mut [u8]) -> Result<(), Unreachable> {
        let guests = lock(&self.all);
        guests.recall(self.adapter, address, into);
        let unknown = guests.first_unknown(self.adapter, address, into.len());
        unknown.map_or(Ok(()), |address| Err(Why::NotRecorded.at(address)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guest(events: &[(Event, &[u8])]) -> Guest {
        let (mut log, mut guests) = (Log::default(), Guests::default());
        events
            .iter()
            .for_each(|&(event, bytes)| log.push(event, bytes));
        guests.expect(0, &log);
        let all = Arc::new(Mutex::new(guests));
        Guest { adapter: 0, all }
    }

    #[test]
    fn each_byte_gives_its_recorded_values_in_order_to_reads_of_any_size() {
        const START: u64 = PAGE as u64 - 20;
        for seed in 0..200 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let mut range = || (random.usize(..40), random.usize(1..=24));
            let mut values = vec![VecDeque::new(); 64];
            let mut recorded = Vec::new();
            for value in 1..=12 {
                let (start, length) = range();
                (values[start..][..length].iter_mut()).for_each(|byte| byte.push_back(value));
                recorded.push((START + start as u64, vec![value; length]));
            }
            let reads = recorded
                .iter()
                .map(|&(address, ref bytes)| (Event::Read { address }, &bytes[..]));
            let (mut guest, mut latest) = (guest(&reads.collect::<Vec<_>>()), [0; 64]);
            for _ in 0..20 {
                let (start, length) = range();
                for at in start..start + length {
                    latest[at] = values[at].pop_front().unwrap_or(latest[at]);
                }
                let mut bytes = vec![0xff; length];
                guest.read(START + start as u64, &mut bytes).unwrap();
                assert_eq!(bytes, latest[start..][..length], "seed {seed}");
            }
        }
    }

    #[test]
    fn an_access_fails_where_and_when_the_recorded_one_did() {
        let failure = |address, length| {
            let why = Why::Unmapped;
            (
                Event::Failure {
                    address,
                    length,
                    why,
                },
                &[][..],
            )
        };
        let write = (Event::Write { address: 0 }, &[1; 8][..]);
        // The second half of a burst is not mapped, so it is tried again packet by packet.
        let events = [failure(0, 16), write, failure(8, 8)];
        let attempts = |guest: &mut Guest, ranges: &[(u64, usize)]| -> Vec<bool> {
            let write = |&(address, length)| guest.write(address, &vec![1; length]).is_ok();
            ranges.iter().map(write).collect()
        };
        assert_eq!(
            attempts(&mut guest(&events), &[(0, 16), (0, 8), (8, 8)]),
            [false, true, false]
        );
        assert_eq!(
            attempts(&mut guest(&events), &[(0, 4), (4, 8), (16, 8)]),
            [true, false, true]
        );
        // The memory goes away between two writes.
        let mut guest = guest(&[write, failure(0, 8)]);
        assert_eq!(attempts(&mut guest, &[(0, 8), (0, 8)]), [true, false]);
    }
}
