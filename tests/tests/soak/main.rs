//! A long run against three real `ehca serve`, under faults. On the InfiniBand one, clients come, go and
//! migrate. The other two talk RoCE to each other. Programs connect by RDMA CM on both links.
//!
//! `EHCA_SOAK_SECONDS` sets its length (default 60), and `EHCA_SOAK_CORES` the CPU that the test and the
//! servers may use together (default 1).

#[path = "../roce/machines.rs"]
mod machines;
mod migrants;
#[path = "../serve/process.rs"]
mod process;
#[path = "../../../device/tests/vfio_user/raw.rs"]
mod raw;
mod rping;
#[path = "../host_verbs/steady_rping.rs"]
mod steady_rping;
#[allow(dead_code, reason = "the migration suite uses the rest")]
#[path = "../migration/vmm.rs"]
mod vmm;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ehca_device::control::{self, TraceFilter};
use ehca_device::{Action, Fault};
use ehca_driver::{
    Bench, BenchBuilder, Context, Features, Link, Options, SocketLink, Status, Work,
};
use ehca_mmio::hypercall::ReturnCode;
use fastrand::Rng;
use migrants::Migrants;
use process::{Pair, Serve, eventually};
use raw::{MAP, Raw, SET_IRQS};
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{Shutdown, shutdown};

const BUFFER: usize = 64 << 10;
/// Two residents, one for bad visitors, and three for the migrants.
const ADAPTERS: usize = 6;
const ROCE_ADDRESSES: [&str; 2] = ["127.0.0.1", "127.0.0.2"];
const ACTIONS: &[Action] = &[
    Action::LoseInterrupt,
    Action::Drop,
    Action::Delay(Duration::from_micros(300)),
    Action::Duplicate,
    Action::Reorder,
    Action::Corrupt,
];
/// For `rping`, which waits for events, and so would never get over a lost interrupt.
const PACKET_ACTIONS: &[Action] = ACTIONS.split_at(1).1;
const SAMPLES: usize = 20;
/// What the allocator's high-water mark may still gain once the first quarter is over.
const SLACK_KIB: u64 = 256;

fn setting(name: &str, default: f64) -> f64 {
    std::env::var(name).map_or(default, |text| {
        let value = text.parse().ok().filter(|&value| value > 0.0);
        value.unwrap_or_else(|| panic!("{name} must be a positive number, not {text:?}"))
    })
}

/// A short ACK timeout, 4 ms, so that lost packets cost little time.
fn builder() -> BenchBuilder {
    Bench::builder().timeout(10)
}

/// Two clients of `any.sock`, and the first one's socket.
struct Visitors {
    pair: Pair,
    link: Arc<SocketLink>,
}

#[derive(Debug, Default)]
struct Totals {
    transfers: u64,
    bytes: u64,
    clients: u64,
    migrations: u64,
    cm_connections: u64,
    faults_fired: u64,
}

#[derive(Clone, Copy, Debug)]
struct Sample {
    heap_kib: [u64; 3],
    mappings: usize,
}

struct Soak {
    /// They need their server to free what they have, and so are dropped before it.
    migrants: Migrants,
    serve: Serve,
    control: control::Client,
    roce: [Serve; 2],
    visitors: Vec<Visitors>,
    random: Rng,
    totals: Totals,
}

impl Totals {
    /// Moves random bytes by a write, a read or a send, and checks all of the target's buffer.
    fn exchange(&mut self, random: &mut Rng, Pair { a, b }: &Pair) {
        let (from, to) = if random.bool() { (a, b) } else { (b, a) };
        let start = random.usize(..BUFFER);
        let range = start..random.usize(start..=BUFFER);
        let mut expected = to.buffer.to_vec(..);
        random.fill(&mut expected[range.clone()]);
        from.buffer.write(start, &expected[range.clone()]);
        let [source, target] = [from, to].map(|side| side.buffer.sge(range.clone()));
        let (work, completing): (_, &[_]) = match random.u8(..3) {
            0 => (Work::write(source, to.buffer.remote(start)), &[from]),
            1 => (Work::read(target, from.buffer.remote(start)), &[to]),
            _ => {
                to.qp.post_receive(0, &[target]).unwrap();
                (Work::send(source), &[from, to])
            }
        };
        completing[0].qp.post(work).unwrap();
        for side in completing {
            side.cq.wait().unwrap().ok().unwrap();
        }
        let actual = to.buffer.to_vec(..);
        assert!(actual == expected, "a wrong byte after {self:?}");
        self.transfers += 1;
        self.bytes += range.len() as u64;
    }

