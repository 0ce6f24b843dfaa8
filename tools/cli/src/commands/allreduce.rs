//! `ehca allreduce`.

use std::process::ExitCode;

use anyhow::ensure;
use ehca_collectives::trial;
use ehca_payload::npy::Array;
use ehca_payload::{BackendKind, Element, Operation};

use super::arrays::Files;
use super::trial::TrialArgs;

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
