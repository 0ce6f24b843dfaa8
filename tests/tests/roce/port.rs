//! One machine's Ethernet ports: what they show, whom they reach, and what they refuse.

use std::collections::BTreeSet;

use ehca_device::{Kind, Memory, Packet, PciFunction, PciIds, RoceCounters};
use ehca_driver::mmio::bar0::{features, features_on};
use ehca_driver::*;
use ehca_qp::wire::roce::Envelope;

use crate::simulation::*;
use crate::support::*;

fn counters(machine: &Machine) -> RoceCounters {
    machine.subnet.status().roce.unwrap().counters
}

#[test]
fn the_port_has_the_address_and_the_interfaces_mtu() -> Result<()> {
    for address in [IPV4[0], IPV6[0]] {
        let context = Machine::new(address, 1).open();
        assert_eq!((context.ports(), context.lid(1)?), (1, 0));
        assert_eq!(context.gid(1, 1)?, Endpoint::at(ip(address), 0).gids[0]);
        assert_eq!(
            context.query_port(1)?.max_mtu.get(),
            u32::from(Mtu::BYTES_1024.0)
        );
    }
    Ok(())
}

#[test]
fn adapters_that_share_the_address_stay_off_the_network() -> Result<()> {
    let machine = Machine::new(IPV4[0], 1);
    let contexts = [(); 3].map(|()| machine.open());
    for transport in [Transport::Rc, Transport::Uc, Transport::Ud] {
        for peer in &contexts {
            let (a, b) = Bench::builder()
                .transport(transport)
                .pair(&contexts[1], peer)?;
            assert_eq!(exchange(&a, &b).source_qp, a.qp.number());
        }
    }
    assert!(machine.sent().is_empty());
    Ok(())
}

#[test]
fn numbers_and_keys_are_random_and_never_shared() -> Result<()> {
    let draw = |seed| -> Result<_> {
        let machine = Machine::new(IPV4[0], seed);
        let (first, second) = (machine.open(), machine.open());
        let (mut numbers, mut keys, mut kept) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        // Enough are freed for their slots to be used again.
        for index in 0..150 {
            let (a, b) = Bench::builder().buffer_size(64).pair(&first, &second)?;
            exchange(&a, &b);
            assert!(numbers.insert(a.qp.number()) && numbers.insert(b.qp.number()));
            keys.insert(a.buffer.rkey());
            kept.extend((index % 4 == 0).then_some((a, b)));
        }
        kept.iter().for_each(|(a, b)| _ = exchange(b, a));
        Ok((numbers, keys))
    };
    let ((numbers, keys), (other_numbers, other_keys)) = (draw(1)?, draw(2)?);
    assert!(numbers.is_disjoint(&other_numbers) && keys.is_disjoint(&other_keys));
    let varying = |all: &BTreeSet<u32>| {
        all.iter()
            .zip(all.iter().skip(1))
            .fold(0, |bits, (a, b)| bits | a ^ b)
    };
    assert_eq!(
        (varying(&numbers), varying(&keys)),
        (0xff_ffff, 0xffff_feff)
    );
    Ok(())
}

#[test]
fn bad_datagrams_are_dropped_and_counted() -> Result<()> {
    let network = Network::new(IPV4, 1);
    let (_a, b) = network.connect(Bench::builder());
    let [peer, own] = &network.machines;
    let mut write = Packet::default();
    (write.kind, write.first, write.last) = (Kind::Write, true, true);
    (write.pkey, write.destination_qp, write.migrated) = (0xffff, b.qp.number(), true);
    (write.address, write.rkey, write.dma_length) = (b.buffer.address(), b.buffer.rkey(), 8);
    let send = |source, packet: &Packet, spoil: &dyn Fn(&mut Vec<u8>, Envelope)| {
        let (route, mut bytes) = (route(source, own.address), Vec::new());
        Envelope::of(&route).encode(packet, &[0xee; 8], &mut bytes);
        spoil(&mut bytes, Envelope::of(&route));
        own.subnet.simulate_arrival(source, bytes.len(), &bytes);
    };
    send(peer.address, &write, &|bytes, _| bytes.clear());
    send(peer.address, &write, &|bytes, _| bytes.truncate(12));
    send(peer.address, &write, &|bytes, envelope| {
        bytes[0] = 0xff;
        envelope.seal(bytes);
    });
    send(own.address, &write, &|_, _| {});
    send(peer.address, &write, &|bytes, _| bytes[30] ^= 1);
    send(ip("192.0.2.3"), &write, &|_, _| {});
    let mut astray = write;
    astray.destination_qp ^= 1 << 23;
    send(peer.address, &astray, &|_, _| {});
    own.subnet.settle();

    let c = counters(own);
    assert_eq!(
        [c.received, c.malformed, c.bad_crcs, c.unclaimed],
        [7, 4, 1, 1]
    );
    let status = own.subnet.status();
    assert_eq!(status.adapters[0].counters.packets_dropped, 1);
    assert!(
        status
            .to_string()
            .contains("did not come from the peer's address")
    );
    assert!(is_untouched(&b.buffer) && own.sent().is_empty());

    send(peer.address, &write, &|_, _| {});
    assert_eq!(b.buffer.to_vec(..8), [0xee; 8]);
    Ok(())
}

