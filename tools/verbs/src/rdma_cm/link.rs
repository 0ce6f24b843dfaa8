//! The connection manager's surroundings: the adapter's QP1s, the server's directory, and the machine.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use ehca_driver::device::vfio_user::directory::{Binding, Farewell, Location, Request, Service};
use ehca_driver::{Connection, Gid, Path, QP1_QKEY, QpOptions, Transport};
use zerocopy::{FromBytes, IntoBytes};

use super::datagrams::{DatagramQueue, Incoming, Outgoing};
use crate::adapter::Adapter;
use crate::cm::{self, Group, Host, IpoibDestination, Mad, Manager, Port, Refusal, Route};
use crate::ethernet;

const LOST: Refusal = Refusal(libc::EIO, "the subnet has gone");
const IPOIB_PORT: u8 = 1;
const IPOIB_MTU: usize = 4096;
const IPOIB_DEPTH: u32 = 31;
const ROCE_PORT: u16 = 4791;
const MULTICAST_QP: u32 = 0xff_ffff;

pub(crate) struct Link {
    adapter: &'static Adapter,
    /// Each port's QP1, with the result of the port's latest query.
    qp1s: Vec<(DatagramQueue, Port)>,
    /// The IPoIB queue pair and its Q_Key.
    ipoib: Option<(DatagramQueue, u32)>,
    /// The GID of an Ethernet port.
    address: Option<Gid>,
    origin: Instant,
    random: fastrand::Rng,
}

impl Link {
    pub(super) fn new(adapter: &'static Adapter) -> ehca_driver::Result<Self> {
        let driver = &adapter.driver;
        let open = |port| {
            Ok((
                DatagramQueue::new(driver.qp1(port)?, size_of::<Mad>())?,
                Port::default(),
            ))
        };
        // A forked child would repeat the numbers of a generator that its parent had seeded.
        let clock = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
        let seed = u64::from(std::process::id()) << 32 | clock.tv_nsec as u64;
        Ok(Self {
            adapter,
            address: (ethernet::is_ethernet().then(|| driver.gid(1, 1))).transpose()?,
            qp1s: (1..=driver.ports())
                .map(open)
                .collect::<ehca_driver::Result<_>>()?,
            ipoib: None,
            origin: Instant::now(),
            random: fastrand::Rng::with_seed(seed),
        })
    }

    /// Gives the manager what has arrived, unless `divert` takes it.
    pub(super) fn feed(
        &mut self,
        manager: &mut Manager,
        mut divert: impl FnMut(u8, &Incoming) -> bool,
    ) -> ehca_driver::Result<()> {
        for port in 1..=self.qp1s.len() {
            let mut arrived = self.qp1s[port - 1].0.receive()?;
            arrived.retain(|incoming| !divert(port as u8, incoming));
            for Incoming {
                completion,
                header,
                bytes,
            } in arrived
            {
                let from = Route {
                    port: port as u8,
                    lid: completion.source_lid,
                    gid: (self.address).map(|own| ethernet::reply_route(&header, own).destination),
                    qp: completion.source_qp,
                    pkey_index: completion.pkey_index,
                };
                if let Ok(datagram) = Mad::read_from_bytes(&bytes) {
                    manager.receive(self, from, &datagram);
                }
            }
        }
        if let Some((queue, _)) = &mut self.ipoib {
            for packet in queue.receive()? {
                manager.receive_ipoib(self, packet.completion.source_lid, &packet.bytes);
            }
        }
        Ok(())
    }

    pub(crate) fn send_on_qp1(&mut self, port: u8, datagram: Outgoing) -> ehca_driver::Result<()> {
        self.qp1s[usize::from(port - 1)].0.send(datagram)
    }

    fn qp1(&mut self, port: u8) -> cm::Result<&mut (DatagramQueue, Port)> {
        let found = self.qp1s.get_mut(usize::from(port).wrapping_sub(1));
        found.ok_or(Refusal(libc::EINVAL, "there is no such port"))
    }

    /// Ignores a failure: it can only mean that the server has gone, which the event thread reports.
    fn tell_directory(&self, request: &Request) {
        _ = self.adapter.client().ask_directory::<()>(request);
    }

    fn open_ipoib(&self, qkey: u32) -> ehca_driver::Result<DatagramQueue> {
        let driver = &self.adapter.driver;
        let cq = driver.create_cq(4 * IPOIB_DEPTH)?;
        let options = QpOptions::default().transport(Transport::Ud);
        let options = options.send_depth(IPOIB_DEPTH).receive_depth(IPOIB_DEPTH);
        let qp = driver.create_pd().create_qp(&cq, &cq, &options)?;
        qp.start_datagrams(&Connection::default().port(IPOIB_PORT).qkey(qkey))?;
        self.adapter.cm.watch(&cq);
        // It lasts as long as the adapter, which is never freed.
        DatagramQueue::new(Box::leak(Box::new(qp)), IPOIB_MTU)
    }
}

fn log_loss(outcome: ehca_driver::Result<()>) {
    if let Err(error) = outcome {
        log::info!("RDMA CM has lost a datagram: {error}");
    }
}

