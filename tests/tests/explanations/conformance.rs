//! Each check of conformance mode, and what it leaves alone.

use ehca_device::{Bar, Memory, Msi, PciFunction, PciIds, Subnet};
use ehca_driver::{Bench, Context, Transport, Work};
use ehca_mmio::bar0;
use ehca_mmio::hypercall::{Opcode, ResourceType, ReturnCode};
use ehca_script::Session;
use rustix::process::Signal;

use crate::process::Serve;
use crate::{ENDS, assert_says, driver_with, run_in};

const COMMAND: u64 = 4;
const MEMORY_SPACE: u8 = 2;
const BUS_MASTER: u8 = 4;

fn check(script: &str) -> String {
    run_in(Session::conformance(&Subnet::new()), script)
}

fn findings(subnet: &Subnet) -> String {
    let findings = subnet.conformance().findings;
    findings.iter().map(|it| format!("{it}\n")).collect()
}

#[test]
fn each_passes_in_strict_mode_and_is_named_in_conformance_mode() {
    for (right, wrong, finding) in [
        (
            "let receives = memory(a, 4K)",
            "let receives = memory(a, 4K)\nreceives[4000..] = \"x\"",
            "the receive ring of QP 5 starts dirty",
        ),
        (
            "let completions = memory(a, 4K)",
            "let completions = memory(a, 4K)\ncompletions[4000..] = \"x\"",
            "the ring of CQ 1 starts dirty",
        ),
        (
            "PRIMARY), qp1.r4, memory(a, 4K).address",
            "PRIMARY), qp1.r4, completions.address",
            "the send ring of QP 4 overlaps the ring of CQ 1",
        ),
        (
            "registers.qpx_sqa = 1",
            "store(registers, 0x24, 1, size=4)",
            "qpx_sqa, QP 5: it is half-written: a 32-bit store to its lower half came alone",
        ),
        (
            "registers.qpx_sqa = 1",
            "store(registers, 0x20, 0, size=4)\nregisters.qpx_sqa = 1",
            "was never followed by the lower",
        ),
        (
            "repeat 40 as turn",
            "ehca_wqe_header(receives[128..], work_request_id=5, nr_of_data_seg=1)\nrepeat 40 as turn",
            "slot 1 of the receive ring of QP 5 has changed after its doorbell",
        ),
        (
            "repeat 32 as slot",
            "registers.qpx_rqa = 1\nrepeat 32 as slot",
            "the doorbell was rung before slot 0 of the receive ring of QP 5 was written",
        ),
    ] {
        let script = driver_with(&[(right, wrong)]);
        assert_eq!(
            run_in(Session::strict(&Subnet::new()), &script),
            "",
            "{wrong}"
        );
        assert_says(&check(&script), finding);
    }
}

#[test]
fn a_send_must_stay_as_it_was_from_its_doorbell_to_its_completion() {
    let early = driver_with(&[(
        "repeat 40 as turn",
        "registers.qpx_sqa = 1\nrepeat 40 as turn",
    )]);
    assert_says(
        &check(&early),
        "the doorbell was rung before slot 0 of the send ring of QP 5 was written",
    );
    let late = driver_with(&[
        (
            "repeat 40 as turn",
            "fault(DELAY, delay=1ms)\nrepeat 40 as turn",
        ),
        (
            "registers.qpx_sqa = 1",
            "registers.qpx_sqa = 1\nehca_wqe_header(entry).work_request_id = 99",
        ),
    ]);
    assert_eq!(run_in(Session::strict(&Subnet::new()), &late), "");
    assert_says(
        &check(&late),
        "slot 0 of the send ring of QP 5 has changed after its doorbell",
    );
}

#[test]
fn path_mtus_must_agree_though_short_messages_pass() {
    let script = format!(
        "{ENDS}connect_to(qa, 4, 6, mtu=BYTES_512)\nconnect_to(qb, 2, 6)\nwrite(qa, \"hi\", buffer(b, 8))
        expect poll(qa).status == SUCCESS"
    );
    assert_eq!(run_in(Session::strict(&Subnet::new()), &script), "");
    assert_says(
        &check(&script),
        "the ends disagree on the path MTU: ours is BYTES_512",
    );
}

#[test]
fn a_queue_pair_that_refuses_its_own_request_is_found() {
    let script =
        format!("{ENDS}connect(qa, qa)\nwrite(qa, \"hi\", buffer(a, 8, rights=LOCAL_WRITE))");
    assert_says(
        &check(&script),
        "it refused its own request because the key does not grant",
    );
}

#[test]
fn a_write_that_uc_refuses_in_silence_is_found() -> ehca_driver::Result<()> {
    let Bench { subnet, a, b, .. } = Bench::builder()
        .transport(Transport::Uc)
        .conformance(true)
        .build()?;
    a.qp.post(Work::write(a.buffer.sge(..), b.buffer.remote(8)))?;
    a.cq.wait()?.ok()?;
    assert_says(
        &findings(&subnet),
        "hca1: R_Key, QP 6: a peer's write was dropped because the range is not within",
    );
    Ok(())
}

