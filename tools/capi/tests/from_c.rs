//! C programs, built outside the workspace from only the headers and the library.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::path::Path;
use std::process::Command;

fn build_and_run(source: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let library = format!("{DLL_PREFIX}ehca_capi{DLL_SUFFIX}");
    for file in [
        package.join("include/ehca.h"),
        package.join("include/ehca_sim.h"),
        package.join("tests").join(source),
        std::env::current_exe().unwrap().with_file_name(library),
    ] {
        fs::copy(&file, directory.path().join(file.file_name().unwrap())).unwrap();
    }
    let run = |command: &mut Command| {
        let output = command.current_dir(&directory).output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    };
    let flags = "-Wall -Wextra -Werror -I. -L. -lehca_capi -o driver";
    run(Command::new("cc").arg(source).args(flags.split(' ')));
    run(Command::new(directory.path().join("driver")).env("LD_LIBRARY_PATH", directory.path()))
}

#[test]
fn a_minimal_driver_completes_a_send() {
    assert_eq!(build_and_run("send.c"), "received 13 bytes: hello from C\n");
}

#[test]
fn refusals_and_mistakes_reach_c() {
    assert_eq!(build_and_run("edges.c"), "");
}

#[test]
fn a_bench_has_faults_and_packets() {
    assert_eq!(build_and_run("bench.c"), "");
}
