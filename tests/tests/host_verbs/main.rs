//! `ehca exec`, and stock verbs programs under it.
//!
//! The ignored tests need the packages in `.ci/verbs.packages`, and `guest` needs a guest image too.
//! `current` needs newer programs than Debian's.

mod cm;
mod cm_guest;
mod command;
mod compiler;
mod current;
mod delivery;
mod diagnostics;
mod guest;
mod loading;
mod managed_guest;
mod opensm;
mod process;
mod sandbox;
mod scenarios;
mod steady_rping;
mod stock;
mod sysfs;
mod ucx;
