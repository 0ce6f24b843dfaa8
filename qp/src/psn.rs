//! Packet sequence numbers.

use std::ops::Add;

const MASK: u32 = 0xff_ffff;

/// A 24-bit packet sequence number, which wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Psn(u32);

impl Psn {
    /// Half the number space: the most packets that may be unacknowledged.
    pub(crate) const WINDOW: u32 = 1 << 23;

    /// The PSN in the low 24 bits of `value`.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & MASK)
    }

    /// The number.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// How many steps forward lead from `earlier` to this one.
    #[inline]
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & MASK
    }

    /// Whether this is one of the [`Self::WINDOW`] numbers before `other`.
    #[inline]
    pub(crate) const fn is_before(self, other: Self) -> bool {
        self.since(other) >= Self::WINDOW
    }

    #[inline]
    pub(crate) const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    #[inline]
    fn add(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_survives_the_wrap() {
        let last = Psn::new(MASK);
        assert_eq!(last + 3, Psn::new(2));
        assert_eq!((last + 3).since(last), 3);
        assert!(last.is_before(last + 1) && last.is_before(last + Psn::WINDOW));
        assert!(!last.is_before(last) && !(last + 1).is_before(last));
        assert_eq!(Psn::new(0).previous(), last);
    }
}
