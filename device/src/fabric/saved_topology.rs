//! Saving and restoring the switches.

use zerocopy::{FromBytes, IntoBytes};

use super::topology::{LEAVES, Place, SPINE, Socket, SwitchPort, Topology, Unit, port_count};
use crate::agent::attributes::SwitchInfo;
use crate::agent::counters::Counts;
use crate::agent::port_info::{LAST_UNICAST_LID, PortInfo};
use crate::saved::{Inconsistency, check, management as format};

const BAD_SWITCH: Inconsistency = "a switch is malformed";

impl Place {
    pub(super) fn save(self) -> format::Place {
        match self {
            Self::Adapter { adapter, port } => format::Place::Adapter(adapter, port),
            Self::Switch(Socket { unit, port }) => format::Place::Switch(unit, port),
        }
    }

    pub(super) fn restore(saved: format::Place) -> Result<Self, Inconsistency> {
        match saved {
            format::Place::Adapter(adapter, port @ (1 | 2)) => Ok(Self::Adapter { adapter, port }),
            format::Place::Switch(unit @ ..=SPINE, port) if port <= port_count(unit) => {
                Ok(Self::Switch(Socket { unit, port }))
            }
            _ => Err("a packet comes from a port that does not exist"),
        }
    }
}

impl Unit {
    fn save(&self) -> format::Unit {
        let Self {
            info,
            has_unseen_change,
            pkeys,
            linear,
            multicast,
            ports,
        } = self;
        let save_port = |(&number, port): (_, &SwitchPort)| {
            let SwitchPort {
                settings,
                // It follows from the adapters.
                is_up: _,
                totals,
                zeros,
            } = port;
            let (settings, totals, zeros) = (Some(settings.save()), totals.save(), zeros.save());
            (
                number,
                format::Agent {
                    settings,
                    totals,
                    zeros,
                },
            )
        };
        format::Unit {
            info: info.as_bytes().to_vec().into(),
            has_unseen_change: *has_unseen_change,
            pkeys: *pkeys,
            linear: linear.clone().into(),
            multicast: (multicast
                .iter()
                .map(|(&(mlid, position), &mask)| (mlid, position, mask)))
            .collect(),
            ports: ports.iter().map(save_port).collect(),
        }
    }

    fn restore(saved: &format::Unit) -> Result<Self, Inconsistency> {
        let info = SwitchInfo::read_from_bytes(&saved.info).or(Err(BAD_SWITCH))?;
        let most = usize::from(LAST_UNICAST_LID) + 1;
        check(
            info.linear_top <= LAST_UNICAST_LID && saved.linear.len() <= most,
            BAD_SWITCH,
        )?;
        let restore_port = |(number, port): &(u8, format::Agent)| {
            let port = SwitchPort {
                settings: PortInfo::restore(port.settings.as_ref().ok_or(BAD_SWITCH)?)?,
                is_up: false,
                totals: Counts::restore(&port.totals),
                zeros: Counts::restore(&port.zeros),
            };
            Ok((*number, port))
        };
        Ok(Self {
            info,
            has_unseen_change: saved.has_unseen_change,
            pkeys: saved.pkeys,
            linear: saved.linear.to_vec(),
            multicast: (saved
                .multicast
                .iter()
                .map(|&(mlid, position, mask)| ((mlid, position), mask)))
            .collect(),
            ports: saved
                .ports
                .iter()
                .map(restore_port)
                .collect::<Result<_, _>>()?,
        })
    }
}

impl Topology {
    pub(super) fn save(&self) -> format::Topology {
        let Self {
            is_external,
            last_leaf,
            units,
            uplinks,
        } = self;
        format::Topology {
            is_external: *is_external,
            units: units.iter().map(Unit::save).collect(),
            last_leaf: *last_leaf,
            uplinks: uplinks.iter().map(Counts::save).collect(),
        }
    }

    pub(super) fn restore(saved: &format::Topology) -> Result<Self, Inconsistency> {
        check(usize::from(saved.last_leaf) < LEAVES, BAD_SWITCH)?;
        let mut topology = Self {
            is_external: saved.is_external,
            last_leaf: saved.last_leaf,
            ..Self::default()
        };
        for (unit, saved) in topology.units.iter_mut().zip(&*saved.units) {
            *unit = Unit::restore(saved)?;
        }
        for (uplink, saved) in topology.uplinks.iter_mut().zip(&*saved.uplinks) {
            *uplink = Counts::restore(saved);
        }
        Ok(topology)
    }
}
