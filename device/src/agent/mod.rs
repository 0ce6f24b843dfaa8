//! What the management agents of adapters and switches have in common (InfiniBand chapters 14 and 16).
//!
//! `smp` is a subnet management packet and `attributes` what it carries. `port_info` says how a manager may
//! change a port, and `counters` is the performance agent.

pub(crate) mod attributes;
pub(crate) mod counters;
pub(crate) mod port_info;
mod saved;
pub(crate) mod smp;
