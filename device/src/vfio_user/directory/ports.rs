//! Who holds which port. The rules for sharing one are those of Linux's `cma_check_port`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::request::{Binding, Location, Service};

/// Linux's default `ip_local_port_range`.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// A client, and its number for the binding.
pub(super) type Holder = (u64, u32);

#[derive(Default)]
pub(super) struct Ports {
    /// By port space, port and holder.
    bindings: BTreeMap<(u16, u16, Holder), Binding>,
    last_ephemeral: u16,
}

impl Binding {
    fn excludes(&self, other: &Self) -> bool {
        let (own, their) = (self.service, other.service);
        let same_family = own.family == their.family;
        let overlap = match (own.address, their.address) {
            (Some(own), Some(their)) => same_family && own == their,
            _ => same_family || !(self.family_only && other.family_only),
        };
        overlap && !(self.shared && other.shared)
    }

    /// Whether a request for `wanted` belongs to this binding.
    pub fn serves(&self, wanted: &Service) -> bool {
        match self.service.address {
            Some(_) => self.service == *wanted,
            None => self.service.family == wanted.family || !self.family_only,
        }
    }
}

impl Ports {
    fn on(&self, space: u16, port: u16) -> impl Iterator<Item = (Holder, &Binding)> {
        let holders = (space, port, (0, 0))..=(space, port, (u64::MAX, u32::MAX));
        (self.bindings.range(holders)).map(|(&(.., holder), binding)| (holder, binding))
    }

    /// Gives the service that was taken, or `None` if the port is in use.
    pub(super) fn bind(&mut self, holder: Holder, mut binding: Binding) -> Option<Service> {
        let Service { space, port, .. } = binding.service;
        if port == 0 {
            // In turn, so that a late datagram rarely finds a new owner.
            let later = (self.last_ephemeral + 1).max(*EPHEMERAL.start())..=*EPHEMERAL.end();
            let is_free = |&port: &u16| self.on(space, port).next().is_none();
            self.last_ephemeral = later.chain(EPHEMERAL).find(is_free)?;
            binding.service.port = self.last_ephemeral;
        } else if (self.on(space, port))
            .any(|(other, held)| other != holder && held.excludes(&binding))
        {
            return None;
        }
        self.bindings
            .insert((space, binding.service.port, holder), binding);
        Some(binding.service)
    }

    pub(super) fn release(&mut self, holder: Holder, service: Service) {
        self.bindings.remove(&(service.space, service.port, holder));
    }

    pub(super) fn find(&self, wanted: &Service) -> Option<Location> {
        let bindings = self
            .on(wanted.space, wanted.port)
            .map(|(_, binding)| binding);
        (bindings.filter(|binding| binding.serves(wanted))).find_map(|binding| binding.listener)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V4: u16 = 2;
    const V6: u16 = 10;
    const HERE: Location = Location {
        gid: [1; 16],
        lid: 2,
    };

    fn binding(family: u16, address: Option<u8>, port: u16) -> Binding {
        let address = address.map(|byte| [byte; 16]);
        Binding {
            service: Service {
                space: 0x106,
                port,
                family,
                address,
            },
            family_only: family == V4,
            shared: false,
            listener: Some(HERE),
        }
    }

    #[test]
    fn a_port_is_shared_only_as_linux_shares_it() {
        let (any4, any6) = (binding(V4, None, 7), binding(V6, None, 7));
        let (first, second) = (binding(V4, Some(1), 7), binding(V4, Some(2), 7));
        let only6 = Binding {
            family_only: true,
            ..any6
        };
        let shared = Binding {
            shared: true,
            ..any4
        };
        let mut datagrams = any4;
        datagrams.service.space = 0x111;
        for (held, asked, allowed) in [
            (any4, any4, false),
            (any4, first, false),
            (first, first, false),
            (first, second, true),
            (any6, any4, false),
            (only6, any4, true),
            (shared, shared, true),
            (shared, any4, false),
            (any4, datagrams, true),
        ] {
            let mut ports = Ports::default();
            ports.bind((1, 0), held).unwrap();
            assert_eq!(
                ports.bind((2, 0), asked).is_some(),
                allowed,
                "{held:?} {asked:?}"
            );
            ports.release((1, 0), held.service);
            assert!(ports.bind((2, 0), asked).is_some());
        }
    }

    #[test]
    fn a_listener_is_found_by_the_addresses_that_it_is_bound_to() {
        let mut ports = Ports::default();
        for held in [
            binding(V4, Some(1), 7),
            binding(V4, None, 8),
            binding(V6, None, 9),
        ] {
            ports.bind((1, 0), held).unwrap();
        }
        let finds =
            |family, address, port| ports.find(&binding(family, Some(address), port).service);
        assert_eq!([finds(V4, 1, 7), finds(V4, 2, 7)], [Some(HERE), None]);
        assert_eq!([finds(V4, 2, 8), finds(V6, 2, 8)], [Some(HERE), None]);
        assert_eq!([finds(V4, 2, 9), finds(V6, 2, 9)], [Some(HERE); 2]);
    }

    #[test]
    fn ephemeral_ports_run_out() {
        let mut ports = Ports::default();
        let taken = (0..).map_while(|id| ports.bind((1, id), binding(V4, None, 0)));
        assert!(taken.map(|service| service.port).eq(EPHEMERAL));
    }
}
