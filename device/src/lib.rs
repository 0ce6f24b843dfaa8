//! An emulated IBM eHCA InfiniBand adapter, the subnet that joins several, and a vfio-user server.
//!
//! | To | Use |
//! |---|---|
//! | Make hypercalls and access registers | [`Subnet::attach`], which gives an [`Adapter`] |
//! | Put an adapter on a VMM's PCI bus | [`PciFunction`] |
//! | Serve adapters to other processes | [`vfio_user::Server`] |
//! | Reach other machines over RoCEv2 | [`Subnet::use_roce`] |
//! | Leave the subnet to OpenSM | [`Subnet::use_external_manager`] |
//! | Move time | [`Subnet::step`] from an event loop, a [`Runner`], or [`Subnet::advance`] in tests |
//! | Take snapshots, or migrate | [`PciFunction::save`], [`Adapter::save`], [`Subnet::save`] |
//! | Provoke failures | [`Fault`], [`Subnet::set_link`], [`Subnet::inject_packet`] |
//! | See what happened | [`Subnet::status`], [`Subnet::trace`], [`Adapter::mistakes`], [`Adapter::dump`], [`Subnet::conformance`], [`Subnet::capture`], [`Replay`] |
//!
//! Behind the handles, `hca` is one adapter's firmware, rings and registers; `fabric` steps them all
//! and carries their packets; and `memory` is the only way to a guest's bytes. None of the three
//! reads a clock, sleeps or spawns, so the same inputs give the same outputs.
//!
//! ```
//! use ehca_device::mmio::bar0::{MAGIC, magic};
//! use ehca_device::{Bar, Memory, Subnet};
//!
//! let subnet = Subnet::new();
//! let adapter = subnet.attach(Memory::new(), |_vector: u16| {})?;
//! assert_eq!(adapter.load(Bar::Control, magic::OFFSET), MAGIC);
//!
//! adapter.store(Bar::Control, magic::OFFSET, 0);
//! assert_eq!(adapter.mistakes()[0].place, "magic");
//! # Ok::<(), ehca_device::Error>(())
//! ```

mod adapter;
mod admin;
mod agent;
mod capture;
mod conformance;
pub mod control;
mod dump;
mod error;
mod fabric;
mod fault;
mod hca;
mod interface;
mod memory;
mod mistake;
mod network;
mod offer;
mod pci;
mod record;
mod replay;
mod roce;
mod runner;
mod saved;
mod snapshot;
mod socket;
mod status;
mod subnet;
mod sync;
mod time;
mod trace;
mod udp;
pub mod vfio_user;

pub use adapter::Adapter;
pub use conformance::{Conformance, Finding};
pub use dump::{RingDump, RingEntry, RingKind};
pub use error::Error;
pub use fabric::Step;
pub use fault::{Action, Fault, FaultId};
pub use interface::{Bar, InterruptSink, Reply};
pub use memory::{Backing, Memory};
pub use mistake::Mistake;
pub use pci::{Msi, MsiSink, PciFunction, PciIds};
#[doc(hidden)]
pub use replay::{Checkpoint, Played};
pub use replay::{Replay, ReplayError};
pub use runner::Runner;
pub use status::{
    AdapterStatus, Counters, CqStatus, EqStatus, FaultStatus, KeyStatus, PortStatus, QpStatus,
    RoceCounters, RoceStatus, Status,
};
pub use subnet::Subnet;
pub use trace::{Named, Trace, TraceEvent, Traced};

pub use ehca_qp::{Grh, Kind, Packet, Psn, Syndrome, Transport};
pub use {ehca_mmio as mmio, vm_memory};

pub(crate) use sync::lock;
