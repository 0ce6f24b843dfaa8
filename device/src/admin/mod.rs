//! The subnet administrator (InfiniBand chapter 15), which an eHCA guest cannot run for itself.
//!
//! It knows paths, multicast groups and, in `inventory`, the subnet's nodes, ports and links. Everything else is
//! refused as unsupported.

mod administrator;
mod inventory;
mod mad;
mod multicast;
mod path;
mod query;
mod saved;
mod selector;
#[cfg(test)]
mod tests;
mod transfers;

pub(crate) use administrator::{Administrator, unsupported};
pub(crate) use inventory::Record;
pub(crate) use query::PortInfo;
pub(crate) use saved::Memberships;
