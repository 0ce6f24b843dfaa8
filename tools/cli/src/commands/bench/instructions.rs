//! The device's instructions for each small send, as callgrind counts them. Unlike a time, the
//! count is the same in every run.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::rig::Rig;
use super::rows::Comparison;
use super::workloads::Messages;

const PROGRAM: &str = "valgrind";

/// It runs this program again under callgrind, and counts only within the subnet's steps.
pub(super) fn of_a_send() -> Result<Comparison> {
    if Command::new(PROGRAM).arg("--version").output().is_err() {
        let note = Some("not counted: install valgrind");
        return Ok(Comparison {
            note,
            ..Comparison::alone(|_| Ok(f64::NAN))
        });
    }
    let mut counted = None;
    Ok(Comparison::alone(move |length| {
        Ok(*counted.insert(counted.map_or_else(|| count(length), Ok)?))
    }))
}

fn count(length: Duration) -> Result<f64> {
    let output = Command::new(PROGRAM)
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
        .arg("--toggle-collect=*::step_subnet")
        .arg(std::env::current_exe()?)
        .args(["bench", "--send-only", "--sample-ms"])
        .arg((10 * length.as_millis()).min(10_000).to_string())
        .stdin(Stdio::null())
        .output()?;
    let report = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{PROGRAM} failed: {}",
        report.trim()
    );
    let collected = report
        .lines()
        .find_map(|line| line.split_once("Collected :"));
    let instructions: f64 = collected
        .context("callgrind printed no count")?
        .1
        .trim()
        .parse()?;
    let messages: f64 = String::from_utf8_lossy(&output.stdout).trim().parse()?;
    Ok(instructions / messages)
}

/// What runs under callgrind. It gives the number of messages that it has sent.
pub(super) fn send(length: Duration) -> Result<usize> {
    let messages = Messages::new(Rig::local()?, 1, 0)?;
    messages.millions_a_second(length)?;
    Ok(messages.sent())
}
