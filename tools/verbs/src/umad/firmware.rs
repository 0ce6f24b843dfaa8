//! The hypercalls of the subnet management extension.

use std::time::{Duration, Instant};

use ehca_driver::mmio::hypercall::{MadVerdict, Opcode, ReturnCode};
use ehca_driver::mmio::query::{PortBlock, PortCapabilities, PortState};
use ehca_driver::{Context, Features, Qp};

use super::mad::Mad;
use crate::error::{Error, Result};

/// OpenSM answers a new port's trap at once, unless it has had many traps lately. Then it finds the
/// port in its next sweep, and it sweeps every 10 seconds.
const PATIENCE: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Makes a hypercall on the adapter, and returns its first output, r4.
fn call(driver: &Context, opcode: Opcode, r5: u64, r6: u64) -> Result<u64> {
    if !driver.features().contains(Features::SUBNET_MANAGEMENT) {
        return Err(Error::new(
            libc::ENODEV,
            "the server is too old for subnet management",
        ));
    }
    match driver.hypercall(opcode, [driver.handle(), r5, r6, 0, 0, 0, 0, 0, 0])? {
        (ReturnCode::H_SUCCESS, outputs) => Ok(outputs[0]),
        (code, _) => Err(Error::new(
            libc::EIO,
            format!("{opcode} has failed with {code}"),
        )),
    }
}

pub(super) fn define_qp0(qp: &Qp, port: u8) -> Result<()> {
    call(
        qp.context(),
        Opcode::H_DEFINE_AQP0,
        qp.handle(),
        port.into(),
    )
    .map(drop)
}

/// Gives a datagram to the port's own agents, which may replace it with their reply.
pub(super) fn process(driver: &Context, port: u8, datagram: &mut Mad) -> Result<MadVerdict> {
    let block = driver.allocate_dma(4096)?;
    block.put(0, datagram);
    let verdict = call(driver, Opcode::H_PROCESS_MAD, port.into(), block.address(0))?;
    *datagram = block.get(0);
    Ok(MadVerdict(verdict as u8))
}

/// The data of an attribute of the port's performance agent.
pub(crate) fn read_counters(driver: &Context, port: u8, attribute: u8) -> Result<Vec<u8>> {
    const GET_PERFORMANCE: [u8; 4] = [1, 4, 1, 1];
    let mut datagram = Mad::of(&[&GET_PERFORMANCE[..], &[0; 13], &[attribute]].concat());
    process(driver, port, &mut datagram)?;
    Ok(zerocopy::IntoBytes::as_bytes(&datagram)[64..].into())
}

/// Says to the subnet whether a manager runs on the port.
pub(super) fn declare_manager(driver: &Context, port: u8, is_manager: bool) -> Result<()> {
    let mut capabilities =
        PortCapabilities::from_bits_truncate(driver.query_port(port)?.capability_mask.get());
    capabilities.set(PortCapabilities::SM, is_manager);
    call(
        driver,
        Opcode::H_MODIFY_PORT,
        port.into(),
        capabilities.bits().into(),
    )
    .map(drop)
}

/// Waits for an external subnet manager, if one is running, to make the ports active. Programs expect
/// active ports, but this adapter joined the subnet only a moment ago.
pub(crate) fn await_manager(driver: &Context) -> Result<()> {
    let (block, start) = (driver.allocate_dma(size_of::<PortBlock>())?, Instant::now());
    for port in 1..=driver.ports() {
        while call(driver, Opcode::H_QUERY_PORT, port.into(), block.address(0))? != 0
            && matches!(
                PortState(block.get::<PortBlock>(0).state.get()),
                PortState::INIT | PortState::ARMED
            )
        {
            if start.elapsed() > PATIENCE {
                log::warn!("the subnet manager has not made port {port} active in {PATIENCE:?}");
                return Ok(());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
    Ok(())
}
