//! Debian's `rping`, without the race that docs/rdma-cm.md describes, so that its exit status can be trusted.

#![allow(dead_code, reason = "some suites have no guest, and some only guests")]

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use ehca_guest::Guest;

/// A shell script that makes `./rping`, and the library that it preloads.
static INSTALLER: LazyLock<String> = LazyLock::new(|| {
    let library = tempfile::NamedTempFile::new().unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host_verbs/c"));
    cc.args("-Wall -Wextra -Werror -shared -nostdlib -s keep_channel.c -o".split(' '));
    assert!(cc.arg(library.path()).status().unwrap().success());
    let bytes = std::fs::read(library.path()).unwrap();
    let escaped: String = bytes.iter().map(|byte| format!("\\{byte:o}")).collect();
    let wrapper = r#"LD_PRELOAD="$LD_PRELOAD $0.so" exec /usr/bin/rping "$@""#;
    format!(
        "printf '{escaped}' >rping.so && printf '#!/bin/sh\\n%s\\n' '{wrapper}' >rping && chmod a+rx rping rping.so"
    )
});

/// Makes `rping` in `directory`.
pub(crate) fn install(directory: impl AsRef<Path>) {
    let mut shell = Command::new("sh");
    shell.args(["-c", &INSTALLER]).current_dir(directory);
    assert!(shell.status().unwrap().success());
}

/// Makes `/tmp/rping` in a guest.
pub(crate) fn install_in(guest: &Guest) {
    guest.check(&format!("cd /tmp && {}", *INSTALLER)).unwrap();
}
