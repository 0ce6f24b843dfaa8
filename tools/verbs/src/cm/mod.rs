//! The RDMA connection manager, which on hardware is the kernel's work. It does no I/O and reads no
//! clock: commands, datagrams and time come in, and it acts through a [`Host`].
//!
//! | Part | Does | In Linux |
//! |---|---|---|
//! | `ids` | Addresses, ports, listeners and events | `cma.c` |
//! | `connections` | InfiniBand's communication management, chapter 12 of its specification | `cm.c` |
//! | `queries` | Path records and multicast joins, from the subnet administrator | `sa_query.c` |
//! | `neighbours` | Finds a guest by its IPoIB address | ARP and neighbour discovery |
//!
//! Alternate paths, ECE and service records are left out.

mod address;
mod connections;
mod event;
mod host;
mod ids;
mod neighbours;
mod queries;
#[cfg(test)]
mod tests;
mod timers;
mod wire;

pub(crate) use address::{AF_IB, Address, IbAddress};
pub(crate) use event::{Datagram, Detail, Event, EventKind, Parameters};
pub(crate) use host::{Group, Host, IpoibDestination, Port, Refusal, Result, Route};
pub(crate) use ids::{Id, Manager, QpAttributes, Setting};
pub(crate) use wire::{Mad, PathRecord};
