//! Status, dumps, traces, and the causes of a wait that fails.

use ehca_device::{RingKind, Traced};
use ehca_driver::{Bench, Features, Notify, Paging, Result, Work};

use crate::process::{Serve, ehca};
use crate::{ENDS, assert_says, driver_with, run};

#[test]
fn a_failed_wait_names_its_cause() {
    let skips_a_lap = "repeat turn < 35\nregisters.qpx_sqa = 1\nend";
    for (changes, cause) in [
        (
            &[("registers.qpx_sqa = 1", skips_a_lap)][..],
            "the SEND with id 35 is in slot 3, but no doorbell has announced it",
        ),
        (
            &[("repeat 16 as posted", "repeat 0")],
            "the peer has no receive posted; the receive with id 0 is in slot 0, but no doorbell",
        ),
        (
            &[("wr_flag=SIGNALLED, ", "")],
            "with id 0, is unsignalled and has no completion: its wr_flag lacks SIGNALLED",
        ),
        (
            &[("signal_type=BY_WQE", "signal_type=NO_CQE")],
            "signal_type is NO_CQE",
        ),
        (
            &[("registers.qpx_sqa = 1", "store(registers, 0x20, 1, size=4)")],
            "only the upper half of qpx_sqa of QP 5",
        ),
    ] {
        let rnr = [
            ("qp_state=RTS", "qp_state=RTS, rnr_retry_count=7"),
            (
                "QP_STATE | SEND_PSN",
                "QP_STATE | SEND_PSN | RNR_RETRY_COUNT",
            ),
        ];
        assert_says(&run(&driver_with(&[changes, &rnr].concat())), cause);
    }
}

#[test]
fn an_event_that_does_not_come_is_explained() {
    let start = format!("{ENDS}connect(qa, qb)\nlet y = buffer(b, 8)\n");
    for (work, cause) in [
        (
            "write(qa, \"x\", y)",
            "it is not armed, so its latest completion raised no event",
        ),
        (
            "write(qa, \"x\", y)\narm(qa)",
            "it was armed after its latest completion: poll again",
        ),
        (
            "arm(qa, solicited=1)\nwrite(qa, \"x\", y)",
            "it is armed only for solicited completions",
        ),
    ] {
        assert_says(&run(&format!("{start}{work}\nlet found = event(a)")), cause);
    }
    let never_cleared = driver_with(&[
        (
            "registers.qpx_sqa = 1",
            "cq_registers.cqx_n1.arm = 1\nregisters.qpx_sqa = 1",
        ),
        (
            "cq_registers.cqx_feca = 2",
            "cq_registers.cqx_feca = 2\nwait counters(a).interrupts == turn + 1",
        ),
    ]);
    assert_says(
        &run(&never_cleared),
        "an event is still pending, and holds the next one back: store 0 to cqx_ep",
    );
}

#[test]
fn a_sound_connection_has_nothing_to_explain_as_its_rings_wrap() -> Result<()> {
    for features in [Features::empty(), Features::all()] {
        let Bench { subnet, a, b, .. } = Bench::builder().features(features).build()?;
        let _trace = subnet.trace();
        for id in 0..300 {
            b.qp.post_receive(id, &[b.buffer.sge(..)])?;
            a.qp.post(Work::send(a.buffer.sge(..8)).id(id))?;
            a.cq.wait()?;
            b.cq.wait()?;
            assert_eq!(subnet.status().notes(false), [""; 0]);
        }
    }
    Ok(())
}

#[test]
fn the_status_lists_queues_and_regions_as_the_driver_has_them() -> Result<()> {
    for features in [Features::empty(), Features::all()] {
        let Bench { subnet, a, b, .. } = Bench::builder().features(features).build()?;
        for _ in 0..3 {
            a.qp.post(Work::write(a.buffer.sge(..8), b.buffer.remote(0)))?;
        }
        subnet.settle();
        a.cq.wait()?;
        a.cq.arm(Notify::Solicited)?;
        let status = subnet.status().adapters.swap_remove(0);
        let cq = status
            .cqs
            .iter()
            .find(|it| it.handle == a.cq.handle())
            .unwrap();
        assert_eq!(
            (cq.page, cq.written, cq.unread),
            (a.cq.page().offset(), 3, 2)
        );
        assert_eq!(cq.armed.as_deref(), Some("solicited"));
        assert_eq!(status.queue_pairs[2].cqs, Some([cq.number; 2]));
        let (region, sge) = (&status.keys[0], a.buffer.sge(..));
        assert_eq!(
            (region.key, region.address, region.length),
            (sge.key, sge.address, sge.length.into())
        );
        assert_says(&region.to_string(), "LOCAL_WRITE | REMOTE_WRITE");
        assert_says(
            &status.to_string(),
            "EQ 2: 512 slots, 2 written, vector 1, for notifications",
        );
    }
    Ok(())
}

