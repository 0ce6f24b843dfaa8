//! Two managers on a wire that can lose datagrams, on virtual time.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use ehca_driver::Transport;
use ehca_driver::device::vfio_user::directory::{Binding, Location, Service};
use zerocopy::{FromBytes, IntoBytes};

use super::EventKind::*;
use super::address::space;
use super::*;

const CLIENT: usize = 0;
const SERVER: usize = 1;
const SM_LID: u16 = 1;
const SECOND: Duration = Duration::from_secs(1);

fn lid(end: usize) -> u16 {
    2 + end as u16
}

fn route(lid: u16) -> Route {
    Route {
        port: 1,
        lid,
        gid: None,
        qp: 1,
        pkey_index: 0,
    }
}

/// The surroundings of whichever end is acting.
struct Wire {
    acting: usize,
    now: Duration,
    random: fastrand::Rng,
    in_flight: Vec<(u16, u16, Mad)>,
    farewells: BTreeMap<(usize, u32), (Route, Mad)>,
    listener: Option<Location>,
}

impl Host for Wire {
    fn now(&self) -> Duration {
        self.now
    }

    fn random(&mut self) -> u32 {
        self.random.u32(..)
    }

    fn guid(&self) -> u64 {
        self.acting as u64
    }

    fn port(&mut self, number: u8) -> Result<Port> {
        let (gid, lid) = ([self.acting as u8 + 1; 16], lid(self.acting));
        Ok(Port {
            number,
            gid,
            lid,
            sm_lid: SM_LID,
            pkeys: [0xffff; 16],
            ethernet_mtu: None,
        })
    }

    fn send(&mut self, to: Route, datagram: &Mad) {
        self.in_flight.push((lid(self.acting), to.lid, *datagram));
    }

    fn set_farewell(&mut self, connection: u32, farewell: Option<(Route, &Mad)>) {
        match farewell {
            Some((to, datagram)) => self
                .farewells
                .insert((self.acting, connection), (to, *datagram)),
            None => self.farewells.remove(&(self.acting, connection)),
        };
    }

    fn is_local(&self, _: SocketAddr) -> bool {
        false
    }

    fn has_route(&self, _: std::net::IpAddr, _: SocketAddr) -> bool {
        false
    }

    fn communication_tag(&self) -> Option<u8> {
        None
    }

    fn may_bind_low_ports(&self) -> bool {
        false
    }

    fn bind(&mut self, _: u32, binding: Binding) -> Result<u16> {
        self.listener = self.listener.or(binding.listener);
        Ok(if binding.service.port == 0 {
            40_000
        } else {
            binding.service.port
        })
    }

    fn release(&mut self, _: u32) {}

    fn find_listener(&mut self, _: Service) -> Option<Location> {
        self.listener
    }

    fn attach_ipoib(&mut self, _: Group) -> Result<u32> {
        Ok(4)
    }

    fn send_ipoib(&mut self, _: IpoibDestination, _: &[u8]) {}
}

struct Pair {
    wire: Wire,
    ends: [Manager; 2],
    events: [Vec<(u32, Event)>; 2],
    loss: f64,
    /// The attributes of the communication management messages that have been sent.
    transcript: Vec<u16>,
    listener: u32,
    client: u32,
}

fn parameters(qp: u32, private_data: &[u8]) -> Parameters {
    let private_data = private_data.into();
    Parameters {
        qp,
        responder_resources: qp as u8,
        initiator_depth: 1,
        private_data,
        ..Parameters::default()
    }
}

impl Pair {
    /// The server listens, and the client has a route to it.
    fn new(space: u16, seed: u64, loss: f64) -> Self {
        let wire = Wire {
            acting: 0,
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
            in_flight: Vec::new(),
            farewells: BTreeMap::new(),
            listener: None,
        };
        let mut ends = [Manager::new(None), Manager::new(None)];
        let [client, listener] = [CLIENT, SERVER].map(|end| ends[end].create(space, None).unwrap());
        let mut pair = Self {
            wire,
            ends,
            events: Default::default(),
            loss,
            transcript: Vec::new(),
            listener,
            client,
        };
        let address = Address::Ip(([127, 0, 0, 1], 7471).into());
        pair.at(SERVER, |it, wire| it.bind(wire, listener, address))
            .unwrap();
        pair.at(SERVER, |it, wire| it.listen(wire, listener, 1))
            .unwrap();
        pair.at(CLIENT, |it, wire| {
            it.resolve_address(wire, client, (None, address), SECOND)
        })
        .unwrap();
        pair.expect(CLIENT, AddressResolved);
        pair.at(CLIENT, |it, wire| it.resolve_route(wire, client, SECOND))
            .unwrap();
        pair.expect(CLIENT, RouteResolved);
        pair
    }

