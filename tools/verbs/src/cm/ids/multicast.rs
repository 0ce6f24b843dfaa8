//! An identifier's multicast groups.

use std::time::Duration;

use ehca_driver::Transport;

use super::identifier::State;
use super::manager::Manager;
use crate::cm::address::Address;
use crate::cm::event::{Datagram, Detail, Event, EventKind};
use crate::cm::host::{Host, Port, Refusal, Result, require};
use crate::cm::queries::Purpose;
use crate::cm::wire::Mad;
use crate::cm::wire::administration::{FULL_MEMBER, Member, MemberRecord, SEND_ONLY_FULL_MEMBER};

const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
const MULTICAST_QP: u32 = 0xff_ffff;

pub(super) struct Membership {
    id: u32,
    port: Port,
    member: Member,
}

impl Manager {
    /// Gives the number of the membership, which its event will name.
    pub(crate) fn join(
        &mut self,
        host: &mut impl Host,
        number: u32,
        group: Address,
        send_only: bool,
    ) -> Result<u32> {
        let id = self.ids.get(number)?;
        require(
            id.transport == Transport::Ud,
            "only a datagram id joins groups",
        )?;
        require(
            matches!(id.state, State::Bound | State::AddressResolved),
            "the id must be bound or resolved",
        )?;
        let port = id.require_port()?;
        if port.ethernet_mtu.is_some() {
            return Err(Refusal(libc::EOPNOTSUPP, "a RoCE port has no multicast"));
        }
        let member = Member {
            mgid: group.mgid(id.space, id.pkey),
            port_gid: port.gid,
            join_state: if send_only {
                SEND_ONLY_FULL_MEMBER
            } else {
                FULL_MEMBER
            },
        };
        let request = member.join_or_create(id.qkey(), id.pkey);
        let membership = self.memberships.add(Membership {
            id: number,
            port,
            member,
        })?;
        // A leave that is still being repeated must not undo this.
        self.queries.cancel(Purpose::Leave(member));
        self.queries.ask(
            host,
            &port,
            Purpose::Join(membership),
            request,
            QUERY_TIMEOUT,
        );
        Ok(membership)
    }

    pub(super) fn on_join_reply(&mut self, number: u32, reply: Result<Mad>) {
        let Ok(membership) = self.memberships.get(number) else {
            return;
        };
        let event = match reply.map(|reply| reply.record::<MemberRecord>()) {
            Ok(record) => {
                membership.member.mgid = record.mgid;
                let group = Datagram {
                    port: membership.port.number,
                    path: record.path(),
                    qp: MULTICAST_QP,
                    qkey: record.qkey.get(),
                    private_data: Vec::new(),
                };
                Event::with(EventKind::MulticastJoin, Detail::Datagram(group))
            }
            Err(refusal) => Event::failure(EventKind::MulticastError, refusal.0),
        };
        self.events.push_back((
            membership.id,
            Event {
                subject: Some(number),
                ..event
            },
        ));
    }

    /// The administrator knows only ports, so it is told when the port's last member has left.
    pub(crate) fn leave(&mut self, host: &mut impl Host, number: u32) {
        self.queries.cancel(Purpose::Join(number));
        if let Some(Membership { port, member, .. }) = self.memberships.all.remove(&number)
            && self
                .memberships
                .all
                .values()
                .all(|other| other.member != member)
        {
            self.queries.ask(
                host,
                &port,
                Purpose::Leave(member),
                member.leave(),
                QUERY_TIMEOUT,
            );
        }
    }

    pub(super) fn leave_all(&mut self, host: &mut impl Host, id: u32) {
        let own = self
            .memberships
            .all
            .iter()
            .filter(|(_, membership)| membership.id == id);
        let own: Vec<u32> = own.map(|(&number, _)| number).collect();
        own.into_iter().for_each(|number| self.leave(host, number));
    }
}
