//! Answering datagrams.

use zerocopy::{Immutable, IntoBytes, transmute};

use super::inventory::Record;
use super::mad::{self, Mad, Refusal, attribute, method};
use super::multicast::Groups;
use super::path;
use super::query::{PortInfo, Query};
use super::transfers::Transfers;

/// The administrator's state: the multicast groups, and the tables that it is sending.
#[derive(Default)]
pub(crate) struct Administrator {
    pub(super) groups: Groups,
    pub(super) transfers: Transfers,
}

impl Administrator {
    /// The datagrams that are due for one that `from_lid` sent to the subnet manager's QP 1. `inventory` gives all
    /// records of a kind.
    pub(crate) fn answer_in_full(
        &mut self,
        request: &[u8; 256],
        from_lid: u16,
        ports: &[PortInfo],
        inventory: impl FnOnce(Record) -> Vec<Vec<u8>>,
    ) -> Vec<[u8; 256]> {
        let mad: Mad = transmute!(*request);
        let replies = match self.look_up(&mad, ports, inventory).zip(mad.reply()) {
            None if mad.is_control() => self.transfers.follow(from_lid, &mad),
            None => return Vec::from_iter(self.answer(request, from_lid, ports)),
            Some(((size, records), mut reply)) => {
                reply.record_words.set((size / 8) as u16);
                match (mad.method, records.len() / size) {
                    (method::GET_TABLE, _) => self.transfers.start(from_lid, reply, records),
                    (_, 1) => {
                        reply.data.fill(0);
                        reply.data[..size].copy_from_slice(&records);
                        vec![reply]
                    }
                    (_, found) => {
                        let refusal = if found == 0 {
                            Refusal::NoRecords
                        } else {
                            Refusal::TooManyRecords
                        };
                        reply.status.set(refusal as u16);
                        vec![reply]
                    }
                }
            }
        };
        replies.into_iter().map(|reply| transmute!(reply)).collect()
    }

    /// The size of a record and all that match, for a query that [`Self::answer`] cannot always serve.
    fn look_up(
        &mut self,
        request: &Mad,
        ports: &[PortInfo],
        inventory: impl FnOnce(Record) -> Vec<Vec<u8>>,
    ) -> Option<(usize, Vec<u8>)> {
        fn table<R: IntoBytes + Immutable>(records: impl Iterator<Item = R>) -> (usize, Vec<u8>) {
            (
                size_of::<R>(),
                records.collect::<Vec<_>>().as_bytes().into(),
            )
        }
        let is_valid = request.class == mad::ADMINISTRATION_CLASS
            && (request.base_version, request.class_version) == mad::VERSIONS;
        match (request.attribute.get(), request.method) {
            _ if !is_valid || request.is_control() => None,
            (attribute::PATH_RECORD, method::GET_TABLE) => {
                Some(table(path::find(&Query::of(request), ports)))
            }
            (attribute::MEMBER_RECORD, method::GET_TABLE) => {
                Some(table(self.groups.find(&Query::of(request), ports)))
            }
            (attribute, method::GET | method::GET_TABLE) => Record::of(attribute)
                .map(|kind| (kind.size(), kind.select(request, inventory(kind)))),
            _ => None,
        }
    }

    /// The reply, if one is due, to a request about paths or groups that one datagram can answer. This is all that
    /// a subnet without management agents does.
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
        *reply = reply.segment_of(bytes, 1);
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
