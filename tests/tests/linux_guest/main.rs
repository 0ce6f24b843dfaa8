//! Debian guests under real QEMU, against `ehca serve`.
//!
//! Booting under TCG is slow, so each test makes many checks in the same guests.

mod by_hand;
mod conformance;
mod lab;
mod recovery;
#[path = "../host_verbs/steady_rping.rs"]
mod steady_rping;
mod stock;
mod storage;

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};

use conformance::Conformance;
use ehca_collectives::Outbox;
use ehca_driver::{Connection, Context, Endpoint, QpOptions, Work};
use ehca_guest::{Guest, Kernel};
use ehca_mmio::bar0::MAGIC;
use ehca_payload::wave::Target;
use ehca_payload::{Backend, Element, Operation, Operator};
use lab::{EHCA, Lab, eventually, step};
use zerocopy::IntoBytes;

#[test]
#[ignore = "downloads QEMU and Debian"]
fn linux_guest_completes_h_query_hca_into_its_own_memory() {
    let lab = Lab::new(1);
    let host_view = Context::connect(lab.socket(0)).unwrap().query_adapter();
    let guid = host_view.unwrap().node_guid.get();
    let program = lab.compile("query_hca", &[]);

    let guest = lab.bare_guest(0, Kernel::V6_1).boot().unwrap();
    let find = "cd $(dirname $(grep -l 0xe4ca /sys/bus/pci/devices/*/device))";
    let printed = guest.check(&format!("{find} && cat vendor class && {program}"));
    let expected = format!("0x1014\n0x020700\ncode 0, 2 ports, GUID {guid:#x}\n");
    assert_eq!(printed.unwrap(), expected);
}

#[test]
#[ignore = "downloads QEMU and Debian"]
fn linux_guest_pair_runs_stock_tools_and_recovers() {
    let lab = Lab::new(3);
    let (old, new) = step("boot", || lab.boot_oldest_and_newest(&[], |guest| guest));
    let idle = [lab.resources(0), lab.resources(1)];

    step("ibv_devinfo", || [&old, &new].map(stock::devinfo));
    step("ping-pongs", || stock::ping_pongs(&old, &new));
    step("perftest", || stock::perftest(&new, &old));
    step("perftest -R", || {
        stock::perftest_with_rdma_cm(&lab, &new, &old)
    });
    step("rping", || stock::rping(&old, &new));
    step("IPoIB", || stock::ipoib(&old, &new));
    step("payload", || reduced_payload_arrives(&lab, &new));
    assert_eq!([lab.resources(0), lab.resources(1)], idle);

    step("kill", || recovery::kill_in_mid_transfer(&lab, &old, &new));
    step("reload", || recovery::reload(&lab, &old, &new));
    step("reboot", || recovery::reboot(&lab, &old, &new));
    lab.assert_no_mistakes();

    // These make mistakes on purpose.
    step("Python tests", || stock::python_tests(&old));
    let checks = lab.compile("checks", &["-libverbs"]);
    step("our own checks", || {
        let names = "no_system_call events multicast window shared_cq isolation \
            reregister reregister_zero_based";
        let script = format!("for name in {names}; do {checks} $name || exit; done");
        [&old, &new].map(|guest| guest.check(&script).unwrap())
    });
    step("conformance", || {
        let program = Conformance::compile(&lab);
        program.check_host();
        [&old, &new].map(|guest| program.check_guest(guest))
    });
    eventually("all is freed", || {
        [lab.resources(0), lab.resources(1)] == idle
    });
    step("failed hypercalls", || {
        recovery::failed_hypercalls(&lab, &old, &checks)
    });
    for guest in [&old, &new] {
        recovery::assert_no_warning(guest);
    }

    // This is last, because the kernels log its timeouts and keep its completion queues.
    let mistakes = lab.mistakes();
    step("NVMe-oF", || storage::nvme_with_faults(&lab, &new, &old));
    assert_eq!(lab.mistakes(), mistakes);
    for guest in [&old, &new] {
        recovery::assert_not_tainted(guest);
    }
}

