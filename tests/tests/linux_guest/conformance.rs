//! The programs in `tests/conformance`, whose transcript must be the same wherever they run.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use ehca_guest::{Guest, quote};

use crate::lab::{EHCA, Lab};

const EXPECTED: &str = include_str!("../../conformance/expected.txt");
const HOST_EXCUSES: &str = include_str!("../../conformance/host.txt");
const SOFT_ROCE_EXCUSES: &str = include_str!("../../conformance/soft-roce.txt");

pub(crate) struct Conformance {
    program: PathBuf,
}

impl Conformance {
    pub(crate) fn compile(lab: &Lab) -> Self {
        let program = lab.folder().join("conformance");
        let mut cc = Command::new("cc");
        cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/conformance"));
        cc.args("-O1 -Wall -Wextra -Werror -D_GNU_SOURCE".split(' '));
        cc.args("main.c rig.c memory.c objects.c polling.c posting.c -libverbs -o".split(' '));
        assert!(cc.arg(&program).status().unwrap().success());
        Self { program }
    }

    pub(crate) fn check_host(&self) {
        let mut exec = Command::new(EHCA);
        exec.args(["exec", "--"]).arg(&self.program).arg("ehca0");
        let transcript = String::from_utf8(exec.output().unwrap().stdout).unwrap();
        assert_as_expected("the host", &transcript, HOST_EXCUSES);
    }

    pub(crate) fn check_guest(&self, guest: &Guest) {
        assert_as_expected("the guest", &self.run(guest, "ehca0"), "");
    }

    pub(crate) fn check_soft_roce(&self, guest: &Guest) {
        guest.check("ehca-soft-roce").unwrap();
        assert_as_expected("Soft-RoCE", &self.run(guest, "rxe0"), SOFT_ROCE_EXCUSES);
    }

    fn run(&self, guest: &Guest, device: &str) -> String {
        let program = quote(self.program.to_str().unwrap());
        guest.check(&format!("{program} {device}")).unwrap()
    }
}

/// Each line must be in both transcripts, unless it starts with a line of `excuses`.
fn assert_as_expected(place: &str, transcript: &str, excuses: &str) {
    let excuses = excuses.lines();
    let excuses = excuses.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let is_excused = |line: &str| excuses.clone().any(|start| line.starts_with(start));
    let lines = |text| BTreeSet::from_iter(str::lines(text).filter(|line| !is_excused(line)));
    let (expected, seen) = (lines(EXPECTED), lines(transcript));
    let (lacking, added) = (&expected - &seen, &seen - &expected);
    assert!(
        expected == seen,
        "{place} did not print {lacking:#?}\nand printed {added:#?}"
    );
}
