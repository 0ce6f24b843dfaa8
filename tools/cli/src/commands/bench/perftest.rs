//! Host programs: unmodified perftest in two processes, under `ehca exec`.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::sched_setaffinity;

use super::rig::both_cpus;
use super::ucx::Test;

/// Runs its arguments as a server, and then as its client. The server gives no sign that it listens.
const PAIR: &str = r#"
    "$@" >/dev/null &
    for _ in $(seq 200); do
        sleep 0.02
        text=$("$@" 127.0.0.1 2>&1) && wait $! && echo "$text" && exit
        kill -0 $! || break
    done
    kill $!
    echo "$text" >&2
    exit 1"#;

pub(super) fn is_installed() -> bool {
    Command::new("ib_send_bw").arg("-V").output().is_ok()
}

pub(super) fn sampler(test: Test) -> impl FnMut(Duration) -> Result<f64> {
    // The programs take a count, so each run is sized by the one before.
    let mut count_a_second: f64 = 2000.0;
    move |length| {
        // A send test refuses to run fewer messages than its queues hold.
        let count = (count_a_second * length.as_secs_f64()).max(600.0) as u64;
        let figure = run(test, count)?;
        count_a_second = match test {
            Test::Rate(_) => figure * 1e6,
            Test::Bandwidth(size) => figure * 1e9 / size as f64,
            Test::Latency(_) => 1e6 / (2.0 * figure),
        };
        Ok(figure)
    }
}

fn run(test: Test, count: u64) -> Result<f64> {
    // `-N` leaves out the search for a peak, which takes longer than the test.
    let (program, size, options, scale) = match test {
        Test::Rate(size) => ("ib_send_bw", size, "-N --output message_rate", 1.0),
        Test::Bandwidth(size) => {
            let options = "-N --report_gbits --output bandwidth";
            ("ib_write_bw", size, options, 1.0 / 8.0)
        }
        Test::Latency(size) => ("ib_send_lat", size, "--output latency", 1.0),
    };
    let port = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?).port();
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["exec", "--", "sh", "-c", PAIR, "sh", program]);
    command.args(format!("-F -s {size} -n {count} -p {port} {options}").split(' '));
    let cpus = both_cpus();
    let prepare = move || {
        set_parent_process_death_signal(Some(Signal::TERM))?;
        Ok(sched_setaffinity(None, &cpus)?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    let output = unsafe { command.pre_exec(prepare) }
        .stdin(Stdio::null())
        .output()?;
    let [text, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        errors.trim()
    );
    let figure = (text.lines().rev()).find_map(|line| line.trim().parse::<f64>().ok());
    let figure = figure.with_context(|| format!("{program} printed no figure: {}", text.trim()))?;
    Ok(figure * scale)
}
