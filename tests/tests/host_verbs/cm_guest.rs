//! RDMA CM between a program on the host and Linux's own connection manager in a guest.

use ehca_device::vfio_user::adapter_socket;
use ehca_guest::{Driver, Guest, Image, Job, Kernel};
use rustix::process::Signal;

use crate::sandbox::{Running, Sandbox};
use crate::steady_rping;

const PINGS: &str = "-V -v -C 5";

fn listening<'a>(guest: &'a Guest, server: &str) -> Job<'a> {
    let job = guest.spawn(server).unwrap();
    guest
        .check("until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done")
        .unwrap();
    job
}

fn succeeded(program: Running) -> String {
    let (status, output) = program.finish();
    assert!(status.success(), "{output}");
    output
}

#[track_caller]
fn assert_pinged(output: &str) {
    assert_eq!(
        output.matches("ping data: rdma-ping-").count(),
        5,
        "{output}"
    );
}

#[test]
#[ignore = "needs rdmacm-utils, and builds and boots a guest"]
fn the_host_and_a_guest_connect_to_each_other() {
    let progress = |step: &str| eprintln!("{step}");
    let image = Image::prepare(Kernel::V6_1, &progress).unwrap();
    let driver = Driver::build(&image, &progress).unwrap();
    let sandbox = Sandbox::new();
    let _server = sandbox.serve();
    let builder = Guest::builder(&image).adapter(adapter_socket(sandbox.path("subnet"), 0));
    let guest = builder.driver(&driver).boot().unwrap();
    guest
        .check("ip address add fd00:e4ca::1/64 dev ib0 nodad")
        .unwrap();
    steady_rping::install(sandbox.path("."));
    steady_rping::install_in(&guest);

    for (inside, outside) in [
        (&*guest.address().to_string(), "10.14.9.9"),
        ("fd00:e4ca::1", "fd00:e4ca::9"),
    ] {
        let server = listening(&guest, &format!("/tmp/rping -s -a {inside} {PINGS}"));
        assert_pinged(&succeeded(
            sandbox.join(&format!("./rping -c -a {inside} {PINGS}")),
        ));
        assert_pinged(&server.check().unwrap());

        let command = format!(
            "exec --dir subnet --ipoib {outside} -- env RUST_LOG=info ./rping -s -a {outside} {PINGS}"
        );
        let mut server = sandbox.ehca(&command.split(' ').collect::<Vec<_>>());
        server.wait_for("RDMA CM listens");
        assert_pinged(
            &guest
                .check(&format!("/tmp/rping -c -a {outside} {PINGS}"))
                .unwrap(),
        );
        assert_pinged(&succeeded(server));
    }

    let address = guest.address();
    let (status, output) = sandbox.join(&format!("rping -c -a {address}")).finish();
    assert!(
        !status.success() && output.contains("REJECTED, error 8"),
        "{output}"
    );

    let server = listening(&guest, "udaddy");
    succeeded(sandbox.join(&format!("udaddy -s {address}")));
    server.check().unwrap();

    // This signal leaves the program no chance to disconnect.
    let server = listening(&guest, "rping -s");
    let mut client = sandbox.join(&format!("rping -c -v -a {address}"));
    client.wait_for("ping data");
    client.signal(Signal::KILL);
    let ended = server.wait().unwrap();
    assert!(
        ended.stderr.contains("DISCONNECT EVENT"),
        "{}",
        ended.stderr
    );
}
