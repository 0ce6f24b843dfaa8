//! Building the C programs in `c/`.

use std::path::{Path, PathBuf};
use std::process::Command;

/// `arguments` are the sources and libraries. Each `name` must have one caller.
pub(crate) fn compile(compiler: &str, name: &str, arguments: &[&str]) -> PathBuf {
    let output = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let mut compiler = Command::new(compiler);
    compiler.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host_verbs/c"));
    compiler.args("-g -Wall -Wextra -Werror -D_GNU_SOURCE -pthread".split(' '));
    compiler.args(arguments).arg("-o").arg(&output);
    assert!(compiler.status().unwrap().success());
    output
}
