//! One seed's adapters, connections and faults, with the model's state beside them.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use ehca_device::{Action, Fault, FaultId};
use ehca_driver::*;
use fastrand::Rng;

use crate::Tally;
use crate::keys::Keys;

/// Each buffer starts with this many random bytes that never change: the source of all data.
pub(crate) const NOISE: usize = 24 << 10;
pub(crate) const LONGEST_SEND: usize = 5000;
pub(crate) const QKEY: u32 = 7;
const BUFFER_SIZE: usize = 512 << 10;
/// More than the queue pairs that can each hold one receive of a shared queue.
const RECEIVES: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Weather {
    /// No faults: even UC and UD lose nothing.
    Calm,
    /// Fewer faults than retries: RC must not fail.
    Showers,
    /// Anything, bad keys and dead links included.
    Storm,
}

/// An adapter and its memory.
pub(crate) struct Host {
    pub context: Context,
    pub cq: Cq,
    pub buffer: Buffer,
    /// What the allocated part of `buffer` must hold in the end.
    pub image: Vec<u8>,
    /// Where the model cannot say.
    pub unknown: Vec<Range<usize>>,
    /// The index of its shared receive queue.
    shared_queue: Option<usize>,
}

impl Host {
    /// Aligned bytes, after a gap that nothing may write.
    pub(crate) fn allocate(&mut self, length: usize) -> Range<usize> {
        let start = (self.image.len() + 1).next_multiple_of(8);
        self.image
            .extend(vec![0; start + length - self.image.len()]);
        start..start + length
    }

    pub(crate) fn room(&self) -> usize {
        BUFFER_SIZE - self.image.len()
    }

    pub(crate) fn has(&self, feature: Features) -> bool {
        self.context.features().contains(feature)
    }
}

pub(crate) enum Owner {
    Shared(Srq),
    End(usize),
}

/// A receive queue. A receive's id is its buffer's offset.
pub(crate) struct Queue {
    pub host: usize,
    pub owner: Owner,
    pub free: Vec<Range<usize>>,
    pub posted: VecDeque<Range<usize>>,
}

/// A request that has been posted and is not known to have ended.
pub(crate) struct Request {
    pub id: u64,
    pub operation: Operation,
    pub signalled: bool,
    /// It has a bad key, or follows one that has.
    pub doomed: bool,
    /// What it changes, by host.
    pub changes: Vec<(usize, Range<usize>)>,
    /// Where it fetches to, and what.
    pub fetched: Option<(usize, Vec<u8>)>,
    /// How many messages its end had sent by then, its own included.
    pub messages: usize,
}

/// What a receive completion must show.
#[derive(PartialEq)]
pub(crate) struct Message {
    pub operation: Operation,
    pub immediate: Option<u32>,
    pub invalidated: Option<u32>,
    pub length: usize,
    /// Empty for a write.
    pub data: Vec<u8>,
}

/// One end of a connection. The peer of end `n` is end `n ^ 1`.
pub(crate) struct End {
    pub host: usize,
    pub qp: Qp,
    pub address: Option<Address>,
    pub keys: Option<Keys>,
    pub mtu: usize,
    /// The index of its receive queue.
    pub receives: usize,
    pub requests: VecDeque<Request>,
    pub sent: Vec<Message>,
    /// How many of `sent` have arrived, and how many are known to have succeeded.
    pub delivered: usize,
    pub confirmed: usize,
    pub doomed: bool,
    pub failed: bool,
    /// In the peer's memory: the target of its atomics, and of its latest write.
    pub counter: Range<usize>,
    pub written: Range<usize>,
    /// A read of `written` may be unfinished, so the next write there needs a fence.
    pub needs_fence: bool,
}

/// What the drivers saw at one poll.
#[derive(Debug, PartialEq)]
pub(crate) enum Seen {
    Completion(Completion),
    Event(Event),
    /// An end's next PSNs to send and to receive.
    Psns(u32, u32),
}

pub(crate) struct World {
    pub random: Rng,
    pub weather: Weather,
    pub subnet: Subnet,
    pub hosts: Vec<Host>,
    pub queues: Vec<Queue>,
    pub ends: Vec<End>,
    pub faults: Vec<FaultId>,
    pub last_id: u64,
    pub tally: Tally,
    pub history: Vec<Seen>,
}

