//! `ehca allreduce`, and what `ehca halo` shares with it.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::ensure;
use ehca_collectives::trial::{self, Report, Setup};
use ehca_payload::npy::Array;
use ehca_payload::{BackendKind, Element, Operation};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use super::arrays::Files;
use crate::print::print;

/// Run a ring all-reduce on emulated adapters, on your arrays or on random ones, and check it
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ehca allreduce --input a.npy --input b.npy --output sum.npy\n  \
    ehca allreduce --ranks 8 --size 16M --type bf16 --loss 0.01"
)]
pub(crate) struct Args {
    #[command(flatten)]
    trial: TrialArgs,
    #[command(flatten)]
    files: Files,
    /// Bytes on each rank; K, M and G are powers of 1024 [default: 16M, or 256K on wave]
    #[arg(long, value_parser = parse_size, conflicts_with = "input")]
    size: Option<usize>,
    /// sum, product, min, max, and, or, xor
    #[arg(long, default_value = "sum")]
    op: Operation,
    /// i32, u32, i64, u64, f16, bf16, f32, f64
    #[arg(
        long = "type",
        value_name = "TYPE",
        default_value = "f32",
        conflicts_with = "input"
    )]
    element: Element,
    /// The most bytes in one message
    #[arg(long, default_value = "128K", value_parser = parse_size)]
    chunk: usize,
}

pub(crate) fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    let (inputs, op, mut element, chunk) = (args.files.load()?, args.op, args.element, args.chunk);
    if let Some(inputs) = &inputs {
        let (first, form) = (inputs.first, &inputs.form);
        ensure!(
            !form.is_complex || op == Operation::Sum,
            "{first:?} holds {form}, which can only be summed"
        );
        (element, args.trial.ranks) = (form.element, Some(inputs.values.len()));
    }
    let setup = args.trial.setup();
    let size = args.size.unwrap_or(match setup.backend {
        BackendKind::Wave => 256 << 10,
        _ => 16 << 20,
    });
    args.trial.show(
        &format!("All-reduce, {op} of {element}"),
        serde_json::json!({ "operator": format!("{op}_{element}"), "chunk": chunk }),
        |progress| {
            let Some(inputs) = inputs else {
                return Ok((
                    trial::all_reduce(&setup, (op, element), size, chunk, progress)?,
                    None,
                ));
            };
            let (report, bytes) =
                trial::all_reduce_of(&setup, (op, element), &inputs.values, chunk, progress)?;
            Ok((
                report,
                Some((
                    Array {
                        bytes,
                        ..inputs.form
                    },
                    inputs.output,
                )),
            ))
        },
    )
}

/// How a trial went, with any array that is to be saved, and where.
pub(super) type Tried<'a> = ehca_collectives::Result<(Report, Option<(Array, &'a Path)>)>;

