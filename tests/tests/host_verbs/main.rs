//! `ehca exec`, and stock verbs programs under it.
//!
//! The ignored tests need the packages in `.ci/verbs.packages`, and `guest` needs a guest image too.

mod cm;
mod cm_guest;
mod command;
mod compiler;
mod guest;
mod loading;
mod process;
mod sandbox;
mod scenarios;
mod stock;
mod sysfs;
