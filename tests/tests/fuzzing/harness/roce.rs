//! Datagrams from the network, at a RoCE port with a live connection.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ehca_device::{Grh, Kind, Packet, Psn, Subnet, Syndrome, Transport};
use ehca_driver::{Connection, Context, Endpoint, Mtu, QpOptions, Rights, Work};
use ehca_qp::wire::roce::Envelope;

use super::input::Input;

const MTU: u32 = 256;
const QKEY: u32 = 0x1111_1111;

/// Gives the parser raw bytes, and the port forged ones with right CRCs. None may write where no key allows.
pub fn roce(bytes: &[u8]) -> u64 {
    let input = &mut Input(bytes);
    let [own, peer]: [IpAddr; 2] = match input.flag() {
        true => [1, 2].map(|last| Ipv4Addr::new(192, 0, 2, last).into()),
        false => [1, 2].map(|last| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last).into()),
    };
    let grh = Grh {
        source_gid: Endpoint::at(peer, 0).gids[0],
        destination_gid: Endpoint::at(own, 0).gids[0],
        ..Grh::default()
    };
    let envelope = Envelope::of(&grh);
    let subnet = Subnet::new();
    subnet.simulate_roce(own, 1500, 1, |_, _| {}).unwrap();
    let context = Context::attach(&subnet).unwrap();
    let (pd, cq) = (context.create_pd(), context.create_cq(4096).unwrap());
    let transport = input.pick(&[Transport::Rc, Transport::Rc, Transport::Uc, Transport::Ud]);
    let options = QpOptions::default().transport(transport);
    let qp = pd.create_qp(&cq, &cq, &options).unwrap();
    let settings = Connection::default().mtu(Mtu::BYTES_256);
    match transport {
        Transport::Ud => qp.start_datagrams(&settings).unwrap(),
        _ => qp.connect(&Endpoint::at(peer, 7), &settings).unwrap(),
    }
    let open = pd.allocate(1 << 16).unwrap();
    let closed = pd
        .allocate_with(1 << 12, Rights::LOCAL_WRITE, Default::default())
        .unwrap();

    subnet.simulate_arrival(peer, bytes.len(), bytes);
    while input.has_more() {
        let (local, remote) = (open.sge(..input.below(20_000) as usize), open.remote(0));
        match input.below(8) {
            0 | 1 => _ = qp.post_receive(0, &[open.sge(..4096)]),
            2 if transport == Transport::Rc => {
                _ = qp.post(input.pick(&[Work::read, Work::write])(local, remote));
            }
            _ => {}
        }
        subnet.step(subnet.now() + Duration::from_micros(1 << input.below(18)));

        let (mut packet, now) = (Packet::default(), qp.query().unwrap());
        (packet.transport, packet.kind) = (transport, kind(transport, input));
        (packet.pkey, packet.qkey, packet.migrated) = (0xffff, QKEY, true);
        packet.destination_qp = input.near(qp.number()) as u32;
        let psn = match packet.kind.is_response() {
            true => now.send_psn.wrapping_sub(1 + input.below(40) as u32),
            false => now.receive_psn,
        };
        packet.psn = Psn::new(input.near(psn) as u32);
        if input.rarely() {
            packet.syndrome = input.pick(&[Syndrome::SequenceError, Syndrome::Rnr(1)]);
        }
        let target = if input.rarely() { &closed } else { &open };
        packet.address = input.near(target.address());
        packet.rkey = input.near(target.rkey()) as u32;
        let has_payload = matches!(packet.kind, Kind::Send | Kind::Write | Kind::ReadResponse);
        let count = match has_payload && transport != Transport::Ud {
            true => 1 + input.below(4) as u32,
            false => 1,
        };
        packet.dma_length = input.near(count * MTU) as u32;

        // Datagrams of one size arrive together, as the kernel joins them.
        let mut datagrams = Vec::new();
        for index in 0..count {
            (packet.first, packet.last) = (index == 0, index + 1 == count);
            let length = input.near(u32::from(has_payload) * MTU) as usize % 5000;
            let mut datagram = Vec::new();
            envelope.encode(&packet, &vec![0xee; length], &mut datagram);
            let headers = datagram.len().min(44);
            input.scramble(&mut datagram[..headers]);
            envelope.seal(&mut datagram);
            datagrams.push(datagram);
            packet.psn = packet.psn + 1;
        }
        for run in datagrams.chunk_by(|a, b| a.len() == b.len()) {
            let size = input.near(run[0].len() as u64) as usize;
            subnet.simulate_arrival(peer, size, &run.concat());
        }
    }
    assert!((0..2000).any(|_| !subnet.step(subnet.now()).busy));
    assert!(closed.to_vec(..).iter().all(|&byte| byte == 0));
    subnet.status().adapters[0].counters.bytes_received
}

fn kind(transport: Transport, input: &mut Input) -> Kind {
    use Kind::*;
    let kinds = [
        Send,
        Write,
        ReadRequest,
        CompareSwap,
        FetchAdd,
        ReadResponse,
        Acknowledge,
        AtomicAcknowledge,
    ];
    match transport {
        Transport::Ud => Send,
        Transport::Uc => input.pick(&kinds[..2]),
        Transport::Rc => input.pick(&kinds),
    }
}
