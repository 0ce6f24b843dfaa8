//! The poke language: register-level tests of the emulated eHCA, as `ehca run` and `ehca shell`
//! take them. `docs/scripts.md` describes the language.
//!
//! A script passes through `syntax`, then `check`, which resolves every name against `ehca-mmio`'s
//! tables and the `functions`, and only then `run`. A [`Session`] says where its adapters are: in
//! this process, in a server, or on a guest's PCI bus.
//!
//! ```
//! use ehca_driver::Subnet;
//! use ehca_script::Session;
//!
//! let script = "
//!     let q = qp(adapter())
//!     connect(q, q)
//!     print(q.qpx_c.state)
//!     expect q.qpedx_hcr.hold_reads == 0";
//! let mut printed = Vec::new();
//! let summary = Session::new(&Subnet::new()).run("example", script, &mut printed)?;
//! assert_eq!((summary.expectations, &printed[..]), (1, &b"RTS\n"[..]));
//! # Ok::<(), ehca_script::Error>(())
//! ```

mod adapter;
mod check;
mod closable_link;
mod code;
mod complete;
mod error;
mod functions;
mod help;
mod limits;
mod memory;
mod names;
mod pci;
mod run;
mod session;
mod show;
mod sources;
mod syntax;
mod types;
mod value;
mod world;

pub use error::{Error, ErrorKind};
pub use session::{Session, Summary};
// Only for the `ehca` command.
#[doc(hidden)]
pub use {
    complete::Completer, help::help, limits::MAX_SCRIPT, syntax::is_unfinished, world::PacketsSeen,
};
