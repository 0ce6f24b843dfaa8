//! Linux's Soft-RoCE as the peer. Its guest has a tap on the switch, and no other network.

use ehca_guest::{Guest, Image, Kernel};

use crate::machines::*;
use crate::programs::compile_checked;
use crate::steady_rping;

const GUEST_IPV4: &str = "192.0.2.2";
const GUEST_IPV6: &str = "2001:db8::2";

/// A program that can be either end.
struct Program {
    server: String,
    /// The server's address follows it.
    client: String,
    uses_cm: bool,
}

impl Program {
    fn new(command: &str, uses_cm: bool) -> Self {
        Self {
            server: command.into(),
            client: command.into(),
            uses_cm,
        }
    }

    fn rping() -> Self {
        Self {
            server: "./rping -s -V -S 20000 -C 10 -a ::".into(),
            client: "./rping -c -V -S 20000 -C 10 -a".into(),
            uses_cm: true,
        }
    }
}

struct Lab {
    host: Machine,
    guest: Guest,
}

impl Lab {
    fn new(image: &Image) -> Self {
        let host = Machine::new(1, 1500);
        compile_checked();
        steady_rping::install(SCRATCH);
        at_the_switch("ip tuntap add tap0 mode tap; ip link set tap0 master switch up");
        let tap = "-netdev tap,id=tap,ifname=tap0,script=no,downscript=no -device virtio-net-pci,netdev=tap,romfile=";
        let builder = Guest::builder(image).share_read_only(SCRATCH);
        let builder = (tap.split(' ')).fold(builder, |builder, word| builder.qemu_argument(word));
        let guest = builder.boot().unwrap();
        // Soft-RoCE can deadlock if virtio-net holds on to its packets. docs/roce.md says how.
        let setup = format!(
            "modprobe -q crc32_generic || true
            modprobe virtio_net napi_tx=0
            grep -qx N /sys/module/virtio_net/parameters/napi_tx || {{ echo napi_tx is still on >&2; exit 1; }}
            modprobe -a rdma_rxe rdma_ucm
            ip link set eth0 up
            ip address add {GUEST_IPV4}/24 dev eth0
            ip address add {GUEST_IPV6}/64 dev eth0 nodad
            rdma link add rxe0 type rxe netdev eth0
            until grep -qs ffff:c000 /sys/class/infiniband/rxe0/ports/1/gids/*; do sleep 0.1; done"
        );
        guest.check(&setup).unwrap();
        Self { host, guest }
    }

    /// Runs a program with each side as the client, and gives how many packets `loss` has dropped.
    fn both_ways(&self, program: &Program, is_ipv6: bool, loss: f64) -> u64 {
        let (host, guest) = (&self.host, &self.guest);
        let (near, far, gid) = match is_ipv6 {
            true => (&*host.ipv6, GUEST_IPV6, "2001:0db8"),
            false => (&*host.ipv4, GUEST_IPV4, "ffff:c000"),
        };
        // Programs that meet over TCP do so by IPv4.
        let (to_host, to_guest) = if program.uses_cm {
            (near, far)
        } else {
            (&*host.ipv4, GUEST_IPV4)
        };
        let lose = fault(&format!("drop --rate {loss} --seed 3"));
        let on_host = |command: &str| format!("GID=1; {lose}; {command}; {STATUS}");
        // It has no timeout, since the clock of a guest that has booted on a busy host can run far too fast.
        let in_guest = |command: &str| {
            let index = format!("cd /sys/class/infiniband/rxe0/ports/1/gids; grep -ls {gid} *");
            format!("GID=$({index}); cd {SCRATCH}; {command}")
        };
        let listening = match program.uses_cm {
            true => "until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done",
            false => "until ss -Hlt | grep -q .; do sleep 0.1; done",
        };
        eprintln!("{} from {near}, losing {loss}", program.client);

        let server = guest.spawn(&in_guest(&program.server)).unwrap();
        guest.check(listening).unwrap();
        let as_client = host
            .exec(near, &on_host(&format!("{} {to_guest}", program.client)))
            .check();
        server.check().unwrap();

        let server = host.serve(near, &on_host(&program.server), program.uses_cm);
        guest
            .check(&in_guest(&format!("{} {to_host}", program.client)))
            .unwrap();
        let as_server = server.check();

        for output in [&as_client, &as_server] {
            assert!(output.contains("0 malformed, 0 with a bad CRC"), "{output}");
        }
        fired(&as_client)[0] + fired(&as_server)[0]
    }
}

impl Drop for Lab {
    /// After a hang, this shows whether the guest is alive, and whether Soft-RoCE is waiting or retrying.
    fn drop(&mut self) {
        if std::thread::panicking() {
            let state = "rdma resource show qp; rdma resource show cm_id
                rdma statistic show; sleep 2; rdma statistic show; dmesg | tail -n 30";
            let report = self.guest.check(state);
            eprintln!(
                "== the guest\n{}",
                report.unwrap_or_else(|error| error.to_string())
            );
        }
    }
}

fn with_a_lab(test: impl FnOnce(&Lab)) {
    let kernel = std::env::var("EHCA_TEST_KERNEL").map_or(Kernel::V6_1, |it| it.parse().unwrap());
    // The first call, outside the namespaces, fills the cache.
    let image = Image::prepare(kernel, &|step| eprintln!("{step}")).unwrap();
    isolated(|| test(&Lab::new(&image)));
}

fn checked() -> Program {
    Program::new("./checked swra 2 100000", true)
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages, and boots a guest"]
fn checked_data_crosses_in_both_directions() {
    with_a_lab(|lab| {
        lab.both_ways(&checked(), true, 0.0);
        assert!(lab.both_ways(&checked(), false, 0.02) > 10);
    });
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages, and boots a guest"]
fn stock_programs_pass_in_both_directions() {
    with_a_lab(|lab| {
        let pingpong = |transport| {
            Program::new(
                &format!("ibv_{transport}_pingpong -g $GID -c -e -n 50"),
                false,
            )
        };
        for is_ipv6 in [false, true] {
            for program in [
                pingpong("rc"),
                pingpong("ud"),
                Program::rping(),
                pingpong("uc"),
            ] {
                lab.both_ways(&program, is_ipv6, 0.0);
            }
        }
        for program in [pingpong("rc"), Program::rping()] {
            assert!(lab.both_ways(&program, false, 0.02) > 0);
        }
    });
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages, and boots a guest"]
fn stock_perftest_passes_in_both_directions() {
    with_a_lab(|lab| {
        for loss in [0.02, 0.0] {
            // Without `-o`, perftest asks our side for as many outstanding reads as Soft-RoCE has, which is 128.
            for test in [
                "read_bw -o 16 -s 65536",
                "atomic_bw -o 16",
                "atomic_bw -o 16 -A CMP_AND_SWAP",
                "send_bw -s 16384",
                "write_bw -s 16384",
            ] {
                let program = Program::new(&format!("ib_{test} -x $GID -F -n 100 -t 16"), false);
                assert_eq!(lab.both_ways(&program, false, loss) > 0, loss > 0.0);
            }
        }
    });
}
