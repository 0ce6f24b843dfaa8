//! Putting a subnet on an IP network.

use std::io;
use std::net::IpAddr;

use ehca_qp::Grh;
use ehca_qp::wire::roce::PORT;

use crate::error::Error;
use crate::network::{Arrival, Network, Wire, address_of};
use crate::record::Input;
use crate::subnet::Subnet;
use crate::udp;

/// A wire that is a function.
struct Callback<F>(F);

impl<F: FnMut(IpAddr, &[u8]) + Send> Wire for Callback<F> {
    fn send(&mut self, route: &Grh, size: usize, datagrams: &mut [u8]) -> bool {
        let destination = address_of(route.destination_gid);
        (datagrams.chunks(size)).for_each(|datagram| self.0(destination, datagram));
        true
    }
}

impl Subnet {
    /// Speaks RoCEv2 from `address`, which must be one of this machine's, and listens on its UDP port 4791.
    ///
    /// Each adapter then offers [`ROCE`](crate::mmio::extension::Features::ROCE), unless it is a
    /// [`PciFunction`](crate::PciFunction). Those that accept share the address, and their traffic with each other
    /// stays off the network. Other machines keep real time, so step the subnet on real time too.
    ///
    /// Call it before any adapter, fault, server or [`Runner`](crate::Runner). The subnet can then not be saved.
    pub fn use_roce(&self, address: IpAddr) -> io::Result<()> {
        let (network, sender, receiver) = udp::open(address)?;
        let join = || self.join_network(network, Some(Box::new(sender)));
        self.listen(receiver, join)
    }

    /// The same with no socket, for tests. `send` gets each datagram, with the subnet locked.
    #[doc(hidden)]
    pub fn simulate_roce(
        &self,
        address: IpAddr,
        mtu: u32,
        seed: u64,
        send: impl FnMut(IpAddr, &[u8]) + Send + 'static,
    ) -> Result<(), Error> {
        let network = Network {
            address,
            interface: "none".into(),
            mtu,
            seed: [seed, 0],
        };
        self.join_network(network, Some(Box::new(Callback(send))))
    }

    /// Has datagrams arrive from `source`, for tests. They lie end to end, and each but the last has `size` bytes.
    #[doc(hidden)]
    pub fn simulate_arrival(&self, source: IpAddr, size: usize, datagrams: &[u8]) {
        let arrival = Arrival {
            source,
            port: PORT,
            traffic_class: 0,
            hop_limit: 64,
            size,
        };
        self.arrive(arrival, datagrams);
    }

    pub(crate) fn arrive(&self, arrival: Arrival, datagrams: &[u8]) {
        self.apply(
            |fabric| fabric.arrive(&arrival, datagrams),
            |_| Input::Datagrams(arrival, datagrams.into()),
        );
    }

    pub(crate) fn join_network(
        &self,
        network: Network,
        wire: Option<Box<dyn Wire>>,
    ) -> Result<(), Error> {
        self.apply(
            |fabric| fabric.join_network(network.clone(), wire),
            |_| Input::Network(network.clone()),
        )
    }
}
