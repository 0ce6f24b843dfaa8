//! Just enough of an IPoIB interface to find a guest's port by its IP address, and to let guests find ours.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ehca_driver::Gid;

use super::address::ipoib_mgid;
use super::host::{Group, Host, IpoibDestination, Port, Result};
use super::queries::{Purpose, Queries};
use super::timers::Timers;
use super::wire::Mad;
use super::wire::administration::{FULL_MEMBER, Member, MemberRecord};
use super::wire::ipoib::{LinkAddress, Message, solicited_node};

/// IPoIB runs on this port, in its first partition.
pub(super) const PORT: u8 = 1;
const SOLICIT_INTERVAL: Duration = Duration::from_millis(100);
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);

enum Interface {
    Down,
    Joining,
    Up { broadcast: Group, own: LinkAddress },
}

struct Search {
    target: IpAddr,
    deadline: Duration,
}

pub(super) struct Neighbours {
    /// The address that the user has given this machine on the IPoIB network.
    pub(super) own_address: Option<IpAddr>,
    /// Only a process that listens answers for that address, since all of the machine's processes share it.
    is_listening: bool,
    interface: Interface,
    /// By id.
    searches: BTreeMap<u32, Search>,
    timers: Timers<u32>,
}

impl Neighbours {
    pub(super) fn new(own_address: Option<IpAddr>) -> Self {
        Self {
            own_address,
            is_listening: false,
            interface: Interface::Down,
            searches: BTreeMap::new(),
            timers: Timers::default(),
        }
    }

    /// Linux drops a request whose source address does not route back over IPoIB. So unless we have
    /// been given an address, we claim one from the target's network. Nothing is ever sent to it.
    pub(super) fn source_for(&self, target: IpAddr, guid: u64) -> IpAddr {
        match (self.own_address, target) {
            (Some(own), _) if own.is_ipv4() == target.is_ipv4() => own,
            (_, IpAddr::V4(target)) => {
                let [a, b, c, last] = target.octets();
                [a, b, c, if last == 254 { 253 } else { 254 }].into()
            }
            (_, IpAddr::V6(target)) => with_interface_id(target, guid).into(),
        }
    }

    pub(super) fn search(
        &mut self,
        host: &mut impl Host,
        queries: &mut Queries,
        id: u32,
        target: IpAddr,
        timeout: Duration,
    ) -> Result<()> {
        self.bring_up(host, queries)?;
        let deadline = host.now() + timeout;
        self.searches.insert(id, Search { target, deadline });
        self.solicit(host, id, target);
        Ok(())
    }

    pub(super) fn cancel(&mut self, id: u32) {
        self.searches.remove(&id);
        self.timers.cancel(id);
    }

    pub(super) fn set_listening(
        &mut self,
        host: &mut impl Host,
        queries: &mut Queries,
        on: bool,
    ) -> Result<()> {
        self.is_listening = on && self.own_address.is_some();
        if self.is_listening {
            self.bring_up(host, queries)?;
            self.announce(host);
        }
        Ok(())
    }

    fn bring_up(&mut self, host: &mut impl Host, queries: &mut Queries) -> Result<()> {
        if let Interface::Down = self.interface {
            let port = host.port(PORT)?;
            let request = membership(&port, Ipv4Addr::BROADCAST.into()).join();
            queries.ask(host, &port, Purpose::IpoibBroadcast, request, JOIN_TIMEOUT);
            self.interface = Interface::Joining;
        }
        Ok(())
    }

    /// After a failure the searches run out of time, and the next one tries again.
    pub(super) fn joined_broadcast(
        &mut self,
        host: &mut impl Host,
        queries: &mut Queries,
        reply: Result<Mad>,
    ) {
        self.interface = Interface::Down;
        let (Ok((broadcast, qp)), Ok(port)) = (attach(host, reply), host.port(PORT)) else {
            return;
        };
        let own = LinkAddress {
            qp: qp.into(),
            gid: port.gid,
        };
        self.interface = Interface::Up { broadcast, own };
        if let Some(IpAddr::V6(address)) = self.own_address {
            let member = membership(&port, solicited_node(address).into());
            let request = member.join_or_create(broadcast.qkey, port.pkeys[0]);
            queries.ask(
                host,
                &port,
                Purpose::IpoibSolicitations,
                request,
                JOIN_TIMEOUT,
            );
        }
        self.announce(host);
        for &id in self.searches.keys() {
            self.timers.set(id, host.now());
        }
    }

