//! InfiniBand's communication management: the exchanges that make and end a connection, and those that
//! find a datagram service. Section 12.9 of the specification has the states.

mod connection;
mod receive;
mod table;

pub(crate) use connection::Terms;
pub(super) use receive::Request;
pub(super) use table::Connections;
