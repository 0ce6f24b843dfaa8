//! The benchmarks: what each sets up, and what it is compared with.

use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use ehca_device::{Action, Fault};
use ehca_driver::{Bench, Paging};
use serde::Serialize;

use super::instructions;
use super::perftest;
use super::recorded;
use super::relay;
use super::rig::Rig;
use super::sum;
use super::ucx::{self, Test};
use super::workloads::{Bulk, Messages, PingPong, Verb, register_load};

const MEBIBYTE: usize = 1 << 20;
const MEMCPY: &str = "memcpy";
const UCX: &str = "UCX tag";

/// Runs for about the given time, and gives a figure.
type Sampler = Box<dyn FnMut(Duration) -> Result<f64>>;

pub(super) struct Comparison {
    pub(super) ours: Sampler,
    pub(super) baseline: Option<Sampler>,
    pub(super) note: Option<&'static str>,
}

impl Comparison {
    pub(super) fn alone(ours: impl FnMut(Duration) -> Result<f64> + 'static) -> Self {
        Self {
            ours: Box::new(ours),
            baseline: None,
            note: None,
        }
    }

    pub(super) fn against(self, baseline: impl FnMut(Duration) -> Result<f64> + 'static) -> Self {
        Self {
            baseline: Some(Box::new(baseline)),
            ..self
        }
    }

    fn against_ucx(self, test: Test) -> Self {
        if ucx::is_installed() {
            self.against(ucx::sampler(test))
        } else {
            let note = Some("no ratio: install ucx_perftest (Debian's ucx-utils)");
            Self { note, ..self }
        }
    }
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    pub(super) fn admits(self, ratio: f64) -> bool {
        match self {
            Self::AtLeast(least) => ratio >= least,
            Self::AtMost(most) => ratio <= most,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "at least {least}"),
            Self::AtMost(most) => write!(f, "at most {most}"),
        }
    }
}

pub(super) struct Benchmark {
    pub(super) name: String,
    pub(super) unit: &'static str,
    pub(super) against: &'static str,
    pub(super) target: Option<Target>,
    pub(super) prepare: Box<dyn Fn() -> Result<Comparison>>,
}

