//! `ehca replay`.

mod breakpoint;
mod command;
mod debugger;
mod history;
mod timeline;

use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ehca_device::{Replay, ReplayError};
use ehca_script::Session;
use serde_json::json;

use self::debugger::Debugger;
use self::history::History;
use self::timeline::Timeline;
use super::shell::read_and_run;
use crate::interrupts::Interrupts;
use crate::print::print;

/// Run a recording again, with no guest, and check every reply
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ehca replay session.rec\n  ehca replay session.rec --list --trace\n  \
    ehca replay session.rec --stop-at 120\n  ehca replay session.rec --timeline session.json"
)]
pub(crate) struct Args {
    /// A recording, as written by `--record`
    file: PathBuf,
    /// Print each event with its number
    #[arg(long)]
    list: bool,
    /// Print what the adapters do, as `ehca trace` does
    #[arg(long)]
    trace: bool,
    /// Stop after event N, and open a shell in which `next`, `back` and `continue` move through the recording
    #[arg(long, value_name = "N")]
    stop_at: Option<u64>,
    /// Draw the requests and packets in Chrome's trace format, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long, conflicts_with_all = ["list", "trace", "stop_at"])]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let cannot = || format!("cannot replay {:?}", args.file);
    let file = File::open(&args.file).with_context(cannot)?;
    let mut replay = Replay::open(BufReader::new(file.try_clone()?)).with_context(cannot)?;
    // Made first, so that it knows the packets that were sent before the stop.
    let mut shell = (args.stop_at).map(|_| (Session::frozen(replay.subnet()), History::new()));
    let mut timeline = (args.timeline.as_ref())
        .map(|path| open_timeline(path, &args.file))
        .transpose()?;
    let played = play(&mut replay, &args, shell.as_mut(), timeline.as_mut());
    // The timeline is finished even after a mismatch or a damaged event, to show what led up to it.
    (timeline.map(Timeline::finish).transpose()).context("the timeline is incomplete")?;
    let mismatch = match played {
        Ok(()) => None,
        Err(error) => match error.downcast() {
            Ok(mismatch @ ReplayError::Mismatch { .. }) => Some(mismatch),
            Ok(other) => return Err(other).with_context(cannot),
            Err(other) => return Err(other),
        },
    };
    let (events, is_cut) = (replay.events(), replay.was_cut_short());
    let mut status = u8::from(mismatch.is_some());
    match mismatch {
        _ if args.json => {
            let mismatch = mismatch.map(|it| json!({"event": events, "message": it.to_string()}));
            print(json!({"events": events, "cut_short": is_cut, "mismatch": mismatch}))?;
        }
        Some(mismatch) => eprintln!("ehca: {mismatch}"),
        None => {
            ensure!(
                args.stop_at.is_none_or(|n| n == events),
                "the recording has only {events} events"
            );
            print(format_args!(
                "{events} events replayed, and all are as recorded."
            ))?;
            if is_cut {
                print("The recording was cut short there, as by a crash.")?;
            }
        }
    }
    if let Some((mut session, history)) = shell {
        eprintln!(
            "Stopped after event {events}. The adapters are hca0 and so on; `status` lists them."
        );
        let mut debugger = Debugger::new(replay, file, history, &mut session)?;
        let run_command =
            &mut |session: &mut Session, words: &[&str]| debugger.run_command(session, words);
        status = status.max(read_and_run(
            &mut session,
            &Interrupts::watch()?,
            run_command,
        )?);
    }
    Ok(status.into())
}

fn open_timeline(path: &Path, recording: &Path) -> anyhow::Result<Timeline<BufWriter<File>>> {
    ensure!(
        path.canonicalize().ok() != recording.canonicalize().ok(),
        "the timeline's file is the recording itself"
    );
    let opened = File::create(path)
        .map(BufWriter::new)
        .and_then(Timeline::new);
    opened.with_context(|| format!("cannot write {path:?}"))
}

fn play(
    replay: &mut Replay,
    args: &Args,
    mut shell: Option<&mut (Session, History)>,
    mut timeline: Option<&mut Timeline<BufWriter<File>>>,
) -> anyhow::Result<()> {
    let trace = (args.trace || timeline.is_some()).then(|| replay.subnet().trace());
    while args.stop_at != Some(replay.events()) {
        if let Some((session, history)) = &mut shell {
            history.note_if_due(replay, session)?;
        }
        let event = replay.next_event();
        if let (true, Ok(Some(event))) = (args.list, &event) {
            print(format_args!("{:>7}  {event}", replay.events()))?;
        }
        let traced = trace.as_ref().map(|trace| trace.take()).unwrap_or_default();
        for line in traced.iter().filter(|_| args.trace) {
            print(line)?;
        }
        if let Some(timeline) = &mut timeline {
            timeline
                .add(replay.subnet(), &traced)
                .context("cannot write the timeline")?;
        }
        if let Some((session, _)) = &mut shell {
            session.catch_up();
        }
        if event?.is_none() {
            break;
        }
    }
    Ok(())
}
