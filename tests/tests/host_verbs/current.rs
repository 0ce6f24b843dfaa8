//! Releases that are newer than Debian's. `docs/host-verbs.md` says how to install them.

use crate::compiler::compile;
use crate::sandbox::{Sandbox, await_listener, listener};
use crate::stock::pair;
use crate::ucx::{self, ATOMICS, FOUR_RANKS, PUT_AND_GET, TWO_SIDED};

fn prefix() -> String {
    std::env::var("EHCA_TEST_PREFIX").expect("EHCA_TEST_PREFIX names where the programs are")
}

#[test]
#[ignore = "needs conda-forge's rdma-core in EHCA_TEST_PREFIX"]
fn rdma_cores_programs_pass() {
    let (sandbox, prefix) = (Sandbox::new(), prefix());
    let output = sandbox.check(&[&format!("{prefix}/bin/ibv_devinfo"), "-v"]);
    assert_eq!(
        output.matches("effective_speed:\t20.0 Gbps").count(),
        2,
        "{output}"
    );
    for kind in ["rc", "uc", "ud", "srq"] {
        for options in ["", "-e", "-g 0"] {
            let program = format!("{prefix}/bin/ibv_{kind}_pingpong -c -n 200 {options}");
            pair(&sandbox, &program, "200 iters in");
        }
    }
    let (status, output) = sandbox.exec(&[&format!("{prefix}/bin/ibv_xsrq_pingpong")]);
    assert!(
        status.code() == Some(1) && output.contains("XRC"),
        "{status}: {output}"
    );
}

#[test]
#[ignore = "needs a C compiler, and conda-forge's rdma-core in EHCA_TEST_PREFIX"]
fn newer_verbs_work_or_are_refused() {
    let (sandbox, prefix) = (Sandbox::new(), prefix());
    sandbox.install(&build_against(&prefix, "newer", "-libverbs"), "newer");
    assert_eq!(sandbox.check(&["./newer"]), "passed\n");
}

fn build_against(prefix: &str, name: &str, library: &str) -> std::path::PathBuf {
    let (source, headers) = (format!("{name}.c"), format!("-I{prefix}/include"));
    let libraries = format!("-Wl,-rpath,{prefix}/lib");
    let search = format!("-L{prefix}/lib");
    let arguments = ["-O1", &source, &headers, &search, &libraries, library];
    compile("cc", &format!("current-{name}"), &arguments)
}

#[test]
#[ignore = "needs conda-forge's ucx in EHCA_TEST_PREFIX"]
fn ucx_perftest_passes_over_rc_and_ud() {
    let program = |variables| format!("{variables} {}/bin/ucx_perftest", prefix());
    for transport in ["UCX_TLS=rc", "UCX_TLS=ud"] {
        ucx::perftest(&program(transport), &[TWO_SIDED, ATOMICS].concat());
    }
    for variables in ["UCX_TLS=rc UCX_FENCE_MODE=weak", "UCX_TLS=ud"] {
        ucx::perftest(&program(variables), &PUT_AND_GET);
    }
}

#[test]
#[ignore = "needs conda-forge's ucx in EHCA_TEST_PREFIX"]
fn the_way_around_ucxs_strong_fence_is_printed() {
    let port = listener().1;
    let both = format!("UCX_TLS=rc {}/bin/ucx_perftest -p {port}", prefix());
    let listening = await_listener(port);
    let script = format!(
        "{both} & server=$!; {listening}; {both} 127.0.0.1 -n 50 -t ucp_get 2>log &
        until grep -s UCX_FENCE_MODE=weak log; do sleep 0.05; done; kill $server $!; wait"
    );
    let output = Sandbox::new().check(&["sh", "-c", &script]);
    assert!(output.contains("rkey 0xff is about to fail"), "{output}");
}

#[test]
#[ignore = "needs a C compiler, iproute2, user namespaces, and conda-forge's openmpi in EHCA_TEST_PREFIX"]
fn an_mpi_program_passes() {
    let (sandbox, prefix) = (Sandbox::new(), prefix());
    sandbox.install(&build_against(&prefix, "mpi", "-lmpi"), "mpi");
    // Its launcher uses the loopback interface only where there is no other.
    let mpirun = format!("UCX_TLS=rc,self {prefix}/bin/mpirun {FOUR_RANKS}");
    let script = format!("unshare -cn --keep-caps sh -c 'ip link set lo up && {mpirun}'");
    ucx::check_mpi(&sandbox, &script);
}
