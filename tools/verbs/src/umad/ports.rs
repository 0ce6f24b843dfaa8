//! The way between the agents and the adapter: QP0, QP1, and the firmware for a port's own subnet management.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};

use ehca_driver::mmio::completion::CompletionFlags;
use ehca_driver::mmio::hypercall::MadVerdict;
use ehca_driver::{Address, Connection, GlobalRoute, Path, QP1_QKEY, QpOptions, Transport};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::Header;
use super::agents::Datagram;
use super::firmware;
use super::mad::{self, Mad, PERMISSIVE_LID, SIZE};
use crate::adapter::Adapter;
use crate::error::Result;
use crate::rdma_cm::{DatagramQueue, Incoming, Link, Outgoing};

const QP0_SENDS: u32 = 63;
const QP0_RECEIVES: u32 = 511;

pub(super) struct Ports {
    adapter: &'static Adapter,
    /// Each is made when its port gets its first agent for subnet management.
    qp0s: BTreeMap<u8, DatagramQueue>,
    /// By LID and service level. Making one takes a hypercall.
    addresses: HashMap<(u16, u8), Address>,
}

/// A datagram that has arrived, unless it has the wrong size.
pub(super) fn arrival(port: u8, incoming: &Incoming) -> Option<Datagram> {
    let (completion, grh) = (&incoming.completion, &incoming.header);
    let mut peer = Header {
        qp: completion.source_qp.into(),
        qkey: if completion.source_qp == 0 {
            0
        } else {
            QP1_QKEY
        }
        .into(),
        lid: completion.source_lid.into(),
        service_level: completion.service_level,
        pkey_index: completion.pkey_index,
        ..Header::default()
    };
    if completion.flags.contains(CompletionFlags::GRH) {
        let flow = u32::from_be_bytes([grh[0], grh[1], grh[2], grh[3]]);
        (peer.has_grh, peer.hop_limit, peer.traffic_class) = (1, 0xff, (flow >> 20) as u8);
        peer.flow_label.set(flow & 0xf_ffff);
        peer.gid.copy_from_slice(&grh[8..24]);
    }
    let mad = Mad::read_from_bytes(&incoming.bytes).ok()?;
    Some(Datagram { port, peer, mad })
}

impl Ports {
    pub(super) fn new(adapter: &'static Adapter) -> Self {
        Self {
            adapter,
            qp0s: BTreeMap::new(),
            addresses: HashMap::new(),
        }
    }

    pub(super) fn open_qp0(&mut self, port: u8) -> Result<()> {
        if let Entry::Vacant(place) = self.qp0s.entry(port) {
            let driver = &self.adapter.driver;
            let cq = driver.create_cq(QP0_SENDS + QP0_RECEIVES + 2)?;
            let options = QpOptions::default().transport(Transport::Ud);
            let options = options.send_depth(QP0_SENDS).receive_depth(QP0_RECEIVES);
            let qp = driver.create_pd().create_qp(&cq, &cq, &options)?;
            firmware::define_qp0(&qp, port)?;
            qp.start_datagrams(&Connection::default().port(port))?;
            self.adapter.cm.watch(&cq);
            // It lasts as long as the adapter, which is never freed.
            place.insert(DatagramQueue::new(Box::leak(Box::new(qp)), SIZE)?);
        }
        Ok(())
    }

    pub(super) fn declare_manager(&self, port: u8, is_manager: bool) -> Result<()> {
        firmware::declare_manager(&self.adapter.driver, port, is_manager)
    }

    /// What has come to the QP0s.
    pub(super) fn receive(&mut self) -> Result<Vec<Datagram>> {
        let mut arrived = Vec::new();
        for (&port, queue) in &mut self.qp0s {
            arrived.extend(queue.receive()?.iter().filter_map(|it| arrival(port, it)));
        }
        arrived
            .iter_mut()
            .for_each(|datagram| datagram.mad.arrive());
        Ok(arrived)
    }

    /// Gives what comes back at once, which only a datagram for the port itself does.
    pub(super) fn send(&mut self, link: &mut Link, datagram: Datagram) -> Result<Option<Datagram>> {
        let Datagram {
            port,
            peer,
            mut mad,
        } = datagram;
        if mad.is_local() {
            let verdict = firmware::process(&self.adapter.driver, port, &mut mad)?;
            mad.arrive();
            let peer = Header {
                lid: PERMISSIVE_LID.into(),
                ..Header::default()
            };
            return Ok((verdict != MadVerdict::DROPPED).then_some(Datagram { port, peer, mad }));
        }
        let outgoing = Outgoing {
            address: self.address(port, &peer)?,
            qp: peer.qp.get(),
            qkey: peer.qkey.get(),
            pkey_index: peer.pkey_index,
            bytes: mad.as_bytes().into(),
        };
        match self
            .qp0s
            .get_mut(&port)
            .filter(|_| mad::is_subnet_class(mad.class))
        {
            Some(qp0) => qp0.send(outgoing)?,
            None => link.send_on_qp1(port, outgoing)?,
        }
        Ok(None)
    }

    fn address(&mut self, port: u8, peer: &Header) -> Result<Address> {
        let key = (peer.lid.get(), peer.service_level);
        let grh = (peer.has_grh != 0).then_some(GlobalRoute {
            destination: peer.gid,
            source_index: peer.gid_index,
            traffic_class: peer.traffic_class,
            flow_label: peer.flow_label.get(),
            hop_limit: peer.hop_limit,
        });
        if let (None, Some(&address)) = (grh, self.addresses.get(&key)) {
            return Ok(address);
        }
        let path = Path {
            service_level: key.1,
            grh,
            ..Path::to(key.0)
        };
        let address = self.adapter.driver.create_address(port, &path)?;
        self.addresses
            .extend(grh.is_none().then_some((key, address)));
        Ok(address)
    }
}
