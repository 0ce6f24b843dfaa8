//! The subnet administrator (InfiniBand chapter 15), which an eHCA guest cannot run for itself.
//!
//! It answers each management datagram with at most one: path records, multicast membership and
//! its own ClassPortInfo. Everything else is refused as unsupported.

mod administrator;
mod mad;
mod multicast;
mod path;
mod query;
mod saved;
mod selector;
#[cfg(test)]
mod tests;

pub(crate) use administrator::{Administrator, unsupported};
pub(crate) use query::PortInfo;
pub(crate) use saved::Memberships;
