//! What a user gets outside the checkout: the installed command, and the crates as dependencies.
//!
//! Each test builds everything from nothing, and sees only what is committed.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Gives its standard output.
#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{command:?}\n{text}");
    text
}

fn cargo(home: &Path) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(home);
    cargo.env("CARGO_TARGET_DIR", home.join("target"));
    cargo
}

fn install(home: &Path, source: &[&str]) {
    run(cargo(home)
        .args(["install", "--debug", "--root", "."])
        .args(source));
}

/// A repository of its own, which the test can remove.
fn clone(home: &Path) {
    let mut git = Command::new("git");
    run(git.args(["clone", "-q", CHECKOUT]).arg(home.join("clone")));
}

/// JSON's strings are also TOML's.
fn toml_string(text: impl std::fmt::Display) -> String {
    serde_json::to_string(&text.to_string()).unwrap()
}

fn a_new_project_passes_the_readmes_tests(home: &Path, dependency: &str) {
    let readme = fs::read_to_string(home.join("clone/README.md")).unwrap();
    let examples = readme.split("```rust\n").skip(1).enumerate();
    let tests: Vec<_> = examples
        .map(|(index, rest)| {
            let body = rest.split_once("```").unwrap().0;
            format!("#[test]\nfn readme_{index}() -> ehca_driver::Result<()> {{\n{body}}}\n")
        })
        .collect();
    assert!(!tests.is_empty());

    run(cargo(home).args(["new", "--lib", "--vcs", "none", "project"]));
    let manifest = home.join("project/Cargo.toml");
    let text = fs::read_to_string(&manifest).unwrap();
    fs::write(&manifest, format!("{text}ehca-driver = {dependency}\n")).unwrap();
    fs::write(home.join("project/src/lib.rs"), tests.concat()).unwrap();
    let output = run(cargo(home).arg("test").current_dir(home.join("project")));
    let passed = format!("ok. {} passed", tests.len());
    assert!(output.contains(&passed), "{output}");
}

fn the_binary_works_alone(home: &Path) {
    let (source, mpi) = ("clone/tests/tests/host_verbs/c/mpi.c", home.join("mpi"));
    let mut mpicc = Command::new("mpicc");
    run(mpicc.arg("-o").arg(&mpi).arg(home.join(source)));
    for directory in ["clone", "target"] {
        fs::remove_dir_all(home.join(directory)).unwrap();
    }
    let ehca = |arguments: &[&str]| {
        let mut ehca = Command::new(home.join("bin/ehca"));
        ehca.current_dir("/").env_clear();
        run(ehca.env("PATH", "/usr/bin:/bin").args(arguments))
    };
    let demo = ehca(&["demo"]);
    assert_eq!(demo.matches("verified").count(), 3, "{demo}");
    let devices = ehca(&["exec", "--", "ibv_devinfo"]);
    assert!(devices.starts_with("hca_id:\tehca0"), "{devices}");
    assert_eq!(devices.matches("PORT_ACTIVE").count(), 2, "{devices}");

    let mpirun = "mpirun --allow-run-as-root -n 4 --oversubscribe --mca pml ucx --mca osc ucx";
    let settings = "HOME=/ UCX_TLS=rc,self OMPI_MCA_oob_tcp_if_include=lo";
    let script = format!(r#"{settings} {mpirun} "$0""#);
    let mpi = mpi.to_str().unwrap();
    let said = ehca(&["exec", "--require-traffic", "--", "sh", "-c", &script, mpi]);
    assert_eq!(said.matches(" of 4: 0 wrong").count(), 4, "{said}");
}

#[test]
#[ignore = "needs git, ibverbs-utils, Open MPI and a registry, and builds for minutes"]
fn from_a_git_url() {
    let directory = TempDir::new().unwrap();
    let home = directory.path();
    clone(home);
    let url = format!("file://{}", home.join("clone").display());
    install(home, &["--git", &url, "ehca"]);
    a_new_project_passes_the_readmes_tests(home, &format!("{{ git = {} }}", toml_string(url)));
    the_binary_works_alone(home);
}

#[test]
#[ignore = "needs git, ibverbs-utils, Open MPI and a registry, and builds for minutes"]
fn from_the_packaged_crates() {
    let directory = TempDir::new().unwrap();
    let home = directory.path();
    clone(home);
    let mut package = cargo(home);
    package.args(["package", "--workspace"]);
    run(package.current_dir(home.join("clone")));

    // The unpacked crates stand in for their registry.
    let mut configuration = String::from("[patch.crates-io]\n");
    let suffix = format!("-{VERSION}.crate");
    for entry in fs::read_dir(home.join("target/package")).unwrap() {
        let archive = entry.unwrap().path();
        let file_name = archive.file_name().unwrap().to_string_lossy();
        if let Some(name) = file_name.strip_suffix(&suffix) {
            let mut tar = Command::new("tar");
            run(tar.arg("-xf").arg(&archive).current_dir(home));
            configuration += &format!("{name} = {{ path = \"{name}-{VERSION}\" }}\n");
        }
    }
    fs::create_dir(home.join(".cargo")).unwrap();
    fs::write(home.join(".cargo/config.toml"), configuration).unwrap();

    install(home, &["--path", &format!("ehca-{VERSION}")]);
    a_new_project_passes_the_readmes_tests(home, &toml_string(VERSION));
    fs::remove_dir_all(home.join(format!("ehca-verbs-{VERSION}"))).unwrap();
    the_binary_works_alone(home);
}