#[test]
fn every_kind_of_ring_is_decoded() {
    let said = run(&format!(
        "{ENDS}connect(qa, qb)\narm(qb)\nreceive(qb, buffer(b, 8), id=7)\nsend(qa, \"hi\", id=1)\nsend(qa, \"ho\", id=2)
        dump(a, SEND, 6)\ndump(b, RECEIVE, 6)\ndump(b, CQ, 3)\ndump(b, EQ, 1)\ndump(b, EQ, 2)\ndump(b, CQ, 77)"
    ));
    for wanted in [
        "In the send ring of QP 6, with 128 slots of 128 bytes, slot 2 is next",
        "done: work_request_id=1, optype=SEND, wr_flag=",
        "outstanding: work_request_id=2,",
        "inline=\"ho\"",
        "done: work_request_id=7, nr_of_data_seg=1, sge[0]=(vaddr=0x",
        "unread: work_request_id=7, optype=RECV,",
        "(valid=1, completion=1, code=0, number=3,",
        "code=PORT_AVAILABILITY, port=2",
        "the ring of CQ 77 does not exist",
    ] {
        assert_says(&said, wanted);
    }
}

#[test]
fn a_dump_of_a_long_ring_is_bounded() -> Result<()> {
    let bench = Bench::new()?;
    let cq = bench.a.context.create_cq(100_000)?;
    let dump = bench
        .subnet
        .adapter(0)
        .unwrap()
        .dump(RingKind::Completion, cq.handle() as u16 as u32)
        .unwrap();
    assert!(dump.slots >= 100_000 && dump.entries.is_empty());
    assert_eq!(dump.notes, ["Only the 4096 slots from 0 are shown"]);
    Ok(())
}

#[test]
fn the_command_dumps_a_ring_of_a_server() -> Result<()> {
    let serve = Serve::start(&[]);
    let context = ehca_driver::Context::connect(serve.socket(1))?;
    let (a, _b) = Bench::builder().pair(&context, &context)?;
    a.qp.post(Work::send(a.buffer.sge(..5)).id(42))?;
    assert_says(
        &serve.ask("status", "--adapter 1 --ring send:6"),
        "work_request_id=42, optype=SEND",
    );
    let dump: serde_json::Value =
        serde_json::from_str(&serve.ask("status", "--json --adapter 1 --ring EQ:2")).unwrap();
    assert_eq!(dump["entries"].as_array().unwrap().len(), 2);
    for (ring, refusal) in [
        ("send:6", "does not exist"),
        ("send", "such as send:6"),
        ("sq:6", "the kinds are"),
    ] {
        let output = ehca("status", &serve.directory, &["--ring", ring]).output()?;
        assert!(!output.status.success());
        assert_says(&String::from_utf8_lossy(&output.stderr), refusal);
    }
    Ok(())
}

#[test]
fn a_trace_names_arguments_mask_bits_and_members() {
    let said = run(&driver_with(&[(
        "let domain = 7",
        "trace()\nlet domain = 7",
    )]));
    for wanted in [
        "H_ALLOC_RESOURCE(service_type=RC, signal_type=BY_WQE, resource_type=QP, send_cq=CQ 1,",
        "= H_SUCCESS(handle=MR 1, lkey=0x100, rkey=0x100)",
        "mask=RECEIVE_PSN | QP_STATE | DEST_QP_NR | PATH_MTU | DLID",
        "receive_psn=0, qp_state=RTR, dest_qp_nr=5, path_mtu=BYTES_1024, dlid=2) = H_SUCCESS",
        "(count=2) to cqx_feca",
    ] {
        assert_says(&said, wanted);
    }
}

#[test]
fn a_trace_gives_the_dma_addresses_that_the_bytes_are_at() -> Result<()> {
    for paging in [Paging::default(), Paging::Shuffled(1)] {
        let Bench { subnet, a, b, .. } = Bench::builder().paging(paging).build()?;
        let message: Vec<_> = (0..20_000).map(|it| (it % 251) as u8).collect();
        a.buffer.write(100, &message);
        let trace = subnet.trace();
        a.qp.post(Work::write(a.buffer.sge(100..20_100), b.buffer.remote(7)).id(3))?;
        a.cq.wait()?.ok()?;
        let (mut moved, mut entries) = ([Vec::new(), Vec::new()], 0);
        for event in trace.take() {
            let read = |address, length| {
                let mut bytes = vec![0; length];
                subnet
                    .adapter(event.adapter)
                    .unwrap()
                    .read_memory(address, &mut bytes)
                    .unwrap();
                bytes
            };
            match event.what {
                Traced::Dma {
                    is_write,
                    address,
                    length,
                    ..
                } => {
                    assert_eq!(
                        (is_write, event.work_request),
                        (event.adapter == 1, Some(3))
                    );
                    moved[event.adapter].extend(read(address, length as usize));
                }
                Traced::Doorbell { address, .. } | Traced::Completion { address, .. } => {
                    assert_eq!(read(address, 8), 3_u64.to_be_bytes());
                    entries += 1;
                }
                _ => {}
            }
        }
        assert!(moved == [&message[..]; 2] && entries == 2);
    }
    Ok(())
}
