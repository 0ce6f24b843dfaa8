//! The libibverbs interface over [`ehca_driver`]. `ehca exec` preloads this as a shared library.
//!
//! It defines the functions of libibverbs that take a device, a context or an object, and `loader`
//! makes the real library refuse any newer ones. A process gets one adapter, `ehca0`, which all its
//! contexts share. It also shows the device in `/sys` and `/dev`, and serves the nodes under the stock
//! librdmacm and libibumad.
//!
//! # Safety
//! Callers are C programs, bound by the manual pages of libibverbs. An argument that those require
//! to be a live object or a filled structure is declared here as a reference.

mod abi;
mod adapter;
mod address;
mod cm;
mod context;
mod cq;
mod cq_ex;
mod device;
mod error;
mod ethernet;
mod events;
mod explain;
mod handle;
mod intercept;
mod joining;
mod loader;
mod logger;
mod memory;
mod node;
mod notices;
mod port_events;
mod qp;
mod query;
mod rdma_cm;
mod shield;
mod signals;
mod srq;
mod umad;
mod unsupported;

/// The environment variable that names the directory of the subnet's sockets.
pub const DIRECTORY_VARIABLE: &str = ehca_sysfs::DIRECTORY_VARIABLE;

/// A panic ends the process at the C boundary, so a poisoned lock is never seen.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poison| poison.into_inner())
}

/// The seeds of a test that feeds damaged input. `EHCA_FUZZ_ROUNDS` multiplies their number.
#[cfg(test)]
fn seeds(count: u64) -> std::ops::Range<u64> {
    0..count * std::env::var("EHCA_FUZZ_ROUNDS").map_or(1, |factor| factor.parse().unwrap())
}
