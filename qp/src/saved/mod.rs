//! A queue pair's transport as saved state holds it, and the checks that restoring makes.
//!
//! `format` is part of a stored format, and knows nothing of the live structures. The requester and the
//! responder each convert their own part.

pub(crate) mod format;
mod list;
mod queue_pair;

pub use format::{Service, TransportState};
pub use list::List;

/// The rule that saved state breaks.
pub type Inconsistency = &'static str;

/// No running total gets this high, so one that is restored below it cannot overflow.
pub const MAX_TOTAL: u64 = 1 << 62;

/// Checks one rule.
pub fn check(holds: bool, otherwise: Inconsistency) -> Result<(), Inconsistency> {
    holds.then_some(()).ok_or(otherwise)
}
