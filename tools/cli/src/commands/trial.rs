//! What `ehca allreduce` and `ehca halo` share: the options of a trial, its progress and its report.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use ehca_collectives::trial::{Report, Setup};
use ehca_payload::BackendKind;
use ehca_payload::npy::Array;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use crate::print::print;

/// How a trial went, with any array that is to be saved, and where.
pub(super) type Outcome<'a> = ehca_collectives::Result<(Report, Option<(Array, &'a Path)>)>;

/// The options of any trial.
#[derive(clap::Args)]
pub(super) struct TrialArgs {
    /// How many adapters take part, at most 256 [default: 4]
    #[arg(long)]
    pub(super) ranks: Option<usize>,
    /// Where the payload is made: cpu, cuda or wave
    #[arg(long, default_value = "cpu")]
    backend: BackendKind,
    /// How many times to run and check it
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
        trial: impl FnOnce(&mut dyn FnMut(f64)) -> Outcome<'a>,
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
