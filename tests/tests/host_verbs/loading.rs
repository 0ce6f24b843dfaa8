//! Programs that load libibverbs at run time, and verbs that are newer than the library.

use std::process::Command;

use crate::compiler::compile;
use crate::sandbox::Sandbox;

fn output_of(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn a_loaded_library_gives_our_verbs_and_refuses_those_that_we_lack() {
    let sandbox = Sandbox::new();
    let program = ["loading.c", "-ldl", "-Wl,--enable-new-dtags,-rpath,$ORIGIN"];
    sandbox.install(&compile("cc", "loading", &program), "loading");
    let plugin = ["-shared", "-fPIC", "plugin.c", "-Wl,--no-as-needed", "-lm"];
    sandbox.install(&compile("cc", "libplugin.so", &plugin), "libplugin.so");

    let path = output_of("cc", &["-print-file-name=libibverbs.so"]);
    let symbols = output_of("nm", &["-D", "--defined-only", path.trim()]);
    let offset = |name| {
        let line = symbols.lines().find(|line| line.contains(name));
        line.unwrap().split(' ').next().unwrap()
    };
    let (import_pd, query_ece) = (offset(" ibv_import_pd@"), offset(" ibv_query_ece@"));
    for name in ["libibverbs.so.1", "libibverbs.so", path.trim()] {
        let output = sandbox.check(&["./loading", name, import_pd, query_ece]);
        assert_eq!(output, "passed\n");
    }
}
