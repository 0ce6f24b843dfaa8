//! The hypercalls that change a port: its capabilities, its QP1 and its multicast groups.

use ehca_mmio::control::QpState;
use ehca_mmio::hypercall::{ResourceType, ReturnCode, modify_port};
use ehca_mmio::query::PortCapabilities;
use ehca_qp::Transport;

use super::call::{ADAPTER, Args, Outcome, bare, ensure, find, refusal, success};
use super::queue_pairs::find_built_qp;
use crate::agent::port_info::MULTICAST_LIDS;
use crate::hca::adapter::Hca;
use crate::hca::ports::Ports;
use crate::hca::table::Handle;

const PERFORMANCE_AGENT: u64 = 2;
const BASEBOARD_AGENT: u64 = 3;

/// The index of the port that an argument names.
pub(super) fn find_port(hca: &Hca, number: u64) -> Outcome<usize> {
    let rule = format_args!("there is no port {number}");
    let cure = match hca.is_ethernet() {
        true => "with ROCE the only port is 1",
        false => "the ports are 1 and 2",
    };
    (Ports::index(number).filter(|&index| index < hca.port_count()))
        .ok_or_else(|| refusal(ReturnCode::H_PORT_PARM, ADAPTER, rule, cure))
}

pub(super) fn modify_port(hca: &mut Hca, args: Args) -> Outcome {
    let (index, word) = (find_port(hca, args.r(5))?, args.r(6));
    hca.change_link(index as u8 + 1, |link| {
        link.capabilities = PortCapabilities::from_bits_truncate(word as u32);
        link.down |= modify_port::SHUTDOWN.is_set(word);
        if modify_port::RESET_QKEY_COUNTER.is_set(word) {
            link.qkey_violations = 0;
        }
    });
    success([])
}

fn find_datagram_qp(hca: &Hca, given: u64) -> Outcome<Handle> {
    let handle = find(hca, given, ResourceType::QP)?;
    let qp = &hca.qps[handle.number];
    let is_datagram = qp.transport.config().transport == Transport::Ud && qp.queues.send.is_some();
    ensure!(
        is_datagram,
        H_ST_PARM,
        handle,
        "it is not a UD queue pair",
        "allocate it with service type 3"
    );
    Ok(handle)
}

/// The queue pair that may become a port's QP0 or QP1, and the port's index.
pub(super) fn find_new_alias(hca: &Hca, args: Args, number: u32) -> Outcome<(Handle, usize)> {
    let (handle, index) = (
        find_datagram_qp(hca, args.r(5))?,
        find_port(hca, args.r(6))?,
    );
    find_built_qp(hca, args.r(5))?;
    let (qp, port) = (&hca.qps[handle.number], index as u8 + 1);
    let link = &hca.ports.links[index];
    let present = if number == 0 { link.qp0 } else { link.qp1 };
    let is_new = present.is_none() && qp.transport.alias_port().is_none();
    ensure!(
        is_new,
        H_ALIAS_EXIST,
        handle,
        "port {port} has a QP{number} already, or this is another port's",
        "define one for each port; freeing it undoes that"
    );
    ensure!(
        qp.state() != QpState::ERR,
        H_R_STATE,
        handle,
        "it is in the error state",
        "move it to RESET first"
    );
    Ok((handle, index))
}

pub(super) fn define_alias(hca: &mut Hca, args: Args) -> Outcome {
    let (handle, index) = find_new_alias(hca, args, 1)?;
    let port = index as u8 + 1;
    hca.with_transport(handle.number, |transport, _| transport.set_alias_port(port));
    hca.change_link(port, |link| link.qp1 = Some(handle.number));
    success([(4, PERFORMANCE_AGENT), (5, BASEBOARD_AGENT)])
}

fn membership(hca: &Hca, args: Args) -> Outcome<(Handle, ([u8; 16], u16))> {
    let (handle, mlid) = (find_datagram_qp(hca, args.r(5))?, args.r(6));
    let is_multicast = u16::try_from(mlid).is_ok_and(|mlid| MULTICAST_LIDS.contains(&mlid));
    ensure!(
        is_multicast,
        H_MCG_PARM,
        handle,
        "{mlid:#x} is not a multicast LID",
        "use 0xc000 to 0xfffe"
    );
    let gid = (u128::from(args.r(8)) << 64 | u128::from(args.r(7))).to_be_bytes();
    ensure!(
        gid[0] == 0xff,
        H_MCG_PARM,
        handle,
        "a multicast GID starts with 0xff",
        "r7 takes the GID's last 8 bytes, and r8 its first"
    );
    Ok((handle, (gid, mlid as u16)))
}

pub(super) fn attach_multicast(hca: &mut Hca, args: Args) -> Outcome {
    let (handle, group) = membership(hca, args)?;
    ensure!(
        !hca.is_ethernet(),
        H_MCG_PARM,
        handle,
        "a RoCE port has no multicast",
        "send to each peer's address"
    );
    let is_full = match hca.ports.groups.get(&group) {
        Some(members) if members.contains(&handle.number) => return success([]),
        Some(members) => members.len() == hca.offer.group_members as usize,
        None => hca.ports.groups.len() == hca.offer.multicast_groups as usize,
    };
    if is_full {
        return Ok(bare(ReturnCode::H_MCG_FULL));
    }
    hca.ports
        .groups
        .entry(group)
        .or_default()
        .push(handle.number);
    success([])
}

pub(super) fn detach_multicast(hca: &mut Hca, args: Args) -> Outcome {
    let (handle, group) = membership(hca, args)?;
    let Some(members) = hca
        .ports
        .groups
        .get_mut(&group)
        .filter(|members| members.contains(&handle.number))
    else {
        let cure = "detach with the GID and MLID that it was attached with";
        return Err(refusal(
            ReturnCode::H_MCG_PARM,
            handle,
            "it is not attached to that group",
            cure,
        ));
    };
    members.retain(|&member| member != handle.number);
    if members.is_empty() {
        hca.ports.groups.remove(&group);
    }
    success([])
}
