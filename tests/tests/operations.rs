//! What operators do to a Linux guest under stock QEMU: an IOMMU, hot plug, and a server that pauses.

#[path = "serve/process.rs"]
mod process;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use ehca_guest::{Driver, Guest, Image, Kernel};
use process::Serve;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

/// Runs one command of QEMU's machine protocol, which must succeed.
fn monitor(socket: &Path, command: &str, arguments: Value) {
    let mut socket = UnixStream::connect(socket).unwrap();
    let request = json!({ "execute": command, "arguments": arguments, "id": 1 });
    write!(
        socket,
        "{}{request}",
        json!({ "execute": "qmp_capabilities" })
    )
    .unwrap();
    let parse = |line: std::io::Result<String>| serde_json::from_str(&line.unwrap()).unwrap();
    let mut messages = BufReader::new(socket).lines().map(parse);
    let answer = messages.find(|it: &Value| it["id"] == 1).unwrap();
    assert!(answer["error"].is_null(), "{answer}");
}

/// A ping-pong between the guest's two adapters, in which the receiver checks the bytes.
fn ping_pong(guest: &Guest) {
    let script = "run() { ibv_rc_pingpong -e -c -s 20000 -n 50 -d \"$@\"; }
        set -- $(ls /sys/class/infiniband)
        run $1 & until grep -q ':4853 0*:0000 0A' /proc/net/tcp*; do kill -0 $! || exit; sleep 0.1; done
        run $2 127.0.0.1 && wait $!";
    let printed = guest.check(script).unwrap();
    assert_eq!(printed.matches("50 iters in").count(), 2, "{printed}");
    assert!(!printed.contains("invalid data"), "{printed}");
}

#[test]
#[ignore = "downloads QEMU and Debian"]
fn linux_guest_moves_data_behind_an_iommu_after_a_hot_plug_and_after_a_long_pause() {
    let serve = Serve::start(&["--small-bar"]);
    let image = Image::prepare(Kernel::default(), &|_| {}).unwrap();
    let driver = Driver::build(&image, &|_| {}).unwrap();
    let qmp = serve.directory.join("qmp");
    let listen = format!("unix:{},server=on,wait=off", qmp.display());
    let mut builder = Guest::builder(&image).driver(&driver).iommu(true);
    for argument in [
        "-qmp",
        &listen,
        "-device",
        "pcie-root-port,id=rp0,chassis=1",
    ] {
        builder = builder.qemu_argument(argument);
    }
    let guest = builder.adapter(serve.socket(0)).boot().unwrap();

    let socket = json!({ "type": "unix", "path": serve.socket(1) });
    let device = json!({ "driver": "vfio-user-pci", "bus": "rp0", "socket": socket, "x-msg-timeout": 600_000 });
    monitor(&qmp, "device_add", device);
    let both_are_up = "until [ $(ibv_devinfo | grep -c PORT_ACTIVE) = 4 ]; do
        [ $((tries += 1)) -lt 200 ] || { dmesg; exit 1; }; sleep 0.5; done";
    guest.check(both_are_up).unwrap();
    let domains = guest.check("cat /sys/class/infiniband/*/device/iommu_group/type");
    assert_eq!(domains.unwrap().matches("DMA").count(), 2);
    ping_pong(&guest);

    // The guest's query waits in a register access for all that time.
    let server = Pid::from_child(&serve.process.0);
    kill_process(server, Signal::STOP).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_secs(20));
            kill_process(server, Signal::CONT).unwrap();
        });
        guest.check(both_are_up).unwrap();
    });
    ping_pong(&guest);

    drop(guest);
    assert_eq!(serve.finish(), (Some(0), String::new()));
}
