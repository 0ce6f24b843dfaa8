//! Runs a collective on adapters of its own, with random or given data, and checks every rank's result.
//! Public only for the `ehca` command.
//!
//! One thread steps the subnet in real time while the caller's thread runs all the ranks. The
//! reference is computed by the CPU back end, with no fabric.

mod all_reduce;
mod halo;

use std::time::{Duration, Instant};

use ehca_driver::device::{Action, Fault, FaultId, Runner};
use ehca_driver::{Clock, Connection, Context, LocalLink, Options, Subnet};
use ehca_payload::{BackendKind, Element, Operation, Operator};
use fastrand::Rng;

pub use all_reduce::{all_reduce, all_reduce_of};
pub use halo::{balanced_grid, halo, halo_of};

use crate::error::require;
use crate::{Collective, Error, Result, wait_all};

/// As many adapters as a subnet takes.
const MAX_RANKS: usize = 256;
/// The most data of all ranks together. A trial needs two to four times as much memory.
pub const MAX_BYTES: usize = 4 << 30;

/// What every trial needs.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Setup {
    /// How many adapters: 1 to 256.
    pub ranks: usize,
    /// Where reduction and packing run.
    pub backend: BackendKind,
    /// How often the operation is run and checked.
    pub iterations: u32,
    /// The share of all packets that the subnet drops.
    pub loss: f64,
    /// Seeds the data and the losses.
    pub seed: u64,
}

impl Setup {
    /// One iteration on the CPU, with no loss.
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks,
            backend: BackendKind::Cpu,
            iterations: 1,
            loss: 0.0,
            seed: 1,
        }
    }

    fn check_ranks(&self) -> Result<()> {
        require((1..=MAX_RANKS).contains(&self.ranks), || {
            format!("there are from 1 to {MAX_RANKS} ranks, not {}", self.ranks)
        })
    }

    fn check_inputs(&self, inputs: &[Vec<u8>], size: usize) -> Result<()> {
        let fit = inputs.len() == self.ranks && inputs.iter().all(|input| input.len() == size);
        require(fit, || {
            format!("each of {} ranks needs {size} bytes", self.ranks)
        })
    }

    fn check(&self, bytes_per_rank: usize) -> Result<()> {
        self.check_ranks()?;
        require(self.iterations > 0, || {
            "at least one iteration is needed".into()
        })?;
        require((0.0..1.0).contains(&self.loss), || {
            format!(
                "the loss is a share from 0 to below 1, such as 0.01, not {}",
                self.loss
            )
        })?;
        require(bytes_per_rank <= MAX_BYTES / self.ranks, || {
            format!(
                "{} ranks of {bytes_per_rank} bytes are more than the limit of 4 GiB",
                self.ranks
            )
        })
    }
}

/// How a trial went. Times and rates cover only the operation itself.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether every rank had the reference's bits after every iteration.
    pub exact: bool,
    /// If not, the first difference.
    pub mismatch: Option<String>,
    /// The mean time of an iteration.
    pub seconds: f64,
    /// One rank's result: its array, or its ghosts.
    pub bytes_per_rank: usize,
    /// `bytes_per_rank` over `seconds`.
    pub bytes_per_second: f64,
    /// What all ranks together sent in a second, without headers or retransmissions.
    pub fabric_bytes_per_second: f64,
    /// Packets that were dropped on purpose.
    pub packets_lost: u64,
}

/// A running subnet with one adapter for each rank, and the tally of a trial on it.
struct Cluster<'a> {
    setup: &'a Setup,
    contexts: Vec<Context>,
    subnet: Subnet,
    _runner: Runner,
    loss: Option<FaultId>,
    iterations_done: u32,
    elapsed: Duration,
    mismatch: Option<String>,
}

impl<'a> Cluster<'a> {
    fn start(setup: &'a Setup) -> Result<Self> {
        let subnet = Subnet::new();
        let runner = Runner::spawn(&subnet).map_err(ehca_driver::Error::from)?;
        let open = |_| Context::open(LocalLink::new(&subnet, Clock::Real)?, Options::default());
        let contexts = (0..setup.ranks)
            .map(open)
            .collect::<ehca_driver::Result<_>>()?;
        let fault = Fault::new(Action::Drop).rate(setup.loss).seed(setup.seed);
        let loss = (setup.loss > 0.0).then(|| subnet.inject(fault)).transpose();
        Ok(Self {
            setup,
            contexts,
            loss: loss.map_err(|error| Error::Invalid(error.to_string()))?,
            subnet,
            _runner: runner,
            iterations_done: 0,
            elapsed: Duration::ZERO,
            mismatch: None,
        })
    }