    pub(super) fn joined_solicitations(&mut self, host: &mut impl Host, reply: Result<Mad>) {
        if let Err(refusal) = attach(host, reply) {
            log::warn!("guests will not find our IPv6 address: {}", refusal.1);
        }
    }

    /// Sends a gratuitous ARP or an unsolicited advertisement, since guests may have cached the port of an
    /// earlier listener.
    fn announce(&self, host: &mut impl Host) {
        if let Some(target) = self.own_address.filter(|_| self.is_listening) {
            self.send(
                host,
                Message::IsAt {
                    target,
                    asker: None,
                },
                None,
            );
        }
    }

    /// Sends an ARP request or a neighbour solicitation. Both go to the broadcast group: Linux accepts a
    /// solicitation there as well as in its solicited-node group.
    fn solicit(&mut self, host: &mut impl Host, id: u32, target: IpAddr) {
        let link_local = Ipv6Addr::from_bits(0xfe80 << 112);
        // Neither source address can be a guest's.
        let asker = match target {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => with_interface_id(link_local, host.guid()).into(),
        };
        self.send(host, Message::WhoHas { target, asker }, None);
        self.timers.set(id, host.now() + SOLICIT_INTERVAL);
    }

    fn send(&self, host: &mut impl Host, message: Message, to: Option<IpoibDestination>) {
        if let Interface::Up { broadcast, own } = self.interface {
            host.send_ipoib(
                to.unwrap_or(IpoibDestination::Group(broadcast)),
                &message.encode(own),
            );
        }
    }

    /// Returns the ids whose search the packet answers, each with the sender's GID.
    pub(super) fn receive(
        &mut self,
        host: &mut impl Host,
        lid: u16,
        packet: &[u8],
    ) -> Vec<(u32, Gid)> {
        match Message::parse(packet) {
            Some((Message::IsAt { target, .. }, sender)) => {
                let ended = self
                    .searches
                    .extract_if(.., |_, search| search.target == target);
                let found: Vec<_> = ended.map(|(id, _)| (id, sender.gid)).collect();
                found.iter().for_each(|&(id, _)| self.timers.cancel(id));
                return found;
            }
            Some((Message::WhoHas { target, asker }, sender))
                if self.is_listening && self.own_address == Some(target) =>
            {
                let to = IpoibDestination::Neighbour {
                    lid,
                    qp: sender.qp.get() & 0xff_ffff,
                };
                self.send(
                    host,
                    Message::IsAt {
                        target,
                        asker: Some(asker),
                    },
                    Some(to),
                );
            }
            _ => {}
        }
        Vec::new()
    }

    pub(super) fn next_deadline(&self) -> Option<Duration> {
        self.timers.next_deadline()
    }

    /// Repeats the searches that are due. Stops at the first that has timed out, and returns its id.
    pub(super) fn expire(&mut self, host: &mut impl Host) -> Option<u32> {
        let now = host.now();
        while let Some(id) = self.timers.take_due(now) {
            let Search { target, deadline } = self.searches[&id];
            if now >= deadline {
                self.cancel(id);
                return Some(id);
            }
            self.solicit(host, id, target);
        }
        None
    }
}

fn membership(port: &Port, group: IpAddr) -> Member {
    Member {
        mgid: ipoib_mgid(group, port.pkeys[0]),
        port_gid: port.gid,
        join_state: FULL_MEMBER,
    }
}

fn attach(host: &mut impl Host, reply: Result<Mad>) -> Result<(Group, u32)> {
    let record: MemberRecord = reply?.record();
    let group = Group {
        gid: record.mgid,
        lid: record.mlid.get(),
        qkey: record.qkey.get(),
    };
    Ok((group, host.attach_ipoib(group)?))
}

/// The address in `network`'s /64 that a GUID gives: RFC 4391, section 8.
fn with_interface_id(network: Ipv6Addr, guid: u64) -> Ipv6Addr {
    Ipv6Addr::from_bits(network.to_bits() >> 64 << 64 | u128::from(guid ^ 1 << 57))
}
