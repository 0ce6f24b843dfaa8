//! Subnet management in one process: the administrator, the agents, the counters and an external manager.

mod administrator;
mod agents;
mod console;
mod counters;
mod external;
#[path = "../transport/support.rs"]
mod support;
