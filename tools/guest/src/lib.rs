//! Starts Debian guests under QEMU with an emulated eHCA attached, without root.
//!
//! An [`Image`] is QEMU, a kernel and a root file system with the stock RDMA tools. They come from
//! the Debian mirror that the machine already uses and are unpacked into a cache. A [`Driver`]
//! adds our kernel module and rdma-core provider. A [`Guest`] boots an image under TCG, attaches
//! adapters by their vfio-user sockets, and runs shell commands as [`Job`]s. This crate does not
//! serve adapters: start a server first.
//!
//! ```no_run
//! use ehca_guest::{Driver, Guest, Image, Kernel};
//!
//! let progress = |step: &str| eprintln!("{step}");
//! let image = Image::prepare(Kernel::V6_1, &progress)?;
//! let driver = Driver::build(&image, &progress)?;
//! let guest = Guest::builder(&image).adapter("subnet/hca0.sock").driver(&driver).boot()?;
//! assert!(guest.check("ibv_devinfo")?.contains("PORT_ACTIVE"));
//! # Ok::<(), ehca_guest::Error>(())
//! ```
//!
//! The host is x86-64 Linux with `apt-get`, `dpkg-deb` and `tar`. The driver also needs `cargo`,
//! `gcc`, `make` and `python3`.

mod archive;
mod cache;
mod driver;
mod error;
mod guest;
mod image;
mod job;
mod mirror;
mod module;
mod own_kernel;
mod qemu;
mod tool;
mod tsc;

pub use driver::Driver;
pub use error::Error;
pub use guest::{Builder, Guest};
pub use image::{Image, Kernel};
pub use job::{Job, Output, quote};
pub use module::Module;

/// Told what a slow step is doing, a line at a time.
pub type Progress<'a> = &'a dyn Fn(&str);

pub(crate) type Result<T> = std::result::Result<T, Error>;
