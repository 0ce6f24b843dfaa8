//! How `ehca halo` reads a field from an array, and makes an array of ghosts.

use anyhow::{bail, ensure};
use ehca_payload::halo::{Fermion, Layout, Packer, Precision, Projection};
use ehca_payload::npy::Array;
use ehca_payload::{Backend, Element};

use crate::commands::arrays::Inputs;

/// The extents of a site's complex values.
fn site_shape(fermion: Fermion, projection: Projection) -> &'static [u64] {
    match (fermion, projection) {
        (Fermion::Staggered, _) => &[3],
        (_, Projection::None) => &[4, 3],
        _ => &[2, 3],
    }
}

/// A real array has the two parts of each value as its last axis.
fn with_parts(shape: &[u64], form: &Array) -> Vec<u64> {
    [shape, if form.is_complex { &[] } else { &[2] }].concat()
}

impl Inputs<'_> {
    pub(super) fn precision(&self) -> anyhow::Result<Precision> {
        Ok(match self.form.element {
            Element::F32 => Precision::F32,
            Element::F64 => Precision::F64,
            _ => bail!(
                "{:?} holds {}, and a field is of f32 or f64",
                self.first,
                self.form
            ),
        })
    }

    /// The extents in x, y, z and t, and that of the fifth dimension. The array's axes are the fifth
    /// dimension if it has one, then t, z, y and x, and then those of one site.
    pub(super) fn lattice(&self, fermion: Fermion) -> anyhow::Result<([u32; 4], u32)> {
        let site = with_parts(site_shape(fermion, Projection::None), &self.form);
        let sites = self.form.shape.strip_suffix(&site[..]).unwrap_or_default();
        // A file that has been loaded is too small for an extent to overflow.
        match sites
            .iter()
            .map(|&extent| extent as u32)
            .collect::<Vec<_>>()[..]
        {
            [t, z, y, x] => Ok(([x, y, z, t], 1)),
            [ls, t, z, y, x] => Ok(([x, y, z, t], ls)),
            _ => bail!(
                "{:?} holds {}, whose axes are not t, z, y, x and then {site:?}: give --lattice",
                self.first,
                self.form
            ),
        }
    }

    pub(super) fn require_fit(&self, layout: &Layout) -> anyhow::Result<()> {
        let (needed, found) = (
            Packer::new(&Backend::cpu(), layout)?.field_size(),
            self.values[0].len(),
        );
        ensure!(
            needed == found,
            "{:?} has {found} bytes, and a field of this layout has {needed}",
            self.first
        );
        Ok(())
    }

    /// `ghosts` holds each rank's, one rank after another.
    pub(super) fn ghosts(&self, layout: &Layout, ghosts: Vec<u8>) -> Array {
        let (ranks, site) = (
            self.values.len() as u64,
            site_shape(layout.fermion, layout.projection),
        );
        let site_size = 2 * layout.precision.size() as u64 * site.iter().product::<u64>();
        let sites = ghosts.len() as u64 / ranks / site_size;
        let shape = with_parts(&[&[ranks, sites], site].concat(), &self.form);
        Array {
            shape,
            bytes: ghosts,
            ..self.form.clone()
        }
    }
}