    fn at<T>(&mut self, end: usize, action: impl FnOnce(&mut Manager, &mut Wire) -> T) -> T {
        self.wire.acting = end;
        let outcome = action(&mut self.ends[end], &mut self.wire);
        self.events[end].extend(std::iter::from_fn(|| self.ends[end].next_event()));
        outcome
    }

    /// Delivers what is in flight, or else waits for the next timer. Says whether there was either.
    fn step(&mut self) -> bool {
        let in_flight = std::mem::take(&mut self.wire.in_flight);
        if in_flight.is_empty() {
            let Some(next) = self.ends.iter().filter_map(Manager::next_deadline).min() else {
                return false;
            };
            self.wire.now = next;
            for end in [CLIENT, SERVER] {
                self.at(end, |it, wire| it.expire(wire));
            }
        }
        for (from, to, mut datagram) in in_flight {
            if ![from, to].contains(&SM_LID) {
                self.transcript.push(datagram.attribute.get());
            }
            if self.wire.random.f64() < self.loss {
                continue;
            }
            if to == SM_LID {
                // A path to ourselves is the query again, with a LID.
                datagram.method |= 0x80;
                datagram.as_mut_bytes()[56 + 43] = from as u8;
                self.wire.in_flight.push((to, from, datagram));
            } else if let Some(end) = [CLIENT, SERVER].into_iter().find(|&end| lid(end) == to) {
                self.at(end, |it, wire| it.receive(wire, route(from), &datagram));
            }
        }
        true
    }

    fn wait(&mut self, time: Duration) {
        let end = self.wire.now + time;
        while self.wire.now < end && self.step() {}
    }

    #[track_caller]
    fn expect(&mut self, end: usize, kind: EventKind) -> Event {
        while self.events[end].is_empty() {
            assert!(self.step(), "no {kind:?}");
        }
        let (_, event) = self.events[end].remove(0);
        assert_eq!(event.kind, kind, "{event:?}");
        event
    }

    /// Gives the server's new id, and what it was told.
    fn request(&mut self) -> (u32, Detail) {
        let client = self.client;
        self.at(CLIENT, |it, wire| {
            it.connect(wire, client, parameters(2, b"hello"))
        })
        .unwrap();
        let event = self.expect(SERVER, ConnectRequest);
        (event.subject.unwrap(), event.detail)
    }

    fn accept(&mut self, child: u32) {
        let client = self.client;
        self.at(SERVER, |it, wire| {
            it.accept(wire, child, Some(parameters(3, b"welcome")))
        })
        .unwrap();
        let reply = self.expect(CLIENT, ConnectResponse).detail;
        assert!(
            matches!(&reply, Detail::Connection(it) if it.private_data.starts_with(b"welcome\0"))
        );
        self.at(CLIENT, |it, wire| it.accept(wire, client, None))
            .unwrap();
        self.expect(SERVER, Established);
    }

    /// What the server does when a process ends.
    fn kill(&mut self, end: usize) {
        self.ends[end] = Manager::new(None);
        let farewells = self.wire.farewells.extract_if(.., |key, _| key.0 == end);
        self.wire
            .in_flight
            .extend(farewells.map(|(_, (to, datagram))| (lid(end), to.lid, datagram)));
    }
}

#[test]
fn a_connection_is_req_rep_rtu_and_its_end_is_dreq_drep() {
    let mut pair = Pair::new(space::TCP, 0, 0.0);
    let (client, (child, detail)) = (pair.client, pair.request());
    let Detail::Connection(peer) = detail else {
        panic!("{detail:?}")
    };
    assert_eq!(
        (peer.qp, peer.responder_resources, peer.initiator_depth),
        (2, 1, 2)
    );
    assert_eq!(
        (&peer.private_data[..6], peer.private_data.len()),
        (&b"hello\0"[..], 56)
    );
    pair.accept(child);

    let [active, passive] = [(CLIENT, client), (SERVER, child)]
        .map(|(end, id)| pair.ends[end].qp_attributes(id).unwrap());
    assert_eq!(
        [&active, &passive].map(|it| it.path.unwrap().0.dlid),
        [lid(SERVER), lid(CLIENT)]
    );
    let (active, passive) = (active.terms.unwrap(), passive.terms.unwrap());
    assert_eq!((active.remote_qp, passive.remote_qp), (3, 2));
    assert_eq!(
        (active.send_psn, active.receive_psn),
        (passive.receive_psn, passive.send_psn)
    );
    assert_eq!(
        (active.initiator_depth, passive.responder_resources),
        (3, 3)
    );

    pair.at(CLIENT, |it, wire| it.disconnect(wire, client))
        .unwrap();
    pair.expect(SERVER, Disconnected);
    pair.at(SERVER, |it, wire| it.disconnect(wire, child))
        .unwrap();
    assert_eq!(pair.expect(CLIENT, Disconnected).status, 0);
    pair.expect(CLIENT, TimeWaitExit);
    pair.expect(SERVER, TimeWaitExit);
    assert_eq!(pair.transcript, [0x10, 0x13, 0x14, 0x15, 0x16]);
}

