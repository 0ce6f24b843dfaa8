//! One module for each subcommand: its arguments, and a `run` that prints the result.

mod allreduce;
mod arrays;
mod bench;
mod completions;
mod demo;
mod exec;
mod fault;
mod guest;
mod halo;
mod pseries;
mod regs;
mod replay;
mod run;
mod serve;
mod shell;
mod status;
mod trace;
mod trial;
mod wave;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Demo(demo::Args),
    Serve(serve::Args),
    Status(status::Args),
    Regs(regs::Args),
    Run(run::Args),
    Shell(shell::Args),
    Fault(fault::Args),
    Trace(trace::Args),
    Replay(replay::Args),
    Exec(exec::Args),
    Guest(guest::Args),
    Pseries(pseries::Args),
    Wave(wave::Args),
    Allreduce(allreduce::Args),
    Halo(halo::Args),
    Bench(bench::Args),
    Completions(completions::Args),
}

impl Command {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Demo(args) => demo::run(args),
            Self::Serve(args) => serve::run(args),
            Self::Status(args) => status::run(args),
            Self::Regs(args) => regs::run(args),
            Self::Run(args) => run::run(args),
            Self::Shell(args) => shell::run(args),
            Self::Fault(args) => fault::run(args),
            Self::Trace(args) => trace::run(args),
            Self::Replay(args) => replay::run(args),
            Self::Exec(args) => exec::run(args),
            Self::Guest(args) => guest::run(args),
            Self::Pseries(args) => pseries::run(args),
            Self::Wave(args) => wave::run(args),
            Self::Allreduce(args) => allreduce::run(args),
            Self::Halo(args) => halo::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Completions(args) => completions::run(args),
        }
    }
}
