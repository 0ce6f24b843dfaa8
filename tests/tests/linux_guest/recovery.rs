//! Things end abruptly, and nothing is left behind.

use ehca_device::mmio::hypercall::{Opcode, ReturnCode};
use ehca_device::{Action, Fault};
use ehca_guest::{Guest, Job};

use crate::lab::{Lab, eventually};
use crate::stock;

/// Reads in both directions for ever, on several queue pairs, sleeping between completions.
const ENDLESS: &str = "ib_read_bw -F -b -e -q 2 -t 4 -s 262144 -n 100000000 -N";

/// Returns once data is flowing.
fn transfer<'a>(lab: &Lab, server: &'a Guest, client: &'a Guest) -> [Job<'a>; 2] {
    let before = lab.bytes_sent();
    let jobs = stock::start(server, client, ENDLESS);
    eventually("data flows", || lab.bytes_sent() > before + (8 << 20));
    jobs
}

fn assert_well(server: &Guest, client: &Guest) {
    stock::ping(client, server);
    stock::ping_pong(server, client, "ibv_rc_pingpong -e");
}

/// Pinned pages are those of user regions, so they show a region that was not released.
fn kernel_objects(guest: &Guest) -> String {
    let pinned =
        "awk '/nr_foll_pin_acq/ { n += $2 } /nr_foll_pin_rel/ { n -= $2 } END { print n }'";
    let script =
        format!("rdma resource show && {pinned} /proc/vmstat && grep -c ehca /proc/vmallocinfo");
    guest.check(&script).unwrap()
}

pub(crate) fn assert_not_tainted(guest: &Guest) {
    let tainted = guest.check("cat /proc/sys/kernel/tainted").unwrap();
    let log = guest.check("dmesg").unwrap();
    // Only the two marks of an unsigned module from outside the tree. WARN and BUG have others.
    assert_eq!(tainted.trim(), (1 << 12 | 1 << 13).to_string(), "{log}");
}

pub(crate) fn assert_no_warning(guest: &Guest) {
    assert_not_tainted(guest);
    let log = guest.check("dmesg").unwrap();
    for trouble in [
        "Call Trace",
        "timing out",
        "timeout",
        "memory is lost",
        "Bad page",
    ] {
        let lines = log.lines().skip_while(|line| !line.contains("ib_ehca"));
        assert!(!lines.clone().any(|line| line.contains(trouble)), "{log}");
    }
}

pub(crate) fn kill_in_mid_transfer(lab: &Lab, server: &Guest, client: &Guest) {
    let state = || [server, client].map(kernel_objects);
    let (idle, objects) = ([lab.resources(0), lab.resources(1)], state());
    for job in transfer(lab, server, client) {
        job.kill().unwrap();
    }
    eventually("all is freed", || {
        [lab.resources(0), lab.resources(1)] == idle
    });
    eventually("the kernels forget", || state() == objects);
    assert_well(server, client);
}

/// Each guest in turn loses its module while a process is using it.
pub(crate) fn reload(lab: &Lab, first: &Guest, second: &Guest) {
    for (number, guest, other) in [(0, first, second), (1, second, first)] {
        let idle = lab.resources(number);
        let jobs = transfer(lab, other, guest);
        guest.check("rmmod ib_ehca").unwrap();
        assert_eq!(lab.resources(number), [0; 5]);
        for job in jobs {
            job.kill().unwrap();
        }
        guest
            .check(&format!("ehca-up {}", guest.address()))
            .unwrap();
        assert_eq!(lab.resources(number), idle);
        assert_well(other, guest);
    }
}

pub(crate) fn reboot(lab: &Lab, guest: &Guest, other: &Guest) {
    let idle = [lab.resources(0), lab.resources(1)];
    let [surviving, _] = transfer(lab, other, guest);
    assert_no_warning(guest);
    guest.reboot().unwrap();
    surviving.kill().unwrap();
    eventually("all is freed", || {
        [lab.resources(0), lab.resources(1)] == idle
    });
    assert_well(other, guest);
}

/// `guest` is idle and has adapter 0, and `checks` is the program of that name.
pub(crate) fn failed_hypercalls(lab: &Lab, guest: &Guest, checks: &str) {
    let mut control = lab.control();
    let fail_once = |opcode: Opcode| {
        let (opcode, code) = (Some(opcode.0), ReturnCode::H_HARDWARE.0);
        Fault::new(Action::FailHypercall { opcode, code })
            .adapter(0)
            .limit(1)
    };
    control.inject(fail_once(Opcode::H_FREE_RESOURCE)).unwrap();
    guest.check(&format!("{checks} failed_free")).unwrap();

    let watching = guest.spawn("exec stdbuf -oL ibv_asyncwatch").unwrap();
    watching.wait_for("async event FD").unwrap();
    control.inject(fail_once(Opcode::H_RESET_EVENTS)).unwrap();
    control.set_link(0, 2, false).unwrap();
    eventually("the fault fires", || lab.status().faults[1].fired == 1);
    control.clear_faults().unwrap();
    watching.wait_for("IBV_EVENT_PORT_ACTIVE").unwrap();
    watching.kill().unwrap();
}
