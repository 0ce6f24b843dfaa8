//! Connections across a network with delay, loss and small buffers.

use std::io::Cursor;
use std::time::Duration;

use ehca_device::{Action, Fault, Kind, Replay, Traced};
use ehca_driver::*;

use crate::simulation::*;
use crate::support::{Tap, scribble};

const MIB: usize = 1 << 20;

fn builder() -> BenchBuilder {
    Bench::builder().buffer_size(MIB).psn(0xff_ff00)
}

/// Posts a send, a write, a read and two atomics together, and checks what each has done.
fn every_operation(network: &mut Network, a: &Side, b: &Side, length: usize) -> Result<()> {
    let part = |index: usize| index * MIB / 4..index * MIB / 4 + length;
    let (ours, theirs) = (scribble(&a.buffer, MIB, 1), scribble(&b.buffer, MIB, 2));
    let (word, second) = (MIB - 8, MIB - 16);
    b.buffer.write(word, &5_u64.to_ne_bytes());
    b.qp.post_receive(1, &[b.buffer.sge(part(0))])?;
    b.qp.post_receive(2, &[])?;
    a.qp.post_all([
        Work::send(a.buffer.sge(part(0))).immediate(7),
        Work::read(a.buffer.sge(part(1)), b.buffer.remote(part(1).start)),
        Work::fetch_add(a.buffer.sge(word..), b.buffer.remote(word), 3),
        Work::write(a.buffer.sge(part(2)), b.buffer.remote(part(2).start)).immediate(8),
        Work::compare_swap(a.buffer.sge(second..word), b.buffer.remote(word), 8, 13),
    ])?;
    for _ in 0..5 {
        network.wait(&a.cq).ok()?;
    }
    for immediate in [7, 8] {
        let done = network.wait(&b.cq).ok()?;
        assert_eq!(
            (done.length, done.immediate),
            (length as u32, Some(immediate))
        );
    }
    assert!(
        [0, 2]
            .iter()
            .all(|&it| b.buffer.to_vec(part(it)) == ours[part(it)])
    );
    assert!(a.buffer.to_vec(part(1)) == theirs[part(1)]);
    assert_eq!(
        a.buffer.to_vec(second..),
        [8_u64, 5].map(u64::to_ne_bytes).concat()
    );
    assert_eq!(b.buffer.to_vec(word..), 13_u64.to_ne_bytes());
    Ok(())
}

#[test]
fn every_reliable_operation_survives_loss() -> Result<()> {
    for seed in 0..24 {
        let mut network = Network::new([IPV4, IPV6][seed as usize % 2], seed);
        network.loss = [0.0, 0.02, 0.08][seed as usize % 3];
        let (a, b) = network.connect(builder().read_depth([1, 2, 4, 16][seed as usize / 6]));
        for length in [0, 1, 1024, 32 * 1024, 32 * 1024 + 1, 150_001] {
            every_operation(&mut network, &a, &b, length)?;
        }
    }
    Ok(())
}

#[test]
fn unreliable_messages_cross_and_a_datagram_comes_with_its_ip_header() -> Result<()> {
    for (addresses, transport, length, header) in [
        (IPV4, Transport::Uc, 20_000, 0),
        (IPV4, Transport::Ud, 1024, 40),
        (IPV6, Transport::Ud, 3, 40),
    ] {
        let mut network = Network::new(addresses, 1);
        let (a, b) = network.connect(builder().transport(transport));
        let bytes = scribble(&a.buffer, length, 1);
        b.qp.post_receive(1, &[b.buffer.sge(..)])?;
        a.qp.post(a.send(a.buffer.sge(..length)))?;
        let done = network.wait(&b.cq).ok()?;
        assert_eq!(done.source_qp, a.qp.number());
        assert!(b.buffer.to_vec(header..done.length as usize) == bytes);
        let source = a.context.gid(1, 1)?;
        let header_kind = if addresses == IPV4 { 2 } else { 1 };
        assert!(header == 0 || done.service_level == header_kind);
        match (header, addresses == IPV4) {
            (0, _) => {}
            (_, true) => assert_eq!(b.buffer.to_vec(32..40), [192, 0, 2, 1, 192, 0, 2, 2]),
            (_, false) => assert_eq!(b.buffer.to_vec(8..24), source),
        }
    }
    Ok(())
}

/// Moves 4 MiB, and gives the number of packets that carried data.
fn transfer(network: &mut Network, kind: Kind) -> Result<usize> {
    let (a, b) = network.connect(builder().read_depth(16));
    let bytes = scribble(
        if kind == Kind::Write {
            &a.buffer
        } else {
            &b.buffer
        },
        MIB,
        1,
    );
    let work = if kind == Kind::Write {
        Work::write
    } else {
        Work::read
    };
    a.qp.post_all([(); 4].map(|()| work(a.buffer.sge(..), b.buffer.remote(0))))?;
    for _ in 0..4 {
        network.wait(&a.cq).ok()?;
    }
    assert!(a.buffer.to_vec(..) == bytes && b.buffer.to_vec(..) == bytes);
    Ok(network.packets.iter().filter(|it| it.kind == kind).count())
}

