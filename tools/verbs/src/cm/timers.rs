//! At most one deadline for each key.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(super) struct Timers<K> {
    in_order: BTreeSet<(Duration, K)>,
    by_key: BTreeMap<K, Duration>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        let (in_order, by_key) = Default::default();
        Self { in_order, by_key }
    }
}

impl<K: Copy + Ord> Timers<K> {
    pub(super) fn set(&mut self, key: K, deadline: Duration) {
        self.cancel(key);
        self.in_order.insert((deadline, key));
        self.by_key.insert(key, deadline);
    }

    pub(super) fn cancel(&mut self, key: K) {
        if let Some(deadline) = self.by_key.remove(&key) {
            self.in_order.remove(&(deadline, key));
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Duration> {
        self.in_order.first().map(|&(deadline, _)| deadline)
    }

    pub(super) fn take_due(&mut self, now: Duration) -> Option<K> {
        let &(_, key) = self.in_order.first().filter(|it| it.0 <= now)?;
        self.cancel(key);
        Some(key)
    }
}

/// InfiniBand gives times as powers of two of 4.096 microseconds, in five bits.
pub(super) const fn from_exponent(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << (exponent & 0x1f))
}
