//! The `ehca` command: argument parsing and printing around the other crates.
//!
//! `commands` has a module for each subcommand, and the other modules are what several of them share.
//!
//! A subcommand returns exit status 0 on success and 1 when a check fails. An error means bad usage
//! or input, and exits with 2.

mod arguments;
mod commands;
mod interrupts;
mod limits;
mod output;
mod print;
mod session;
mod signals;

use std::process::ExitCode;

use clap::Parser;

/// An emulator of IBM's eHCA InfiniBand adapter.
#[derive(Parser)]
#[command(
    name = "ehca",
    version,
    after_help = "Example:\n  ehca demo\n\nSet RUST_LOG=debug to see what the device does."
)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

/// Runs the command line. Public only for this workspace's own binaries.
#[doc(hidden)]
pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    let mut logger =
        env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn"));
    if let commands::Command::Exec(_) = command {
        // Mistake reports are for a driver's author. The verbs library gives its own explanations.
        logger.filter_module("ehca_device::mistake", log::LevelFilter::Off);
    }
    logger.init();
    command.run().unwrap_or_else(|error| {
        eprintln!("ehca: {error:#}");
        ExitCode::from(2)
    })
}
