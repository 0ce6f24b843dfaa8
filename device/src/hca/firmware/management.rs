//! The hypercalls of the subnet management extension.

use ehca_mmio::hypercall::{MadVerdict, ReturnCode};
use zerocopy::{FromZeros, IntoBytes};

use super::call::{ADAPTER, Args, Outcome, read_block, refusal, success, write_block};
use super::ports::{find_new_alias, find_port};
use crate::agent::smp::Smp;
use crate::hca::adapter::Hca;
use crate::hca::agents::Verdict;

fn require_infiniband(hca: &Hca) -> Outcome<()> {
    let (rule, cure) = ("a RoCE port has no subnet management", "do without it");
    (!hca.is_ethernet())
        .then_some(())
        .ok_or_else(|| refusal(ReturnCode::H_PORT_PARM, ADAPTER, rule, cure))
}

pub(super) fn define_qp0(hca: &mut Hca, args: Args) -> Outcome {
    require_infiniband(hca)?;
    let (handle, index) = find_new_alias(hca, args, 0)?;
    hca.with_transport(handle.number, |transport, _| {
        transport.make_qp0(index as u8 + 1)
    });
    hca.ports.links[index].qp0 = Some(handle.number);
    success([])
}

pub(super) fn process_mad(hca: &mut Hca, args: Args) -> Outcome {
    require_infiniband(hca)?;
    let (port, address) = (find_port(hca, args.r(5))? as u8 + 1, args.r(6));
    let mut datagram = Smp::new_zeroed();
    read_block(hca, address, datagram.as_mut_bytes())?;
    // A request may change the port, so its reply must be sure of a place first.
    write_block(hca, address, &datagram)?;
    let verdict = match hca.consult_agents(port, &mut datagram) {
        Verdict::Answered => write_block(hca, address, &datagram).and(Ok(MadVerdict::ANSWERED))?,
        Verdict::ForDriver => MadVerdict::NOT_TAKEN,
        Verdict::Dropped => MadVerdict::DROPPED,
    };
    success([(4, verdict.0.into())])
}
