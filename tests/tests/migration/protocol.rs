//! Migration over vfio-user.

use std::io::Seek;
use std::os::fd::AsFd;
use std::sync::Arc;

use ehca_device::{Replay, Subnet};
use ehca_driver::{Bench, Context, Mtu, Options, Side, Work};
use libc::{EBUSY, EINVAL, ENOTSUP};
use rustix::event::{EventfdFlags, eventfd};

use crate::assert_connected;
use crate::raw::*;
use crate::vmm::*;

const PART: usize = 2 << 20;

/// Two guests on the first two adapters. Their connection allows 1 ms for an answer, and no retry.
fn connect(served: &Served) -> ([Arc<Machine>; 2], Side, Side) {
    let machines = [0, 1].map(|index| Machine::new(&served.socket(index)));
    let [first, second] =
        (machines.clone()).map(|link| Context::open_shared(link, Options::default()).unwrap());
    let builder = Bench::builder().buffer_size(4 * PART).mtu(Mtu(1));
    let builder = builder.timeout(8).retry_count(0);
    let (a, b) = builder.pair(&first, &second).unwrap();
    (machines, a, b)
}

/// The server steps between its turns for a client, so the adapter runs for a few steps and no more.
fn run_briefly(raw: &Raw) {
    let mut messages = message(0, FEATURE, NO_REPLY, &state_request(RUNNING));
    messages.extend(message(0, READ, NO_REPLY, &access(0, 0, 8)).repeat(64));
    messages.extend(message(1, FEATURE, 0, &state_request(STOP)));
    raw.send(&messages, &[]);
    raw.reply(1, FEATURE).unwrap();
}

#[test]
fn two_adapters_move_to_another_server_in_mid_transfer() {
    let (old, new) = (Served::new(Subnet::new()), Served::new(Subnet::new()));
    let (machines, a, b) = connect(&old);
    let mut noise = vec![0; 3 * PART];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    a.buffer.write(0, &noise[..2 * PART]);
    b.buffer.write(2 * PART, &noise[2 * PART..]);
    machines[0].host().raw.enter(STOP).unwrap();
    let part = |index: usize| index * PART..(index + 1) * PART;
    b.qp.post_receive(9, &[b.buffer.sge(part(1))]).unwrap();
    let works = [
        Work::read(a.buffer.sge(part(2)), b.buffer.remote(2 * PART)),
        Work::write(a.buffer.sge(part(0)), b.buffer.remote(0)),
        Work::send(a.buffer.sge(part(1))),
    ];
    a.qp.post_all(works).unwrap();

    // Each goes to the socket that has the other's LIDs.
    let targets = [1, 0].map(|index| Host::new(&new.socket(index)));
    for (machine, target) in machines.iter().zip(&targets) {
        machine.host().raw.start_logging();
        machine.host().copy_to(target, 0, MEMORY);
    }
    let copy_dirty_pages = |side: usize| {
        let source = machines[side].host();
        let pages = source.raw.dirty_pages();
        (pages.iter()).for_each(|page| source.copy_to(&targets[side], page * PAGE, PAGE));
        pages.len()
    };
    run_briefly(&machines[0].host().raw);
    let first_pass = [0, 1].map(copy_dirty_pages);
    run_briefly(&machines[0].host().raw);
    for side in 0..2 {
        let saved = machines[side].host().raw.save();
        targets[side].raw.restore(&saved).unwrap();
    }
    let second_pass = [0, 1].map(copy_dirty_pages);
    for pages in [first_pass, second_pass].into_iter().flatten() {
        assert!((2..PART / PAGE).contains(&pages), "{pages} pages");
    }
    assert_eq!([0, 1].map(copy_dirty_pages), [0, 0]);
    assert_eq!(a.cq.poll().unwrap(), None, "nothing is complete yet");

    for (machine, target) in machines.iter().zip(targets) {
        assert!(machine.host().read(0, MEMORY) == target.read(0, MEMORY));
        machine.move_to(target);
    }
    drop(old);
    for machine in &machines {
        machine.host().raw.enter(RUNNING).unwrap();
    }
    for side in [&a, &a, &a, &b] {
        side.cq.wait().unwrap().ok().unwrap();
    }
    assert!(a.buffer.to_vec(..3 * PART) == noise && b.buffer.to_vec(..3 * PART) == noise);
    assert_connected(&b, &a);
    assert_eq!([&a, &b].map(|side| side.context.lid(1).unwrap()), [2, 4]);
}

