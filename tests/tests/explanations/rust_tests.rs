//! What a Rust test prints when it fails.

use std::process::Command;

use ehca_driver::{Bench, Error, Modify, QpState, Result, Work};
use ehca_mmio::qptemm::qpx_c;

use crate::assert_says;

#[test]
fn an_error_carries_the_notes_after_the_bench_has_gone() {
    let failure =
        |test: fn(&Bench) -> Result<()>| format!("{:?}", test(&Bench::new().unwrap()).unwrap_err());
    let timeout = failure(|Bench { a, .. }| {
        a.qp.post(Work::send(a.buffer.sge(..8)))?;
        a.cq.wait().map(drop)
    });
    assert_says(
        &timeout,
        "timed out waiting for the adapter\nnote: hca0 QP 6 is stalled: the peer has no receive posted",
    );
    let refused = failure(|Bench { a, b, .. }| {
        a.qp.post(Work::write(a.buffer.sge(..), b.buffer.remote(8)))?;
        a.cq.wait()?.ok().map(drop)
    });
    assert_says(
        &refused,
        "completed with REMOTE_ACCESS\nnote: hca0 QP 6: its RDMA_WRITE",
    );
    assert_says(&refused, "the range is not within the key's region");
    let illegal = failure(|bench| bench.a.qp.modify(&Modify::to(QpState::RTR)));
    assert_says(
        &illegal,
        "H_R_STATE\nnote: hca0 reported a mistake: H_MODIFY_QP, QP 6: illegal transition",
    );
    // Notes belong to the error that they came with.
    assert_eq!(format!("{:?}", Error::Timeout), Error::Timeout.to_string());
}

#[test]
fn an_assertion_shows_decoded_values_and_then_the_notes() -> Result<()> {
    const CHILD: &str = "EHCA_TEST_MUST_FAIL";
    if std::env::var_os(CHILD).is_some() {
        let Bench { subnet, a, b, .. } = Bench::new()?;
        let before = a.qp.page().read::<qpx_c::Value>()?;
        a.qp.post(Work::write(a.buffer.sge(..), b.buffer.remote(8)))?;
        subnet.settle();
        assert_eq!(a.qp.page().read::<qpx_c::Value>()?, before);
    }
    let mut child = Command::new(std::env::current_exe()?);
    let output = child
        .env(CHILD, "1")
        .arg("an_assertion_shows_decoded_values")
        .output()?;
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    for wanted in [
        "state=ERR",
        "state=RTS",
        "note: hca1 QP 6 last refused a packet because the range",
    ] {
        assert_says(&printed, wanted);
    }
    assert_eq!(
        printed.matches("note: hca0 QP 6: its RDMA_WRITE").count(),
        1,
        "{printed}"
    );
    Ok(())
}

#[test]
fn a_structure_shows_its_members_by_name() -> Result<()> {
    let port = format!("{:?}", Bench::new()?.a.context.query_port(1)?);
    assert!(
        port.starts_with("hipz_query_port(state=ACTIVE, ") && port.contains(" lid=2,"),
        "{port}"
    );
    Ok(())
}