#[test]
fn nothing_leaves_for_an_address_that_is_not_one_machines() -> Result<()> {
    let machine = Machine::new(IPV4[0], 1);
    let context = machine.open();
    let (a, _) = Bench::builder()
        .transport(Transport::Ud)
        .pair(&context, &context)?;
    let too_long = (IPV4[1], 1025);
    for (to, length) in [
        ("224.0.0.1", 8),
        ("255.255.255.255", 8),
        ("0.0.0.0", 8),
        (IPV6[1], 8),
        too_long,
    ] {
        let path = Path::to(0).global(Endpoint::at(ip(to), 0).gids[0]);
        let address = context.create_address(1, &path)?;
        attempt(
            &a,
            Work::datagram(a.buffer.sge(..length), &address, 9, QKEY),
        );
    }
    assert_eq!((counters(&machine).unsent, machine.sent().len()), (5, 0));
    Ok(())
}

#[test]
fn infiniband_ports_reach_neither_the_network_nor_an_ethernet_port() -> Result<()> {
    let machine = Machine::new(IPV4[0], 1);
    let (ethernet, datagrams) = (machine.open(), Bench::builder().transport(Transport::Ud));
    let stock = Options::default().features(Features::empty());
    let infiniband = Context::open(LocalLink::new(&machine.subnet, Clock::Virtual)?, stock)?;
    let (a, other) = datagrams.pair(&infiniband, &infiniband)?;
    let (b, _) = datagrams.pair(&ethernet, &ethernet)?;
    exchange(&a, &other);
    b.qp.post_receive(1, &[b.buffer.sge(..)])?;
    let [own, remote] = IPV4.map(|address| Endpoint::at(ip(address), 0).gids[0]);
    for path in [
        Path::to(2),
        Path::to(2).global(own),
        Path::to(0).global(own),
        Path::to(0).global(remote),
    ] {
        let address = infiniband.create_address(1, &path)?;
        attempt(
            &a,
            Work::datagram(a.buffer.sge(..8), &address, b.qp.number(), QKEY),
        );
    }
    assert!(completions(&b.cq).is_empty() && machine.sent().is_empty());

    let guest =
        PciFunction::attach(&machine.subnet, Memory::new(), PciIds::default(), |_| {}).unwrap();
    let offered = guest.adapter().load(Bar::Control, features::OFFSET);
    assert_eq!(offered, (Features::all() - Features::ROCE).bits());
    Ok(())
}

#[test]
fn the_link_layer_changes_only_with_a_reset() {
    let machine = Machine::new(IPV4[0], 1);
    let context = machine.open();
    let adapter = context.adapter().unwrap();
    let lid = || machine.subnet.status().adapters[0].ports[0].lid;
    adapter.store(Bar::Control, features_on::OFFSET, 0);
    assert_eq!((adapter.mistakes().len(), lid()), (1, 0));
    adapter.reset();
    assert_eq!(lid(), 2);
}

#[test]
fn saving_is_refused_with_the_reason() {
    let machine = Machine::new(IPV4[0], 1);
    let context = machine.open();
    let adapter = context.adapter().unwrap();
    adapter.stop();
    let restored = machine.subnet.restore(&Subnet::new().save().unwrap());
    for refusal in [
        machine.subnet.save().err(),
        adapter.save().err(),
        restored.err(),
    ] {
        assert!(refusal.unwrap().to_string().contains("RoCE"));
    }
}