#[test]
fn halves_in_order_and_memory_that_is_used_again_are_no_findings() {
    let halves = "store(registers, 0x20, 0, size=4)\nstore(registers, 0x24, 1, size=4)";
    let again = "hcall(a, H_FREE_RESOURCE, eq.r4)
        let next = hcall(a, H_ALLOC_RESOURCE, alloc_controls(resource_type=EQ), 512)
        fill(sends, hex(\"00\"))\nhcall(a, H_REGISTER_RPAGES, 0, next.r4, sends.address, 1)";
    let changes = [
        ("registers.qpx_sqa = 1", halves),
        ("hcall(a, H_FREE_RESOURCE, eq.r4)", again),
    ];
    assert_eq!(check(&driver_with(&changes)), "");
}

#[test]
fn the_end_of_a_script_is_no_unload_but_a_reset_after_the_last_event_queue_is() {
    let leaky = driver_with(&[
        ("hcall(a, H_FREE_RESOURCE, region.r4)\n", ""),
        (" + hipz_query_hca(block).cur_mr", ""),
    ]);
    assert_eq!(check(&leaky), "");
    let subnet = Subnet::new();
    let mut session = Session::conformance(&subnet);
    session.run("leaky.poke", &leaky, &mut Vec::new()).unwrap();
    subnet.adapter(0).unwrap().reset();
    assert_says(
        &findings(&subnet),
        "unload, the adapter: resources are left: MR 1.",
    );

    // A machine that is switched off has not unloaded its driver.
    let subnet = Subnet::new();
    assert_eq!(run_in(Session::conformance(&subnet), ENDS), "");
    assert!(subnet.status().adapters.is_empty() && findings(&subnet).is_empty());
}

#[test]
fn a_pci_driver_masters_the_bus_first_and_frees_everything_before_it_stops() {
    let subnet = Subnet::new();
    subnet.set_conformance(true);
    let region = (ehca_device::vm_memory::GuestAddress(0), 4096);
    let ram = ehca_device::vm_memory::GuestMemoryMmap::<()>::from_ranges(&[region]).unwrap();
    let memory = Memory::from_address_space(std::sync::Arc::new(ram));
    let function = PciFunction::attach(&subnet, memory, PciIds::default(), |_: Msi| {}).unwrap();
    let handle = function
        .adapter()
        .load(Bar::Control, bar0::adapter_handle::OFFSET);
    let call = |opcode, r5| {
        let reply = function
            .adapter()
            .hypercall(opcode, [handle, r5, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(reply.code, ReturnCode::H_SUCCESS);
    };
    let new_mistakes = || -> String {
        function
            .adapter()
            .take_mistakes()
            .iter()
            .map(ToString::to_string)
            .collect()
    };

    function.config_write(COMMAND, &[MEMORY_SPACE]);
    call(Opcode::H_QUERY_HCA, 0);
    assert_says(
        &new_mistakes(),
        "H_QUERY_HCA, the adapter: it needs DMA, and Bus Master Enable is not set",
    );

    function.config_write(COMMAND, &[MEMORY_SPACE | BUS_MASTER]);
    call(Opcode::H_QUERY_HCA, 0);
    call(Opcode::H_ALLOC_RESOURCE, ResourceType::MW.0.into());
    // So a VMM or a kernel prepares a reset.
    function.config_write(COMMAND, &[0]);
    function.config_write(COMMAND, &[MEMORY_SPACE | BUS_MASTER]);
    assert_eq!(new_mistakes(), "");
    function.config_write(COMMAND, &[MEMORY_SPACE]);
    assert_says(&new_mistakes(), "resources are left: MW");
}

#[test]
fn a_finding_halts_nothing_and_a_recording_replays_without_the_mode() {
    let (subnet, file) = (Subnet::new(), tempfile::NamedTempFile::new().unwrap());
    subnet.set_conformance(true);
    subnet.record(file.reopen().unwrap()).unwrap();
    let script = driver_with(&[("registers.qpx_sqa = 1", "store(registers, 0x24, 1, size=4)")]);
    assert_eq!(run_in(Session::new(&subnet), &script), "");
    subnet.end_recording().unwrap();
    assert_eq!(subnet.conformance().findings[0].mistake.count, 40);
    ehca_device::Replay::open(file.reopen().unwrap())
        .unwrap()
        .finish()
        .unwrap();
}

#[test]
fn a_server_fails_at_its_end_only_if_it_has_a_finding() -> ehca_driver::Result<()> {
    for (offset, status) in [(0, 0), (1 << 20, 1)] {
        let mut serve = Serve::start(&["--conformance"]);
        let context = Context::connect(serve.socket(0))?;
        let (a, b) = Bench::builder().pair(&context, &context)?;
        let mut target = b.buffer.remote(0);
        target.address += offset;
        a.qp.post(Work::write(a.buffer.sge(..8), target))?;
        a.cq.wait()?;
        drop((a, b, context));
        assert_eq!(serve.process.stop(Signal::TERM), Some(status));
    }
    Ok(())
}
