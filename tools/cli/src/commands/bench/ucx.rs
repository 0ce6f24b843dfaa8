//! The peer: `ucx_perftest`'s tag tests over shared memory, between two processes on this machine.

use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::rig::{ChildGuard, two_cpus};

const PROGRAM: &str = "ucx_perftest";

/// A figure for messages of some size.
#[derive(Clone, Copy)]
pub(super) enum Test {
    /// Millions of messages a second.
    Rate(usize),
    /// GB/s.
    Bandwidth(usize),
    /// Mean microseconds, one way.
    Latency(usize),
}

pub(super) fn is_installed() -> bool {
    Command::new(PROGRAM).arg("-h").output().is_ok()
}

pub(super) fn sampler(test: Test) -> impl FnMut(Duration) -> Result<f64> {
    let mut last_rate = None;
    move |length| {
        let (name, size) = match test {
            Test::Rate(size) | Test::Bandwidth(size) => ("tag_bw", size),
            Test::Latency(size) => ("tag_lat", size),
        };
        // The program takes a count, not a time, so each run is sized by the one before.
        let rate = last_rate.map_or_else(|| run(name, size, 100), Ok)?;
        let rate = run(name, size, (rate * length.as_secs_f64()).max(10.0) as u64)?;
        last_rate = Some(rate);
        Ok(match test {
            Test::Rate(_) => rate / 1e6,
            Test::Bandwidth(_) => rate * size as f64 / 1e9,
            Test::Latency(_) => 1e6 / rate,
        })
    }
}

/// Gives messages a second. In a latency test each direction counts as one.
fn run(test: &str, size: usize, count: u64) -> Result<f64> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
        .local_addr()?
        .port();
    let cpus = two_cpus();
    let command = |cpu: usize| {
        let mut command = Command::new(PROGRAM);
        command
            .env("UCX_TLS", "sm,self")
            .args(["-p", &port.to_string(), "-c", &cpu.to_string()]);
        command
    };
    let mut server = ChildGuard::spawn(command(cpus[0]).stdout(Stdio::null()))?;
    let mut client = command(cpus[1]);
    client.args(["127.0.0.1", "-f", "-v", "-t", test, "-s", &size.to_string()]);
    client.args([
        "-n",
        &count.to_string(),
        "-w",
        &count.div_ceil(10).to_string(),
    ]);

    // The server gives no sign through a pipe that it is listening.
    let start = Instant::now();
    let text = loop {
        std::thread::sleep(Duration::from_millis(20));
        let output = client.output()?;
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        if output.status.success() {
            break text;
        }
        let may_yet_listen = server.0.try_wait()?.is_none() && start.elapsed().as_secs() < 10;
        ensure!(may_yet_listen, "{PROGRAM} failed: {}", text.trim());
    };
    overall_rate(&text).with_context(|| format!("{PROGRAM} printed no rate: {}", text.trim()))
}

/// The last column of the last line.
fn overall_rate(csv: &str) -> Option<f64> {
    let rates = csv
        .lines()
        .filter_map(|line| line.rsplit_once(',')?.1.trim().parse().ok());
    rates.rev().find(|rate| *rate > 0.0)
}

#[test]
fn the_rate_is_found_in_the_output_of_ucx_1_13() {
    let csv = "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n\
               2000,0.647,0.689,0.689,2.77,2.77,1451900,1451944\n";
    assert_eq!(overall_rate(csv), Some(1_451_944.0));
    assert_eq!(overall_rate("connect() failed\n"), None);
}
