//! `ehca status`.

use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use ehca_device::RingKind;

use crate::arguments::Directory;
use crate::print::print;

/// Show a running server's adapters, ports, queues, regions, counters, faults and driver mistakes
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ehca status --dir /tmp/ehca\n  ehca status --dir /tmp/ehca --adapter 1 --ring send:6"
)]
pub(crate) struct Args {
    #[command(flatten)]
    directory: Directory,
    /// Show only this adapter
    #[arg(long, value_name = "INDEX")]
    adapter: Option<usize>,
    /// Decode one ring: send:QP, receive:QP, cq:NUMBER or eq:NUMBER. The default adapter is 0
    #[arg(long, value_name = "KIND:NUMBER", value_parser = parse_ring)]
    ring: Option<(RingKind, u32)>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut server = args.directory.connect()?;
    let (json, text) = if let Some((kind, number)) = args.ring {
        let dump = server.dump(args.adapter.unwrap_or(0), kind, number)?;
        (serde_json::to_string_pretty(&dump)?, dump.to_string())
    } else {
        let mut status = server.status()?;
        if let Some(index) = args.adapter {
            status.adapters.retain(|adapter| adapter.index == index);
            ensure!(!status.adapters.is_empty(), "there is no adapter {index}");
        }
        (serde_json::to_string_pretty(&status)?, status.to_string())
    };
    print(if args.json { &json } else { text.trim_end() })?;
    Ok(ExitCode::SUCCESS)
}

fn parse_ring(text: &str) -> anyhow::Result<(RingKind, u32)> {
    let (kind, number) =
        (text.split_once(':')).context("expected a kind and a number, such as send:6")?;
    let kind = match &*kind.to_ascii_lowercase() {
        "send" => RingKind::Send,
        "receive" => RingKind::Receive,
        "cq" => RingKind::Completion,
        "eq" => RingKind::Event,
        _ => bail!("the kinds are send, receive, cq and eq"),
    };
    Ok((
        kind,
        number
            .parse()
            .context("expected a queue's number, in decimal")?,
    ))
}
