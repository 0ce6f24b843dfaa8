//! An identifier's own address and options, and listening.

use std::net::{Ipv4Addr, SocketAddr};

use ehca_driver::Transport;
use ehca_driver::device::vfio_user::directory::{Binding, Location};

use super::identifier::State;
use super::manager::Manager;
use crate::cm::address::{Address, IbAddress};
use crate::cm::host::{Host, Port, Refusal, Result, require};
use crate::cm::neighbours;

/// Linux's default `net.rdma_ucm.max_backlog`.
const MAX_BACKLOG: u32 = 1024;
const PORTS: [u8; 2] = [1, 2];
const NOT_LOCAL: Refusal = Refusal(
    libc::EADDRNOTAVAIL,
    "the address is not one of this machine's",
);

/// What `rdma_set_option` sets on an id.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Setting {
    TypeOfService(u8),
    ReuseAddress(bool),
    FamilyOnly(bool),
    AckTimeout(u8),
}

impl Manager {
    pub(crate) fn set(&mut self, number: u32, setting: Setting) -> Result<()> {
        let id = self.ids.get(number)?;
        match setting {
            Setting::TypeOfService(class) => id.type_of_service = class,
            Setting::ReuseAddress(on) => {
                let allowed =
                    id.state == State::Idle || on && !matches!(id.state, State::Listening { .. });
                require(
                    allowed,
                    "it is too late to change whether the address is reused",
                )?;
                id.reuse_address = on;
            }
            Setting::FamilyOnly(on) => {
                require(
                    matches!(id.state, State::Idle | State::Bound),
                    "it is too late to choose the families",
                )?;
                id.family_only = Some(on);
            }
            Setting::AckTimeout(exponent) => {
                require(
                    id.transport == Transport::Rc,
                    "only a reliable connection has an ACK timeout",
                )?;
                id.ack_timeout = Some(exponent);
            }
        }
        Ok(())
    }

    pub(super) fn is_local(&self, host: &impl Host, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        let is_own = || Some(ip) == self.neighbours.own_address || host.is_local(address);
        ip.is_unspecified() || ip.is_loopback() || !ip.is_multicast() && is_own()
    }

    /// The port that has an address, and its P_Key. An unspecified address gives `None`.
    fn port_with(&self, host: &mut impl Host, address: Address) -> Result<Option<(Port, u16)>> {
        match address {
            _ if address.host().is_unspecified() => Ok(None),
            Address::Ip(address) if !self.is_local(host, address) => Err(NOT_LOCAL),
            Address::Ib(IbAddress { gid, pkey, .. }) if !address.is_wildcard() => {
                let mut ports = PORTS
                    .into_iter()
                    .filter_map(|number| host.port(number).ok());
                let port = ports.find(|port| port.gid == gid).ok_or(NOT_LOCAL)?;
                Ok(Some((
                    port,
                    port.pkeys[usize::from(port.pkey_index(pkey).unwrap_or(0))],
                )))
            }
            _ => {
                let port = host.port(neighbours::PORT)?;
                let is_own = |own| address.is_wildcard() || own == address.host().to_canonical();
                match port.address().is_none_or(is_own) {
                    true => Ok(Some((port, port.pkeys[0]))),
                    false => Err(Refusal(
                        libc::ENODEV,
                        "the address is not the one that --roce gave",
                    )),
                }
            }
        }
    }

    pub(crate) fn bind(
        &mut self,
        host: &mut impl Host,
        number: u32,
        mut address: Address,
    ) -> Result<()> {
        self.ids
            .get(number)?
            .require(State::Idle, "the id is bound already")?;
        let port = self.port_with(host, address)?;
        let id = self.ids.get(number)?;
        let space = address.space_for(id.space);
        let space = space.ok_or(Refusal(
            libc::EPROTONOSUPPORT,
            "the service ID is outside the port space",
        ))?;
        if (1..1024).contains(&address.port()) && !host.may_bind_low_ports() {
            return Err(Refusal(
                libc::EACCES,
                "only root may bind a port below 1024",
            ));
        }
        address.set_service(space, address.port());
        let mut binding = Binding {
            service: address.service(space),
            family_only: id
                .family_only
                .unwrap_or(address.family() == libc::AF_INET as u16),
            shared: id.reuse_address,
            listener: None,
        };
        binding.service.port = host.bind(number, binding)?;
        address.set_service(space, binding.service.port);
        (id.state, id.source, id.binding) = (State::Bound, Some(address), Some(binding));
        if let Some((port, pkey)) = port {
            (id.port, id.pkey) = (Some(port), pkey);
        }
        Ok(())
    }

    pub(crate) fn listen(&mut self, host: &mut impl Host, number: u32, backlog: u32) -> Result<()> {
        if self.ids.get(number)?.state == State::Idle {
            self.bind(host, number, Address::Ip((Ipv4Addr::UNSPECIFIED, 0).into()))?;
        }
        let id = self.ids.get(number)?;
        let (State::Bound, Some(held)) = (id.state, id.binding) else {
            return Err(Refusal(libc::EINVAL, "the id is in use already"));
        };
        let Port { gid, lid, .. } = id.port.map_or_else(|| host.port(neighbours::PORT), Ok)?;
        let binding = Binding {
            family_only: id.family_only.unwrap_or(held.family_only),
            // A port has one listener.
            shared: false,
            listener: Some(Location { gid, lid }),
            ..held
        };
        host.bind(number, binding)?;
        let room = if (1..MAX_BACKLOG).contains(&backlog) {
            backlog
        } else {
            MAX_BACKLOG
        };
        (id.state, id.binding) = (State::Listening { room }, Some(binding));
        log::info!("RDMA CM listens on port {}", binding.service.port);
        self.listeners.insert((id.source_service_id(), number));
        self.neighbours.set_listening(host, &mut self.queries, true)
    }

    /// The program has taken one of a listener's requests, which makes room for another.
    pub(crate) fn request_taken(&mut self, listener: u32) {
        if let Ok(State::Listening { room }) = self.ids.get(listener).map(|id| &mut id.state) {
            *room += 1;
        }
    }
}
