//! Work queue entries. Each is copied from its ring, and only the copy is checked and used.

mod list;
mod receive;
mod saved;
mod send;

pub(crate) use receive::{NoReceive, Receive};
pub(crate) use send::{SendCopy, SendEntry, Work, changes_a_key, fetches};