#[test]
fn the_source_and_its_copy_never_both_run() {
    let served = Served::new(Subnet::new());
    let (machines, a, b) = connect(&served);
    let target = Host::new(&served.socket(2));
    let saved = machines[0].host().raw.save();
    machines[0].host().raw.enter(RUNNING).unwrap();
    assert_eq!(target.raw.restore(&saved), Err(EBUSY));
    assert_eq!(target.raw.state(), STOP);

    // The migration is cancelled after the target has loaded.
    target.raw.restore(&machines[0].host().raw.save()).unwrap();
    machines[0].host().raw.enter(RUNNING).unwrap();
    assert_eq!(target.raw.enter(RUNNING), Err(EBUSY));
    assert_connected(&b, &a);

    target.raw.restore(&machines[0].host().raw.save()).unwrap();
    machines[0].host().copy_to(&target, 0, MEMORY);
    target.raw.enter(RUNNING).unwrap();
    let source = machines[0].move_to(target);
    assert_eq!(source.raw.enter(RUNNING), Err(EBUSY));
    source.raw.call(RESET, &[], &[]).unwrap();
    assert_eq!(source.raw.state(), RUNNING);
    assert_connected(&b, &a);
    let adapters = served.subnet.status().adapters;
    assert!(adapters.iter().map(|it| it.ports[0].lid).eq([6, 4, 2]));
}

#[test]
fn features_are_probed_and_misuse_is_refused() {
    let served = Served::new(Subnet::new());
    let raw = Raw::open(&served.socket(0));
    for (feature, methods) in [(1, GET), (2, GET | SET), (6, SET), (7, SET), (8, GET)] {
        for asked in [0, GET, SET, GET | SET] {
            let probed = raw.feature(PROBE | asked | feature, &[]);
            assert_eq!(probed.is_ok(), asked & !methods == 0, "{feature} {asked:x}");
        }
    }
    assert_eq!(raw.feature(PROBE | 3, &[]), Err(ENOTSUP));
    assert_eq!(raw.feature(GET | 1, &[]), Ok(longs(&[1])));
    let report = |address, length, unit| [words(&[!0, GET | 8]), longs(&[address, length, unit])];
    let refuse = |command, body: &[u8]| {
        assert_eq!(raw.call(command, body, &[]), Err(EINVAL), "{body:x?}");
        assert_eq!(raw.state(), RUNNING);
    };
    refuse(FEATURE, &report(0, 4096, 4096).concat());
    raw.start_logging();
    for (address, length, unit) in [(0, 0, 1), (!0, 2, 1), (0, 1, 0), (0, 1, 3), (0, !0, 1)] {
        refuse(FEATURE, &report(address, length, unit).concat());
    }
    for state in [0, 5, 6, 7, 8] {
        refuse(FEATURE, &state_request(state));
    }
    refuse(FEATURE, &words(&[16, GET | SET | STATE, STOP, 0]));
    refuse(FEATURE, &words(&[15, GET | STATE]));
    refuse(FEATURE, &words(&[24, SET | 6, 4096, 0, 1, 0]));
    refuse(DATA_READ, &words(&[16, 8]));
    refuse(DATA_WRITE, &words(&[8, 4, 0]));

    // A client that has not asked for our limit sends the protocol's 1 MiB.
    raw.enter(RESUMING).unwrap();
    let request = [words(&[8, 1 << 20]), vec![0; 1 << 20]].concat();
    std::io::Write::write_all(&mut &raw.0, &message(1, DATA_WRITE, 0, &request)).unwrap();
    raw.reply(1, DATA_WRITE).unwrap();
    assert_eq!((raw.enter(RUNNING), raw.state()), (Err(EINVAL), STOP));
}

#[test]
fn an_interrupt_that_no_descriptor_has_taken_moves_too() {
    let served = Served::new(Subnet::new());
    let [source, target] = [0, 1].map(|index| Raw::open(&served.socket(index)));
    source.call(SET_IRQS, &trigger(3), &[]).unwrap();
    let eventfd = eventfd(0, EventfdFlags::NONBLOCK).unwrap();
    (target.call(SET_IRQS, &assign(3, 1), &[eventfd.as_fd()])).unwrap();
    let has_fired = || rustix::io::read(&eventfd, &mut [0; 8]).is_ok();
    target.restore(&source.save()).unwrap();
    assert!(!has_fired());
    target.enter(RUNNING).unwrap();
    assert!(has_fired());
}

#[test]
fn a_recording_holds_stops_and_allows_no_restore() {
    let (subnet, mut file) = (Subnet::new(), memfd(0));
    subnet.record(file.try_clone().unwrap()).unwrap();
    let served = Served::new(subnet);
    let (machines, a, b) = connect(&served);
    let saved = machines[1].host().raw.save();
    (a.qp
        .post(Work::write(a.buffer.sge(..8), b.buffer.remote(0))))
    .unwrap();
    assert_eq!(
        a.cq.wait_for(std::time::Duration::from_millis(20)).unwrap(),
        None
    );
    assert_eq!(machines[1].host().raw.restore(&saved), Err(EINVAL));
    machines[1].host().raw.enter(RUNNING).unwrap();
    a.cq.wait().unwrap().ok().unwrap();

    served.subnet.end_recording().unwrap();
    file.rewind().unwrap();
    Replay::open(file).unwrap().finish().unwrap();
}
