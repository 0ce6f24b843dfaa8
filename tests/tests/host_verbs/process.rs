//! The library under checkers and limits, and after changes of user and namespace.

use std::fs;

use crate::sandbox::{Sandbox, eventually};
use crate::scenarios::{build, sandbox};

const LIFE: &str = "./scenario whole_life";

fn sanitized(sanitizer: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let program = build(sanitizer, &[&format!("-fsanitize={sanitizer}")]);
    sandbox.install(&program, "scenario");
    sandbox
}

#[test]
#[ignore = "needs valgrind and libibverbs-dev"]
fn valgrind_reports_nothing() {
    let command = "valgrind -q --leak-check=full ./scenario parallel_endpoints";
    let command: Vec<_> = command.split(' ').collect();
    assert_eq!(sandbox().check_traffic(&command), "passed\n");
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn the_address_sanitizer_reports_nothing() {
    let output = sanitized("address").check_traffic(&["./scenario", "parallel_endpoints"]);
    assert_eq!(output, "passed\n");
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn the_thread_sanitizer_reports_only_the_programs_own_races() {
    let sandbox = sanitized("thread");
    for scenario in ["parallel_endpoints", "threads_share_queues"] {
        assert_eq!(sandbox.check_traffic(&["./scenario", scenario]), "passed\n");
    }
    let (status, output) = sandbox.exec(&["./scenario", "a_race_of_its_own"]);
    assert!(
        !status.success() && output.contains("global 'raced_over'"),
        "{output}"
    );
    assert!(!output.contains("libehca_verbs"), "{output}");
}

const AT_ONCE: &str = "for i in $(seq 16); do ./scenario open_or_name_the_errno & done; wait";
const IN_TURN: &str = "for i in $(seq 16); do ./scenario open_or_name_the_errno >$i.out &
    until grep -s outcome $i.out; do sleep 0.02; done; done; wait";

/// Gives the output of 16 processes that try to be on the subnet together.
fn crowd(limit: &str, script: &str) -> String {
    let sandbox = sandbox();
    let running = sandbox.limited(limit, &["exec", "sh", "-c", script]);
    eventually(|| running.output().matches("outcome: ").count() == 16);
    fs::write(sandbox.path("go"), "").unwrap();
    running.finish().1
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn a_server_with_few_descriptors_serves_some_and_names_the_limit_to_the_rest() {
    // Processes that arrive at once can each take a part of what one needs.
    for (script, least_joined) in [(IN_TURN, 8), (AT_ONCE, 0)] {
        let output = crowd("-n 64", script);
        let count = |text| output.matches(text).count();
        let (joined, refused) = (count("outcome: joined"), count("outcome: EMFILE"));
        assert!(
            joined >= least_joined && refused > 0 && joined + refused == 16,
            "{output}"
        );
        let message = "or the subnet's server has reached its limit on open files (ulimit -n)";
        assert_eq!(count(message), refused, "{output}");
    }
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn small_limits_on_memory_and_file_size_are_enough() {
    for limit in ["-v 1000000", "-f 50000"] {
        let output = crowd(limit, AT_ONCE);
        assert_eq!(output.matches("outcome: joined").count(), 16, "{output}");
    }
}

#[test]
fn the_command_works_under_a_file_size_limit_or_names_it() {
    let sandbox = Sandbox::new();
    let (status, output) = sandbox.limited("-f 50000", &["demo"]).finish();
    assert!(status.success(), "{status}: {output}");
    for command in [&["demo"][..], &["exec", "true"]] {
        let (status, output) = sandbox.limited("-f 100", command).finish();
        assert!(
            status.code() == Some(2) && output.contains("ulimit -f"),
            "{status}: {output}"
        );
    }
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn a_programs_own_limits_are_named() {
    for (scenario, limit) in [
        ("no_descriptor_is_left", "(ulimit -n)"),
        ("a_queue_is_over_the_file_size_limit", "(ulimit -f)"),
    ] {
        let output = sandbox().check(&["./scenario", scenario]);
        assert!(output.contains(limit), "{output}");
    }
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn a_server_is_reached_from_a_deep_working_directory() {
    let sandbox = sandbox();
    let script = format!(
        "top=$PWD; mkdir {0}; cd {0}; $top/ehca serve --dir s >log & until [ -s log ]; do sleep 0.02; done
        env -u LD_PRELOAD $top/ehca exec --dir s --require-traffic $top/{LIFE}; status=$?
        kill $!; wait; exit $status",
        "deep".repeat(30)
    );
    assert_eq!(sandbox.check(&["sh", "-c", &script]), "passed\n");
}

mod namespaces {
    use super::*;

    #[test]
    #[ignore = "needs user namespaces, a C compiler and libibverbs-dev"]
    fn the_library_is_loaded_where_no_temporary_directory_allows_execution() {
        let script = format!(
            "mount -t tmpfs -o noexec none /tmp && mount -t tmpfs -o noexec none /dev/shm &&
            TMPDIR=/tmp ./ehca exec --require-traffic sh -c 'echo $LD_PRELOAD; {LIFE}'"
        );
        let output = sandbox().check(&[
            "env",
            "-u",
            "LD_PRELOAD",
            "unshare",
            "-Urm",
            "sh",
            "-c",
            &script,
        ]);
        assert!(
            output.starts_with("/proc/") && output.ends_with("passed\n"),
            "{output}"
        );
    }

    #[test]
    #[ignore = "needs user namespaces, a C compiler and libibverbs-dev"]
    fn a_program_in_its_own_namespaces_has_the_device() {
        for options in ["-Ur", "-Ur -pf --mount-proc", "-Urn"] {
            let script = format!("unshare {options} {LIFE}");
            assert_eq!(sandbox().check_traffic(&["sh", "-c", &script]), "passed\n");
        }
    }
}

mod root {
    use super::*;

    const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

    #[test]
    #[ignore = "needs root, a C compiler and libibverbs-dev"]
    fn a_program_that_drops_root_has_the_device() {
        let sandbox = sandbox().keeping_root();
        let _server = sandbox.serve();
        for program in [
            "./scenario open_after_dropping_root",
            "./scenario register_after_dropping_root",
            "./scenario carry_on_after_dropping_root",
            &format!("{AS_NOBODY} {LIFE}"),
        ] {
            assert_eq!(sandbox.check_traffic(&["sh", "-c", program]), "passed\n");
            assert_eq!(sandbox.join(program).finish().1, "passed\n");
            // As in a container, where root cannot reach another user's memory.
            let script = format!("setpriv --bounding-set -sys_ptrace ./ehca exec {program}");
            let output = sandbox.check(&["env", "-u", "LD_PRELOAD", "sh", "-c", &script]);
            assert_eq!(output, "passed\n");
        }
    }

    #[test]
    #[ignore = "needs root, a C compiler and libibverbs-dev"]
    fn another_user_cannot_join_or_find_the_pass() {
        let script = format!(
            r#"! env -u EHCA_PASS {AS_NOBODY} {LIFE} && ! {AS_NOBODY} ls "${{EHCA_PASS%/*}}" &&
            ! grep "${{EHCA_PASS##*/}}" /proc/net/unix && ! {AS_NOBODY} ./ehca status --dir "$EHCA_DIR""#
        );
        let output = sandbox().keeping_root().check(&["sh", "-c", &script]);
        assert_eq!(output.matches("Permission denied").count(), 3, "{output}");
    }
}
