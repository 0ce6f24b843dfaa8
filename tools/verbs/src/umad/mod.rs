//! `/dev/infiniband/umadN` and `issmN`, served in the program's own process so that the stock libibumad runs on them.
//!
//! An open node is a socket that is readable while a message waits, and `read`, `write` and `ioctl` on it are
//! intercepted, in `entry`. They do what Linux's `user_mad.c` defines. `agents` and `rmpp` stand in for the kernel's
//! layer beneath that, and have no I/O. The thread and the QP1s are shared with [RDMA CM](crate::rdma_cm).

mod abi;
mod agents;
mod entry;
mod firmware;
mod mad;
mod nodes;
mod ports;
mod rmpp;
#[cfg(test)]
mod tests;

pub(crate) use entry::{control, is_node, open, read, write};
pub(crate) use firmware::{await_manager, read_counters};
pub(crate) use nodes::{Kind, Nodes};
