//! 1 MiB writes between two network namespaces, beside plain UDP with the same packets and offloads.
//!
//! It needs user namespaces and the packages in `.ci/roce.packages`.

#[path = "../tests/roce/machines.rs"]
mod machines;

use std::net::UdpSocket;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use ehca_device::Runner;
use ehca_driver::{Bench, Clock, Context, LocalLink, Options, Subnet, Work};
use machines::Machine;
use nix::sys::socket::{setsockopt, sockopt};

const MIB: usize = 1 << 20;
const SAMPLE: Duration = Duration::from_millis(500);
const SAMPLES: usize = 5;
const OUTSTANDING: usize = 4;
/// What RoCE adds to a middle packet's payload: the BTH and the invariant CRC.
const HEADERS: usize = 16;

fn main() -> ExitCode {
    if !machines::is_isolated() {
        let status = machines::this_program_in_isolation().status().unwrap();
        return ExitCode::from(u8::from(!status.success()));
    }
    println!("Medians of {SAMPLES} samples in GB/s, and of their ratios to UDP with the range");
    let pair = |numbers: [u8; 2], mtu| numbers.map(|number| Machine::new(number, mtu));
    for ([a, b], mtu) in [(pair([1, 2], 9000), 4096), (pair([3, 4], 1500), 1024)] {
        let sample = |_| [udp(&a, &b, mtu), driver(&a, &b), perftest(&a, &b)];
        let samples: [_; SAMPLES] = std::array::from_fn(sample);
        for (column, name) in ["plain UDP", "Rust driver", "ib_write_bw"]
            .iter()
            .enumerate()
        {
            let [rates, ratios] = [
                samples.map(|it| it[column]),
                samples.map(|it| it[column] / it[0]),
            ]
            .map(|mut all| {
                all.sort_by(f64::total_cmp);
                all
            });
            let (rate, ratio) = (rates[SAMPLES / 2] / 1e9, ratios[SAMPLES / 2]);
            let (least, most) = (ratios[0], ratios[SAMPLES - 1]);
            println!("MTU {mtu} {name:12} {rate:5.2}  {ratio:.2} ({least:.2} to {most:.2})");
        }
    }
    ExitCode::SUCCESS
}

/// The bytes of payload that arrive in a second, while one thread sends as fast as it can.
fn udp(from: &Machine, to: &Machine, mtu: usize) -> f64 {
    let size = mtu + HEADERS;
    let [sender, receiver] = [from, to].map(|machine| {
        machine.enter();
        let socket = UdpSocket::bind((&*machine.ipv4, 0)).unwrap();
        setsockopt(&socket, sockopt::RcvBuf, &(8 * MIB)).unwrap();
        setsockopt(&socket, sockopt::SndBuf, &(8 * MIB)).unwrap();
        setsockopt(&socket, sockopt::UdpGroSegment, &true).unwrap();
        setsockopt(&socket, sockopt::UdpGsoSegment, &(size as i32)).unwrap();
        socket
    });
    let (call, destination) = (65_507 / size * size, receiver.local_addr().unwrap());
    let (source, mut target) = (vec![7; MIB], vec![0; MIB]);
    receiver.set_read_timeout(Some(SAMPLE)).unwrap();
    let (start, mut received) = (Instant::now(), 0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let calls = source.chunks_exact(call).cycle();
            for bytes in calls.take_while(|_| start.elapsed() < SAMPLE) {
                sender.send_to(bytes, destination).unwrap();
            }
        });
        while start.elapsed() < SAMPLE {
            let place = received % (MIB / call * call);
            received += receiver.recv(&mut target[place..]).unwrap_or(0);
        }
    });
    (received / size * mtu) as f64 / SAMPLE.as_secs_f64()
}

/// Two subnets in this process. This thread posts and steps the sender's, and a runner steps the other.
fn driver(from: &Machine, to: &Machine) -> f64 {
    let [(near, first), (far, second)] = [from, to].map(|machine| {
        machine.enter();
        let subnet = Subnet::new();
        subnet.use_roce(machine.ipv4.parse().unwrap()).unwrap();
        let link = LocalLink::new(&subnet, Clock::Real).unwrap();
        (subnet, Context::open(link, Options::default()).unwrap())
    });
    let (a, b) = Bench::builder()
        .buffer_size(MIB)
        .pair(&first, &second)
        .unwrap();
    let mut bytes = vec![0; MIB];
    fastrand::fill(&mut bytes);
    a.buffer.write(0, &bytes);
    let _runner = Runner::spawn(&far).unwrap();
    let (start, mut posted, mut done) = (Instant::now(), 0, 0);
    while start.elapsed() < SAMPLE {
        if posted < done + OUTSTANDING {
            a.qp.post(Work::write(a.buffer.sge(..), b.buffer.remote(0)))
                .unwrap();
            posted += 1;
        }
        near.step(start.elapsed());
        done +=
            a.cq.poll_each(OUTSTANDING, |it| _ = it.ok().unwrap())
                .unwrap();
    }
    assert!(b.buffer.to_vec(..) == bytes);
    (done * MIB) as f64 / SAMPLE.as_secs_f64()
}

/// Stock `ib_write_bw`, with each end under its own `ehca exec`.
fn perftest(from: &Machine, to: &Machine) -> f64 {
    let program = format!("ib_write_bw -x 1 -F -s {MIB} -t {OUTSTANDING} -n 1000 --report_gbits");
    let server = to.serve(&to.ipv4, &program, false);
    let output = from
        .exec(&from.ipv4, &format!("{program} {}", to.ipv4))
        .check();
    server.check();
    let row = output
        .lines()
        .find(|line| line.starts_with(&format!(" {MIB} ")));
    let average = row.and_then(|row| row.split_whitespace().nth(3)?.parse::<f64>().ok());
    average.expect(&output) * 1e9 / 8.0
}
