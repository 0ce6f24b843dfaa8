//! Directed tests of the transport's rules, through the driver.

mod batches;
mod deep_reads;
mod entries;
mod fast_registration;
mod faults;
mod forbidden;
mod migration;
mod regions;
mod registers;
mod reliable;
mod resizing;
mod states;
mod support;
mod unreliable;
