//! Addresses and routes on a RoCE port, where a GID is an IP address and there is no administrator to ask.

use std::net::{IpAddr, SocketAddr};

use ehca_driver::Endpoint;

use super::identifier::State;
use super::manager::Manager;
use crate::cm::address::{Address, IbAddress, parse_ip_header};
use crate::cm::connections::Request;
use crate::cm::event::{Event, EventKind};
use crate::cm::host::{Host, Port, Result};
use crate::cm::wire::PathRecord;

/// Whether `destination` reaches the programs that share the RoCE port at `own`. A loopback address does,
/// unless `own` is a loopback address of the same IP version: then each such address is a separate machine.
pub(super) fn is_local_destination(own: IpAddr, destination: IpAddr) -> bool {
    let destination = destination.to_canonical();
    let loopback_is_remote = own.is_loopback() && own.is_ipv4() == destination.is_ipv4();
    destination == own
        || destination.is_unspecified()
        || destination.is_loopback() && !loopback_is_remote
}

impl Manager {
    /// Resolves the address of another machine.
    pub(super) fn resolve_over_ip(
        &mut self,
        host: &impl Host,
        number: u32,
        own: IpAddr,
        target: SocketAddr,
    ) -> Result<()> {
        let (id, address) = (self.ids.get(number)?, target.ip().to_canonical());
        let is_reached = address.is_ipv4() == own.is_ipv4()
            && !address.is_multicast()
            && host.has_route(own, target);
        if !is_reached {
            log::info!("a RoCE port at {own} has no way to {address}");
            let event = Event::failure(EventKind::AddressError, libc::ENETUNREACH);
            self.events.push_back((number, event));
            return Ok(());
        }
        let source = match (own, target) {
            (IpAddr::V4(own), SocketAddr::V6(_)) => own.to_ipv6_mapped().into(),
            _ => own,
        };
        id.set_source((source, 0).into());
        self.on_address_resolved(number, Some(Endpoint::at(address, 0).gids[0]));
        Ok(())
    }

    pub(super) fn route_over_ip(&mut self, number: u32, port: &Port, mtu: u8) -> Result<()> {
        let id = self.ids.get(number)?;
        let gids = [port.gid, id.destination_gid];
        let path = PathRecord::over_ip(gids, id.pkey, mtu, id.type_of_service);
        (id.state, id.path) = (State::RouteResolved, Some(path));
        (self.events).push_back((number, Event::new(EventKind::RouteResolved)));
        Ok(())
    }

    /// Every program that shares a RoCE port gets each request. If another program listens for it, we
    /// must not reject it.
    pub(super) fn is_for_another_program(
        &self,
        host: &mut impl Host,
        port: &Port,
        request: &Request,
    ) -> bool {
        let service_id = request.service_id;
        let ip = parse_ip_header(&request.parameters.private_data, service_id as u16);
        let ib = Address::Ib(IbAddress {
            gid: port.gid,
            pkey: 0,
            service_id,
            service_mask: u64::MAX,
        });
        let mut wanted = ip
            .map(|[_, ours]| Address::Ip(ours))
            .into_iter()
            .chain([ib]);
        let mut own = (self.listeners).range((service_id, 0)..=(service_id, u32::MAX));
        let space = (service_id >> 16) as u16;
        port.ethernet_mtu.is_some()
            && own.next().is_none()
            && wanted.any(|address| host.find_listener(address.service(space)).is_some())
    }
}
