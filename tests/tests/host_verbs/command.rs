//! The command itself, with programs that every system has.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use rustix::process::Signal;

use crate::sandbox::{Sandbox, eventually};

#[test]
fn the_arguments_and_the_exit_status_pass_through() {
    let script = r#"printf '%s|' "$@"; exit 7"#;
    let (status, output) = Sandbox::new().exec(&["sh", "-c", script, "sh", "--dir", "", "a b"]);
    assert_eq!((status.code(), &*output), (Some(7), "--dir||a b|"));
}

#[test]
fn children_have_the_library_and_the_subnet() {
    let script =
        r#"grep -q libehca_verbs /proc/self/maps && ./ehca status --json --dir "$EHCA_DIR""#;
    let output = Sandbox::new().check(&["sh", "-c", script]);
    let status: ehca_device::Status = serde_json::from_str(&output).unwrap();
    assert!(status.adapters.is_empty());
}

#[test]
fn the_program_starts_with_no_signal_blocked() {
    let output = Sandbox::new().check(&["grep", "SigBlk", "/proc/self/status"]);
    assert_eq!(output, "SigBlk:\t0000000000000000\n");
}

#[test]
fn a_signal_goes_to_the_program_and_its_death_comes_back() {
    let sandbox = Sandbox::new();
    // It has no children, since one that outlived it would keep its directory.
    let script = "trap 'echo caught' USR1; echo ready; while :; do :; done";
    let mut running = sandbox.ehca(&["exec", "sh", "-c", script]);
    running.wait_for("ready");
    running.signal(Signal::USR1);
    running.wait_for("caught");
    running.signal(Signal::TERM);
    assert_eq!(running.finish().0.signal(), Some(libc::SIGTERM));
    sandbox.assert_tidy();
}

#[test]
fn the_program_does_not_outlive_the_command() {
    let sandbox = Sandbox::new();
    let mut running = sandbox.ehca(&["exec", "sh", "-c", "echo $$ $LD_PRELOAD; exec sleep 600"]);
    let output = running.wait_for("\n");
    let (pid, library) = output.trim().split_once(' ').unwrap();
    running.signal(Signal::KILL);
    let command_line = format!("/proc/{pid}/cmdline");
    eventually(|| fs::read(&command_line).unwrap_or_default().is_empty());
    _ = fs::remove_dir_all(Path::new(library).parent().unwrap());
}

#[test]
fn an_orphan_is_adopted_and_reaped_without_ending_the_command() {
    let script = r#"orphan=$(sleep 600 >/dev/null & echo $!)
        grep -qx "PPid:.$PPID" /proc/$orphan/status; is_adopted=$?
        kill $orphan
        while [ $is_adopted = 0 ] && [ -e /proc/$orphan ]; do sleep 0.02; done
        exit $is_adopted"#;
    Sandbox::new().check(&["sh", "-c", script]);
}

#[test]
fn a_missing_program_or_server_is_named() {
    let sandbox = Sandbox::new();
    let (status, output) = sandbox.exec(&["no-such-program"]);
    assert_eq!(status.code(), Some(2));
    assert!(
        output.contains(r#"cannot run "no-such-program""#),
        "{output}"
    );
    let (status, output) = sandbox.join("true").finish();
    assert_eq!(status.code(), Some(2));
    assert!(output.contains("no server is listening"), "{output}");
}

#[test]
fn a_program_with_no_loader_is_refused_as_static() {
    let sandbox = Sandbox::new();
    let mut header = b"\x7fELF\x02\x01\x01".to_vec();
    header.resize(64, 0);
    fs::write(sandbox.path("static"), header).unwrap();
    fs::set_permissions(sandbox.path("static"), fs::Permissions::from_mode(0o755)).unwrap();
    let (status, output) = sandbox.exec(&["./static"]);
    assert_eq!(status.code(), Some(2));
    assert!(output.contains("is statically linked"), "{output}");
}

#[test]
fn a_program_that_moves_no_data_fails_if_traffic_is_required() {
    let sandbox = Sandbox::new();
    let _server = sandbox.serve();
    for subnet in [&[][..], &["--dir", "subnet"]] {
        let run = |script| {
            let arguments = [
                &["exec", "--require-traffic"],
                subnet,
                &["sh", "-c", script],
            ];
            sandbox.ehca(&arguments.concat()).finish()
        };
        let (status, output) = run("true");
        assert_eq!(status.code(), Some(1));
        assert!(output.contains("no data crossed the subnet"), "{output}");
        assert_eq!(run("exit 7").0.code(), Some(7));
    }
}

#[test]
fn a_joined_subnet_is_captured_by_its_server() {
    let arguments = ["exec", "--dir", "subnet", "--pcap", "traffic.pcap", "true"];
    let (status, output) = Sandbox::new().ehca(&arguments).finish();
    assert_eq!(status.code(), Some(2));
    assert!(output.contains("to `ehca serve`"), "{output}");
}

#[test]
fn the_library_is_removed_but_its_directory_is_held_for_survivors() {
    let sandbox = Sandbox::new();
    let output = sandbox.check(&["sh", "-c", "echo $LD_PRELOAD"]);
    assert!(!Path::new(output.trim()).parent().unwrap().exists());

    let script = r#"printf '%s\n' "${LD_PRELOAD%/*}" "$EHCA_DIR"
        while [ -e ehca ]; do sleep 0.1; done 2>/dev/null &"#;
    let (status, output) = sandbox.ehca(&["exec", "--", "sh", "-c", script]).finish();
    assert!(status.success() && output.lines().count() == 2, "{output}");
    for directory in output.lines() {
        fs::remove_dir(directory).unwrap();
    }
    sandbox.assert_tidy();
}
