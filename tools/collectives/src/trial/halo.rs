//! The halo trial.

use ehca_payload::halo::{Face, Layout, Packer, Precision, Side};
use ehca_payload::{Backend, Element, Operation};

use super::{Cluster, Report, Setup, random_array};
use crate::error::require;
use crate::{Halo, Result};

/// Spreads the setup's ranks over x, y, z and t as evenly as their prime factors allow, t first.
pub fn balanced_grid(setup: &Setup) -> Result<[usize; 4]> {
    setup.check_ranks()?;
    let (mut grid, mut left) = ([1; 4], setup.ranks);
    let is_prime = |n: &usize| (2..*n).all(|divisor| !n.is_multiple_of(divisor));
    for prime in (2..=setup.ranks).rev().filter(is_prime) {
        while left.is_multiple_of(prime) {
            *grid.iter_mut().rev().min().expect("four dimensions") *= prime;
            left /= prime;
        }
    }
    Ok(grid)
}

/// The rank beyond a face, on a periodic grid in which x runs fastest.
fn neighbour(grid: [usize; 4], rank: usize, face: Face) -> usize {
    let (extent, stride) = (
        grid[face.dimension()],
        grid[..face.dimension()].iter().product::<usize>(),
    );
    let here = rank / stride % extent;
    let there = (here
        + if face.side() == Side::Forward {
            1
        } else {
            extent - 1
        })
        % extent;
    rank - here * stride + there * stride
}

/// Exchanges the halos of a periodic `grid` of ranks, each of which has a field of `layout`.
///
/// Dimensions with one rank are left out, but a lone rank exchanges all four with itself.
/// `progress` is told the share that is done, from 0 to 1.
pub fn halo(
    setup: &Setup,
    layout: &Layout,
    grid: [usize; 4],
    progress: &mut dyn FnMut(f64),
) -> Result<Report> {
    let real = if layout.precision == Precision::F32 {
        Element::F32
    } else {
        Element::F64
    };
    let mut rng = fastrand::Rng::with_seed(setup.seed);
    // New fields each time, so that a ghost left from the last iteration is wrong.
    let random = |_, size| random_array(&mut rng, Operation::Sum, real, size);
    Ok(exchange(setup, layout, grid, random, progress)?.0)
}

/// Exchanges the halos of the given `fields`, one for each rank. It also gives the ghosts, rank by rank in
/// the order of [`Face::ALL`]. Fields and ghosts hold one whole site after another.
pub fn halo_of(
    setup: &Setup,
    layout: &Layout,
    grid: [usize; 4],
    fields: &[Vec<u8>],
    progress: &mut dyn FnMut(f64),
) -> Result<(Report, Vec<u8>)> {
    setup.check_inputs(fields, Packer::new(&Backend::cpu(), layout)?.field_size())?;
    exchange(
        setup,
        layout,
        grid,
        |rank, _| Ok(layout.field_from_sites(&fields[rank])),
        progress,
    )
}

/// `field_of` is given a rank and the size of a field.
fn exchange(
    setup: &Setup,
    layout: &Layout,
    grid: [usize; 4],
    mut field_of: impl FnMut(usize, usize) -> Result<Vec<u8>>,
    progress: &mut dyn FnMut(f64),
) -> Result<(Report, Vec<u8>)> {
    let on_cpu = Packer::new(&Backend::cpu(), layout)?;
    let partitioned = grid.map(|extent| extent > 1 || setup.ranks == 1);
    let faces = || {
        Face::ALL
            .into_iter()
            .filter(|face| partitioned[face.dimension()])
    };
    let ghost_bytes = faces().map(|face| on_cpu.face_size(face)).sum::<usize>();
    setup.check(on_cpu.field_size() + ghost_bytes)?;
    require(
        grid.into_iter().try_fold(1, usize::checked_mul) == Some(setup.ranks),
        || {
            let [x, y, z, t] = grid;
            format!(
                "a grid of {x}x{y}x{z}x{t} does not have {} ranks",
                setup.ranks
            )
        },
    )?;
    let backend = Backend::open(setup.backend)?;

    let mut cluster = Cluster::start(setup)?;
    let halo = |context| Halo::new(context, &backend, layout, partitioned);
    let mut halos = cluster
        .contexts
        .iter()
        .map(halo)
        .collect::<Result<Vec<_>>>()?;
    for (rank, face) in (0..setup.ranks).flat_map(|rank| faces().map(move |face| (rank, face))) {
        let endpoint = halos[neighbour(grid, rank, face)].endpoint(face.opposite())?;
        halos[rank].connect(face, &endpoint, &Cluster::connection())?;
    }

    for _ in 0..setup.iterations {
        let (mut fields, mut expected) = (Vec::new(), Vec::new());
        for rank in 0..setup.ranks {
            let field = field_of(rank, on_cpu.field_size())?;
            for face in faces() {
                let mut packed = vec![0; on_cpu.face_size(face)];
                on_cpu.pack(&mut packed[..], &field[..], face)?;
                expected.push((neighbour(grid, rank, face), face.opposite(), packed));
            }
            fields.push(backend.upload(&field)?);
        }
        let running = halos
            .iter_mut()
            .zip(&fields)
            .map(|(halo, field)| halo.exchange(field));
        cluster.run(&mut running.collect::<Result<Vec<_>>>()?, progress)?;
        for (rank, face, packed) in expected {
            let what = || format!("the ghost of rank {rank} at {face:?}");
            cluster.compare(what, halos[rank].ghost(face)?, &packed);
        }
    }
    let mut ghosts = Vec::new();
    for halo in &halos {
        for face in faces() {
            ghosts.extend(layout.sites_of_ghost(halo.ghost(face)?));
        }
    }
    Ok((
        cluster.report(ghost_bytes, setup.ranks * ghost_bytes),
        ghosts,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grids_are_balanced_and_periodic() {
        let grid = |ranks| balanced_grid(&Setup::new(ranks)).unwrap();
        assert_eq!(
            [1, 3, 8, 12].map(grid),
            [[1; 4], [1, 1, 1, 3], [1, 2, 2, 2], [1, 2, 2, 3]]
        );
        assert_eq!(
            Face::ALL.map(|face| neighbour([3, 1, 2, 3], 0, face)),
            [2, 1, 0, 0, 3, 3, 12, 6]
        );
    }
}
