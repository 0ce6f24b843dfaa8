//! The subnet management agent and the performance agent in the adapter's firmware.

use ehca_mmio::bar0::DEVICE_ID;
use ehca_mmio::event::{CLIENT_REREGISTER, Notification};
use ehca_mmio::extension::Features;
use ehca_mmio::query::{PortCapabilities, PortState};
use zerocopy::transmute;

use super::adapter::Hca;
use super::ports::{News, Ports};
use crate::agent::attributes::{self as attribute, NodeInfo, NodeType};
use crate::agent::counters::{self, Counts};
use crate::agent::port_info::{LinkCommand, PortInfo, capability};
use crate::agent::smp::{Data, PERFORMANCE, Refusal, Smp, data};

/// Generation 2, revision 0x21, which IBM's driver calls level 0x23.
pub(super) const HARDWARE_VERSION: u32 = 0x0200_0021;
const DESCRIPTION: &str = "Emulated eHCA";

impl Hca {
    /// Leaves its ports to a manager outside the emulator, before it has a driver.
    pub(crate) fn await_manager(&mut self) {
        for agent in &mut self.ports.agents {
            agent.settings = Some(PortInfo::default());
        }
        self.address_ports();
    }

    pub(crate) fn has_external_manager(&self) -> bool {
        self.ports.agents[0].settings.is_some()
    }

    /// Whether a subnet manager runs on one of its ports.
    pub(crate) fn hosts_manager(&self) -> bool {
        let is_manager = |port| self.has_link(port) && self.is_manager(port);
        is_manager(1) || is_manager(2)
    }

    fn is_manager(&self, port: u8) -> bool {
        (self.ports.links[usize::from(port - 1)].capabilities).contains(PortCapabilities::SM)
    }

    /// Tells it whether a subnet manager runs on any adapter.
    pub(crate) fn expect_manager(&mut self, is_running: bool) {
        self.ports.expects_manager = is_running;
    }

    /// Whether the port has a live link to a switch, whatever its logical state.
    pub(crate) fn has_link(&self, port: u8) -> bool {
        !self.is_ethernet() && Ports::index(port).is_some_and(|index| !self.ports.links[index].down)
    }

    /// Has each link that is up go down and come up again, so that a manager looks at it.
    pub(crate) fn retrain_links(&mut self) {
        for port in 1..=2 {
            if self.has_link(port) {
                self.set_link(port, false);
                self.set_link(port, true);
            }
        }
    }

    /// The LIDs that its ports have now, or 0.
    pub(crate) fn lids(&self) -> [u16; 2] {
        (self.ports.agents[0]
            .settings
            .zip(self.ports.agents[1].settings))
        .map_or(self.identity.lids, |(first, second)| {
            [first.lid.get(), second.lid.get()]
        })
    }

    /// Whether a performance request to QP 1 goes to the firmware. IBM's driver takes those, and redirects them.
    pub(crate) fn intercepts_qp1(&self, port: u8) -> bool {
        self.setup.features.contains(Features::SUBNET_MANAGEMENT)
            || self.ports.links[usize::from(port - 1)].qp1.is_none()
    }

    /// The LIDs of the groups to which a queue pair on the port is attached.
    pub(crate) fn multicast_lids(&self, port: u8) -> impl Iterator<Item = u16> {
        let is_on_port = move |&number: &u32| self.qps[number].transport.port() == port;
        (self.ports.groups.iter())
            .filter(move |(_, members)| members.iter().any(is_on_port))
            .map(|(&(_, lid), _)| lid)
    }

    pub(crate) fn counts(&self, port: u8) -> &Counts {
        &self.ports.agents[usize::from(port - 1)].totals
    }

    #[inline]
    pub(crate) fn counts_mut(&mut self, port: u8) -> &mut Counts {
        &mut self.ports.agents[usize::from(port - 1)].totals
    }

    /// What has happened to its ports since the last call.
    #[inline]
    pub(crate) fn take_news(&mut self) -> Option<News> {
        self.ports.news.take()
    }

    pub(crate) fn node_info(&self, port: u8) -> NodeInfo {
        NodeInfo {
            kind: NodeType::Adapter,
            ports: 2,
            node_guid: self.identity.node_guid,
            port_guid: self.identity.port_guids[usize::from(port - 1)],
            device: DEVICE_ID,
            revision: HARDWARE_VERSION,
            local_port: port,
        }
    }

    pub(crate) fn description(&self) -> Data {
        data(DESCRIPTION)
    }

    pub(crate) fn pkeys(&self, port: u8) -> [u16; ehca_qp::PKEYS] {
        self.ports.addresses[usize::from(port - 1)].pkeys
    }