    /// Short timers, as the wire has no latency: 1 ms for an ACK and 0.08 ms for a full receiver.
    fn connection() -> Connection {
        Connection::default().timeout(8).rnr_timer(6)
    }

    /// Times one iteration. `progress` gets the share of the whole trial that is done.
    fn run(&mut self, ranks: &mut [impl Collective], progress: &mut dyn FnMut(f64)) -> Result<()> {
        let start = Instant::now();
        wait_all(ranks, |done, total| {
            let iterations = f64::from(self.iterations_done) + done as f64 / total.max(1) as f64;
            progress(iterations / f64::from(self.setup.iterations));
        })?;
        self.elapsed += start.elapsed();
        self.iterations_done += 1;
        Ok(())
    }

    fn compare(&mut self, what: impl FnOnce() -> String, got: &[u8], expected: &[u8]) {
        if self.mismatch.is_none() && got != expected {
            let byte = got.iter().zip(expected).take_while(|(a, b)| a == b).count();
            let iteration = self.iterations_done;
            self.mismatch = Some(format!(
                "{} differs at byte {byte} in iteration {iteration}",
                what()
            ));
        }
    }

    fn report(self, bytes_per_rank: usize, fabric_bytes: usize) -> Report {
        let seconds = self.elapsed.as_secs_f64().max(1e-9) / f64::from(self.iterations_done);
        Report {
            exact: self.mismatch.is_none(),
            mismatch: self.mismatch,
            seconds,
            bytes_per_rank,
            bytes_per_second: bytes_per_rank as f64 / seconds,
            fabric_bytes_per_second: fabric_bytes as f64 / seconds,
            packets_lost: self.loss.map_or(0, |fault| self.subnet.fired(fault)),
        }
    }
}

/// Random elements, of a kind that keeps every rank's share visible in a fold by `operation`.
fn random_array(
    rng: &mut Rng,
    operation: Operation,
    element: Element,
    bytes: usize,
) -> Result<Vec<u8>> {
    let size = element.size();
    let low_bytes = if cfg!(target_endian = "little") {
        0..size
    } else {
        8 - size..8
    };
    let mut one = [0; 8];
    one[low_bytes.clone()]
        .copy_from_slice(Operator::builtin(Operation::Product, element)?.identity()?);
    let (one, width) = (u64::from_ne_bytes(one), 8 * size as u32);
    // The lowest set bit of 1 is at the bottom of a float's exponent, and is bit 0 of an integer.
    let fraction_bits = one.trailing_zeros();

    let mut array = vec![0; bytes];
    for element in array.chunks_exact_mut(size) {
        let random = rng.u64(..);
        let bits = match operation {
            // Either sign, and a size from 0.5 to 2.
            _ if fraction_bits > 0 => {
                one ^ random & (1 << (width - 1) | ((2 << fraction_bits) - 1))
            }
            Operation::Product => random | 1,
            Operation::And => !(1 << (random % u64::from(width))),
            Operation::Or => 1 << (random % u64::from(width)),
            _ => random,
        };
        element.copy_from_slice(&bits.to_ne_bytes()[low_bytes.clone()]);
    }
    Ok(array)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_difference_is_reported() {
        let setup = Setup::new(1);
        let mut cluster = Cluster::start(&setup).unwrap();
        cluster.iterations_done = 1;
        cluster.compare(|| "rank 0".into(), b"abcd", b"abcd");
        cluster.compare(|| "rank 1".into(), b"abcd", b"abxd");
        cluster.compare(|| "rank 2".into(), b"abcd", b"xbcd");
        let report = cluster.report(4, 4);
        assert!(!report.exact);
        assert_eq!(
            report.mismatch.unwrap(),
            "rank 1 differs at byte 2 in iteration 1"
        );
    }
}
