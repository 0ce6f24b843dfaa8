//! The scripts in `tests/scripts`, and `ehca run`, `ehca shell` and `ehca replay`.

mod debugger;
mod guest;
mod kernel_loop;
mod manual;
mod planted;
#[path = "../serve/process.rs"]
mod process;
mod registers;
mod replay;
mod run;
mod shell;
mod stalls;
mod suites;
mod timeline;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ehca_device::Subnet;
use ehca_script::{Error, Session};

const EHCA: &str = env!("CARGO_BIN_EXE_ehca-under-test");

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts")
}

fn path(name: &str) -> String {
    folder().join(name).to_str().unwrap().into()
}

/// Each script's name and text.
fn scripts() -> Vec<(String, String)> {
    let names = fs::read_dir(folder())
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let names = names.map(|name| name.into_string().unwrap());
    let read = |name: String| (name.clone(), fs::read_to_string(path(&name)).unwrap());
    names
        .filter(|name| name.ends_with(".poke"))
        .map(read)
        .collect()
}

/// How many expectations held, and what it printed.
fn run_strictly(name: &str, script: &str) -> Result<(u64, String), Error> {
    let mut printed = Vec::new();
    let summary = Session::strict(&Subnet::new()).run(name, script, &mut printed)?;
    Ok((summary.expectations, String::from_utf8(printed).unwrap()))
}

#[derive(Debug)]
struct Ran {
    status: i32,
    out: String,
    err: String,
}

impl Ran {
    #[track_caller]
    fn assert(&self, status: i32, text: &str) {
        let stream = if status == 0 { &self.out } else { &self.err };
        assert!(self.status == status && stream.contains(text), "{self:#?}");
    }
}

fn ehca(arguments: &[&str], input: &str) -> Ran {
    let mut command = Command::new(EHCA);
    command.args(arguments).env_remove("RUST_LOG");
    let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    // It may have ended without reading.
    _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    Ran {
        status: output.status.code().unwrap(),
        out: String::from_utf8(output.stdout).unwrap(),
        err: String::from_utf8(output.stderr).unwrap(),
    }
}