impl Host for Link {
    fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    fn random(&mut self) -> u32 {
        self.random.u32(..)
    }

    fn guid(&self) -> u64 {
        self.adapter.limits.node_guid.get()
    }

    fn communication_tag(&self) -> Option<u8> {
        self.address.map(|_| (self.guid() >> 8) as u8)
    }

    fn port(&mut self, number: u8) -> cm::Result<Port> {
        let block = self.adapter.driver.query_port(number).map_err(|_| LOST)?;
        let port = Port {
            number,
            gid: zerocopy::transmute!([block.gid_prefix, block.guid_entries[0]]),
            lid: block.lid.get() as u16,
            sm_lid: block.sm_lid.get() as u16,
            pkeys: block.pkey_entries.map(|pkey| pkey.get()),
            ethernet_mtu: self.address.map(|_| block.max_mtu.get() as u8),
        };
        self.qp1(number)?.1 = port;
        Ok(port)
    }

    fn send(&mut self, to: Route, datagram: &Mad) {
        let path = Path::to(to.lid);
        let path = to.gid.map_or(path, |gid| path.global(gid));
        let address = self.adapter.driver.create_address(to.port, &path);
        if let Ok((queue, _)) = self.qp1(to.port) {
            let (qp, pkey_index, bytes) = (to.qp, to.pkey_index, datagram.as_bytes().into());
            log_loss(address.and_then(|address| {
                queue.send(Outgoing {
                    address,
                    qp,
                    qkey: QP1_QKEY,
                    pkey_index,
                    bytes,
                })
            }));
        }
    }

    fn set_farewell(&mut self, id: u32, farewell: Option<(Route, &Mad)>) {
        let farewell = farewell.and_then(|(to, datagram)| {
            let port = self.qp1(to.port).ok()?.1;
            let pkey = *port.pkeys.get(usize::from(to.pkey_index))?;
            Some(Farewell {
                slid: port.lid,
                dlid: to.lid,
                gids: to.gid.map(|gid| [port.gid, gid]),
                pkey,
                datagram: datagram.as_bytes().into(),
            })
        });
        self.tell_directory(&Request::Bequeath { id, farewell });
    }

    /// Asks the kernel, which binds only this machine's addresses. Nothing is sent.
    fn is_local(&self, mut address: SocketAddr) -> bool {
        address.set_port(0);
        UdpSocket::bind(address).is_ok()
    }

    /// Connecting a UDP socket looks the route up, and sends nothing.
    fn has_route(&self, from: IpAddr, mut to: SocketAddr) -> bool {
        let mut from = SocketAddr::from((from, 0));
        if let SocketAddr::V6(from) = &mut from {
            from.set_scope_id(ethernet::interface_index());
        }
        to.set_ip(to.ip().to_canonical());
        to.set_port(ROCE_PORT);
        // A program in another network namespace than its server's cannot tell.
        UdpSocket::bind(from).map_or(true, |socket| socket.connect(to).is_ok())
    }

    fn may_bind_low_ports(&self) -> bool {
        rustix::process::geteuid().is_root()
    }

    fn bind(&mut self, id: u32, binding: Binding) -> cm::Result<u16> {
        let answer = self
            .adapter
            .client()
            .ask_directory(&Request::Bind { id, binding });
        match answer {
            Ok(Some(port)) => Ok(port),
            Ok(None) => Err(Refusal(
                libc::EADDRINUSE,
                "a program on this subnet has the port",
            )),
            Err(error) if error.raw_os_error() == Some(libc::ENOTSUP) => {
                Err(Refusal(libc::ENODEV, "the server is too old for RDMA CM"))
            }
            Err(_) => Err(LOST),
        }
    }

    fn release(&mut self, id: u32) {
        self.tell_directory(&Request::Release { id });
    }

    fn find_listener(&mut self, service: Service) -> Option<Location> {
        self.adapter
            .client()
            .ask_directory(&Request::Find(service))
            .ok()?
    }

    fn attach_ipoib(&mut self, group: Group) -> cm::Result<u32> {
        let failed = |_| {
            Refusal(
                libc::ENOMEM,
                "the adapter has no room for an IPoIB queue pair",
            )
        };
        let (queue, _) = match &self.ipoib {
            Some(open) => open,
            None => self
                .ipoib
                .insert((self.open_ipoib(group.qkey).map_err(failed)?, group.qkey)),
        };
        queue.qp.attach(group.gid, group.lid).map_err(failed)?;
        Ok(queue.qp.number())
    }

    fn send_ipoib(&mut self, to: IpoibDestination, packet: &[u8]) {
        let (path, qp) = match to {
            IpoibDestination::Group(group) => (Path::to(group.lid).global(group.gid), MULTICAST_QP),
            IpoibDestination::Neighbour { lid, qp } => (Path::to(lid), qp),
        };
        let address = self.adapter.driver.create_address(IPOIB_PORT, &path);
        if let Some((queue, qkey)) = &mut self.ipoib {
            let (qkey, bytes) = (*qkey, packet.into());
            log_loss(address.and_then(|address| {
                queue.send(Outgoing {
                    address,
                    qp,
                    qkey,
                    pkey_index: 0,
                    bytes,
                })
            }));
        }
    }
}
