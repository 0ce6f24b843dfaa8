//! What the kernel does for RDMA CM when programs share a machine: it keeps their ports apart, and
//! ends the connections of a program that has died.
//!
//! Here each program has an adapter of its own, so the server keeps that table. Clients of the `any`
//! socket reach it by a command of ours. This serves the verbs library, and is no stable interface.

mod farewells;
mod ports;
mod request;
mod table;

pub use request::{Binding, Farewell, Location, Request, Service};
pub(super) use table::{Directory, Tenant};
