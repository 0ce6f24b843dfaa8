//! The requests, which travel as JSON.

#![allow(missing_docs, reason = "it is no stable interface")]

use serde::{Deserialize, Serialize};

/// Numbers such as `id` are the client's own.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Takes a port, or changes how `id` holds one. Port 0 asks for any. The answer is the port, or
    /// null if it is in use.
    Bind {
        id: u32,
        binding: Binding,
    },
    Release {
        id: u32,
    },
    /// The answer is the listener's [`Location`], or null.
    Find(Service),
    /// Sets or withdraws what to send for a connection if the client goes away.
    Bequeath {
        id: u32,
        farewell: Option<Farewell>,
    },
}

/// An address and port in one of RDMA CM's port spaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub space: u16,
    pub port: u16,
    /// As in a socket address.
    pub family: u16,
    /// `None` stands for every address.
    pub address: Option<[u8; 16]>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Binding {
    pub service: Service,
    /// It leaves the port to other address families.
    pub family_only: bool,
    /// It shares the port with others that do so.
    pub shared: bool,
    /// Where connection requests go, once it listens.
    pub listener: Option<Location>,
}

/// A port of an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub gid: [u8; 16],
    pub lid: u16,
}

/// A management datagram from one QP1 to another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Farewell {
    pub slid: u16,
    pub dlid: u16,
    /// On Ethernet, the source and the destination.
    pub gids: Option<[[u8; 16]; 2]>,
    pub pkey: u16,
    pub datagram: Vec<u8>,
}
