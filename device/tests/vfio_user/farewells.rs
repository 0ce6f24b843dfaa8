//! The last datagrams that the server sends for an RDMA CM client that has gone.

use std::net::Ipv4Addr;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use ehca_device::vfio_user::directory::{Farewell, Request};
use ehca_device::vfio_user::{Client, any_socket};
use ehca_device::{Action, Fault, Subnet};

use crate::{Served, serve_subnet};

const OWN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const PEER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const DATAGRAM: [u8; 256] = [0x5a; 256];

/// A server, its one client, which is connected to `PEER`, and a message for each copy of the farewell that leaves.
fn connected() -> (Served, Client, Receiver<()>) {
    let (subnet, (sender, copies)) = (Subnet::new(), channel());
    let wire = move |to, bytes: &[u8]| {
        if to == PEER && bytes.windows(DATAGRAM.len()).any(|it| it == DATAGRAM) {
            _ = sender.send(());
        }
    };
    subnet.simulate_roce(OWN.into(), 1500, 1, wire).unwrap();
    let served = serve_subnet(subnet);
    let client = Client::connect(any_socket(&served.directory)).unwrap();
    let farewell = Some(Farewell {
        slid: 0,
        dlid: 0,
        gids: Some([OWN, PEER].map(|it| it.to_ipv6_mapped().octets())),
        pkey: 0xffff,
        datagram: DATAGRAM.into(),
    });
    (client.ask_directory::<()>(&Request::Bequeath { id: 1, farewell })).unwrap();
    (served, client, copies)
}

#[test]
fn a_farewell_to_another_machine_is_sent_four_times() {
    let (served, client, copies) = connected();
    drop(client);
    for _ in 0..4 {
        copies.recv_timeout(Duration::from_secs(120)).unwrap();
    }
    drop(served.thread);
    assert_eq!(copies.try_iter().count(), 0);
}

#[test]
fn a_server_that_stops_sends_the_farewells_of_its_clients_first() {
    let (served, _client, copies) = connected();
    drop(served.thread);
    assert_eq!(copies.try_iter().count(), 4);
}

#[test]
fn stopping_a_server_does_not_shorten_the_pause_between_copies() {
    let (served, client, copies) = connected();
    let start = Instant::now();
    drop(client);
    copies.recv_timeout(Duration::from_secs(120)).unwrap();
    drop(served.thread);
    assert_eq!(copies.try_iter().count(), 3);
    assert!(start.elapsed() >= 3 * Duration::from_millis(50));
}

#[test]
fn a_server_that_stops_repeats_a_farewell_that_a_fault_has_dropped() {
    let (served, client, copies) = connected();
    let loss = Fault::new(Action::Drop).limit(5);
    served.subnet.inject(loss).unwrap();
    drop(client);
    drop(served.thread);
    assert_eq!(copies.try_iter().count(), 16 - 5);
}
