//! The layouts of what the connection manager sends and receives.

pub(super) mod administration;
pub(super) mod communication;
pub(super) mod ipoib;
mod mad;

pub(crate) use administration::PathRecord;
pub(crate) use mad::Mad;