fn parse_size(text: &str) -> Result<usize, String> {
    let (digits, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let shift = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let (Ok(count), Some(shift)) = (digits.parse::<usize>(), shift) else {
        return Err("expected a whole number of bytes, such as 4096, 64K or 16M".into());
    };
    count
        .checked_mul(1 << shift)
        .ok_or("the size overflows".into())
}

/// The options of any trial.
#[derive(clap::Args)]
pub(super) struct TrialArgs {
    /// How many adapters take part, at most 256 [default: 4]
    #[arg(long)]
    pub(super) ranks: Option<usize>,
    /// Where the payload is made: cpu, cuda or wave
    #[arg(long, default_value = "cpu")]
    backend: BackendKind,
    /// How often to run and check it
    #[arg(long, default_value_t = 3)]
    iterations: u32,
    /// The share of packets to drop, such as 0.01
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    loss: f64,
    /// Seeds the data and the losses
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl TrialArgs {
    fn ranks(&self) -> usize {
        self.ranks.unwrap_or(4)
    }

    pub(super) fn setup(&self) -> Setup {
        let mut setup = Setup::new(self.ranks());
        (setup.backend, setup.iterations) = (self.backend, self.iterations);
        (setup.loss, setup.seed) = (self.loss, self.seed);
        setup
    }

    /// Runs a trial with its progress on standard error, and prints the report. The JSON has the
    /// members of `details` too.
    pub(super) fn show<'a>(
        &self,
        title: &str,
        mut details: serde_json::Value,
        trial: impl FnOnce(&mut dyn FnMut(f64)) -> Tried<'a>,
    ) -> anyhow::Result<ExitCode> {
        let outcome = with_progress(trial)?;
        if let Ok((Report { exact: true, .. }, Some((array, path)))) = &outcome {
            array.save(path)?;
        }
        let outcome = outcome.map(|(report, _)| report);
        let exact = outcome.as_ref().is_ok_and(|report| report.exact);
        let mut out = Vec::new();
        if self.json {
            let mut document = match &outcome {
                Ok(report) => serde_json::to_value(report)?,
                Err(failure) => serde_json::json!({ "exact": false, "error": failure }),
            };
            details["ranks"] = self.ranks().into();
            details["backend"] = self.backend.to_string().into();
            details["iterations"] = self.iterations.into();
            details["loss"] = self.loss.into();
            for (name, value) in details.as_object().into_iter().flatten() {
                document[name] = value.clone();
            }
            writeln!(out, "{document:#}")?;
        } else {
            writeln!(
                out,
                "{title}; ranks: {}; back end: {}",
                self.ranks(),
                self.backend
            )?;
            match &outcome {
                Ok(report) => self.write_report(&mut out, report)?,
                Err(failure) => writeln!(out, "  result   FAILED: {failure}")?,
            }
        }
        print(String::from_utf8(out)?.trim_end())?;
        Ok(if exact {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }

    fn write_report(&self, out: &mut impl Write, report: &Report) -> std::io::Result<()> {
        let (size, milliseconds) = (
            HumanBytes(report.bytes_per_rank as u64),
            report.seconds * 1e3,
        );
        let [rate, fabric] =
            [report.bytes_per_second, report.fabric_bytes_per_second].map(|r| r / 1e6);
        writeln!(
            out,
            "  time     {milliseconds:.3} ms for {size} a rank, mean of {}",
            self.iterations
        )?;
        writeln!(
            out,
            "  rate     {rate:.1} MB/s a rank, {fabric:.1} MB/s over the whole fabric"
        )?;
        if self.loss > 0.0 {
            writeln!(out, "  lost     {} packets", report.packets_lost)?;
        }
        match &report.mismatch {
            None => writeln!(out, "  result   exact on every rank"),
            Some(mismatch) => writeln!(out, "  result   WRONG: {mismatch}"),
        }
    }
}

/// Shows a bar on a terminal, and otherwise a line now and then. The inner error is a failed
/// transfer, which is a failed check and not bad usage.
fn with_progress<T>(
    trial: impl FnOnce(&mut dyn FnMut(f64)) -> ehca_collectives::Result<T>,
) -> anyhow::Result<Result<T, String>> {
    const STEPS: u64 = 1000;
    const LINE_EVERY: Duration = Duration::from_secs(5);
    let style = ProgressStyle::with_template("{spinner} {bar:40} {percent}% after {elapsed}")?;
    let bar = ProgressBar::new(STEPS).with_style(style);
    let on_terminal = std::io::stderr().is_terminal();
    if on_terminal {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    let mut last_line = Instant::now();
    let outcome = trial(&mut |share| {
        bar.set_position((share * STEPS as f64) as u64);
        if !on_terminal && last_line.elapsed() >= LINE_EVERY {
            last_line = Instant::now();
            eprintln!("{:.0}% after {} s", 100.0 * share, bar.elapsed().as_secs());
        }
    });
    bar.finish_and_clear();
    match outcome {
        Err(error) if error.is_transfer_failure() => Ok(Err(error.to_string())),
        outcome => Ok(Ok(outcome?)),
    }
}
