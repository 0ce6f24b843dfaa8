//! From a destination's address to its GID, and from there to a path.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use ehca_driver::Gid;
use ehca_driver::device::vfio_user::directory::Location;

use super::ethernet;
use super::identifier::{Id, State};
use super::manager::Manager;
use crate::cm::address::{Address, IbAddress};
use crate::cm::event::{Event, EventKind};
use crate::cm::host::{Host, Port, Result, require};
use crate::cm::neighbours;
use crate::cm::queries::Purpose;
use crate::cm::wire::{Mad, PathRecord};

/// Shorter timeouts are raised to this: programs choose them for hardware, and an emulated peer may be
/// far slower.
const MIN_TIMEOUT: Duration = Duration::from_secs(2);

impl Id {
    pub(super) fn find_listener(&self, host: &mut impl Host) -> Option<Location> {
        host.find_listener(self.destination?.service(self.space))
    }

    /// Where a request for a destination on this machine goes now. With no listener it goes to our own
    /// port, which rejects it.
    pub(super) fn listener(&self, host: &mut impl Host, port: &Port) -> Location {
        self.find_listener(host).unwrap_or(Location {
            gid: port.gid,
            lid: port.lid,
        })
    }

    /// Points the path at the process that listens now.
    pub(super) fn follow_listener(&mut self, host: &mut impl Host) {
        if let (true, Some(port), Some(mut path)) =
            (self.destination_is_local, self.port, self.path)
        {
            let Location { gid, lid } = self.listener(host, &port);
            (path.destination_gid, path.dlid) = (gid, lid.into());
            (self.destination_gid, self.path) = (gid, Some(path));
        }
    }

    /// Chooses the source address, and keeps its port.
    pub(super) fn set_source(&mut self, mut address: SocketAddr) {
        address.set_port(self.source.map_or(0, |it| it.port()));
        self.source = Some(Address::Ip(address));
    }
}

impl Manager {
    pub(crate) fn resolve_address(
        &mut self,
        host: &mut impl Host,
        number: u32,
        (source, destination): (Option<Address>, Address),
        timeout: Duration,
    ) -> Result<()> {
        if self.ids.get(number)?.state == State::Idle {
            self.bind(host, number, source.unwrap_or(destination.unspecified()))?;
        }
        let own_address = host.port(neighbours::PORT)?.address();
        let is_local = match (destination, own_address) {
            (Address::Ip(address), Some(own)) => ethernet::is_local_destination(own, address.ip()),
            (Address::Ip(address), None) => self.is_local(host, address),
            (Address::Ib(_), _) => destination.is_wildcard(),
        };
        let id = self.ids.get(number)?;
        id.require(State::Bound, "the id is in use already")?;
        let source = id.source.unwrap_or(destination);
        require(
            source.family() == destination.family(),
            "the two addresses are of different families",
        )?;
        if id.port.is_none() {
            id.use_port(host.port(neighbours::PORT)?);
        }
        let port = id.require_port()?;
        (id.destination, id.destination_is_local) = (Some(destination), is_local);

        let gid = match (source, destination) {
            (_, Address::Ip(target)) if !is_local && let Some(own) = own_address => {
                return self.resolve_over_ip(host, number, own, target);
            }
            (_, Address::Ip(target)) if !is_local && !target.ip().is_multicast() => {
                id.set_source((self.neighbours.source_for(target.ip(), host.guid()), 0).into());
                let timeout = timeout.max(MIN_TIMEOUT);
                (self.neighbours).search(host, &mut self.queries, number, target.ip(), timeout)?;
                id.state = State::ResolvingAddress;
                return Ok(());
            }
            (_, Address::Ip(target)) => {
                if source.host().is_unspecified() {
                    let is_usable = is_local && !target.ip().is_unspecified();
                    id.set_source(if is_usable {
                        target
                    } else {
                        (loopback(target.ip()), 0).into()
                    });
                }
                destination.mgid(id.space, id.pkey)
            }
            (Address::Ib(own), Address::Ib(target)) => {
                id.source = Some(Address::Ib(IbAddress {
                    gid: port.gid,
                    pkey: id.pkey,
                    ..own
                }));
                target.gid
            }
            (Address::Ip(_), Address::Ib(target)) => target.gid,
        };
        let gid = if is_local {
            id.listener(host, &port).gid
        } else {
            gid
        };
        self.on_address_resolved(number, Some(gid));
        Ok(())
    }

    /// Ends an address resolution. `None` means that it has timed out.
    pub(super) fn on_address_resolved(&mut self, number: u32, gid: Option<Gid>) {
        let Ok(id) = self.ids.get(number) else {
            return;
        };
        id.destination_gid = gid.unwrap_or_default();
        let (state, event) = match gid {
            Some(_) => (
                State::AddressResolved,
                Event::new(EventKind::AddressResolved),
            ),
            None => {
                let target = id
                    .destination
                    .map(|it| it.host().to_string())
                    .unwrap_or_default();
                log::info!(
                    "{target} is not an address of this machine, and no guest's IPoIB answers to it"
                );
                (
                    State::Bound,
                    Event::failure(EventKind::AddressError, libc::ETIMEDOUT),
                )
            }
        };
        id.state = state;
        self.events.push_back((number, event));
    }

    pub(crate) fn resolve_route(
        &mut self,
        host: &mut impl Host,
        number: u32,
        timeout: Duration,
    ) -> Result<()> {
        let id = self.ids.get(number)?;
        id.require(State::AddressResolved, "the address must be resolved first")?;
        let port = id.require_port()?;
        if let Some(mtu) = port.ethernet_mtu {
            return self.route_over_ip(number, &port, mtu);
        }
        // A listener may leave at any moment, and one switch gives every port of this machine the
        // same path. So we ask for the path to our own port, and point it at the listener afterwards.
        let gids = [
            port.gid,
            if id.destination_is_local {
                port.gid
            } else {
                id.destination_gid
            },
        ];
        let query = PathRecord::query(
            gids,
            id.pkey,
            id.destination_service_id(),
            id.type_of_service,
        );
        (self.queries).ask(
            host,
            &port,
            Purpose::Route(number),
            query,
            timeout.max(MIN_TIMEOUT),
        );
        id.state = State::ResolvingRoute;
        Ok(())
    }

    pub(super) fn on_path_record(&mut self, host: &mut impl Host, number: u32, reply: Result<Mad>) {
        let Ok(id) = self.ids.get(number) else {
            return;
        };
        let event = match reply {
            Ok(reply) => {
                (id.state, id.path) = (State::RouteResolved, Some(reply.record()));
                id.follow_listener(host);
                Event::new(EventKind::RouteResolved)
            }
            Err(refusal) => {
                log::info!("no route: {}", refusal.1);
                id.state = State::AddressResolved;
                Event::failure(EventKind::RouteError, refusal.0)
            }
        };
        self.events.push_back((number, event));
    }

    /// Takes a path that the program has found for itself.
    pub(crate) fn set_path(&mut self, number: u32, path: PathRecord) -> Result<()> {
        let id = self.ids.get(number)?;
        id.require(State::AddressResolved, "the address must be resolved first")?;
        (id.state, id.path, id.destination_is_local) = (State::RouteResolved, Some(path), false);
        self.events
            .push_back((number, Event::new(EventKind::RouteResolved)));
        Ok(())
    }
}

fn loopback(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    }
}
