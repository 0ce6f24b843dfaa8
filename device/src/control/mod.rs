//! The control socket of a running server: status, faults, traces, and pokes at a live adapter.
//!
//! [`Server::serve_control`](crate::vfio_user::Server::serve_control) offers it and [`Client`] uses
//! it. Requests and answers are lines of JSON, private to one version of this crate.

mod client;
mod connection;
mod protocol;

pub use client::{Client, socket};
pub(crate) use connection::Connection;
// For `ehca trace` alone. Other programs read its JSON.
#[doc(hidden)]
pub use {
    client::TraceStream,
    protocol::{TRACE_KINDS, TraceFilter, TraceLine},
};
