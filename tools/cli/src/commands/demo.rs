//! `ehca demo`: two adapters, driven over vfio-user sockets.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ehca_device::Subnet;
use ehca_device::vfio_user::{Server, adapter_socket};
use ehca_driver::{Bench, Context, Qp, Side, Work};
use ehca_mmio::qpedmm::{self, qpedx_hcr, qpedx_rrva0};

use crate::print::print;

const MEBIBYTE: usize = 1 << 20;
const GREETING: &[u8] = b"Hello from the other eHCA";

/// Move data between two adapters over vfio-user, and show the live hipz_qpedmm
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ehca demo")]
pub(crate) struct Args {}

pub(crate) fn run(_: Args) -> Result<ExitCode> {
    let directory = tempfile::tempdir().context("cannot make a directory for the sockets")?;
    let sockets = [0, 1].map(|index| adapter_socket(directory.path(), index));
    let subnet = Subnet::new();
    let mut server = Server::new(&subnet)?;
    for socket in &sockets {
        server.serve(socket)?;
    }
    let _server = server.spawn()?;

    let (first, second) = (
        Context::connect(&sockets[0])?,
        Context::connect(&sockets[1])?,
    );
    // With no ACK timeout, a read can be held for as long as it takes to print it.
    let builder = Bench::builder().buffer_size(MEBIBYTE).grh(true).timeout(0);
    let (a, b) = builder.pair(&first, &second)?;
    for (side, socket) in [&a, &b].into_iter().zip(&sockets) {
        let (lid, qp) = (side.context.lid(1)?, side.qp.number());
        print(format_args!(
            "{}: LID {lid}, RC queue pair {qp}",
            socket.display()
        ))?;
    }
    print("")?;

    Ok(
        match [send, write, read].iter().try_for_each(|step| step(&a, &b)) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                eprintln!("ehca: the demo failed: {error:#}");
                ExitCode::FAILURE
            }
        },
    )
}

fn pattern(seed: u32) -> Vec<u8> {
    let words = (0..MEBIBYTE as u32 / 4).map(|index| (index ^ seed).wrapping_mul(0x9e37_79b9));
    words.flat_map(u32::to_be_bytes).collect()
}

fn send(a: &Side, b: &Side) -> Result<()> {
    a.buffer.write(0, GREETING);
    b.qp.post_receive(0, &[b.buffer.sge(..)])?;
    a.qp.post(Work::send(a.buffer.sge(..GREETING.len())))?;
    a.cq.wait()?.ok()?;
    let length = b.cq.wait()?.ok()?.length as usize;
    ensure!(
        b.buffer.to_vec(..length) == GREETING,
        "the send's bytes differ"
    );
    print(format_args!("send        {length:>7} bytes  verified"))?;
    Ok(())
}

fn write(a: &Side, b: &Side) -> Result<()> {
    let data = pattern(1);
    a.buffer.write(0, &data);
    a.qp.post(Work::write(a.buffer.sge(..), b.buffer.remote(0)))?;
    a.cq.wait()?.ok()?;
    ensure!(b.buffer.to_vec(..) == data, "the write's bytes differ");
    print(format_args!("RDMA write  {MEBIBYTE:>7} bytes  verified"))?;
    Ok(())
}

/// Holds the read in its responder slot, so that the registers show it in flight.
fn read(a: &Side, b: &Side) -> Result<()> {
    let (data, page) = (pattern(2), b.qp.page());
    b.buffer.write(0, &data);
    page.set_field(qpedx_hcr::Value::HOLD_READS, 1)?;
    a.qp.post(Work::read(a.buffer.sge(..), b.buffer.remote(0)))?;
    let arrived = || Ok((page.field(qpedx_hcr::Value::SLOTS_WAITING)? != 0).then_some(()));
    (b.context.wait_until(Duration::from_secs(60), arrived)?).context("the read never arrived")?;
    let held = page.load(qpedx_rrva0::OFFSET)?;
    ensure!(held == b.buffer.address(), "slot 0 holds another address");
    let registers = describe_registers(&b.qp)?;

    page.set_field(qpedx_hcr::Value::HOLD_READS, 0)?;
    a.cq.wait()?.ok()?;
    ensure!(a.buffer.to_vec(..) == data, "the read's bytes differ");
    print(format_args!("RDMA read   {MEBIBYTE:>7} bytes  verified"))?;
    print(format_args!(
        "\nThe responder's hipz_qpedmm, while the read was held in slot 0:\n{registers}"
    ))?;
    Ok(())
}

fn describe_registers(qp: &Qp) -> Result<String> {
    let mut lines = Vec::new();
    for register in qpedmm::BLOCK.registers {
        let (offset, name) = (register.offset, register.name);
        let value = qp.page().load(offset)?;
        let mut line = format!("  {offset:#05x}  {name:<13}  {value:016x}");
        for field in register.fields {
            if field.is_set(value) && field.mask() != u64::MAX {
                line += &format!("  {}={:#x}", field.name.to_lowercase(), field.get(value));
            }
        }
        lines.push(line);
    }
    Ok(lines.join("\n"))
}