#[test]
fn under_loss_each_event_comes_once_and_nothing_is_left() {
    for seed in 0..300 {
        let mut pair = Pair::new(space::TCP, seed, 0.2);
        let (client, (child, _)) = (pair.client, pair.request());
        pair.wait(SECOND * (seed % 4) as u32);
        pair.accept(child);
        pair.at(CLIENT, |it, wire| it.destroy(wire, client));
        pair.expect(SERVER, Disconnected);
        pair.at(SERVER, |it, wire| it.destroy(wire, child));
        while pair.step() {}
        assert!(
            pair.events.iter().all(Vec::is_empty),
            "seed {seed}: {:?}",
            pair.events
        );
        assert!(pair.wire.farewells.is_empty(), "seed {seed}");
    }
}

#[test]
fn under_loss_a_rejection_and_a_datagram_service_are_reported_once() {
    for seed in 0..100 {
        let mut pair = Pair::new(space::TCP, seed, 0.2);
        let (listener, (child, _)) = (pair.listener, pair.request());
        pair.ends[SERVER].request_taken(listener);
        pair.at(SERVER, |it, wire| it.reject(wire, child, 0, b"no"))
            .unwrap();
        pair.at(SERVER, |it, wire| it.destroy(wire, child));
        let Event {
            status: 28,
            detail: Detail::Connection(peer),
            ..
        } = pair.expect(CLIENT, Rejected)
        else {
            panic!("seed {seed}");
        };
        assert!(peer.private_data.starts_with(b"no\0") && pair.events[SERVER].is_empty());

        let mut pair = Pair::new(space::UDP, seed, 0.2);
        let (child, _) = pair.request();
        pair.ends[SERVER].request_taken(listener);
        pair.at(SERVER, |it, wire| {
            it.accept(wire, child, Some(parameters(9, &[])))
        })
        .unwrap();
        let Detail::Datagram(service) = pair.expect(CLIENT, Established).detail else {
            panic!()
        };
        assert_eq!(
            (service.qp, service.qkey, service.path.dlid),
            (9, 0x0123_4567, lid(SERVER))
        );
        assert!(pair.events[SERVER].is_empty());
    }
}

#[test]
fn a_program_may_take_long_to_accept_but_silence_is_a_timeout() {
    let mut pair = Pair::new(space::TCP, 0, 0.0);
    let (child, _) = pair.request();
    pair.wait(3600 * SECOND);
    pair.accept(child);

    let mut pair = Pair::new(space::TCP, 0, 0.0);
    let client = pair.client;
    pair.loss = 1.0;
    pair.at(CLIENT, |it, wire| {
        it.connect(wire, client, parameters(2, &[]))
    })
    .unwrap();
    assert_eq!(pair.expect(CLIENT, Unreachable).status, -libc::ETIMEDOUT);
    assert_eq!(pair.transcript, [0x10; 16]);
}

#[test]
fn a_peer_that_dies_rejects_before_the_connection_and_disconnects_after() {
    let mut pair = Pair::new(space::TCP, 0, 0.0);
    pair.request();
    pair.kill(SERVER);
    assert_eq!(pair.expect(CLIENT, Rejected).status, 28);

    let mut pair = Pair::new(space::TCP, 0, 0.0);
    pair.request();
    pair.kill(CLIENT);
    assert_eq!(pair.expect(SERVER, Rejected).status, 4);

    for (victim, survivor) in [(CLIENT, SERVER), (SERVER, CLIENT)] {
        let mut pair = Pair::new(space::TCP, 0, 0.0);
        let (child, _) = pair.request();
        pair.accept(child);
        pair.kill(victim);
        pair.expect(survivor, Disconnected);
    }
}

