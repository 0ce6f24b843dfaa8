//! `ehca bench`: each figure beside its baseline, in the same run.

mod instructions;
mod perftest;
mod recorded;
mod relay;
mod rig;
mod rows;
mod scaling;
mod sum;
mod ucx;
mod workloads;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;

use crate::print::print;
use rows::{Benchmark, Target};

const SAMPLES: usize = 9;

/// Measure the emulator beside memcpy and UCX
///
/// Each figure is the median of nine samples that alternate with its baseline's. The ratio is ours
/// divided by the baseline. The data that each sample moved is checked, except by perftest in the
/// `host_*` rows.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ehca bench\n  ehca bench write_1m many_qps --json\n  ehca bench --sweep"
)]
pub(crate) struct Args {
    /// Benchmarks to run [default: all]
    names: Vec<String>,
    /// Measure bandwidth against message size instead
    #[arg(long)]
    sweep: bool,
    /// Measure instead the cost of ten times as many objects, stalls behind a long transfer, and the idle server's CPU use
    #[arg(long, conflicts_with = "sweep")]
    scaling: bool,
    /// Exit with 1 if a ratio misses its target
    #[arg(long)]
    check: bool,
    /// The length of one sample, in milliseconds
    #[arg(long, default_value_t = 80, value_parser = clap::value_parser!(u64).range(1..=10_000))]
    sample_ms: u64,
    /// Print a JSON list of {name, value, unit, baseline, ratio}
    #[arg(long)]
    json: bool,
    /// Send small messages for one sample, and print how many, for callgrind
    #[arg(long, hide = true)]
    send_only: bool,
}

#[derive(Serialize)]
struct Row {
    name: String,
    value: f64,
    unit: &'static str,
    baseline: Option<f64>,
    ratio: Option<f64>,
    /// What the baseline is.
    against: &'static str,
    target: Option<Target>,
    note: Option<&'static str>,
}

impl Row {
    fn misses_target(&self) -> bool {
        // A row with no baseline has a target for its value, not for a ratio.
        let figure = self.ratio.or(self.against.is_empty().then_some(self.value));
        (self.target.zip(figure))
            .is_some_and(|(target, figure)| !figure.is_nan() && !target.admits(figure))
    }

    fn line(&self) -> String {
        let Self {
            name,
            value,
            unit,
            against,
            ..
        } = self;
        let mut line = format!("{name:<26} {value:>9.3} {unit:<7}");
        if let (Some(baseline), Some(ratio)) = (self.baseline, self.ratio) {
            line += &format!(" {baseline:>9.3}  {against:<15} {ratio:>6.2}");
            line.extend(self.target.map(|target| format!("  {target}")));
        } else if against.is_empty() {
            line.extend(self.target.map(|target| format!("{:36}{target}", "")));
        }
        line.extend(self.misses_target().then_some(", missed"));
        line.extend(self.note.map(|note| format!(" {note}")));
        line.trim_end().into()
    }
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    if args.send_only {
        print(instructions::send(Duration::from_millis(args.sample_ms))?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let known = if args.sweep {
        rows::sweep()
    } else if args.scaling {
        scaling::table()
    } else {
        rows::table()
    };
    let chosen = choose(&known, &args.names)?;
    if cfg!(debug_assertions) {
        eprintln!("ehca: this is a debug build, so its figures mean little");
    }
    if !args.json {
        let [name, ours, baseline, ratio] = ["name", "ours", "baseline", "ratio"];
        print(format_args!(
            "{name:<26} {ours:>9} {baseline:>17} {ratio:>23}  target"
        ))?;
    }
    let (mut rows, mut failed) = (Vec::new(), false);
    for benchmark in chosen {
        match measure(benchmark, Duration::from_millis(args.sample_ms)) {
            Ok(row) => {
                failed |= args.check && row.misses_target();
                if !args.json && !print(row.line())? {
                    break;
                }
                rows.push(row);
            }
            Err(error) => {
                eprintln!("ehca: {} failed: {error:#}", benchmark.name);
                failed = true;
            }
        }
    }
    if args.json {
        print(serde_json::to_string_pretty(&rows)?)?;
    }
    Ok(if failed {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn choose<'a>(known: &'a [Benchmark], names: &[String]) -> Result<Vec<&'a Benchmark>> {
    if names.is_empty() {
        return Ok(known.iter().collect());
    }
    let find = |name: &String| match known.iter().find(|it| it.name.eq_ignore_ascii_case(name)) {
        Some(benchmark) => Ok(benchmark),
        None => {
            let names: Vec<_> = known.iter().map(|it| it.name.as_str()).collect();
            bail!(
                "no benchmark is named {name:?}; there are {}",
                names.join(", ")
            )
        }
    };
    names.iter().map(find).collect()
}

fn measure(benchmark: &Benchmark, length: Duration) -> Result<Row> {
    let mut comparison = (benchmark.prepare)()?;
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    // Faults pages in and grows queues.
    (comparison.ours)(length)?;
    for _ in 0..SAMPLES {
        ours.push((comparison.ours)(length)?);
        if let Some(baseline) = &mut comparison.baseline {
            theirs.push(baseline(length)?);
        }
    }
    let value = median(&mut ours).unwrap_or_default();
    let baseline = median(&mut theirs);
    Ok(Row {
        name: benchmark.name.clone(),
        value,
        unit: benchmark.unit,
        baseline,
        ratio: baseline.map(|baseline| value / baseline),
        against: benchmark.against,
        target: benchmark.target,
        note: comparison.note,
    })
}

fn median(samples: &mut [f64]) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied()
}
