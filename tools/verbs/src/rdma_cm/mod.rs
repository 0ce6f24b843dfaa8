//! `/dev/infiniband/rdma_cm`, served in the program's own process so that the stock librdmacm runs on it.
//!
//! librdmacm opens the node for each event channel, and writes commands to it, as Linux's `ucma.c`
//! defines them. Here a channel is a socket that is readable while it has events, and a `write` to it
//! is intercepted. A thread feeds datagrams to the [connection manager](crate::cm), and runs its timers.

mod abi;
mod channels;
mod commands;
mod datagrams;
mod entry;
mod link;
mod replies;
mod service;

pub(crate) use datagrams::{DatagramQueue, Incoming, Outgoing};
pub(crate) use entry::{command, is_channel, open};
pub(crate) use link::Link;
pub(crate) use service::{ServiceSlot, with as with_service};
