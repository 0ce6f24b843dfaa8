//! The adapter on QEMU's pseries machine. `docs/pseries.md` lists what these tests need.
//!
//! `command` needs nothing. `qtest` needs QEMU and drives its device with no guest. The tests named
//! `pseries_*` boot Linux 4.4 guests, in which IBM's own driver is the judge.

mod command;
mod errors;
mod guest;
mod host;
mod initramfs;
mod migration;
mod monitor;
mod qtest;
mod recording;
mod traffic;
mod verbs;
