//! What the built-in administrator is told of the subnet.

use zerocopy::IntoBytes;

use super::Switch;
use crate::admin::{PortInfo, Record};
use crate::agent::attributes::{NodeInfo, encode_pkeys};
use crate::agent::port_info::DEFAULT_PREFIX;
use crate::agent::smp::{Data, data};
use crate::fabric::topology::{self, Place, Socket, port_count};
use crate::hca::Hca;
use crate::offer::MAX_ADAPTERS;

impl Switch {
    /// The ports between which there are paths.
    pub(super) fn active_ports(&self) -> Vec<PortInfo> {
        let of_switch = |unit| PortInfo {
            lid: self.lid_of_unit(unit),
            gid: (u128::from(DEFAULT_PREFIX) << 64 | u128::from(topology::guid(unit)))
                .to_be_bytes(),
            pkeys: self.topology.unit(unit).pkeys,
        };
        let switches = self
            .topology
            .units()
            .filter(|_| self.has_agents)
            .map(of_switch);
        (self
            .adapters
            .iter()
            .flat_map(Hca::active_ports)
            .chain(switches))
        .collect()
    }

    /// Every record of a kind. Each starts with a LID.
    pub(super) fn records(&self, kind: Record) -> Vec<Vec<u8>> {
        let sockets = (self.topology.units()).flat_map(|unit| {
            (0..=port_count(unit)).map(move |port| Place::Switch(Socket { unit, port }))
        });
        let ports = (0..MAX_ADAPTERS)
            .filter_map(|slot| self.occupant(slot))
            .flat_map(|hca| {
                let adapter = hca.monitor.index as u8;
                (1..=2)
                    .filter(|&port| hca.has_link(port))
                    .map(move |port| Place::Adapter { adapter, port })
            });
        let bodies = |place| match place {
            Place::Switch(socket) => self.records_of_socket(kind, socket),
            Place::Adapter { adapter, port } => Vec::from_iter(
                self.adapters
                    .get(adapter.into())
                    .and_then(|hca| record_of_port(kind, hca, port)),
            ),
        };
        let records = |place| {
            let (lid, link) = (self.name_of(place).0, self.link_record(kind, place));
            (bodies(place).into_iter().chain(link))
                .map(move |body| [&lid.to_be_bytes(), &*body].concat())
        };
        sockets.chain(ports).flat_map(records).collect()
    }

    /// The LID that goes with a port, and its number.
    fn name_of(&self, place: Place) -> (u16, u8) {
        match place {
            Place::Switch(Socket { unit, port }) => (self.lid_of_unit(unit), port),
            Place::Adapter { adapter, port } => {
                let lids = self.adapters.get(adapter.into()).map_or([0; 2], Hca::lids);
                (lids[usize::from(port - 1)], port)
            }
        }
    }

    fn link_record(&self, kind: Record, from: Place) -> Option<Vec<u8>> {
        let (lid, port) = self.name_of((kind == Record::Link).then(|| self.far_end_of(from))??);
        Some([[self.name_of(from).1, port], lid.to_be_bytes()].concat())
    }

    fn records_of_socket(&self, kind: Record, socket: Socket) -> Vec<Vec<u8>> {
        let Socket { unit, port } = socket;
        let after_gap = |attribute: &[u8]| [&[0; 2], attribute].concat();
        match kind {
            Record::Port => vec![[&[port, 0], self.port_info(socket).as_bytes()].concat()],
            Record::Link => Vec::new(),
            _ if port != 0 => Vec::new(),
            Record::Node => {
                vec![node_record(
                    &self.node_info(socket),
                    data(topology::description(unit).as_str()),
                )]
            }
            Record::Switch => vec![after_gap(self.switch_info(unit).as_bytes())],
            Record::Manager => {
                Vec::from_iter(self.manager_info(unit).map(|it| after_gap(it.as_bytes())))
            }
            Record::PkeyTable => vec![pkey_record(0, self.topology.unit(unit).pkeys)],
            Record::LinearTable => (0..=self.linear_top(unit) / 64)
                .map(|block| {
                    [
                        &block.to_be_bytes()[..],
                        &[0; 4],
                        &self.linear_block(unit, block),
                    ]
                    .concat()
                })
                .collect(),
        }
    }
}

fn record_of_port(kind: Record, hca: &Hca, port: u8) -> Option<Vec<u8>> {
    match kind {
        Record::Node => Some(node_record(&hca.node_info(port), hca.description())),
        Record::Port => Some([&[port, 0], hca.port_info(port).as_bytes()].concat()),
        Record::PkeyTable => Some(pkey_record(port, hca.pkeys(port))),
        Record::Switch | Record::LinearTable | Record::Manager | Record::Link => None,
    }
}

fn node_record(info: &NodeInfo, description: Data) -> Vec<u8> {
    [&[0; 2], &info.encode()[..NodeInfo::SIZE], &description].concat()
}

fn pkey_record(port: u8, pkeys: [u16; ehca_qp::PKEYS]) -> Vec<u8> {
    [&[0, 0, port, 0, 0, 0][..], &encode_pkeys(pkeys)].concat()
}
