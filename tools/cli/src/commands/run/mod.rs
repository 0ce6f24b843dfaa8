//! `ehca run`.

mod case;
mod find;
mod junit;
mod report;

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::{Context, ensure};

use crate::interrupts::Interrupts;
use crate::print::print;
use crate::session::Target;
use case::{Case, Outcome};

/// Run poke scripts: register-level tests
///
/// Each script, or each of its named tests, gets new adapters, and a failure does not stop the others.
#[derive(clap::Args)]
#[command(
    after_help = "The language is in docs/scripts.md, and in the shell's `help`.\n\n\
    Examples:\n  ehca run held_read.poke\n  ehca run --strict --trace first_write.poke\n  \
    ehca run --junit results.xml tests/\n  \
    ehca run --dir /tmp/ehca greet_guest.poke\n  sudo ehca run --pci held_read.poke"
)]
pub(crate) struct Args {
    /// Scripts, folders of them, or - for standard input
    #[arg(required = true, value_name = "SCRIPT")]
    scripts: Vec<PathBuf>,
    /// Run only the tests with this name
    #[arg(long, value_name = "NAME")]
    test: Option<String>,
    /// Check the scripts, and run none of them
    #[arg(long)]
    check: bool,
    /// Print one JSON document, which holds the scripts' own output
    #[arg(long)]
    json: bool,
    /// Write the results as JUnit XML
    #[arg(long, value_name = "FILE", conflicts_with = "check")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let paths = find::scripts(&args.scripts)?;
    let is_one_file = args.scripts.len() == 1 && paths == args.scripts;
    let mut cases = plan(&args, &paths, is_one_file)?;
    if let Some(name) = &args.test {
        cases.retain(|case| case.refusal.is_some() || case.test.as_ref() == Some(name));
        ensure!(!cases.is_empty(), "no test is called {name:?}");
    }
    ensure!(
        cases.len() == 1 || !args.target.writes_files(),
        "--pcap and --record are for one test: choose it with --test"
    );
    let cannot_write = || format!("cannot write {:?}", args.junit.clone().unwrap_or_default());
    // Emptied now, so that a run which dies leaves no results of an earlier one.
    let junit = (args.junit.as_ref().map(File::create).transpose()).with_context(cannot_write)?;

    // One script with no named tests has no summing up.
    let is_alone = is_one_file && cases[0].test.is_none();
    let interrupts = Interrupts::watch()?;
    let mut outcomes = Vec::new();
    for case in cases {
        let outcome = match args.check || interrupts.was_signalled() {
            true => case.skip(),
            false => case.run(&args.target, &interrupts, !args.json)?,
        };
        match (args.json, args.check || is_alone) {
            (true, _) => {}
            (false, true) => report::alone(&outcome)?,
            (false, false) => report::one_of_many(&outcome)?,
        }
        outcomes.push(outcome);
    }
    let conformance = args.target.report().filter(|_| !args.check);
    if let (Some(conformance), false) = (&conformance, args.json) {
        print(conformance.to_string().trim_end())?;
    }
    match (args.json, is_alone) {
        (true, true) => report::json_alone(&outcomes[0], conformance)?,
        (true, false) => report::json(&outcomes, conformance)?,
        (false, false) if !args.check => report::sum_up(&outcomes)?,
        (false, _) => {}
    }
    let written = junit.map(|file| junit::write(BufWriter::new(file), &outcomes));
    written
        .unwrap_or(io::Result::Ok(()))
        .with_context(cannot_write)?;
    let worst = outcomes.iter().map(Outcome::exit_status).max().unwrap_or(0);
    Ok(worst.max(interrupts.was_signalled().into()).into())
}

/// Reads and checks every script before any runs. Among several, one that is faulty is one more failure.
fn plan(args: &Args, paths: &[PathBuf], is_one_file: bool) -> anyhow::Result<Vec<Case>> {
    let mut checker = args.target.open(&ehca_device::Subnet::new())?;
    let junit = args
        .junit
        .as_ref()
        .and_then(|path| path.canonicalize().ok());
    let mut cases = Vec::new();
    for path in paths {
        let is_junit = junit.is_some() && path.canonicalize().ok() == junit;
        ensure!(
            !args.target.would_overwrite(path) && !is_junit,
            "an output file is the script itself"
        );
        let file = path.to_string_lossy().into_owned();
        match find::read(path) {
            Ok(script) => cases.extend(Case::all_of(file, &Rc::from(script), &mut checker)),
            Err(error) if is_one_file && args.junit.is_none() => return Err(error),
            Err(error) => cases.push(Case::unreadable(file, &error)),
        }
    }
    Ok(cases)
}