    fn change_faults(&mut self, random: &mut Rng, serve: &Serve, actions: &[Action]) {
        let mut control = control::Client::connect(&serve.directory).unwrap();
        let faults = control.status().unwrap().faults;
        self.faults_fired += faults.iter().map(|fault| fault.fired).sum::<u64>();
        control.clear_faults().unwrap();
        for _ in 0..2 {
            let fault = Fault::new(*random.choice(actions).unwrap()).rate(0.02);
            control.inject(fault.seed(random.u64(..))).unwrap();
        }
    }
}

impl Soak {
    fn servers(&self) -> [&Serve; 3] {
        [&self.serve, &self.roce[0], &self.roce[1]]
    }

    fn arrive(&mut self) -> Visitors {
        let link = Arc::new(SocketLink::connect(self.serve.any()).unwrap());
        // SAFETY: the adapter is only ever pointed at buffers of the driver.
        unsafe { link.expose_process() }.unwrap();
        let first = Context::open_shared(link.clone(), Options::default()).unwrap();
        let stock = Options::default().features(Features::empty());
        let second = Context::open(SocketLink::connect(self.serve.any()).unwrap(), stock).unwrap();
        self.totals.clients += 2;
        let pair = Pair::new(&builder(), &first, &second);
        Visitors { pair, link }
    }

    /// They free what they have, or one is cut off with work under way, or loses its link.
    fn leave(&mut self, Visitors { pair, link }: Visitors) {
        let Pair { a, b } = &pair;
        let work = Work::write(b.buffer.sge(..), a.buffer.remote(0));
        match self.random.u8(..3) {
            0 => {}
            1 => {
                b.qp.post_all([work; 64]).unwrap();
                shutdown(&*link, Shutdown::Both).unwrap();
            }
            _ => {
                let adapter = usize::from(a.context.lid(1).unwrap()) / 2 - 1;
                self.control.set_link(adapter, 1, false).unwrap();
                b.qp.post(work).unwrap();
                assert_eq!(b.cq.wait().unwrap().status, Status::RETRY_EXCEEDED);
            }
        }
    }

    /// A client of adapter 2 whose driver fails half-way, and one that leaves in mid-message.
    fn visit_badly(&mut self) {
        let code = ReturnCode::H_NO_MEM.0;
        let failure = Fault::new(Action::FailHypercall { opcode: None, code });
        let failure = failure.adapter(2).nth(self.random.u64(1..10));
        self.control.inject(failure).unwrap();
        assert!(Context::connect(self.serve.socket(2)).is_err());

        let (raw, file) = (Raw::open(&self.serve.socket(2)), raw::memfd(4096));
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        let map = raw::map(0, 4096, 0);
        raw.call(MAP, &map, &[file.as_fd()]).unwrap();
        (raw.call(SET_IRQS, &raw::assign(0, 16), &[eventfd.as_fd(); 16])).unwrap();
        raw.send(&raw::message(0, MAP, 0, &map)[..20], &[file.as_fd()]);
        self.totals.clients += 2;
    }

    /// The steps that take long, so that only some rounds have one.
    fn migrate_or_connect(&mut self) {
        let (choice, side) = (self.random.u8(..64), self.random.usize(..2));
        if choice < 2 {
            self.change_faults(PACKET_ACTIONS);
        }
        let [near, far] = &self.roce;
        match choice {
            0 => rping::connect(&self.serve, &self.serve, "127.0.0.1"),
            1 => rping::connect(near, far, ROCE_ADDRESSES[1]),
            2..6 => {
                let mut bytes = vec![0; BUFFER];
                self.random.fill(&mut bytes);
                self.migrants.migrate(side, &bytes);
                self.totals.migrations += 1;
                return;
            }
            _ => return,
        }
        self.totals.cm_connections += 1;
    }

    fn change_faults(&mut self, actions: &[Action]) {
        for serve in [&self.serve, &self.roce[0]] {
            self.totals.change_faults(&mut self.random, serve, actions);
        }
    }