    pub(crate) fn port_info(&self, port: u8) -> PortInfo {
        let index = usize::from(port - 1);
        let link = &self.ports.links[index];
        let mut info = self.ports.agents[index].settings.unwrap_or_else(|| {
            let mut info = PortInfo::default();
            info.lid.set(self.identity.lids[index]);
            info.manager_lid.set(self.identity.manager_lid);
            info.set_state(link.state());
            info
        });
        if link.down {
            info.show_down();
        }
        info.local_port = port;
        info.capabilities.set(
            link.capabilities.bits()
                | capability::TRAPS
                | capability::SYSTEM_IMAGE_GUID
                | capability::CAPABILITY_NOTICE
                | capability::CLIENT_REREGISTRATION,
        );
        info.pkey_violations.set(link.pkey_violations as u16);
        info.qkey_violations.set(link.qkey_violations as u16);
        info
    }

    /// Gives a datagram that has reached `port` to the agents.
    pub(crate) fn consult_agents(&mut self, port: u8, datagram: &mut Smp) -> Verdict {
        let settings = &mut self.ports.agents[usize::from(port - 1)].settings;
        let is_external = settings.is_some();
        if !datagram.is_request() {
            return Verdict::ForDriver;
        } else if datagram.class == PERFORMANCE {
            counters::answer(datagram, (1..=2, port), |port, cleared| {
                let agent = &mut self.ports.agents[usize::from(port - 1)];
                agent.totals.read(&mut agent.zeros, cleared)
            });
        } else if !datagram.is_subnet_management() {
            return Verdict::ForDriver;
        } else if settings.as_mut().is_some_and(|it| !it.admits(datagram)) {
            return Verdict::Dropped;
        } else if datagram.attribute == attribute::MANAGER_INFO
            && is_external
            && self.is_manager(port)
        {
            return Verdict::ForDriver;
        } else {
            let outcome = (datagram.check_versions()).and_then(|()| self.serve(port, datagram));
            datagram.answer(outcome);
        }
        Verdict::Answered
    }

    fn serve(&mut self, port: u8, request: &Smp) -> Result<Data, Refusal> {
        let modifier = request.modifier.get();
        match (request.attribute.get(), request.is_set()) {
            (_, true) if !self.has_external_manager() => Err(Refusal::Unsupported),
            (attribute::NODE_DESCRIPTION, false) => Ok(self.description()),
            (attribute::NODE_INFO, false) => Ok(self.node_info(port).encode()),
            (attribute::GUID_INFO, false) => {
                attribute::require_first_block(modifier)?;
                Ok(data(&self.node_info(port).port_guid.to_be_bytes()))
            }
            (attribute::PKEY_TABLE, is_set) => {
                // The high half names a port only in a switch.
                attribute::require_first_block(modifier & 0xffff)?;
                if is_set {
                    self.set_pkeys(port, attribute::decode_pkeys(request.data));
                }
                Ok(attribute::encode_pkeys(self.pkeys(port)))
            }
            (attribute::PORT_INFO, is_set) => {
                let chosen = match modifier as u8 {
                    0 => port,
                    chosen @ (1 | 2) => chosen,
                    _ => return Err(Refusal::BadValue),
                };
                if is_set {
                    self.set_port_info(chosen, &transmute!(request.data))?;
                }
                let mut info = self.port_info(chosen).shown_to(request);
                info.local_port = port;
                Ok(transmute!(info))
            }
            _ => Err(Refusal::Unsupported),
        }
    }

    fn set_port_info(&mut self, port: u8, asked: &PortInfo) -> Result<(), Refusal> {
        let index = usize::from(port - 1);
        let old = self.ports.agents[index]
            .settings
            .ok_or(Refusal::Unsupported)?;
        let mut new = old;
        new.set_address(asked)?;
        let command = new.set_link(asked, self.has_link(port))?;
        self.ports.agents[index].settings = Some(new);

        // A driver must know its address by the time that its port is active.
        let address = |it: &PortInfo| (it.lid, it.prefix, it.manager_lid, it.manager_level());
        let has_driver = self.ports.links[index].qp1.is_some();
        if address(&old) != address(&new) {
            self.name_ports();
            self.ports.news.get_or_insert_default();
            if has_driver {
                self.notify_port(Notification::PORT_CONFIGURATION, port, 0);
            }
        }
        self.change_link(port, |link| {
            link.down |= command != LinkCommand::Stay;
            link.pkey_violations *= u32::from(asked.pkey_violations != 0);
            link.qkey_violations *= u32::from(asked.qkey_violations != 0);
        });
        if command == LinkCommand::Retrain {
            self.set_link(port, true);
        }
        if asked.asks_to_reregister() && has_driver && old.state() == PortState::ACTIVE {
            self.notify_port(Notification::UTILITY_EVENT, port, CLIENT_REREGISTER);
        }
        Ok(())
    }
}

/// What the agents have made of a datagram.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// It has become its own reply.
    Answered,
    ForDriver,
    /// It has the wrong M_Key.
    Dropped,
}