impl World {
    pub(crate) fn new(seed: u64, subnet: Subnet) -> Result<Self> {
        let mut random = Rng::with_seed(seed);
        let weathers = [
            Weather::Calm,
            Weather::Showers,
            Weather::Showers,
            Weather::Storm,
        ];
        let mut world = Self {
            weather: *weathers.get(random.usize(..6)).unwrap_or(&Weather::Storm),
            random,
            subnet,
            hosts: Vec::new(),
            queues: Vec::new(),
            ends: Vec::new(),
            faults: Vec::new(),
            last_id: 0,
            tally: Tally::default(),
            history: Vec::new(),
        };
        for _ in 0..world.random.u8(1..=3) {
            world.add_host()?;
        }
        for _ in 0..world.random.u8(1..=3) {
            world.add_connection()?;
        }
        world.add_faults();
        if world.random.u8(..16) == 0 {
            world.subnet.capture(std::io::sink());
        }
        Ok(world)
    }

    fn add_host(&mut self) -> Result<()> {
        let random = &mut self.random;
        let some = Features::from_bits_truncate(random.u64(..));
        let features = [Features::empty(), Features::all(), some][random.usize(..3)];
        let options = Options::default().features(features).event_entries(512);
        let context = Context::open(LocalLink::new(&self.subnet, Clock::Virtual)?, options)?;
        let pd = context.create_pd();
        let paging = match random.u8(..3) {
            0 => Paging::Shuffled(random.u64(..)),
            1 if features.contains(Features::DIRECT_REGIONS) => Paging::Direct,
            _ => Paging::default(),
        };
        let buffer = pd.allocate_with(BUFFER_SIZE, Rights::all(), paging)?;
        let mut image = vec![0; NOISE];
        random.fill(&mut image);
        buffer.write(0, &image);
        self.hosts.push(Host {
            cq: context.create_cq(1024)?,
            context,
            buffer,
            image,
            unknown: Vec::new(),
            shared_queue: None,
        });
        if random.bool() {
            let host = self.hosts.len() - 1;
            self.hosts[host].shared_queue =
                Some(self.add_queue(host, Owner::Shared(pd.create_srq(31, 2)?)));
        }
        Ok(())
    }

    fn add_queue(&mut self, host: usize, owner: Owner) -> usize {
        let memory = &mut self.hosts[host];
        let free: Vec<_> = (0..RECEIVES)
            .map(|_| memory.allocate(LONGEST_SEND))
            .collect();
        memory.unknown.extend(free.clone());
        let posted = VecDeque::new();
        self.queues.push(Queue {
            host,
            owner,
            free,
            posted,
        });
        self.queues.len() - 1
    }

    fn add_connection(&mut self) -> Result<()> {
        let random = &mut self.random;
        let unreliable = [Transport::Uc, Transport::Ud];
        let transport = *unreliable.get(random.usize(..6)).unwrap_or(&Transport::Rc);
        let (mtu, port, grh) = (Mtu(random.u8(1..=5)), random.u8(1..=2), random.bool());
        let near_the_wrap = 0xff_ffff - random.u32(..60);
        let stormy = self.weather == Weather::Storm;
        let hosts = [(); 2].map(|()| random.usize(..self.hosts.len()));
        let is_deep = (hosts.iter()).all(|&host| self.hosts[host].has(Features::DEEP_READS));
        let settings = Connection::default()
            .port(port)
            .mtu(mtu)
            .psn(if random.bool() {
                near_the_wrap
            } else {
                random.u32(..1 << 24)
            })
            .timeout(random.u8(7..=10))
            .retry_count(if stormy { random.u8(2..=7) } else { 7 })
            .rnr_retry_count(if stormy && random.u8(..8) == 0 {
                random.u8(..7)
            } else {
                7
            })
            .rnr_timer(random.u8(9..=16))
            .read_depth(random.u8(1..=if is_deep { 16 } else { 4 }))
            .qkey(QKEY)
            .grh(grh)
            .alternate(transport == Transport::Rc && random.bool());

        let first = self.ends.len();
        self.add_end(hosts[0], hosts[1], transport, mtu)?;
        self.add_end(hosts[1], hosts[0], transport, mtu)?;
        for index in [first, first + 1] {
            let peer = self.ends[index ^ 1].qp.endpoint()?;
            let end = &mut self.ends[index];
            if transport == Transport::Ud {
                end.qp.start_datagrams(&settings)?;
                let slot = usize::from(port - 1);
                let local = Path::to(peer.lids[slot]);
                let path = if grh {
                    local.global(peer.gids[slot])
                } else {
                    local
                };
                end.address = Some(end.qp.context().create_address(port, &path)?);
            } else {
                end.qp.connect(&peer, &settings)?;
            }
        }
        Ok(())
    }

