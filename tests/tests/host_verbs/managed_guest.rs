//! The diagnostics and OpenSM in a Linux guest.

use ehca_device::vfio_user::adapter_socket;
use ehca_guest::{Driver, Guest, Image, Kernel};

use crate::diagnostics::check_tools;
use crate::opensm::{self, OPENSM, assert_no_errors, unmanaged_subnet};
use crate::sandbox::Sandbox;
use crate::steady_rping;

fn boot(sandbox: &Sandbox) -> Guest {
    let progress = |step: &str| eprintln!("{step}");
    let image = Image::prepare(Kernel::V6_1, &progress).unwrap();
    let driver = Driver::build(&image, &progress).unwrap();
    let image = image.with_packages(&["opensm"], &progress).unwrap();
    let builder = Guest::builder(&image).adapter(adapter_socket(sandbox.path("subnet"), 0));
    builder.driver(&driver).boot().unwrap()
}

#[test]
#[ignore = "needs infiniband-diags, and builds and boots a guest"]
fn the_tools_give_right_answers() {
    let sandbox = Sandbox::new();
    let _server = sandbox.serve_with(&["--adapters", "2"]);
    let guest = boot(&sandbox);
    check_tools(&sandbox, &|script| guest.check(script).unwrap());
    let sent = guest.check("cat /sys/class/infiniband/ehca0/ports/1/counters/port_xmit_packets");
    assert!(sent.unwrap().trim().parse::<u64>().unwrap() > 129);
}

/// The second port's interface is in a namespace of its own, so that the pings cross the subnet.
const PING: &str = "until ip netns exec far ping -c 3 -i 0.2 -w 3 10.14.0.1; do :; done";

#[test]
#[ignore = "needs opensm and rdmacm-utils, and builds and boots a guest"]
fn ipoib_works_while_opensm_moves_from_the_host_to_the_guest() {
    let sandbox = Sandbox::new();
    let _server = unmanaged_subnet(&sandbox);
    let on_host = opensm::start(&sandbox);
    let guest = boot(&sandbox);
    let check = |script: &str| guest.check(script).unwrap();
    check(
        "ip netns add far && ip link set ib1 netns far && ip -n far address add 10.14.7.7/16 dev ib1 && ip -n far link set ib1 up",
    );
    check(PING);
    assert_no_errors(&on_host.output());
    opensm::stop(on_host);
    check("ip netns exec far ping -c 3 -i 0.2 10.14.0.1");

    // An emulated processor is slower still.
    let in_guest = guest
        .spawn(&format!(
            "cd /tmp && echo 'Default=0x7fff, ipoib: ALL=full;' >partitions && {OPENSM} -t 5000"
        ))
        .unwrap();
    assert_no_errors(&in_guest.wait_for("SUBNET UP").unwrap());
    check(&format!("ip -n far neighbour flush all; {PING}"));

    steady_rping::install(sandbox.path("."));
    steady_rping::install_in(&guest);
    let server = guest.spawn("/tmp/rping -s -a 10.14.0.1 -V -C 5").unwrap();
    check("until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done");
    let output = sandbox.script("exec ./rping -c -a 10.14.0.1 -V -v -C 5");
    assert_eq!(output.matches("ping data").count(), 5, "{output}");
    server.check().unwrap();
}
