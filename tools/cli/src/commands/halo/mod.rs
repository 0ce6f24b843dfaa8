//! `ehca halo`.

mod files;

use std::process::ExitCode;

use ehca_collectives::trial;
use ehca_payload::halo::{Fermion, Layout, Parity, Precision, Projection};

use super::arrays::Files;
use super::trial::TrialArgs;

/// Exchange lattice halos between emulated adapters, and check them against a reference
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ehca halo --input left.npy --input right.npy --grid 2x1x1x1 --output ghosts.npy
  ehca halo --ranks 8 --parity even --projection dslash --loss 0.01
  ehca halo --grid 1x1x2x3 --fermion staggered --depth 3")]
pub(crate) struct Args {
    #[command(flatten)]
    trial: TrialArgs,
    #[command(flatten)]
    files: Files,
    /// Each rank's extents in x, y, z and t [default: 16x16x16x16, or from the inputs' shape]
    #[arg(long, value_parser = parse_extents)]
    lattice: Option<[u32; 4]>,
    /// Ranks along x, y, z and t, which implies --ranks [default: as even as --ranks allows]
    #[arg(long, value_parser = parse_extents)]
    grid: Option<[u32; 4]>,
    /// wilson or staggered
    #[arg(long, default_value = "wilson")]
    fermion: Fermion,
    /// Layers in a face: 1 or 3
    #[arg(long, default_value_t = 1)]
    depth: u32,
    /// The extent of a fifth dimension [default: 1, or from the inputs' shape]
    #[arg(long)]
    ls: Option<u32>,
    /// Count the fifth coordinate towards parity
    #[arg(long)]
    parity_5d: bool,
    /// The field's sites: even, odd, both, or none for no split by parity [default: both, or none with --input]
    #[arg(long)]
    parity: Option<Parity>,
    /// f32 or f64
    #[arg(long, default_value = "f32", conflicts_with = "input")]
    precision: Precision,
    /// Spin projection: none, dslash or adjoint
    #[arg(long, default_value = "none")]
    projection: Projection,
}

fn parse_extents(text: &str) -> Result<[u32; 4], &'static str> {
    let extents = text
        .split(['x', 'X', ','])
        .map(|extent| extent.trim().parse().ok());
    let four = extents
        .collect::<Option<Vec<_>>>()
        .and_then(|extents| extents.try_into().ok());
    four.ok_or("expected four numbers, such as 2x2x2x4")
}

pub(crate) fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    let grid = args.grid.map(|grid| grid.map(|ranks| ranks as usize));
    let grid_ranks = grid.map(|grid| grid.into_iter().fold(1, usize::saturating_mul));
    let inputs = args.files.load()?;
    let given_ranks = inputs.as_ref().map(|inputs| inputs.values.len());
    args.trial.ranks = args.trial.ranks.or(given_ranks).or(grid_ranks);
    let setup = args.trial.setup();
    let (precision, parity) = match &inputs {
        Some(inputs) => (inputs.precision()?, Parity::None),
        None => (args.precision, Parity::Both),
    };
    let (lattice, ls) = match (args.lattice, &inputs) {
        (None, Some(_)) if args.parity.is_some_and(|parity| parity != Parity::None) => {
            anyhow::bail!(
                "the shape of a field that is split by parity does not give its extents: give --lattice"
            )
        }
        (None, Some(inputs)) => inputs.lattice(args.fermion)?,
        (lattice, _) => (lattice.unwrap_or([16; 4]), args.ls.unwrap_or(1)),
    };
    anyhow::ensure!(
        args.ls.is_none_or(|given| given == ls),
        "--ls disagrees with the inputs' shape, which gives {ls}"
    );
    let mut layout = Layout::new(args.fermion, lattice);
    (layout.depth, layout.ls, layout.parity_5d) = (args.depth, ls, args.parity_5d);
    (layout.parity, layout.precision) = (args.parity.unwrap_or(parity), precision);
    layout.projection = args.projection;
    inputs
        .iter()
        .try_for_each(|inputs| inputs.require_fit(&layout))?;
    let grid = match grid {
        Some(grid) => grid,
        None => trial::balanced_grid(&setup)?,
    };
    let title = format!(
        "Halo exchange, {} {} on a grid of {}",
        args.fermion,
        lattice.map(|extent| extent.to_string()).join("x"),
        grid.map(|ranks| ranks.to_string()).join("x"),
    );
    let details = serde_json::json!({
        "fermion": args.fermion.to_string(),
        "lattice": lattice,
        "grid": grid,
    });
    args.trial.show(&title, details, |progress| {
        let Some(inputs) = inputs else {
            return Ok((trial::halo(&setup, &layout, grid, progress)?, None));
        };
        let (report, ghosts) = trial::halo_of(&setup, &layout, grid, &inputs.values, progress)?;
        Ok((
            report,
            Some((inputs.ghosts(&layout, ghosts), inputs.output)),
        ))
    })
}
