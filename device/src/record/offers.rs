//! How a recording names what its adapters offered.

use ehca_mmio::extension::Features;
use ehca_mmio::query::{Capabilities, PageSizes};

use crate::offer::{Offer, Pace};

/// What the first release offered. These numbers never change, and a new member gets the value that
/// keeps that release's behaviour.
pub(crate) const VERSION_1: Offer = Offer {
    features: Features::from_bits_retain(0x1f),
    capabilities: Capabilities::from_bits_retain(0x7994_2000_0000_0000),
    page_sizes: PageSizes::from_bits_retain(0xe000_0000),
    queue_pairs: 32768,
    completion_queues: 32768,
    regions: 1 << 18,
    windows: 1 << 16,
    pages: 1 << 24,
    eq_entries: 1 << 20,
    cq_entries: 1 << 22,
    work_slots: 1 << 15,
    sges: 252,
    reads: 4,
    multicast_groups: 1024,
    group_members: 64,
    wakes_for_late_work: false,
    pace: Pace {
        send_window: 16,
        turn: 64,
        step: 512,
    },
};

/// The most that a recording may name. The pace is bounded so that one event's work is.
const MAX_OFFER: Offer = Offer {
    pace: Pace {
        send_window: 64,
        turn: 256,
        step: 2048,
    },
    ..Offer::CURRENT
};

/// A member of an [`Offer`], as the number that a file holds.
trait Member: Sized {
    fn number(self) -> u64;
    /// The member that a number stands for, unless it goes beyond `most`.
    fn parse(number: u64, most: Self) -> Option<Self>;
}

impl Member for u32 {
    fn number(self) -> u64 {
        self.into()
    }

    fn parse(number: u64, most: Self) -> Option<Self> {
        (number.try_into().ok()).filter(|limit| (1..=most).contains(limit))
    }
}

impl Member for bool {
    fn number(self) -> u64 {
        self.into()
    }

    fn parse(number: u64, most: Self) -> Option<Self> {
        (number <= most.number()).then_some(number == 1)
    }
}

macro_rules! flag_members {
    ($($type:ty),*) => {$(
        impl Member for $type {
            fn number(self) -> u64 {
                self.bits().into()
            }

            fn parse(number: u64, most: Self) -> Option<Self> {
                (number & !most.number() == 0).then(|| Self::from_bits_retain(number as _))
            }
        }
    )*};
}
flag_members!(Features, Capabilities, PageSizes);

/// The members' names are part of the file format. The pattern fails to compile if one is left out.
macro_rules! members {
    ($($name:ident),*; $($paced:ident),*) => {
        pub(crate) fn describe(offer: &Offer) -> Vec<(&'static str, u64)> {
            let Offer { $($name,)* pace: Pace { $($paced,)* } } = *offer;
            vec![$((stringify!($name), $name.number()),)* $((stringify!($paced), $paced.number()),)*]
        }

        /// Sets one member, unless this release lacks it or cannot offer that value.
        pub(crate) fn set(offer: &mut Offer, name: &str, number: u64) -> Option<()> {
            match name {
                $(stringify!($name) => offer.$name = Member::parse(number, MAX_OFFER.$name)?,)*
                $(stringify!($paced) => offer.pace.$paced = Member::parse(number, MAX_OFFER.pace.$paced)?,)*
                _ => return None,
            }
            Some(())
        }
    };
}
members!(
    features, capabilities, page_sizes, queue_pairs, completion_queues, regions, windows, pages,
    eq_entries, cq_entries, work_slots, sges, reads, multicast_groups, group_members,
    wakes_for_late_work;
    send_window, turn, step
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_release_can_offer_what_it_records_and_what_the_first_did() {
        for named in [Offer::CURRENT, VERSION_1] {
            let mut offer = MAX_OFFER;
            for (name, number) in describe(&named) {
                assert_eq!(set(&mut offer, name, number), Some(()), "{name}");
            }
            assert_eq!(offer, named);
        }
    }

    #[test]
    fn what_it_cannot_offer_is_refused() {
        let refused = [
            ("features", 1 << 63),
            ("reads", 1 << 32 | 1),
            ("regions", u32::MAX.into()),
            ("turn", 0),
            ("wakes_for_late_work", 2),
            ("lanes", 1),
        ];
        for (name, number) in refused {
            assert_eq!(set(&mut Offer::default(), name, number), None, "{name}");
        }
    }
}
