//! RDMA writes of random data while the subnet is recorded, beside the same writes while it is not.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ehca_device::Subnet;
use ehca_driver::{Bench, Work};

use super::rig::Rig;
use super::rows::Comparison;
use super::workloads::{Bulk, Verb, time};

const SIZE: usize = 1 << 20;
/// More than the frame that a recorder is still filling.
const UNFINISHED_FRAME: usize = 2 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// A file that only counts its bytes.
#[derive(Clone, Default)]
struct Sink(Arc<AtomicUsize>);

impl Sink {
    fn size(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.fetch_add(bytes.len(), Ordering::Relaxed);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn beside_unrecorded() -> Result<Comparison> {
    let (subnet, sink) = (Subnet::new(), Sink::default());
    subnet.record(sink.clone())?;
    let rig = Rig::on(subnet)?;
    let sides = rig.pair(&Bench::builder().buffer_size(SIZE))?;
    let (mut random, mut data) = (fastrand::Rng::with_seed(1), vec![0; SIZE]);
    let ours = Comparison::alone(move |length| {
        let (a, b) = &sides;
        random.fill(&mut data);
        a.buffer.write(0, &data);
        let (start, earlier, mut moved) = (Instant::now(), sink.size(), 0);
        time(length, 1, || {
            a.qp.post(Work::write(a.buffer.sge(..), b.buffer.remote(0)))?;
            moved += SIZE;
            rig.complete(&a.cq, drop)
        })?;
        // What is still queued is part of the cost. Random data cannot shrink, so all of it must arrive.
        while sink.size() - earlier + UNFINISHED_FRAME < moved {
            ensure!(
                start.elapsed() < length + PATIENCE,
                "the recording lacks data"
            );
            std::thread::yield_now();
        }
        let nanoseconds = start.elapsed().as_nanos() as f64;
        ensure!(
            b.buffer.to_vec(..) == data,
            "the data that arrived is wrong"
        );
        Ok(moved as f64 / nanoseconds)
    });
    let bulk = Bulk::new(Rig::local()?, &Bench::builder(), SIZE)?;
    Ok(ours.against(move |length| Ok(SIZE as f64 / bulk.nanoseconds(Verb::Write, 1, length)?)))
}
