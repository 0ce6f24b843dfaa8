//! Order, visibility and the meaning of memory, in each way that the adapter copies between processes.

use rustix::thread::sched_getcpu;

use crate::compiler::compile;
use crate::sandbox::Sandbox;
use crate::scenarios::sandbox;

const ANYWHERE: [&str; 6] = [
    "writes_land_before_what_follows_them",
    "the_last_byte_of_a_long_write_lands_last",
    "a_list_sees_its_own_writes",
    "registered_memory_keeps_its_meaning",
    "short_writes_land_just_where_they_should",
    "a_stopped_receiver_holds_nothing_up",
];
/// These protect pages, which a copy through a memory file ignores.
const BY_PID: [&str; 2] = [
    "a_fault_in_a_list_is_that_messages_error",
    "a_long_write_fails_at_a_protected_page",
];

/// `exec` is a command line up to the options of `ehca exec`.
fn check(sandbox: &Sandbox, exec: &str, scenarios: &[&str]) {
    for scenario in scenarios {
        let script = format!("RUST_LOG=off {exec} --require-traffic ./scenario {scenario}");
        let output = sandbox.check(&["env", "-u", "LD_PRELOAD", "sh", "-c", &script]);
        assert_eq!(output, "passed\n", "{script}");
    }
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn on_a_private_subnet_with_all_cpus_and_with_one() {
    let pinned = format!("taskset -c {} ./ehca exec", sched_getcpu());
    for exec in ["./ehca exec", &pinned] {
        check(&sandbox(), exec, &[&ANYWHERE[..], &BY_PID].concat());
    }
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn where_no_process_may_reach_another_by_its_number() {
    let sandbox = sandbox();
    sandbox.install(&compile("cc", "refuse", &["refuse.c"]), "refuse");
    check(&sandbox, "./refuse ./ehca exec", &ANYWHERE);
}

/// So it is under Yama, where only a parent may.
#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn where_only_the_subnet_may_reach_the_programs() {
    let sandbox = sandbox();
    sandbox.install(&compile("cc", "refuse-programs", &["refuse.c"]), "refuse");
    for scenario in [ANYWHERE[1], BY_PID[1]] {
        let command = ["env", "RUST_LOG=off", "./refuse", "./scenario", scenario];
        assert_eq!(sandbox.check_traffic(&command), "passed\n");
    }
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn on_a_confined_server() {
    let sandbox = sandbox();
    let _server = sandbox.serve();
    check(&sandbox, "./ehca exec --dir subnet", &ANYWHERE);
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn under_loss_and_in_a_recording_that_replays() {
    let sandbox = sandbox();
    let lose = r#"./ehca fault --dir "$EHCA_DIR" drop --rate 0.001 --seed 1 >/dev/null"#;
    let script = format!("{lose} && ./scenario writes_land_before_what_follows_them");
    assert_eq!(sandbox.check_traffic(&["sh", "-c", &script]), "passed\n");

    for scenario in ["a_list_sees_its_own_writes", BY_PID[0]] {
        check(&sandbox, "./ehca exec --record session", &[scenario]);
        let (status, output) = sandbox.ehca(&["replay", "session"]).finish();
        assert!(status.success(), "{output}");
    }
}
