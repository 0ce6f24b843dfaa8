//! The RoCE extension: an adapter with one Ethernet port, no LID, and random numbers and keys.

use ehca_mmio::control::Mtu;
use ehca_mmio::extension::Features;

use super::adapter::Hca;
use super::ports::{Ports, RoceOffer};
use super::random_numbers::{RandomNumbers, Space};

/// A queue pair's register page is at the low 16 bits of its number.
pub(super) fn page_of(number: u32) -> u64 {
    u64::from(number as u16)
}

impl Hca {
    /// Gives it the extension to offer, or takes that away, before it has a driver.
    pub(crate) fn offer_roce(&mut self, offer: Option<RoceOffer>) {
        if !self.is_ethernet() {
            self.ports.roce = offer;
        }
    }

    /// What `features` reads.
    pub(super) fn offered_features(&self) -> Features {
        match self.ports.roce {
            Some(_) => self.offer.features | Features::ROCE,
            None => self.offer.features,
        }
    }

    /// Whether its driver has accepted the extension.
    #[inline]
    pub(crate) fn is_ethernet(&self) -> bool {
        self.setup.features.contains(Features::ROCE)
    }

    pub(super) fn port_count(&self) -> usize {
        if self.is_ethernet() { 1 } else { 2 }
    }

    pub(super) fn path_mtu(&self) -> Mtu {
        let roce = self.ports.roce.filter(|_| self.is_ethernet());
        roce.map_or(Mtu::BYTES_4096, |roce| roce.mtu)
    }

    /// The top byte of its driver's communication IDs, by which the port's shared QP1 finds it.
    pub(crate) fn communication_tag(&self) -> u8 {
        (self.identity.node_guid >> 8) as u8
    }

    /// The number of the queue pair that a register page would belong to.
    #[inline]
    pub(super) fn number_of_page(&self, page: u32) -> Option<u32> {
        if !self.is_ethernet() {
            return Some(page);
        }
        let numbering = self.ports.roce.as_ref()?.numbering;
        Some(numbering.number(self.monitor.index, page.try_into().ok()?))
    }

    /// Gives the ports their addresses, and the states in which a manager has left them.
    pub(super) fn address_ports(&mut self) {
        self.name_ports();
        for (link, agent) in self.ports.links.iter_mut().zip(&self.ports.agents) {
            link.unready = agent.unready();
        }
    }

    /// Gives the ports the addresses that go with the identity, the manager's settings and the link layer.
    pub(super) fn name_ports(&mut self) {
        let mut names = (Ports::new(&self.identity).addresses).map(|port| (port.lid, port.gid));
        for ((lid, gid), agent) in names.iter_mut().zip(&self.ports.agents) {
            if let Some(settings) = &agent.settings {
                *lid = settings.lid.get();
                gid[..8].copy_from_slice(&settings.prefix.to_bytes());
            }
        }
        if let Some(roce) = self.ports.roce.filter(|_| self.is_ethernet()) {
            names[0] = (0, roce.gid);
        }
        for (port, name) in self.ports.addresses.iter_mut().zip(names) {
            (port.lid, port.gid) = name;
        }
    }

    /// Follows the link layer that the driver has just chosen, while it has no resources.
    pub(super) fn follow_link_layer(&mut self) {
        self.address_ports();
        self.ports.news.get_or_insert_default();
        let is_ethernet = self.is_ethernet();
        let Some(roce) = &mut self.ports.roce else {
            return;
        };
        let queue_pairs = Space::QueuePairs(roce.numbering, self.monitor.index);
        let mut random = |space| is_ethernet.then(|| RandomNumbers::new(space, roce.draws.fork()));
        self.qps.set_random(random(queue_pairs));
        self.keys.regions.set_random(random(Space::Regions));
        self.keys.windows.set_random(random(Space::Windows));
    }
}
