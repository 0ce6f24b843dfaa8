//! The NumPy files of `ehca allreduce` and `ehca halo`.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use ehca_collectives::trial::MAX_BYTES;
use ehca_payload::npy::Array;

#[derive(clap::Args)]
pub(super) struct Files {
    /// A rank's array, as a NumPy .npy file. Give one for each rank, in order
    #[arg(
        long,
        value_name = "FILE",
        requires = "output",
        conflicts_with = "ranks"
    )]
    pub(super) input: Vec<PathBuf>,
    /// Where the result goes, as a .npy file. An old one is replaced only after success
    #[arg(long, value_name = "FILE", requires = "input")]
    output: Option<PathBuf>,
}

/// Arrays of one type and shape.
pub(super) struct Inputs<'a> {
    /// The type and the shape, with no values.
    pub(super) form: Array,
    pub(super) values: Vec<Vec<u8>>,
    pub(super) first: &'a Path,
    pub(super) output: &'a Path,
}

impl Files {
    /// `None` if the data is to be random.
    pub(super) fn load(&self) -> anyhow::Result<Option<Inputs<'_>>> {
        let (Some((first, others)), Some(output)) = (self.input.split_first(), &self.output) else {
            return Ok(None);
        };
        let load = |path| Array::load(path, MAX_BYTES / self.input.len());
        let mut form = load(first)?;
        let mut values = vec![std::mem::take(&mut form.bytes)];
        ensure!(!values[0].is_empty(), "{first:?} holds no values");
        for path in others {
            let mut array = load(path)?;
            values.push(std::mem::take(&mut array.bytes));
            ensure!(
                array == form,
                "{path:?} holds {array}, but {first:?} holds {form}"
            );
        }
        Ok(Some(Inputs {
            form,
            values,
            first,
            output,
        }))
    }
}
