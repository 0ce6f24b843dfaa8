//! `ehca guest` with a module or a kernel of the user's.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use crate::EHCA;

/// A copy of the skeleton driver.
fn skeleton() -> TempDir {
    let folder = TempDir::new().unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tools/linux/skeleton");
    for name in ["Kbuild", "skeleton.c"] {
        fs::copy(source.join(name), folder.path().join(name)).unwrap();
    }
    folder
}

fn guest(module: &Path) -> Command {
    let mut command = Command::new(EHCA);
    command.args(["guest", "--module"]).arg(module);
    command.env("KCFLAGS", "-Werror").stdin(Stdio::null());
    command
}

fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

/// Runs gdb's `commands` against a guest, and gives what gdb and the guest printed.
fn debug(guest: &mut Command, commands: &[&str]) -> String {
    let guest = guest.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut guest = guest.spawn().unwrap();
    let (mut messages, mut said) = (BufReader::new(guest.stderr.take().unwrap()), String::new());
    let file = loop {
        assert!(messages.read_line(&mut said).unwrap() > 0, "{said}");
        if let Some((_, file)) = said.split_once("Waiting for: gdb -x ") {
            break PathBuf::from(file.trim_end());
        }
    };
    let mut gdb = Command::new("gdb");
    gdb.args(["-batch", "-nx", "-x"]).arg(file);
    gdb.args(commands.iter().flat_map(|command| ["-ex", command]));
    let session = gdb.output().inspect_err(|_| guest.kill().unwrap()).unwrap();
    messages.read_to_string(&mut said).unwrap();
    let ended = guest.wait_with_output().unwrap();
    said += &(printed(&session) + &printed(&ended));
    assert!(ended.status.success(), "{said}");
    said
}

#[test]
#[ignore = "needs gdb, and downloads QEMU and Debian"]
fn gdb_stops_in_the_probe_function_and_added_arguments_arrive() {
    let module = skeleton();
    let mut guest = guest(module.path());
    guest.args(["--gdb", "--append", "mine.level=3 other"]);
    guest.args([
        "--qemu-arg",
        "-smbios",
        "--qemu-arg",
        "type=1,product=bench",
    ]);
    let script = "cat /proc/cmdline /sys/class/dmi/id/product_name; dmesg | grep LID";
    guest.args(["--", "sh", "-c", script]);
    let commands = [
        "break skeleton_probe",
        "continue",
        "print/x pci->device",
        "detach",
    ];
    let said = debug(&mut guest, &commands);
    for part in [
        "Breakpoint 1, skeleton_probe (pci=0x",
        "$1 = 0xe4ca",
        " mine.level=3 other ",
        "\nbench\n",
        "port 1 has LID 2",
    ] {
        assert!(said.contains(part), "{part:?} is not in:\n{said}");
    }
}

#[test]
#[ignore = "downloads QEMU and Debian"]
fn under_nohup_a_guest_outlives_a_hangup_of_its_job() {
    let mut nohup = Command::new("nohup");
    nohup.args([EHCA, "guest", "--no-driver", "--", "sh", "-c"]);
    nohup.arg("echo before; sleep 2; echo after");
    nohup.stdin(Stdio::null()).stdout(Stdio::piped());
    let mut job = nohup.process_group(0).spawn().unwrap();
    let mut lines = BufReader::new(job.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "before");
    kill_process_group(Pid::from_child(&job), Signal::HUP).unwrap();
    assert_eq!(lines.next().unwrap().unwrap(), "after");
    assert!(job.wait().unwrap().success());
}

#[test]
#[ignore = "downloads QEMU and Debian"]
fn a_module_that_cannot_be_built_is_refused_with_the_cause() {
    let module = skeleton();
    let refusal = |folder: &Path| {
        let output = guest(folder).args(["--", "true"]).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        printed(&output)
    };
    let file = |name: &str| module.path().join(name);
    fs::write(file("skeleton.c"), "int broken(\n").unwrap();
    assert!(refusal(module.path()).contains("skeleton.c:1:"));
    fs::write(file("Kbuild"), "").unwrap();
    assert!(refusal(module.path()).contains("name one in `obj-m`"));
    fs::remove_file(file("Kbuild")).unwrap();
    assert!(refusal(module.path()).contains("has no Kbuild"));
    fs::create_dir(file("my $(driver)")).unwrap();
    assert!(refusal(&file("my $(driver)")).contains("a path of letters"));
}

#[test]
#[ignore = "needs gdb, and EHCA_TEST_KERNEL: the folder of a kernel built with debugging information"]
fn own_kernel_boots_with_a_module_and_its_symbols() {
    let build = PathBuf::from(std::env::var_os("EHCA_TEST_KERNEL").expect("set EHCA_TEST_KERNEL"));
    let release = fs::read_to_string(build.join("include/config/kernel.release")).unwrap();
    let module = skeleton();
    let mut guest = guest(module.path());
    guest.arg("--kernel-build").arg(build);
    guest.args(["--gdb", "--", "sh", "-c", "uname -r; dmesg | grep LID"]);
    let commands = ["break skeleton_probe", "continue", "backtrace", "detach"];
    let said = debug(&mut guest, &commands);
    for part in [&release, " in pci_device_probe ", "port 1 has LID 2"] {
        assert!(said.contains(part), "{part:?} is not in:\n{said}");
    }
}
