//! Programs on IBM's libehca, which rings doorbells and polls from user space.

use crate::guest::{B, Mode, Pair, with_each_kernel};
use crate::host::{assert_contains, eventually};
use crate::initramfs::WITH_VERBS;

fn ping_pong(Pair { a, b, .. }: &mut Pair, program: &str) {
    let command = format!("/{program} --events --iters 200");
    b.start(&command);
    eventually("the server to listen", || {
        match a.try_run(&format!("{command} {B}")) {
            Ok(output) => {
                assert_contains(&output, "200 iters in");
                true
            }
            Err(output) => {
                assert_contains(&output, "Couldn't connect");
                false
            }
        }
    });
    assert_contains(&b.finish(), "200 iters in");
}

fn rdma(Pair { a, b, .. }: &mut Pair, key: &str) {
    b.start(&format!("/rdma {key}"));
    a.run(&format!("/rdma {key} {B}"));
    b.finish();
}

#[test]
#[ignore = "needs EHCA_PSERIES_KERNEL and EHCA_PSERIES_VERBS"]
fn pseries_libehca_runs_the_libibverbs_examples() {
    with_each_kernel(&WITH_VERBS, Mode::Datagram, |pair| {
        let idle = [0, 1].map(|adapter| pair.subnet.resources(adapter));
        let info = pair.a.run("/ibv_devinfo -v");
        assert_contains(&info, "ehca0");
        assert_eq!(info.matches("PORT_ACTIVE").count(), 2, "{info}");
        for transport in ["rc", "uc", "ud", "srq"] {
            ping_pong(pair, &format!("ibv_{transport}_pingpong"));
        }
        assert_eq!([0, 1].map(|adapter| pair.subnet.resources(adapter)), idle);
    });
}

#[test]
#[ignore = "needs EHCA_PSERIES_KERNEL and EHCA_PSERIES_VERBS"]
fn pseries_libehca_reads_and_writes_only_with_the_right_key() {
    with_each_kernel(&WITH_VERBS, Mode::Datagram, |pair| {
        let idle = [0, 1].map(|adapter| pair.subnet.resources(adapter));
        pair.subnet.provoked.push("so it failed with REMOTE_ACCESS");
        rdma(pair, "bad-key");
        pair.b.expect_log("has errors");
        pair.b.take_log("print_error_data");
        rdma(pair, "good-key");
        assert_eq!([0, 1].map(|adapter| pair.subnet.resources(adapter)), idle);
    });
}

#[test]
#[ignore = "needs EHCA_PSERIES_KERNEL and EHCA_PSERIES_VERBS"]
fn pseries_libehca_takes_the_less_usual_paths() {
    const CASES: [&str; 9] = [
        "attributes",
        "immediate",
        "not-ready",
        "short-receive",
        "events",
        "migration",
        "shared-receives",
        "datagram",
        "multicast",
    ];
    with_each_kernel(&WITH_VERBS, Mode::Datagram, |Pair { a, subnet, .. }| {
        subnet
            .provoked
            .push("the message is longer than the receive");
        let idle = subnet.resources(0);
        let failed = |case: &&str| a.try_run(&format!("/corners {case}")).is_err();
        assert_eq!(
            CASES.into_iter().filter(failed).collect::<Vec<_>>(),
            [""; 0]
        );
        assert_eq!(subnet.resources(0), idle);
    });
}
