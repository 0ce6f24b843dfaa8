//! Measures the CPU time of stopping, saving, restoring and starting an adapter with many busy queue pairs.
//!
//!     cargo run --release -p ehca-driver --example snapshot_cost

use std::time::Duration;

use ehca_device::{Action, Adapter, Fault, Memory, Subnet};
use ehca_driver::{Buffer, Connection, Context, Qp, QpOptions, Work};
use rustix::time::{ClockId, clock_gettime};

const RUNS: usize = 7;
const SENDS: usize = 4;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn cpu_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

fn busy_adapter(queue_pairs: usize) -> Result<(Adapter, Vec<Qp>, Buffer)> {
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
    Ok((adapter.clone(), busy, buffer))
}

/// The time that it takes, and the size of the state.
fn transfer(source: &Adapter, target: &Adapter) -> Result<(Duration, usize)> {
    let start = cpu_time()?;
    source.stop();
    target.stop();
    let saved = source.save()?;
    target.restore(&saved)?;
    target.start()?;
    Ok((cpu_time()? - start, saved.len()))
}

fn median(run: impl Fn() -> Result<(Duration, usize)>) -> Result<(Duration, usize)> {
    let mut runs = (0..RUNS).map(|_| run()).collect::<Result<Vec<_>>>()?;
    runs.sort();
    Ok(runs[RUNS / 2])
}

fn main() -> Result<()> {
    for queue_pairs in [1000, 10_000] {
        let (adapter, _queue_pairs, _buffer) = busy_adapter(queue_pairs)?;
        let (in_place, size) = median(|| transfer(&adapter, &adapter))?;
        let (moved, _) = median(|| {
            let (source, _queue_pairs, _buffer) = busy_adapter(queue_pairs)?;
            transfer(&source, &Subnet::new().attach(Memory::new(), |_: u16| {})?)
        })?;
        println!(
            "{queue_pairs} queue pairs: {moved:.1?} to another subnet, {in_place:.1?} in place, {size} bytes"
        );
    }
    Ok(())
}
