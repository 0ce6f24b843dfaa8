//! Live migration of a guest that is busy with another.

use std::path::Path;

use serde_json::json;

use crate::guest::{A, B, Guest, Mode};
use crate::host::{Subnet, assert_contains, ehca, eventually};
use crate::initramfs::{KERNELS, WITH_VERBS};
use crate::monitor::Monitor;

const MIGRATIONS: usize = 10;
/// The travelling guest alternates between these, and the other has adapter 1.
const ADAPTERS: [usize; 2] = [0, 2];

fn launch(subnet: &Subnet, kernel: &Path, adapter: usize, options: &[&str]) -> Guest {
    let mut command = ehca("pseries");
    (command.args(["--adapter", &adapter.to_string(), "--dir"])).arg(subnet.dir());
    let name = format!("on {adapter}");
    Guest::launch_with(&name, &mut command, (kernel, &WITH_VERBS), options)
}

fn wait_for_traffic(subnet: &Subnet) {
    let sent = || subnet.status(1)["counters"]["bytes_sent"].as_u64().unwrap();
    let before = sent();
    eventually("traffic", || sent() > before + (1 << 20));
}

/// The numbers, states and failures of the fixed guest's reliable queue pairs.
fn connections(subnet: &Subnet) -> Vec<String> {
    let status = subnet.status(1);
    let queue_pairs = status["queue_pairs"].as_array().unwrap().iter();
    (queue_pairs.filter(|qp| qp["transport"] == "RC"))
        .map(|qp| format!("{} {} {}", qp["number"], qp["state"], qp["first_failure"]))
        .collect()
}

/// Waits for the command that stops a guest's two programs, and for the line that each prints.
fn results(guest: &mut Guest) -> Vec<String> {
    let is_result = |line: &&str| !line.starts_with("libibverbs: Warning");
    let mut output = guest.finish();
    eventually("the programs to end", || {
        output += &guest.run("cat /dev/null");
        output.lines().filter(is_result).count() >= 2
    });
    let mut lines: Vec<_> = output.lines().filter(is_result).map(String::from).collect();
    lines.sort();
    lines
}

#[test]
#[ignore = "needs EHCA_PSERIES_KERNEL and EHCA_PSERIES_VERBS"]
fn pseries_libehca_and_ipoib_go_on_through_live_migrations() {
    let (kernel, dir) = (&KERNELS[0], tempfile::tempdir().unwrap());
    let subnet = Subnet::serve(&["--strict", "--adapters", "3"]);
    let launch_traveller = |hop: usize, options: &[&str]| {
        let path = dir.path().join(format!("monitor{hop}"));
        let qmp = format!("unix:{},server=on,wait=off", path.display());
        let options = [&["-qmp", &qmp], options].concat();
        let guest = launch(&subnet, kernel, ADAPTERS[hop % 2], &options);
        (guest, Monitor::connect(&path))
    };
    let mut fixed = launch(&subnet, kernel, 1, &[]);
    let (mut traveller, mut monitor) = launch_traveller(0, &[]);
    // In connected mode IPoIB allows no retries either.
    for (guest, address) in [(&mut traveller, A), (&mut fixed, B)] {
        guest.finish();
        guest.bring_up(address, Mode::Connected);
    }
    traveller.reach(B);
    fixed.reach(A);

    // The stream goes to the traveller, so that the adapter writes much of its memory.
    traveller.run("&tcp-receive");
    fixed.run("&/rally");
    traveller.run(&format!("&/rally {B}"));
    fixed.run(&format!("&tcp-send {A} 1000000"));
    eventually("two connections of IPoIB, and the rally's", || {
        (connections(&subnet).iter().filter(|it| it.contains("RTS"))).count() == 3
    });
    wait_for_traffic(&subnet);
    let before = connections(&subnet);

    for hop in 1..=MIGRATIONS {
        let (target, mut target_monitor) = launch_traveller(hop, &["-incoming", "defer"]);
        monitor.migrate(&mut target_monitor, &dir.path().join("stream"));
        let report = monitor.run("query-migrate", json!({}));
        let (passes, downtime) = (&report["ram"]["dirty-sync-count"], &report["downtime"]);
        println!("migration {hop}: {passes} passes, down for {downtime} ms");
        monitor.send("quit", json!({}));
        traveller.expect_exit();
        (traveller, monitor) = (target, target_monitor);
        // The console needs interrupts, whereas the driver also polls.
        traveller.run("cat /proc/uptime");
        wait_for_traffic(&subnet);
        assert_eq!(connections(&subnet), before);
    }

    traveller.start("put /stop now");
    fixed.start("put /stop now");
    let sent = results(&mut fixed).join("\n");
    assert_eq!(results(&mut traveller).join("\n"), sent);
    assert_contains(&sent, "bytes, checksum");
    assert_contains(&sent, " rounds");
    subnet.assert_no_mistakes();
    traveller.assert_untroubled();
    fixed.assert_untroubled();
}
