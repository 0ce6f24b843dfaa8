//! Directed tests of the transport's rules, through the driver.

mod batches;
mod entries;
mod faults;
mod forbidden;
mod migration;
mod regions;
mod registers;
mod reliable;
mod states;
mod support;
mod unreliable;