pub(super) fn row(
    name: &str,
    [unit, against]: [&'static str; 2],
    target: impl Into<Option<Target>>,
    prepare: impl Fn() -> Result<Comparison> + 'static,
) -> Benchmark {
    Benchmark {
        name: name.into(),
        unit,
        against,
        target: target.into(),
        prepare: Box::new(prepare),
    }
}

pub(super) fn table() -> Vec<Benchmark> {
    use Target::{AtLeast, AtMost};
    let large = |name, verb, paging, least| {
        row(name, ["GB/s", MEMCPY], AtLeast(least), move || {
            beside_memcpy(Rig::local()?, verb, MEBIBYTE, paging)
        })
    };
    vec![
        large("write_1m", Verb::Write, Paging::default(), 0.85),
        large("read_1m", Verb::Read, Paging::default(), 0.8),
        large("send_1m", Verb::Send, Paging::default(), 0.8),
        large("scattered_write_1m", Verb::Write, Paging::Shuffled(1), 0.8),
        row("socket_write_1m", ["GB/s", MEMCPY], AtLeast(0.8), || {
            beside_memcpy(Rig::served()?, Verb::Write, MEBIBYTE, Paging::default())
        }),
        row("socket_rate_64", ["M/s", UCX], AtLeast(0.8), || {
            Ok(Comparison::alone(rate(Rig::served()?, 1, 0)?).against_ucx(Test::Rate(64)))
        }),
        row("socket_latency_2", ["us", UCX], AtMost(3.5), || {
            let ping_pong = PingPong::new(Rig::served()?)?;
            let ours = Comparison::alone(move |length| ping_pong.one_way_microseconds(length));
            Ok(ours.against_ucx(Test::Latency(2)))
        }),
        row("host_write_1m", ["GB/s", UCX], AtLeast(0.8), || {
            let test = Test::Bandwidth(MEBIBYTE);
            Ok(on_the_host(test, |ours| ours.against_ucx(test)))
        }),
        row("host_rate_64", ["M/s", UCX], AtLeast(0.15), || {
            let test = Test::Rate(64);
            Ok(on_the_host(test, |ours| ours.against_ucx(test)))
        }),
        row(
            "host_latency_2",
            ["us", "relayed word"],
            AtMost(1.5),
            || {
                let beside = |ours: Comparison| ours.against(relay::one_way_microseconds);
                Ok(on_the_host(Test::Latency(2), beside))
            },
        ),
        row("many_qps", ["M/s", "no idle QPs"], AtLeast(0.9), || {
            let ours = Comparison::alone(rate(Rig::local()?, 1, 16_000)?);
            Ok(ours.against(rate(Rig::local()?, 1, 0)?))
        }),
        row("many_active", ["M/s", "one QP"], AtLeast(0.7), || {
            let ours = Comparison::alone(rate(Rig::local()?, 1000, 0)?);
            Ok(ours.against(rate(Rig::local()?, 1, 0)?))
        }),
        row(
            "faulted_rate_64",
            ["M/s", "no fault"],
            AtLeast(0.9),
            faulted,
        ),
        row(
            "send_instructions",
            ["instr", ""],
            AtMost(600.0),
            instructions::of_a_send,
        ),
        row("lossy_write_1m", ["us", "no loss"], AtMost(2.0), lossy),
        row(
            "recorded_write_1m",
            ["GB/s", "not recorded"],
            AtLeast(0.03),
            recorded::beside_unrecorded,
        ),
        row(
            "sum_f32",
            ["GB/s", MEMCPY],
            AtLeast(0.8),
            sum::beside_memcpy,
        ),
        row("register_load", ["ns", ""], None, || {
            let rig = Rig::local()?;
            let (side, _) = rig.pair(&Bench::builder())?;
            Ok(Comparison::alone(move |length| {
                register_load(&side.qp, length)
            }))
        }),
    ]
}

/// RDMA writes in process beside memcpy, and sends over sockets beside UCX, from 64 bytes to 16 MiB.
pub(super) fn sweep() -> Vec<Benchmark> {
    let sizes = || (6..=24).step_by(2).map(|log| 1_usize << log);
    let local = sizes().map(|size| {
        row(
            &format!("sweep_write_{size}"),
            ["GB/s", MEMCPY],
            None,
            move || beside_memcpy(Rig::local()?, Verb::Write, size, Paging::default()),
        )
    });
    let served = sizes().map(|size| {
        row(
            &format!("sweep_socket_send_{size}"),
            ["GB/s", UCX],
            None,
            move || {
                let bulk = Bulk::new(Rig::served()?, &Bench::builder(), size)?;
                let ours =
                    move |length| Ok(size as f64 / bulk.nanoseconds(Verb::Send, 64, length)?);
                Ok(Comparison::alone(ours).against_ucx(Test::Bandwidth(size)))
            },
        )
    });
    local.chain(served).collect()
}

/// One message at a time, from post to completion.
fn beside_memcpy(rig: Rig, verb: Verb, size: usize, paging: Paging) -> Result<Comparison> {
    let bulk = Rc::new(Bulk::new(rig, &Bench::builder().paging(paging), size)?);
    let same = Rc::clone(&bulk);
    let ours =
        Comparison::alone(move |length| Ok(size as f64 / bulk.nanoseconds(verb, 1, length)?));
    Ok(ours.against(move |length| Ok(size as f64 / same.memcpy_nanoseconds(verb, length)?)))
}

fn on_the_host(test: Test, beside: impl FnOnce(Comparison) -> Comparison) -> Comparison {
    match perftest::is_installed() {
        true => beside(Comparison::alone(perftest::sampler(test))),
        false => Comparison {
            note: Some("not measured: install perftest"),
            ..Comparison::alone(|_| Ok(f64::NAN))
        },
    }
}

fn rate(rig: Rig, active: usize, idle: usize) -> Result<Sampler> {
    let messages = Messages::new(rig, active, idle)?;
    Ok(Box::new(move |length| messages.millions_a_second(length)))
}

/// Beside a fault rule that is aimed at another queue pair of the sender's adapter.
fn faulted() -> Result<Comparison> {
    let rig = Rig::local()?;
    let (other, _) = rig.pair(&Bench::builder())?;
    if let Some(subnet) = rig.subnet() {
        subnet.inject(Fault::new(Action::Drop).adapter(0).qp(other.qp.number()))?;
    }
    let mut ours = rate(rig, 1, 0)?;
    let beside_the_other = move |length| {
        // Its number must stay in use.
        let _ = &other;
        ours(length)
    };
    Ok(Comparison::alone(beside_the_other).against(rate(Rig::local()?, 1, 0)?))
}

/// On real time, so that a timeout costs what it lasts: here 1 ms, with four writes outstanding.
fn lossy() -> Result<Comparison> {
    let sampler = |fault: Option<Fault>| {
        let rig = Rig::local()?;
        if let (Some(fault), Some(subnet)) = (fault, rig.subnet()) {
            subnet.inject(fault)?;
        }
        let bulk = Bulk::new(rig, &Bench::builder().timeout(8), MEBIBYTE)?;
        anyhow::Ok(move |length| Ok(bulk.nanoseconds(Verb::Write, 4, length)? / 1e3))
    };
    let loss = Fault::new(Action::Drop).rate(0.001).seed(1);
    Ok(Comparison::alone(sampler(Some(loss))?).against(sampler(None)?))
}