    fn add_end(&mut self, host: usize, peer: usize, transport: Transport, mtu: Mtu) -> Result<()> {
        let receives = match self.hosts[host].shared_queue {
            Some(queue) if transport != Transport::Uc && self.random.bool() => queue,
            _ => self.add_queue(host, Owner::End(self.ends.len())),
        };
        let mut options = QpOptions::default()
            .transport(transport)
            .send_depth(255)
            .receive_depth(31);
        if let Owner::Shared(srq) = &self.queues[receives].owner {
            options = options.srq(srq);
        }
        let Host { buffer, cq, .. } = &self.hosts[host];
        self.ends.push(End {
            host,
            qp: buffer.pd().create_qp(cq, cq, &options)?,
            address: None,
            keys: Keys::new(&self.hosts[host])?,
            mtu: mtu.bytes().unwrap() as usize,
            receives,
            requests: VecDeque::new(),
            sent: Vec::new(),
            delivered: 0,
            confirmed: 0,
            doomed: false,
            failed: false,
            counter: self.hosts[peer].allocate(8),
            written: self.hosts[peer].allocate(0),
            needs_fence: false,
        });
        Ok(())
    }

    fn add_faults(&mut self) {
        let random = &mut self.random;
        let count = if self.weather == Weather::Calm {
            0
        } else {
            random.u8(1..=3)
        };
        for _ in 0..count {
            let stormy = self.weather == Weather::Storm;
            let delay = Duration::from_micros(random.u64(1..if stormy { 8000 } else { 400 }));
            let action = match random.u8(..13) {
                0..4 => Action::Drop,
                4..6 => Action::Delay(delay),
                6..8 => Action::Duplicate,
                8..10 => Action::Reorder,
                10..12 => Action::Corrupt,
                _ => Action::LoseInterrupt,
            };
            let fault = Fault::new(action).seed(random.u64(..));
            let fault = match stormy {
                true => fault.rate(0.01 + random.f64() * 0.2),
                false => fault.rate(0.05).limit(2),
            };
            self.faults.push(self.subnet.inject(fault).unwrap());
        }
    }

    /// Posts a receive in two pieces, and says whether a buffer was free.
    pub(crate) fn post_receive(&mut self, queue: usize) -> Result<bool> {
        let queue = &mut self.queues[queue];
        let Some(range) = queue.free.pop() else {
            return Ok(false);
        };
        let (buffer, cut) = (
            &self.hosts[queue.host].buffer,
            self.random.usize(range.clone()),
        );
        let sges = [buffer.sge(range.start..cut), buffer.sge(cut..range.end)];
        match &queue.owner {
            Owner::Shared(srq) => srq.post_receive(range.start as u64, &sges)?,
            Owner::End(end) => self.ends[*end].qp.post_receive(range.start as u64, &sges)?,
        }
        queue.posted.push_back(range);
        Ok(true)
    }

    /// Whether every message of this end must arrive once and in order, unless the end fails.
    pub(crate) fn is_exact(&self, end: usize) -> bool {
        let has_own_queue = matches!(
            self.queues[self.ends[end ^ 1].receives].owner,
            Owner::End(_)
        );
        self.ends[end].qp.transport() == Transport::Rc
            || (self.weather == Weather::Calm && has_own_queue)
    }
}
