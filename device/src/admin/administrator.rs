//! Answering datagrams.

use zerocopy::{Immutable, IntoBytes, transmute};

use super::mad::{self, Mad, Refusal, attribute, method};
use super::multicast::Groups;
use super::path;
use super::query::{PortInfo, Query};

/// The administrator's state: the multicast groups.
#[derive(Default)]
pub(crate) struct Administrator {
    pub(super) groups: Groups,
}

impl Administrator {
    /// The reply, if one is due, to a datagram that `from_lid` sent to the subnet manager's QP 1.
    pub(crate) fn answer(
        &mut self,
        request: &[u8; 256],
        from_lid: u16,
        active_ports: &[PortInfo],
    ) -> Option<[u8; 256]> {
        let mad: Mad = transmute!(*request);
        if mad.class != mad::ADMINISTRATION_CLASS {
            return unsupported(request);
        }
        let mut reply = mad.reply()?;
        let outcome = self.serve(&mad, from_lid, active_ports, &mut reply);
        if let Err(refusal) = outcome {
            let (method, attribute) = (mad.method, mad.attribute.get());
            log::debug!("LID {from_lid}: SA method {method:#x} of {attribute:#x}: {refusal:?}");
            reply.status.set(refusal as u16);
        }
        Some(transmute!(reply))
    }

    /// Drops the multicast memberships of a port that went down.
    pub(crate) fn port_left(&mut self, lid: u16) {
        self.groups.port_left(lid);
    }

    fn serve(
        &mut self,
        request: &Mad,
        from_lid: u16,
        ports: &[PortInfo],
        reply: &mut Mad,
    ) -> Result<(), Refusal> {
        use method::{DELETE, GET, GET_TABLE, SET};

        if (request.base_version, request.class_version) != mad::VERSIONS {
            return Err(Refusal::BadVersion);
        }
        let sender = ports.iter().find(|port| port.lid == from_lid);
        let sender = sender.ok_or(Refusal::InvalidRequest);
        match (request.attribute.get(), request.method) {
            (attribute::CLASS_PORT_INFO, GET) => fill(reply, [mad::class_port_info()]),
            (attribute::PATH_RECORD, GET | GET_TABLE) => {
                fill(reply, path::find(&Query::of(request), ports))
            }
            (attribute::MEMBER_RECORD, GET | GET_TABLE) => {
                fill(reply, self.groups.find(&Query::of(request), ports))
            }
            (attribute::MEMBER_RECORD, SET) => {
                let joined = self.groups.join(&Query::of(request), sender?, ports)?;
                fill(reply, [joined])
            }
            (attribute::MEMBER_RECORD, DELETE) => {
                fill(reply, [self.groups.leave(&Query::of(request), sender?)?])
            }
            (_, GET | GET_TABLE | SET | DELETE) => Err(Refusal::UnsupportedAttribute),
            _ => Err(Refusal::UnsupportedMethod),
        }
    }
}

/// Puts the records found into the reply: a table for GetTable, otherwise exactly one.
fn fill<R: IntoBytes + Immutable>(
    reply: &mut Mad,
    records: impl IntoIterator<Item = R>,
) -> Result<(), Refusal> {
    let is_table = reply.method == method::GET_TABLE | method::RESPONSE;
    let (room, too_many) = match is_table {
        true => (reply.data.len() / size_of::<R>(), Refusal::NoResources),
        false => (1, Refusal::TooManyRecords),
    };
    let records: Vec<R> = records.into_iter().take(room + 1).collect();
    if records.len() > room {
        return Err(too_many);
    }
    if records.is_empty() && !is_table {
        return Err(Refusal::NoRecords);
    }

    let bytes = records.as_bytes();
    reply.data.fill(0);
    reply.data[..bytes.len()].copy_from_slice(bytes);
    reply.record_words.set((size_of::<R>() / 8) as u16);
    if is_table {
        reply.mark_as_only_segment(bytes.len());
    }
    Ok(())
}

/// The reply to a datagram that no agent handles. Responses and one-way messages get none.
pub(crate) fn unsupported(request: &[u8; 256]) -> Option<[u8; 256]> {
    let request: Mad = transmute!(*request);
    let mut reply = request.reply()?;
    let refusal = match request.method {
        method::GET | method::SET => Refusal::UnsupportedAttribute,
        _ => Refusal::UnsupportedMethod,
    };
    reply.status.set(refusal as u16);
    Some(transmute!(reply))
}