#[test]
fn the_window_opens_to_fill_a_long_path() -> Result<()> {
    for kind in [Kind::Write, Kind::ReadResponse] {
        let mut network = Network::new(IPV4, 1);
        network.delay = Duration::from_millis(5);
        assert_eq!(transfer(&mut network, kind)?, 4096);
        // The first window alone would need 128 round trips.
        assert!(network.now < 16 * 2 * network.delay, "{:?}", network.now);
    }
    Ok(())
}

#[test]
fn a_sender_backs_off_from_a_small_buffer() -> Result<()> {
    for kind in [Kind::Write, Kind::ReadResponse] {
        let mut network = Network::new(IPV4, 1);
        network.capacity = 100;
        let packets = transfer(&mut network, kind)?;
        assert!((4097..5000).contains(&packets), "{kind:?}: {packets}");
    }
    Ok(())
}

/// Soft-RoCE acknowledges only a packet that asks.
#[test]
fn a_long_message_asks_for_acknowledgements_on_the_way() -> Result<()> {
    let mut network = Network::new(IPV4, 1);
    transfer(&mut network, Kind::Write)?;
    let writes: Vec<_> = network
        .packets
        .iter()
        .filter(|it| it.kind == Kind::Write)
        .collect();
    assert!(writes.split(|it| it.ack_request).all(|run| run.len() < 64));
    Ok(())
}

/// Soft-RoCE's packets come one by one.
#[test]
fn within_a_message_only_a_packet_that_asks_is_acknowledged() -> Result<()> {
    let network = Network::new(IPV4, 1);
    let (a, b) = network.connect(builder());
    let [sender, receiver] = &network.machines;
    a.qp.post(Work::write(a.buffer.sge(..20 * 1024), b.buffer.remote(0)))?;
    sender.subnet.settle();
    let mut answered = Vec::new();
    for (index, datagram) in sender.sent().iter().enumerate() {
        (receiver.subnet).simulate_arrival(sender.address, datagram.len(), datagram);
        receiver.subnet.settle();
        answered.extend(receiver.sent().iter().map(|_| index));
    }
    assert_eq!(answered, [15, 19]);
    Ok(())
}

#[test]
fn a_dead_peer_is_tried_ever_more_slowly_and_then_given_up() -> Result<()> {
    let mut network = Network::new(IPV4, 1);
    network.loss = 1.0;
    let (a, _b) = network.connect(builder().timeout(10).retry_count(3));
    a.qp.post(Work::send(a.buffer.sge(..8)))?;
    assert_eq!(network.wait(&a.cq).status, Status::RETRY_EXCEEDED);
    assert_eq!(
        network.now,
        Duration::from_nanos((4096 << 10) * (1 + 2 + 4 + 8))
    );
    let status = network.machines[0].subnet.status().to_string();
    assert!(status.contains("the peer is at 192.0.2.2"), "{status}");
    Ok(())
}

#[test]
fn faults_traces_captures_and_recordings_work_on_the_link() -> Result<()> {
    let mut network = Network::new(IPV4, 1);
    let subnet = network.machines[0].subnet.clone();
    let recording = Tap::default();
    subnet.record(recording.clone()).unwrap();
    let (a, b) = network.connect(builder());
    let (trace, capture) = (subnet.trace(), Tap::on(&subnet));
    let faults = [
        Fault::new(Action::Drop).qp(a.qp.number()).nth(5),
        Fault::new(Action::Duplicate)
            .kind(Kind::ReadResponse)
            .nth(3),
        Fault::new(Action::Reorder).kind(Kind::Write).nth(2),
    ];
    let faults = faults.map(|fault| subnet.inject(fault).unwrap());
    every_operation(&mut network, &a, &b, 50_000)?;
    assert_eq!(faults.map(|fault| subnet.fired(fault)), [1; 3]);

    let events = trace.take();
    let arrival = events
        .iter()
        .find(|it| matches!(it.what, Traced::Arrived { .. }));
    let arrival = arrival.unwrap().to_string();
    assert!(arrival.contains("192.0.2.2 to 192.0.2.1"), "{arrival}");
    // The first record has ERF's type for IPv4, and then that header.
    let file = capture.file(&subnet);
    assert_eq!((file[48], file[56]), (22, 0x45));

    subnet.end_recording().unwrap();
    let mut replay = Replay::open(Cursor::new(recording.file(&subnet))).unwrap();
    replay.finish().unwrap();
    let counters = |subnet: &Subnet| subnet.status().roce.unwrap().counters;
    assert_eq!(counters(replay.subnet()), counters(&subnet));
    Ok(())
}