    fn round(&mut self, residents: &Pair) {
        self.change_faults(ACTIONS);
        let _unread_trace = (self.random.u8(..8) == 0).then(|| {
            let tracer = control::Client::connect(&self.serve.directory).unwrap();
            tracer.trace(TraceFilter::default()).unwrap()
        });
        if self.visitors.len() == 3 {
            let leaving = self.visitors.swap_remove(self.random.usize(..3));
            self.leave(leaving);
        }
        let arrivals = self.arrive();
        self.visitors.push(arrivals);
        self.visit_badly();
        self.migrate_or_connect();

        let [near, far] = (self.roce.each_ref()).map(|it| Context::connect(it.any()).unwrap());
        let over_roce = Pair::new(&builder(), &near, &far);
        self.totals.clients += 2;
        let visitors = self.visitors.iter().map(|visitors| &visitors.pair);
        let pairs = visitors.chain([residents, &self.migrants.pair, &over_roce]);
        for pair in std::iter::repeat_n(pairs, 8).flatten() {
            self.totals.exchange(&mut self.random, pair);
        }
    }

    fn descriptors(&self) -> usize {
        self.servers().map(Serve::descriptors).iter().sum()
    }

    /// Sends the visitors away. The servers must then hold just the descriptors that they started with.
    fn sample(&mut self, descriptors: usize) -> Sample {
        self.visitors.clear();
        eventually(|| self.descriptors() == descriptors);
        assert_eq!(self.control.status().unwrap().adapters.len(), ADAPTERS);
        let mappings = self.servers().map(|serve| {
            let maps = std::fs::read_to_string(serve.proc("maps")).unwrap();
            maps.matches("/memfd:").count()
        });
        Sample {
            heap_kib: self.servers().map(|serve| serve.statistic("RssAnon")),
            mappings: mappings.iter().sum(),
        }
    }

    /// Seconds of CPU that the test and the servers have used.
    fn cpu_time(&self) -> f64 {
        let nanoseconds = |path| {
            let text = std::fs::read_to_string(path).unwrap();
            text.split(' ').next().unwrap().parse::<f64>().unwrap()
        };
        let own = nanoseconds("/proc/thread-self/schedstat".into());
        let servers = self.servers().map(|it| nanoseconds(it.proc("schedstat")));
        (own + servers.iter().sum::<f64>()) / 1e9
    }
}

#[test]
#[ignore = "needs user namespaces and rdmacm-utils, and runs for a minute or EHCA_SOAK_SECONDS"]
fn a_long_run_ends_with_no_wrong_byte_and_no_growth() {
    machines::isolated(soak);
}

fn soak() {
    let seconds = setting("EHCA_SOAK_SECONDS", 60.0);
    let cores = setting("EHCA_SOAK_CORES", 1.0);
    rping::prepare();
    let serve = Serve::start(&["--adapters", &ADAPTERS.to_string()]);
    let residents = serve.pair_with(&builder());
    let mut soak = Soak {
        control: control::Client::connect(&serve.directory).unwrap(),
        roce: ROCE_ADDRESSES.map(|address| Serve::start(&["--roce", address])),
        migrants: Migrants::new(&serve, 3, &builder()),
        serve,
        visitors: Vec::new(),
        random: Rng::with_seed(1),
        totals: Totals::default(),
    };
    // A server opens one descriptor for good when its first client asks for interrupts.
    let _roce_residents = (soak.roce.each_ref()).map(|it| Context::connect(it.any()).unwrap());
    soak.control.clear_faults().unwrap();
    let (descriptors, start) = (soak.descriptors(), Instant::now());
    let mut samples = Vec::new();
    while samples.len() < SAMPLES {
        soak.round(&residents);
        let (earned, elapsed) = (soak.cpu_time() / cores, start.elapsed().as_secs_f64());
        std::thread::sleep(Duration::from_secs_f64((earned - elapsed).max(0.0)));
        if elapsed >= seconds * (samples.len() + 1) as f64 / SAMPLES as f64 {
            let sample = soak.sample(descriptors);
            eprintln!("{elapsed:6.0} s: {descriptors} descriptors, {sample:?}");
            samples.push(sample);
        }
    }
    eprintln!("{:?}, in {:.0} s of CPU", soak.totals, soak.cpu_time());
    let totals = &soak.totals;
    assert!(totals.faults_fired > 0 && totals.migrations > 0 && totals.cm_connections > 0);
    let (early, late) = (&samples[..SAMPLES / 4], &samples[SAMPLES * 3 / 4..]);
    let growth = |measure: &dyn Fn(&Sample) -> u64| {
        let settled = early.iter().map(measure).max().unwrap();
        let end = late.iter().map(measure).min().unwrap();
        end.saturating_sub(settled)
    };
    for server in 0..3 {
        assert!(growth(&|sample| sample.heap_kib[server]) <= SLACK_KIB);
    }
    assert_eq!(growth(&|sample| sample.mappings as u64), 0);
}
