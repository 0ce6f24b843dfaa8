//! Converts between a layout's own order, vector by vector, and an array of one whole site after another.
//! Public only for the `ehca` command.

use super::{Layout, Projection};

impl Layout {
    /// Puts whole sites into the layout's order, each parity apart. The layout must have no padding.
    #[doc(hidden)]
    pub fn field_from_sites(&self, sites: &[u8]) -> Vec<u8> {
        let count = sites.len() / self.parts() / (self.site_reals() * self.precision.size());
        self.transpose_parts(sites, count)
    }

    /// Reorders a ghost buffer into whole sites.
    #[doc(hidden)]
    pub fn sites_of_ghost(&self, ghost: &[u8]) -> Vec<u8> {
        let reals = self.site_reals() >> u32::from(self.projection != Projection::None);
        self.transpose_parts(ghost, reals / self.vector_reals())
    }

    /// Transposes each part, taken as a matrix of vectors that has this many rows.
    fn transpose_parts(&self, bytes: &[u8], rows: usize) -> Vec<u8> {
        let size = self.vector_reals() * self.precision.size();
        let mut transposed = Vec::with_capacity(bytes.len());
        for part in bytes.chunks((bytes.len() / self.parts()).max(1)) {
            let columns = part.len() / size / rows.max(1);
            for (column, row) in
                (0..columns).flat_map(|column| (0..rows).map(move |row| (column, row)))
            {
                transposed.extend(&part[(row * columns + column) * size..][..size]);
            }
        }
        transposed
    }
}
