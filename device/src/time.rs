//! Time as the core keeps it: nanoseconds from any fixed origin, which it is always told.

use std::time::Duration;

use ehca_qp::Nanos;

/// The deadline of what has none.
pub(crate) const NEVER: Nanos = Nanos::MAX;
/// The latest time, which leaves room to add any delay.
pub(crate) const LATEST: Nanos = Nanos::MAX / 2;

pub(crate) fn nanos(time: Duration) -> Nanos {
    time.as_nanos().min(LATEST.into()) as Nanos
}
