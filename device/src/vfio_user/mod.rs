//! Adapters served over vfio-user, the protocol by which a VMM attaches a PCI device that lives in
//! another process.
//!
//! [`Server`] is one thread that watches every socket and steps the subnet. [`Client`] is the other
//! end, for drivers that are host processes.
//!
//! ```
//! use ehca_device::mmio::bar0::MAGIC;
//! use ehca_device::vfio_user::{Client, Server};
//! use ehca_device::{Bar, Subnet};
//!
//! # let directory = tempfile::tempdir()?;
//! # let socket = directory.path().join("hca0.sock");
//! let mut server = Server::new(&Subnet::new())?;
//! server.serve(&socket)?;
//! let _thread = server.spawn()?;
//!
//! let mut magic = [0; 8];
//! Client::connect(&socket)?.read(Bar::Control, 0, &mut magic)?;
//! assert_eq!(u64::from_be_bytes(magic), MAGIC);
//! # Ok::<(), std::io::Error>(())
//! ```

mod client;
mod connection;
#[doc(hidden)]
pub mod directory;
mod eventfd;
mod maps;
mod migration;
mod protocol;
mod proxy;
mod server;
mod session;
mod sharing;
mod windows;

use std::path::{Path, PathBuf};

#[doc(hidden)]
pub use crate::memory::CopyingThread;
pub use client::Client;
#[doc(hidden)]
pub use proxy::connect_for_another;
pub use server::{Server, ServerThread};

/// The socket of adapter `index` in an `ehca serve` directory.
pub fn adapter_socket(directory: impl AsRef<Path>, index: usize) -> PathBuf {
    directory.as_ref().join(format!("hca{index}.sock"))
}

/// The socket in an `ehca serve` directory that gives each client an adapter of its own.
pub fn any_socket(directory: impl AsRef<Path>) -> PathBuf {
    directory.as_ref().join("any.sock")
}
