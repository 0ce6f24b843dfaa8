//! The adapter as a PCI Express function: configuration space, two BARs and MSI-X.
//!
//! A real eHCA is not a PCI device, so all of this is our definition.

mod config;
mod function;
mod msix;
mod saved;
#[cfg(test)]
mod tests;

pub use config::PciIds;
pub use function::PciFunction;
pub use msix::{Msi, MsiSink};
