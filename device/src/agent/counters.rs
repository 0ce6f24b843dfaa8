//! A port's counters, and the performance agent that reads and clears them.

use std::ops::RangeInclusive;

use ehca_qp::Volume;
use zerocopy::IntoBytes;

use super::smp::{Refusal, Smp};

/// What a port counts. Data is in 4-byte words, from the LRH to the ICRC. Saved state has them in this order.
#[derive(Clone, Copy)]
pub(crate) enum Counter {
    SentData,
    SentPackets,
    ReceivedData,
    ReceivedPackets,
    SentMulticast,
    ReceivedMulticast,
    /// These two follow from the others when they are read.
    SentUnicast,
    ReceivedUnicast,
    LinkDowned,
    ReceiveErrors,
    RelayErrors,
    Discards,
}

use Counter::*;

pub(crate) const COUNTERS: usize = Discards as usize + 1;

/// Totals, which wrap.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts(pub(crate) [u64; COUNTERS]);

impl Counts {
    #[inline]
    pub(crate) fn add(&mut self, counter: Counter, amount: u64) {
        self.0[counter as usize] = self.0[counter as usize].wrapping_add(amount);
    }

    #[inline]
    pub(crate) fn send(&mut self, volume: Volume) {
        self.add(SentData, volume.words);
        self.add(SentPackets, volume.packets);
    }

    #[inline]
    pub(crate) fn receive(&mut self, volume: Volume) {
        self.add(ReceivedData, volume.words);
        self.add(ReceivedPackets, volume.packets);
    }

    fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize]
    }

    /// The same traffic, as the other end of the link counts it.
    pub(crate) fn mirrored(&self) -> Self {
        let mut far = Self::default();
        for (sent, received) in [
            (SentData, ReceivedData),
            (SentPackets, ReceivedPackets),
            (SentMulticast, ReceivedMulticast),
        ] {
            far.add(sent, self.get(received));
            far.add(received, self.get(sent));
        }
        far
    }

    pub(crate) fn plus(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|index| {
            self.0[index].wrapping_add(other.0[index])
        }))
    }

    /// The counters of a port that has these totals, after those in `cleared` have been cleared. `zeros` holds the
    /// total at which each was last cleared.
    pub(crate) fn read(mut self, zeros: &mut Self, cleared: &[Counter]) -> Self {
        for (unicast, all, multicast) in [
            (SentUnicast, SentPackets, SentMulticast),
            (ReceivedUnicast, ReceivedPackets, ReceivedMulticast),
        ] {
            self.0[unicast as usize] = self.get(all).saturating_sub(self.get(multicast));
        }
        for &counter in cleared {
            zeros.0[counter as usize] = self.get(counter);
        }
        Self(std::array::from_fn(|index| {
            self.0[index].saturating_sub(zeros.0[index])
        }))
    }
}

const CLASS_PORT_INFO: u16 = 0x01;
const PORT_COUNTERS: u16 = 0x12;
const PORT_COUNTERS_EXTENDED: u16 = 0x1d;
const DATA_OFFSET: usize = 64;
const ALL_PORTS: u8 = 0xff;

/// A counter's place in an attribute: its bit in CounterSelect, its offset and its size. The others stay 0.
type Member = (Counter, u8, usize, usize);

const NARROW: &[Member] = &[
    (LinkDowned, 2, 7, 1),
    (ReceiveErrors, 3, 8, 2),
    (RelayErrors, 5, 12, 2),
    (Discards, 6, 14, 2),
    (SentData, 12, 24, 4),
    (ReceivedData, 13, 28, 4),
    (SentPackets, 14, 32, 4),
    (ReceivedPackets, 15, 36, 4),
];

const EXTENDED: &[Member] = &[
    (SentData, 0, 8, 8),
    (ReceivedData, 1, 16, 8),
    (SentPackets, 2, 24, 8),
    (ReceivedPackets, 3, 32, 8),
    (SentUnicast, 4, 40, 8),
    (ReceivedUnicast, 5, 48, 8),
    (SentMulticast, 6, 56, 8),
    (ReceivedMulticast, 7, 64, 8),
];

/// Turns a request into its reply, for a node with these `ports`. `read` is [`Counts::read`] for one of them, and
/// `home` is the one that PortSelect 0 stands for.
pub(crate) fn answer(
    request: &mut Smp,
    (ports, home): (RangeInclusive<u8>, u8),
    read: impl FnMut(u8, &[Counter]) -> Counts,
) {
    let outcome = request.check_versions().and_then(|()| {
        let members = match request.attribute.get() {
            CLASS_PORT_INFO if !request.is_set() => {
                describe_class(&mut request.as_mut_bytes()[DATA_OFFSET..]);
                return Ok(());
            }
            PORT_COUNTERS => NARROW,
            PORT_COUNTERS_EXTENDED => EXTENDED,
            _ => return Err(Refusal::Unsupported),
        };
        let chosen = match request.data[1] {
            ALL_PORTS => ports,
            0 => home..=home,
            port if ports.contains(&port) => port..=port,
            _ => return Err(Refusal::BadValue),
        };
        fill(request, members, chosen, read);
        Ok(())
    });
    request.turn_round(outcome.err());
}

fn describe_class(data: &mut [u8]) {
    const ALL_PORT_SELECT: u8 = 1;
    const EXTENDED_WIDTH: u8 = 2;
    /// 4.096 microseconds times two to this power: about a second.
    const RESPONSE_TIME: u8 = 18;
    data.fill(0);
    data[..8].copy_from_slice(&[
        1,
        1,
        ALL_PORT_SELECT | EXTENDED_WIDTH,
        0,
        0,
        0,
        0,
        RESPONSE_TIME,
    ]);
}

fn fill(
    request: &mut Smp,
    members: &[Member],
    ports: RangeInclusive<u8>,
    mut read: impl FnMut(u8, &[Counter]) -> Counts,
) {
    let selection = u16::from_be_bytes([request.data[2], request.data[3]]);
    let is_cleared = |member: &&Member| request.is_set() && selection >> member.1 & 1 != 0;
    let cleared: Vec<_> = members.iter().filter(is_cleared).map(|it| it.0).collect();
    let sum = ports.fold(Counts::default(), |sum, port| {
        sum.plus(&read(port, &cleared))
    });
    let data = &mut request.as_mut_bytes()[DATA_OFFSET..];
    data[4..].fill(0);
    for &(counter, _, offset, size) in members {
        // A counter stops at its top.
        let value = sum.get(counter).min(u64::MAX >> (64 - 8 * size));
        data[offset..][..size].copy_from_slice(&value.to_be_bytes()[8 - size..]);
    }
}
