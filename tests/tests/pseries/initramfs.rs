//! Builds the guests' root file systems from the programs in `guest/`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use crate::host::stdout_of;

const LIBIBVERBS_EXAMPLES: [&str; 5] = [
    "ibv_devinfo",
    "ibv_rc_pingpong",
    "ibv_uc_pingpong",
    "ibv_ud_pingpong",
    "ibv_srq_pingpong",
];

/// The kernels to test, such as one for each page size.
pub(crate) static KERNELS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let list = env::var_os("EHCA_PSERIES_KERNEL");
    env::split_paths(&list.expect("set EHCA_PSERIES_KERNEL; see docs/pseries.md")).collect()
});

static INIT: LazyLock<Vec<u8>> =
    LazyLock::new(|| compile(compiler().args(["init.c", "ip.c", "rds.c"])));

/// Enough for whatever uses the kernel's own consumers.
pub(crate) static PLAIN: LazyLock<Vec<u8>> = LazyLock::new(|| archive(&[("init", INIT.clone())]));

/// With programs that use libibverbs and libehca as well.
pub(crate) static WITH_VERBS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let prefix = env::var_os("EHCA_PSERIES_VERBS")
        .and_then(|prefix| fs::canonicalize(prefix).ok())
        .expect("set EHCA_PSERIES_VERBS to a folder with libehca; see docs/pseries.md");
    let mut files = vec![("init", INIT.clone())];
    files
        .extend(["rdma", "corners", "rally"].map(|name| (name, compile_with_verbs(name, &prefix))));
    files.extend(LIBIBVERBS_EXAMPLES.map(|name| {
        let path = prefix.join("bin").join(name);
        (
            name,
            fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display())),
        )
    }));
    archive(&files)
});

fn compiler() -> Command {
    let mut command = Command::new("powerpc64-linux-gnu-gcc");
    command
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pseries/guest"))
        .args(["-O2", "-Wall", "-Werror", "-static", "-s"]);
    command
}

fn compile(compiler: &mut Command) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let program = dir.path().join("program");
    stdout_of(compiler.arg("-o").arg(&program));
    fs::read(program).unwrap()
}

fn compile_with_verbs(name: &str, prefix: &Path) -> Vec<u8> {
    compile(
        compiler()
            .args([&format!("{name}.c"), "-isystem"])
            .arg(prefix.join("include"))
            .arg("-L")
            .arg(prefix.join("lib"))
            // Nothing refers to libehca: it registers itself from a constructor.
            .args([
                "-Wl,--whole-archive",
                "-lehca",
                "-Wl,--no-whole-archive",
                "-libverbs",
            ]),
    )
}

/// Packs programs into the root of a "newc" cpio archive.
fn archive(programs: &[(&str, Vec<u8>)]) -> Vec<u8> {
    const EXECUTABLE_FILE: usize = 0o100_755;
    let mut out = Vec::new();
    for (name, data) in programs.iter().chain([&("TRAILER!!!", Vec::new())]) {
        let header = [
            0,
            EXECUTABLE_FILE,
            0,
            0,
            1,
            0,
            data.len(),
            0,
            0,
            0,
            0,
            name.len() + 1,
            0,
        ];
        let header = header.map(|field| format!("{field:08x}")).concat();
        for part in [format!("070701{header}{name}\0").as_bytes(), data] {
            out.extend(part);
            out.resize(out.len().next_multiple_of(4), 0);
        }
    }
    out
}
