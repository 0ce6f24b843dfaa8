//! Measures the CPU time of stopping, saving, restoring and starting an adapter with many busy queue pairs.
//!
//!     cargo run --release -p ehca-driver --example snapshot_cost

use std::time::Duration;

use ehca_device::{Action, Fault, Subnet};
use ehca_driver::{Connection, Context, QpOptions, Work};
use rustix::time::{ClockId, clock_gettime};

const RUNS: usize = 7;
const SENDS: usize = 4;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn cpu_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

/// The median time, and the size of the state.
fn measure(queue_pairs: usize) -> Result<(Duration, usize)> {
    let subnet = Subnet::new();
    let context = Context::attach(&subnet)?;
    let (pd, cq) = (context.create_pd(), context.create_cq(1 << 16)?);
    let buffer = pd.allocate(8192)?;
    // No packet arrives, so each queue pair keeps its requests in its window and its timer running.
    subnet.inject(Fault::new(Action::Drop))?;
    let options = QpOptions::default().send_depth(15).receive_depth(15);
    let mut busy = Vec::new();
    for _ in 0..queue_pairs {
        let qp = pd.create_qp(&cq, &cq, &options)?;
        qp.connect(&qp.endpoint()?, &Connection::default())?;
        qp.post_receive(0, &[buffer.sge(..)])?;
        qp.post_all([Work::send(buffer.sge(..)); SENDS])?;
        busy.push(qp);
    }
    subnet.settle();

    let adapter = context.adapter().ok_or("the adapter is local")?;
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        let start = cpu_time()?;
        adapter.stop();
        let saved = adapter.save()?;
        adapter.restore(&saved)?;
        adapter.start()?;
        runs.push((cpu_time()? - start, saved.len()));
    }
    runs.sort();
    Ok(runs[RUNS / 2])
}

fn main() -> Result<()> {
    for queue_pairs in [1000, 10_000] {
        let (time, size) = measure(queue_pairs)?;
        println!("{queue_pairs} queue pairs: {time:.1?}, {size} bytes");
    }
    Ok(())
}
