//! RoCEv2.
//!
//! `port` and `transport` use a simulated network and no socket. The other tests make network namespaces of
//! their own, need the packages in `.ci/roce.packages`, and are ignored.

mod interface;
mod machines;
mod port;
mod programs;
mod simulation;
mod soft_roce;
#[path = "../host_verbs/steady_rping.rs"]
mod steady_rping;
#[path = "../transport/support.rs"]
mod support;
mod transport;
