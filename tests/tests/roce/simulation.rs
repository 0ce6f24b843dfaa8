//! Two machines on virtual time, and the network between them.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ehca_device::{Grh, Packet};
use ehca_driver::*;
use ehca_qp::wire::roce::Envelope;

pub(crate) const IPV4: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
pub(crate) const IPV6: [&str; 2] = ["2001:db8::1", "2001:db8::2"];

pub(crate) fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub(crate) fn route(from: IpAddr, to: IpAddr) -> Grh {
    let [source_gid, destination_gid] = [from, to].map(|it| Endpoint::at(it, 0).gids[0]);
    Grh {
        source_gid,
        destination_gid,
        ..Grh::default()
    }
}

/// A subnet with an address, on an interface with an MTU of 1500.
pub(crate) struct Machine {
    pub(crate) subnet: Subnet,
    pub(crate) address: IpAddr,
    outbox: Arc<Mutex<Vec<Vec<u8>>>>,
    /// What is on its way here, and when that arrives.
    inbox: VecDeque<(Duration, Vec<u8>)>,
}

impl Machine {
    pub(crate) fn new(address: &str, seed: u64) -> Self {
        let (subnet, address) = (Subnet::new(), ip(address));
        let outbox = Arc::<Mutex<Vec<_>>>::default();
        let sent = Arc::clone(&outbox);
        let send = move |_, datagram: &[u8]| sent.lock().unwrap().push(datagram.to_vec());
        subnet.simulate_roce(address, 1500, seed, send).unwrap();
        Self {
            subnet,
            address,
            outbox,
            inbox: VecDeque::new(),
        }
    }

    pub(crate) fn open(&self) -> Context {
        Context::attach(&self.subnet).unwrap()
    }

    /// What it has sent since the last call.
    pub(crate) fn sent(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.outbox.lock().unwrap())
    }
}

pub(crate) struct Network {
    pub(crate) machines: [Machine; 2],
    pub(crate) delay: Duration,
    pub(crate) loss: f64,
    /// The most datagrams on their way to one machine. More are lost.
    pub(crate) capacity: usize,
    /// Every packet that has been sent.
    pub(crate) packets: Vec<Packet>,
    pub(crate) now: Duration,
    random: fastrand::Rng,
}

impl Network {
    pub(crate) fn new(addresses: [&str; 2], seed: u64) -> Self {
        Self {
            machines: [0, 1].map(|index| Machine::new(addresses[index], 2 * seed + index as u64)),
            delay: Duration::from_micros(50),
            loss: 0.0,
            capacity: usize::MAX,
            packets: Vec::new(),
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub(crate) fn connect(&self, builder: BenchBuilder) -> (Side, Side) {
        let [first, second] = self.machines.each_ref().map(Machine::open);
        builder.pair(&first, &second).unwrap()
    }

    /// Lets time pass until `cq` has a completion.
    pub(crate) fn wait(&mut self, cq: &Cq) -> Completion {
        loop {
            let next = self.turn(0).into_iter().chain(self.turn(1)).min();
            if let Some(completion) = cq.poll().unwrap() {
                return completion;
            }
            let arrivals = self
                .machines
                .iter()
                .filter_map(|it| Some(it.inbox.front()?.0));
            self.now = arrivals
                .chain(next)
                .min()
                .expect("nothing more will happen");
        }
    }

    /// Lets one machine receive, work and send. Gives the time of its next step.
    fn turn(&mut self, index: usize) -> Option<Duration> {
        let [own, other] = self.machines.get_disjoint_mut([index, 1 - index]).unwrap();
        let due = std::iter::from_fn(|| own.inbox.pop_front_if(|it| it.0 <= self.now));
        let due: Vec<_> = due.map(|it| it.1).collect();
        // The kernel joins datagrams of one size.
        for run in due.chunk_by(|a, b| a.len() == b.len()) {
            (own.subnet).simulate_arrival(other.address, run[0].len(), &run.concat());
        }
        let step = own.subnet.step(self.now);
        let route = route(own.address, other.address);
        for datagram in own.sent() {
            (self.packets).push(Envelope::of(&route).decode(&datagram).unwrap().0);
            if self.random.f64() >= self.loss && other.inbox.len() < self.capacity {
                other.inbox.push_back((self.now + self.delay, datagram));
            }
        }
        if step.busy {
            Some(self.now)
        } else {
            step.timer
        }
    }
}
