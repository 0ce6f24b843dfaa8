//! Follows the manual as a reader would.
//!
//! A `poke` block that starts with `# NAME.poke` begins that file, and any other adds to the last.
//! In a `console` block each `$` line is run, and must print the lines after it; `...` skips some.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::EHCA;

fn matches(expected: &[&str], found: &[&str]) -> bool {
    match (expected, found) {
        (["...", rest @ ..], _) => (0..=found.len()).any(|skip| matches(rest, &found[skip..])),
        ([first, rest @ ..], [line, more @ ..]) => first == line && matches(rest, more),
        _ => expected.is_empty() && found.is_empty(),
    }
}

fn follow(page: &str) {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs");
    let (text, folder) = (
        fs::read_to_string(docs.join(page)).unwrap(),
        TempDir::new().unwrap(),
    );
    std::os::unix::fs::symlink(EHCA, folder.path().join("ehca")).unwrap();
    std::os::unix::fs::symlink(docs.join("../tools"), folder.path().join("tools")).unwrap();
    let (mut file, mut script, mut commands) = ("", String::new(), 0);
    for block in text.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("poke", piece) => {
                let name = piece
                    .lines()
                    .next()
                    .and_then(|line| line.strip_prefix("# "));
                if let Some(name) = name.filter(|name| name.ends_with(".poke")) {
                    (file, script) = (name, String::new());
                }
                script += piece;
                fs::write(folder.path().join(file), &script).unwrap();
            }
            ("console", transcript) => {
                for exchange in format!("\n{transcript}").split("\n$ ").skip(1) {
                    let lines: Vec<_> = exchange.lines().collect();
                    let mut shell = Command::new("sh");
                    shell.args(["-c", &format!("exec 2>&1; PATH=.:$PATH; {}", lines[0])]);
                    let shell = shell
                        .current_dir(&folder)
                        .env_remove("RUST_LOG")
                        .stdin(Stdio::null());
                    let found = String::from_utf8(shell.output().unwrap().stdout).unwrap();
                    let is_as_told = matches(&lines[1..], &found.lines().collect::<Vec<_>>());
                    assert!(is_as_told, "{page} should say:\n$ {}\n{found}", lines[0]);
                    commands += 1;
                }
            }
            _ => {}
        }
    }
    assert!(commands > 0);
}

#[test]
fn the_tutorial() {
    follow("tutorial.md");
}

#[test]
#[ignore = "downloads QEMU and Debian"]
fn the_tutorials_second_part() {
    follow("tutorial-kernel.md");
}

#[test]
fn the_page_on_scripts() {
    follow("scripts.md");
}

#[test]
fn the_page_on_debugging() {
    follow("debugging.md");
}

#[test]
fn the_page_on_conformance() {
    follow("conformance-mode.md");
}
