//! What tenfold growth costs, and what a long transfer or an idle server costs others.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ehca_device::Subnet;
use ehca_driver::{Bench, Context, Paging, QpOptions, Rights, Side, Work};

use super::rig::Rig;
use super::rows::{Benchmark, Comparison, row};
use super::workloads::{connect, time};

const MEBIBYTE: usize = 1 << 20;

pub(super) fn table() -> Vec<Benchmark> {
    let growth = |name, most: usize, life: fn(usize) -> Result<()>| {
        let each = move |count: usize| {
            move |length| Ok(time(length, 1, || life(count))? / 1e3 / count as f64)
        };
        row(name, ["us each", "a tenth as many"], None, move || {
            Ok(Comparison::alone(each(most)).against(each(most / 10)))
        })
    };
    let stall = |name, call: fn(&SharedServer) -> Result<()>| {
        row(name, ["us", "the transfer"], None, move || {
            let server = Rc::new(SharedServer::new()?);
            let same = Rc::clone(&server);
            let ours = Comparison::alone(move |_| Ok(server.transfer(call)?.longest_call));
            Ok(ours.against(move |_| Ok(same.transfer(call)?.whole)))
        })
    };
    vec![
        growth("scale_adapters", 64, adapters),
        growth("scale_qps", 16_000, queue_pairs),
        growth("scale_regions", 50_000, regions),
        growth("scale_region_size", 320, region_of_mebibytes),
        stall("stall_write", |server| {
            write(&server.small.0, &server.small.1)
        }),
        stall("stall_hypercall", |server| {
            Ok(server.bystander.query_port(1).map(drop)?)
        }),
        row("idle_serve", ["% CPU", ""], None, || {
            let rig = Rig::served()?;
            let pair = rig.pair(&Bench::builder())?;
            Ok(Comparison::alone(move |length| {
                write(&pair.0, &pair.1)?;
                // By then it has stopped polling.
                std::thread::sleep(Duration::from_millis(10));
                let before = rig.server_time()?;
                std::thread::sleep(length);
                Ok(100.0 * (rig.server_time()? - before).div_duration_f64(length))
            }))
        }),
    ]
}

/// Writes a new value to the peer, and checks it there.
fn write(from: &Side, to: &Side) -> Result<()> {
    let mut byte = [0];
    to.buffer.read(0, &mut byte);
    let new = [byte[0].wrapping_add(1)];
    from.buffer.write(0, &new);
    (from.qp).post(Work::write(from.buffer.sge(..1), to.buffer.remote(0)))?;
    from.cq.wait()?.ok()?;
    to.buffer.read(0, &mut byte);
    ensure!(byte == new, "the data that arrived is wrong");
    Ok(())
}

// Each of these four makes `count` of something, uses each once, and frees them.

fn adapters(count: usize) -> Result<()> {
    let subnet = Subnet::new();
    let pair = |_| Bench::builder().pair(&Context::attach(&subnet)?, &Context::attach(&subnet)?);
    let pairs: Vec<_> = (0..count / 2).map(pair).collect::<Result<_, _>>()?;
    pairs.iter().try_for_each(|(a, b)| write(a, b))
}

fn queue_pairs(count: usize) -> Result<()> {
    let Bench { a, b, .. } = Bench::new()?;
    let options = QpOptions::default().send_depth(16).receive_depth(16);
    let pairs = (0..count / 2).map(|_| connect(&a, &b, &options));
    for [near, _] in &pairs.collect::<Result<Vec<_>>>()? {
        near.post(Work::write(a.buffer.sge(..1), b.buffer.remote(0)))?;
        a.cq.wait()?.ok()?;
    }
    Ok(())
}

fn regions(count: usize) -> Result<()> {
    let Bench { a, b, .. } = Bench::new()?;
    let buffers = (0..count).map(|_| b.pd.allocate(64));
    for buffer in &buffers.collect::<Result<Vec<_>, _>>()? {
        a.qp.post(Work::write(a.buffer.sge(..1), buffer.remote(0)))?;
        a.cq.wait()?.ok()?;
    }
    Ok(())
}

fn region_of_mebibytes(count: usize) -> Result<()> {
    let Bench { a, b, .. } = Bench::builder().buffer_size(MEBIBYTE).build()?;
    let buffer = (b.pd).allocate_with(count * MEBIBYTE, Rights::all(), Paging::Shuffled(1))?;
    for index in 0..count {
        let target = buffer.remote(index * MEBIBYTE);
        a.qp.post(Work::write(a.buffer.sge(..), target))?;
        a.cq.wait()?.ok()?;
    }
    Ok(())
}

/// Two connections between two adapters of a server, and a third client.
struct SharedServer {
    large: (Side, Side),
    small: (Side, Side),
    bystander: Context,
    _rig: Rig,
}

/// In microseconds.
struct Transfer {
    whole: f64,
    longest_call: f64,
}

impl SharedServer {
    /// A 2 GiB message is this many copies of one buffer.
    const PIECES: usize = 128;

    fn new() -> Result<Self> {
        let (rig, pieces) = (Rig::served()?, Self::PIECES as u32);
        let queues = QpOptions::default().send_sges(pieces).receive_sges(pieces);
        let large = Bench::builder().queues(queues).buffer_size(16 * MEBIBYTE);
        Ok(Self {
            large: rig.pair(&large)?,
            small: rig.pair(&Bench::builder())?,
            bystander: rig.bystander()?,
            _rig: rig,
        })
    }

    /// Sends 2 GiB, and meanwhile makes one call after another.
    fn transfer(&self, call: fn(&Self) -> Result<()>) -> Result<Transfer> {
        let (a, b) = &self.large;
        b.qp.post_receive(0, &[b.buffer.sge(..); Self::PIECES])?;
        let (start, mut longest) = (Instant::now(), Duration::ZERO);
        a.qp.post(Work::send(&[a.buffer.sge(..); Self::PIECES]))?;
        let sent = loop {
            let before = Instant::now();
            call(self)?;
            longest = longest.max(before.elapsed());
            if let Some(completion) = a.cq.poll()? {
                break completion;
            }
        };
        let whole = start.elapsed();
        sent.ok()?;
        ensure!(b.cq.wait()?.ok()?.length == 1 << 31, "bytes are missing");
        let [whole, longest_call] = [whole, longest].map(|time| time.as_secs_f64() * 1e6);
        Ok(Transfer {
            whole,
            longest_call,
        })
    }
}
