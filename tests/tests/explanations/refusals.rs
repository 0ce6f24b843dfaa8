//! A refusal names the responder's check, at both ends, and after the queue pairs have gone.

use ehca_driver::{Bench, Modify, QpState, Result, Work};

use crate::{ENDS, assert_says, run};

#[test]
fn the_requester_is_told_which_check_failed() {
    for (request, check) in [
        (
            "write(qa, x, remote(y.address, 0x7700))",
            "the key is unknown or stale (REMOTE_WRITE of 8192 bytes",
        ),
        (
            "write(qa, x, remote(y.address + 1, y.rkey))",
            ", which has 8192 bytes at 0x",
        ),
        (
            "read(qa, x, buffer(b, 8K, rights=LOCAL_WRITE))",
            "does not grant the right that the access needs (REMOTE_READ of",
        ),
        (
            "write(qa, x, buffer(b, 8K, pd=9))",
            "belongs to another protection domain",
        ),
        (
            "receive(qb, y[..4])\nsend(qa, x)",
            "the message is longer than the receive",
        ),
        (
            "receive(qb, y, lkey=0x7700)\nsend(qa, x)",
            "the receive's scatter list cannot be written to",
        ),
        (
            "fetch_add(qa, x[..8], y[4..12], 1)",
            "the atomic's address is not aligned to 8 bytes",
        ),
        (
            "qb.qpedx_hcr.hold_reads = 1\nread(qa, x, y)\nqb.qpedx_rrl0 = 0\nqb.qpedx_hcr.hold_reads = 0",
            "its read slot no longer has the length that was asked for",
        ),
    ] {
        let said = run(&format!(
            "{ENDS}connect(qa, qb)\nlet x = buffer(a, 8K)\nlet y = buffer(b, 8K)\n{request}
            expect poll(qa).status == SUCCESS"
        ));
        for end in ["hca0 QP 6: its ", "hca1 QP 6 last refused a packet because"] {
            let line = said.lines().find(|line| line.contains(end));
            assert_says(line.unwrap_or_else(|| panic!("{said}")), check);
        }
    }
}

#[test]
fn later_packets_do_not_hide_the_first_refusal() -> Result<()> {
    let Bench { subnet, a, b, .. } = Bench::new()?;
    b.qp.post_receive(0, &[b.buffer.sge(..4)])?;
    for _ in 0..3 {
        a.qp.post(Work::send(a.buffer.sge(..8)))?;
    }
    subnet.settle();
    assert_says(
        &subnet.status().adapters[1].to_string(),
        "refused: the message is longer than the receive",
    );
    Ok(())
}

#[test]
fn an_explanation_outlives_both_queue_pairs() -> Result<()> {
    let Bench { subnet, a, b, .. } = Bench::new()?;
    let contexts = [a.context.clone(), b.context.clone()];
    a.qp.post(Work::write(a.buffer.sge(..), b.buffer.remote(8)).id(9))?;
    subnet.settle();
    let cause = "its RDMA_WRITE with id 9 failed with REMOTE_ACCESS; the peer refused it because the range is not within";

    drop(b);
    assert_says(&subnet.status().to_string(), &format!("Stopped: {cause}"));
    a.qp.modify(&Modify::to(QpState::RESET))?;
    drop(a);
    let status = subnet.status();
    assert_says(
        &status.to_string(),
        &format!("Earlier failure: QP 6: {cause}"),
    );
    assert_says(
        &status.adapters[1].past_failures[0],
        "QP 6: it failed for ACCESS_VIOLATION; it last refused",
    );
    drop(contexts);
    Ok(())
}