#[test]
fn a_request_waits_while_the_backlog_is_full() {
    let mut pair = Pair::new(space::TCP, 0, 0.0);
    let (listener, first) = (pair.listener, pair.client);
    pair.request();
    let second = pair.ends[CLIENT].create(space::TCP, None).unwrap();
    let model = pair.ends[CLIENT].describe(first).unwrap().clone();
    let addresses = (None, model.destination.unwrap());
    pair.at(CLIENT, |it, wire| {
        it.resolve_address(wire, second, addresses, SECOND)
    })
    .unwrap();
    pair.ends[CLIENT]
        .set_path(second, model.path.unwrap())
        .unwrap();
    pair.at(CLIENT, |it, wire| {
        it.connect(wire, second, parameters(4, &[]))
    })
    .unwrap();
    pair.wait(3 * SECOND);
    assert!(pair.events[SERVER].is_empty());
    pair.ends[SERVER].request_taken(listener);
    pair.expect(SERVER, ConnectRequest);
}

#[test]
fn a_request_waits_half_a_second_for_a_listener() {
    let ask_too_early = || {
        let mut pair = Pair::new(space::TCP, 0, 0.0);
        let (client, listener) = (pair.client, pair.wire.listener.take());
        let mut connect = |data: &[u8]| {
            pair.at(CLIENT, |it, wire| {
                it.connect(wire, client, parameters(2, data))
            })
        };
        assert_eq!(connect(&[0; 57]).unwrap_err().0, libc::EINVAL);
        connect(&[0; 56]).unwrap();
        assert_eq!(connect(&[]).unwrap_err().0, libc::EINVAL);
        pair.wait(SECOND * 2 / 5);
        assert!(pair.transcript.is_empty() && pair.events[CLIENT].is_empty());
        let terms = pair.ends[CLIENT].qp_attributes(client).unwrap().terms;
        assert_eq!(terms.unwrap().responder_resources, 2);
        (pair, listener)
    };

    let (mut pair, listener) = ask_too_early();
    pair.wire.listener = listener;
    let child = pair.expect(SERVER, ConnectRequest).subject.unwrap();
    pair.accept(child);

    let (mut pair, _) = ask_too_early();
    assert_eq!(pair.expect(CLIENT, Rejected).status, 8);
    assert_eq!(pair.wire.now, SECOND / 2);

    let (mut pair, _) = ask_too_early();
    let client = pair.client;
    pair.at(CLIENT, |it, wire| it.destroy(wire, client));
    assert!(!pair.step());
}

#[test]
fn only_the_infiniband_port_space_takes_a_transport() {
    let mut manager = Manager::new(None);
    assert!(manager.create(space::IB, Some(Transport::Uc)).is_ok());
    for (space, transport) in [(space::IB, None), (0x107, Some(Transport::Rc))] {
        assert_eq!(
            manager.create(space, transport).unwrap_err().0,
            libc::EINVAL
        );
    }
}

/// A guest can send anything. Each datagram here is a real one with a few bytes changed.
#[test]
fn damaged_datagrams_leave_a_manager_working_and_its_timers_finite() {
    for seed in crate::seeds(300) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pair = Pair::new([space::TCP, space::UDP][seed as usize % 2], seed, 0.0);
        let (listener, client, (child, _)) = (pair.listener, pair.client, pair.request());
        pair.at(SERVER, |it, wire| {
            it.accept(wire, child, Some(parameters(3, &[])))
        })
        .unwrap();
        let samples: Vec<Mad> = (pair.wire.farewells.values().map(|it| it.1))
            .chain(pair.wire.in_flight.iter().map(|it| it.2))
            .collect();
        for _ in 0..200 {
            let mut bytes = random.choice(&samples).unwrap().as_bytes().to_vec();
            bytes[17] = random.u8(0x10..0x1b);
            (0..random.u8(..4)).for_each(|_| bytes[random.usize(..256)] = random.u8(..));
            let (end, datagram) = (random.usize(..2), Mad::read_from_bytes(&bytes).unwrap());
            pair.at(end, |it, wire| {
                it.receive(wire, route(lid(1 - end)), &datagram)
            });
            pair.at(end, |it, wire| {
                it.receive_ipoib(wire, 9, &bytes[..random.usize(..256)])
            });
        }
        pair.at(CLIENT, |it, wire| it.destroy(wire, client));
        for id in [child, listener] {
            pair.at(SERVER, |it, wire| it.destroy(wire, id));
        }
        assert!((0..10_000).any(|_| !pair.step()), "seed {seed}");
        assert!(pair.wire.farewells.is_empty(), "seed {seed}");
    }
}
