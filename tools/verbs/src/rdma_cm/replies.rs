//! What a program is told when it asks about an id.

use ehca_driver::Transport;
use zerocopy::FromZeros;

use super::abi::{
    AddressAttributes, Addresses, BIDIRECTIONAL_PRIMARY, Paths, QpAttributes, Storage,
};
use crate::abi::*;
use crate::cm::{self, Address, Id};
use crate::error::{Error, Result};

/// librdmacm finds the device by its GUID, since it has no index.
pub(super) fn addresses(id: &Id, pair: [Option<Address>; 2], guid: u64) -> Addresses {
    let [(source, source_size), (destination, destination_size)] = pair.map(Storage::of);
    Addresses {
        node_guid: id.port.map_or(0, |_| guid).into(),
        port: id.port.map_or(0, |port| port.number),
        pkey: id.pkey.into(),
        source_size,
        destination_size,
        source,
        destination,
        device_index: u32::MAX,
        ..Addresses::new_zeroed()
    }
}

pub(super) fn paths(id: &Id) -> Paths {
    let mut paths = Paths::new_zeroed();
    if let Some(path) = id.path {
        (paths.count, paths.first.flags, paths.first.path) = (1, BIDIRECTIONAL_PRIMARY, path);
    }
    paths
}

/// What takes the id's queue pair to `state`, as Linux's `rdma_init_qp_attr` gives it.
pub(super) fn qp_attributes(known: &cm::QpAttributes, state: u32) -> Result<QpAttributes> {
    let (terms, reliable) = (
        known.terms.unwrap_or_default(),
        known.transport == Transport::Rc,
    );
    let if_reliable = |bits| if reliable { bits } else { 0 };
    let mut reply = QpAttributes {
        state,
        ..QpAttributes::new_zeroed()
    };
    let initial = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    (reply.port, reply.pkey_index) = (known.port, known.pkey_index);
    match (state, known.path) {
        _ if known.transport == Transport::Ud => {
            (reply.mask, reply.qkey) = (initial | IBV_QP_QKEY, known.qkey);
        }
        _ if known.terms.is_none() => reply.mask = initial | IBV_QP_ACCESS_FLAGS,
        (IBV_QPS_INIT, _) => {
            reply.mask = initial | IBV_QP_ACCESS_FLAGS;
            reply.access = IBV_ACCESS_REMOTE_WRITE;
            if terms.responder_resources > 0 {
                reply.access |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
            }
        }
        (IBV_QPS_RTR, Some((path, mtu, _))) => {
            reply.mask =
                IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
            reply.mask |= if_reliable(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
            (reply.address, reply.path_mtu) =
                (AddressAttributes::of(&path, known.port), mtu.into());
            (reply.destination_qp, reply.receive_psn) = (terms.remote_qp, terms.receive_psn);
            reply.responder_resources = terms.responder_resources;
        }
        (IBV_QPS_RTS, Some((.., timeout))) => {
            reply.mask = IBV_QP_STATE | IBV_QP_SQ_PSN;
            reply.mask |= if_reliable(
                IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT,
            );
            (reply.send_psn, reply.timeout, reply.initiator_depth) =
                (terms.send_psn, timeout, terms.initiator_depth);
            (reply.retry_count, reply.rnr_retry_count) = (terms.retry_count, terms.rnr_retry_count);
        }
        _ => {
            return Err(Error::invalid(
                "the connection has no attributes for that state now",
            ));
        }
    }
    Ok(reply)
}
