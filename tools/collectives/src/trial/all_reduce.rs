//! The all-reduce trial.

use ehca_payload::{Backend, Element, Operation, Operator, Src};

use super::{Cluster, Report, Setup, random_array};
use crate::error::require;
use crate::ring::Cuts;
use crate::{Result, Ring};

/// All-reduces `bytes` of random data on each rank, in messages of at most `chunk` bytes.
///
/// `progress` is told the share that is done, from 0 to 1.
pub fn all_reduce(
    setup: &Setup,
    (operation, element): (Operation, Element),
    bytes: usize,
    chunk: usize,
    progress: &mut dyn FnMut(f64),
) -> Result<Report> {
    setup.check(bytes)?;
    let mut rng = fastrand::Rng::with_seed(setup.seed);
    let inputs = (0..setup.ranks).map(|_| random_array(&mut rng, operation, element, bytes));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    Ok(all_reduce_of(setup, (operation, element), &inputs, chunk, progress)?.0)
}

/// All-reduces the given `inputs`, one for each rank. It also gives the result that rank 0 has.
pub fn all_reduce_of(
    setup: &Setup,
    (operation, element): (Operation, Element),
    inputs: &[Vec<u8>],
    chunk: usize,
    progress: &mut dyn FnMut(f64),
) -> Result<(Report, Vec<u8>)> {
    let (ranks, bytes) = (setup.ranks, inputs.first().map_or(0, Vec::len));
    setup.check(bytes)?;
    setup.check_inputs(inputs, bytes)?;
    require(ranks > 1, || {
        "an all-reduce needs at least two ranks".into()
    })?;
    require(bytes > 0, || {
        "an all-reduce needs at least one element".into()
    })?;
    let cuts = Cuts::new(bytes, element.size(), ranks, chunk)?;
    let operator = Operator::builtin(operation, element)?;
    let backend = Backend::open(setup.backend)?;
    let bound = backend.bind(&operator)?;

    // A chunk larger than a segment would only waste registered memory.
    let chunk = chunk.min((bytes / element.size()).div_ceil(ranks) * element.size());
    let mut cluster = Cluster::start(setup)?;
    let ring = |(rank, context)| Ring::new(context, &backend, rank, ranks, chunk);
    let mut rings = cluster
        .contexts
        .iter()
        .enumerate()
        .map(ring)
        .collect::<Result<Vec<_>>>()?;
    Ring::connect_all(&rings, &Cluster::connection())?;

    let arrays = (0..ranks).map(|_| backend.alloc(bytes));
    let mut arrays = arrays.collect::<ehca_payload::Result<Vec<_>>>()?;

    // Floats round by order, so the reference folds each segment in the order that the ring does.
    let (on_cpu, mut expected) = (Backend::cpu().bind(&operator)?, vec![0; bytes]);
    for first in 0..ranks {
        let segment = cuts.segment(first);
        let part = |step: usize| Src::from(&inputs[(first + step) % ranks][segment.clone()]);
        on_cpu.combine(
            &mut expected[segment.clone()],
            &(0..ranks).map(part).collect::<Vec<_>>(),
        )?;
    }

    unify_nans(&mut expected, element);
    for _ in 0..setup.iterations {
        let mut running = Vec::new();
        for ((ring, array), input) in rings.iter_mut().zip(&mut arrays).zip(inputs) {
            backend.copy(&mut *array, &input[..])?;
            running.push(ring.all_reduce(&bound, array)?);
        }
        cluster.run(&mut running, progress)?;
        for (rank, array) in arrays.iter().enumerate() {
            let mut found = backend.download(array)?;
            unify_nans(&mut found, element);
            cluster.compare(|| format!("rank {rank}"), &found, &expected);
        }
    }
    let result = backend.download(&arrays[0])?;
    Ok((cluster.report(bytes, 2 * (ranks - 1) * bytes), result))
}

/// Back ends may give a NaN different bits, so this gives every NaN the same.
fn unify_nans(bytes: &mut [u8], element: Element) {
    // Once the sign is shifted out, a NaN's bits are greater than those of infinity.
    macro_rules! unify {
        ($bits:ty, $infinity:expr) => {
            for value in bytes.as_chunks_mut().0 {
                if <$bits>::from_ne_bytes(*value) << 1 > $infinity << 1 {
                    value.fill(0xff);
                }
            }
        };
    }
    match element {
        Element::F16 => unify!(u16, 0x7c00),
        Element::Bf16 => unify!(u16, 0x7f80),
        Element::F32 => unify!(u32, f32::INFINITY.to_bits()),
        Element::F64 => unify!(u64, f64::INFINITY.to_bits()),
        _ => {}
    }
}