/// The sum is made on the wavefront model; the guest works out for itself what it should be.
fn reduced_payload_arrives(lab: &Lab, guest: &Guest) {
    const RANKS: usize = 4;
    const COUNT: usize = 20_000;
    let vectors =
        (0..RANKS).map(|rank| (0..COUNT).map(move |i| ((i * (rank + 1) + rank) % 4099) as f32));
    let vectors: Vec<Vec<f32>> = vectors.map(Iterator::collect).collect();
    let sources: Vec<_> = vectors
        .iter()
        .map(|vector| vector.as_bytes().into())
        .collect();
    let operator = Operator::builtin(Operation::Sum, Element::F32).unwrap();
    let sum = Backend::wave(Target::Gfx900).bind(&operator).unwrap();

    let host = Context::connect(lab.socket(2)).unwrap();
    let (pd, cq) = (host.create_pd(), host.create_cq(16).unwrap());
    let qp = pd.create_qp(&cq, &cq, &QpOptions::default()).unwrap();
    let mut outbox = Outbox::new(sum.backend(), &pd, COUNT * size_of::<f32>()).unwrap();
    let total = outbox.combine(&sum, &sources).unwrap();

    let program = lab.compile("payload", &["-libverbs"]);
    let command = format!("{program} {} {} {RANKS}", host.lid(1).unwrap(), qp.number());
    let receiver = guest.spawn(&command).unwrap();
    let address = receiver.wait_for("\n").unwrap();
    let (lid, number) = address.trim().split_once(' ').unwrap();
    let peer = Endpoint {
        qp: number.parse().unwrap(),
        lids: [lid.parse().unwrap(); 2],
        gids: Default::default(),
    };
    qp.connect(&peer, &Connection::default()).unwrap();
    qp.post(Work::send(total)).unwrap();
    let printed = receiver.check().unwrap();
    assert!(printed.ends_with("20000 sums are right\n"), "{printed}");
}

#[test]
#[ignore = "downloads QEMU and Debian"]
fn linux_guest_refuses_a_later_contract_and_outlives_its_server() {
    let mut lab = Lab::new(2);
    let later = lab.folder().join("later.sock");
    serve_as_version_2(&lab.socket(1), &later);
    let program = lab.compile("checks", &["-libverbs"]);
    let guest = lab.guest(0, Kernel::V6_1).adapter(later).boot().unwrap();

    let log = guest.check("dmesg").unwrap();
    assert!(
        log.contains("has contract version 2; this driver needs 1"),
        "{log}"
    );
    assert_eq!(guest.check("ls /sys/class/infiniband").unwrap(), "ehca0\n");

    let waiter = guest.spawn(&format!("{program} loss")).unwrap();
    waiter.wait_for("waiting").unwrap();
    lab.end_server();
    waiter.check().unwrap();
    assert_ne!(guest.run("ibv_devinfo").unwrap().status, 0);
    // A path query is a send that will never be answered. Unloading must not wait for it.
    guest
        .check("ping -c 1 -W 1 10.14.0.9; rmmod ib_ehca")
        .unwrap();
    recovery::assert_no_warning(&guest);
}

/// Relays a server's socket, with the magic register changed. Descriptors are not passed on.
fn serve_as_version_2(server: &Path, path: &Path) {
    let listener = UnixListener::bind(path).unwrap();
    let mut server = UnixStream::connect(server).unwrap();
    std::thread::spawn(move || -> std::io::Result<()> {
        let (mut client, _) = listener.accept()?;
        let (mut requests, mut onward) = (client.try_clone()?, server.try_clone()?);
        std::thread::spawn(move || std::io::copy(&mut requests, &mut onward));
        loop {
            let mut reply = vec![0; 16];
            server.read_exact(&mut reply)?;
            reply.resize(
                u32::from_le_bytes(reply[4..8].try_into().unwrap()) as usize,
                0,
            );
            server.read_exact(&mut reply[16..])?;
            if reply.ends_with(&MAGIC.to_be_bytes()) {
                *reply.last_mut().unwrap() = 2;
            }
            client.write_all(&reply)?;
        }
    });
}

#[test]
#[ignore = "downloads QEMU and Debian"]
fn linux_guest_command_runs_a_script_in_two_guests() {
    let folder = tempfile::TempDir::with_prefix("it's, a share ").unwrap();
    let script = "[ $EHCA_GUEST = 1 ] && { until [ -e done ]; do sleep 1; done; exit 3; }\r\n\
                  ping -q -c 1 -w 300 10.14.0.2 >/dev/null && echo reached | tee done\r\n";
    let mut command = Command::new(EHCA);
    command
        .args(["guest", "--guests", "2", "--share"])
        .arg(folder.path());
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(script.as_bytes())
        .unwrap();

    let output = child.wait_with_output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "guest0: reached\n",
        "{messages}"
    );
    assert!(messages.contains("status 3 in guest1"), "{messages}");
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(
        std::fs::read(folder.path().join("done")).unwrap(),
        b"reached\n"
    );
}

#[test]
fn guest_command_refuses_bad_input_before_downloading() {
    let empty = tempfile::tempdir().unwrap();
    let dir = empty.path().to_str().unwrap();
    for (args, message) in [
        (
            &["--kernel", "5.10", "--", "true"][..],
            "6.1, 6.12 and newest",
        ),
        (
            &["--share", "/no/such/folder", "--", "true"],
            "cannot share",
        ),
        (&["--dir", dir, "--", "true"], "is `ehca serve` running"),
        (&[], "give a command"),
    ] {
        let mut command = Command::new(EHCA);
        let output = command
            .arg("guest")
            .args(args)
            .env("EHCA_CACHE", dir)
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(stderr.contains(message), "{stderr}");
        assert_eq!(output.status.code(), Some(2));
    }
    assert_eq!(std::fs::read_dir(dir).unwrap().count(), 0);
}
