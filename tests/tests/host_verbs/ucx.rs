//! UCX, and Open MPI over it.

use crate::compiler::compile;
use crate::sandbox::{Sandbox, await_listener, listener};

pub(crate) const TWO_SIDED: [&str; 4] = [
    "tag_lat",
    "tag_bw -s 100000",
    "ucp_am_lat",
    "ucp_am_bw -s 100000",
];
pub(crate) const PUT_AND_GET: [&str; 2] = ["ucp_put_bw -s 100000", "ucp_get -s 100000"];
pub(crate) const ATOMICS: [&str; 4] = ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"];

/// `program` is `ucx_perftest`, with any variables in front.
pub(crate) fn perftest(program: &str, tests: &[&str]) {
    let sandbox = Sandbox::new();
    for test in tests {
        let port = listener().1;
        let (both, listening) = (format!("{program} -p {port}"), await_listener(port));
        let client = format!("{both} 127.0.0.1 -n 50 -w 5 -t {test}");
        let script = format!("{both} & {listening}; {client} && wait $!");
        let output = sandbox.check_traffic(&["sh", "-c", &script]);
        let is_clean = ["ehca:", "ERROR"].iter().all(|it| !output.contains(it));
        assert!(output.contains("Final:") && is_clean, "{client}: {output}");
    }
}

#[test]
#[ignore = "needs ucx-utils"]
fn ucx_perftest_passes_over_rc_and_ud() {
    for transport in ["rc", "ud"] {
        let tests = [&TWO_SIDED[..], &PUT_AND_GET, &ATOMICS].concat();
        perftest(&format!("UCX_TLS={transport} ucx_perftest"), &tests);
    }
}

/// The variables keep Open MPI's own connections on the loopback interface.
const ON_LOOPBACK: &str =
    "export HOME=$PWD OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl_tcp_if_include=lo";
pub(crate) const FOUR_RANKS: &str = "--oversubscribe -n 4 --mca pml ucx --mca osc ucx ./mpi";

/// Runs `script`, which must run the program `mpi` on four ranks.
pub(crate) fn check_mpi(sandbox: &Sandbox, script: &str) -> String {
    let output = sandbox.check_traffic(&["sh", "-c", &format!("{ON_LOOPBACK}; {script}")]);
    assert_eq!(output.matches(" of 4: 0 wrong").count(), 4, "{output}");
    output
}

#[test]
#[ignore = "needs openmpi-bin and libopenmpi-dev"]
fn an_mpi_program_passes_with_and_without_loss_and_a_fallback_is_caught() {
    let sandbox = Sandbox::new();
    sandbox.install(&compile("mpicc", "mpi", &["-O1", "mpi.c"]), "mpi");
    let over = |transport| format!("UCX_TLS={transport},self mpirun {FOUR_RANKS}");
    check_mpi(&sandbox, &over("rc"));
    check_mpi(&sandbox, &over("ud"));

    let lose = r#"./ehca fault --dir "$EHCA_DIR" drop --rate 0.02 --seed 1 >/dev/null"#;
    let show = r#"./ehca status --dir "$EHCA_DIR""#;
    let output = check_mpi(&sandbox, &format!("{lose} && {} && {show}", over("rc")));
    let fired = output.rsplit_once("fired ").unwrap().1.split(' ').next();
    assert!(fired.unwrap().parse::<u32>().unwrap() > 100, "{output}");

    let script = format!(
        "{ON_LOOPBACK}; mpirun --oversubscribe -n 4 --mca pml ob1 --mca btl self,tcp ./mpi"
    );
    let arguments = ["exec", "--require-traffic", "sh", "-c", &script];
    let (status, output) = sandbox.ehca(&arguments).finish();
    assert_eq!(output.matches(": 0 wrong").count(), 4, "{output}");
    assert_eq!(status.code(), Some(1));
}

#[test]
#[ignore = "needs openmpi-bin and libopenmpi-dev"]
fn the_all_reduce_benchmark_gives_both_figures() {
    let sandbox = Sandbox::new();
    let program = compile("mpicc", "allreduce", &["-O1", "allreduce.c"]);
    sandbox.install(&program, "mpi");
    let output = check_mpi(&sandbox, &format!("UCX_TLS=rc,self mpirun {FOUR_RANKS} 0"));
    assert_eq!(output.matches(" bytes: ").count(), 2, "{output}");
}
