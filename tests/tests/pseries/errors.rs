//! What the driver makes of errors, and of its adapter coming and going.

use crate::guest::{A, B, Mode, Pair, with_each_kernel};
use crate::host::assert_contains;
use crate::initramfs::PLAIN;

#[test]
#[ignore = "needs EHCA_PSERIES_KERNEL"]
fn pseries_bad_rkey_is_a_remote_access_error() {
    with_each_kernel(&PLAIN, Mode::Datagram, |Pair { a, b, subnet }| {
        subnet.provoked.push("so it failed with REMOTE_ACCESS");
        b.serve_rds(B);
        a.run(&format!("rds-rdma {A} {B} bad-key"));
        a.expect_log("had status 10 (remote access error)");
        b.expect_log("has errors");
        b.expect_log("error data end");
        b.take_log("print_error_data");
        a.run(&format!("rds-rdma {A} {B} good-key"));
    });
}

#[test]
#[ignore = "needs EHCA_PSERIES_KERNEL"]
fn pseries_retries_run_out_when_every_packet_is_lost() {
    with_each_kernel(&PLAIN, Mode::Datagram, |Pair { a, b, subnet }| {
        b.serve_rds(B);
        a.run(&format!("rds-send {A} {B}"));
        subnet.fault("drop --rate 1");
        a.run(&format!("&rds-send {A} {B}"));
        a.expect_log("had status 12 (transport retry counter exceeded)");
        subnet.fault("clear");
        a.run(&format!("rds-send {A} {B}"));
    });
}

#[test]
#[ignore = "needs EHCA_PSERIES_KERNEL"]
fn pseries_port_goes_down_and_up() {
    with_each_kernel(&PLAIN, Mode::Connected, |Pair { a, b, subnet }| {
        a.may_close_connections();
        b.may_close_connections();
        let state = "cat /sys/class/infiniband/ehca0/ports/1/state";
        let before = a.interrupts("ehca_neq");

        subnet.fault("link down --adapter 0 --port 1");
        a.expect_log("port 1 is inactive");
        assert_contains(&a.run(state), "DOWN");
        assert!(b.try_run(&format!("ping {A} 1 56 500")).is_err());

        subnet.fault("link up --adapter 0 --port 1");
        a.expect_log("port 1 is active");
        assert_contains(&a.run(state), "ACTIVE");
        assert_eq!(a.interrupts("ehca_neq"), before + 2);
        a.reach(B);
        b.reach(A);
    });
}

#[test]
#[ignore = "needs EHCA_PSERIES_KERNEL"]
fn pseries_unbind_frees_everything_and_bind_starts_again() {
    with_each_kernel(&PLAIN, Mode::Connected, |Pair { a, b, subnet }| {
        a.may_close_connections();
        b.may_close_connections();
        for (adapter, (guest, own, peer)) in [(a, A, B), (b, B, A)].into_iter().enumerate() {
            guest.unbind();
            assert_eq!(subnet.resources(adapter), [0; 4]);
            guest.bind();
            guest.bring_up(own, Mode::Connected);
            guest.reach(peer);
        }
    });
}

#[test]
#[ignore = "needs EHCA_PSERIES_KERNEL"]
fn pseries_reboot_leaks_nothing() {
    with_each_kernel(&PLAIN, Mode::Datagram, |Pair { a, b, subnet }| {
        let idle = subnet.resources(0);
        b.serve_rds(B);
        a.run(&format!("rds-send {A} {B}"));
        assert_ne!(subnet.resources(0), idle);

        a.assert_untroubled();
        a.run("reboot");
        a.bring_up(A, Mode::Datagram);
        assert_eq!(subnet.resources(0), idle);
        a.reach(B);
    });
}
