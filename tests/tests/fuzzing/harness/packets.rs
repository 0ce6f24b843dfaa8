//! Packets on the wire, with their CRCs made right.

use ehca_device::{Bar, Grh, Kind, Packet, Psn, Subnet, Syndrome, Transport};
use ehca_mmio::hypercall::ServiceType;
use ehca_mmio::qptemm::{qpx_nrpsn, qpx_nspsn};
use ehca_qp::wire;

use super::guest::{Guest, QKEY};
use super::input::Input;
use super::scene::{CONNECTED, Scene};

/// Forges packets into a live connection. None may write where no key allows.
pub fn packets(bytes: &[u8]) -> u64 {
    let input = &mut Input(bytes);
    let mut scene = Scene::new(Subnet::new(), input);
    while input.has_more() {
        if input.flag() {
            scene.act(input);
            continue;
        }
        let mut bytes = forge(&scene, input);
        if input.rarely() {
            bytes.resize(20 + input.below(100) as usize, 0);
        }
        let headers = bytes.len().min(90);
        input.scramble(&mut bytes[..headers]);
        wire::seal(&mut bytes);
        if let Ok((packet, payload)) = wire::decode(&bytes) {
            let mut again = Vec::new();
            wire::encode(&packet, payload, &mut again);
            assert_eq!(wire::decode(&again), Ok((packet, payload)));
        }
        scene.subnet.inject_packet(&bytes);
        scene.subnet.step(scene.subnet.now());
    }
    let arrived = scene.finish();
    scene.guests.iter().for_each(Guest::assert_guards_are_whole);
    arrived
}

/// Something that the peer of one end might send, up to its CRCs.
fn forge(scene: &Scene, input: &mut Input) -> Vec<u8> {
    use {Kind::*, Syndrome::*};
    let (side, port) = (input.below(2) as usize, 1 + u8::from(input.rarely()));
    let (guest, mut packet) = (&scene.guests[side], Packet::default());
    let queue = &guest.queues[CONNECTED];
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
    (packet.transport, packet.kind) = match scene.service {
        ServiceType::UD => (Transport::Ud, Send),
        ServiceType::UC => (Transport::Uc, input.pick(&kinds[..2])),
        _ => (Transport::Rc, input.pick(&kinds)),
    };
    let places = [[true, true], [true, false], [false, false], [false, true]];
    [packet.first, packet.last] = places[input.below(8).saturating_sub(4) as usize];
    (packet.slid, packet.dlid) = (scene.guests[1 - side].lid(port), guest.lid(port));
    packet.grh = input.rarely().then(|| Grh {
        destination_gid: scene.gids[side][usize::from(port - 1)],
        ..Grh::default()
    });
    (packet.pkey, packet.qkey) = (0xffff, QKEY);
    packet.migrated = input.flag();
    packet.destination_qp = input.near(queue.number) as u32;

    let (register, behind) = match packet.kind.is_response() {
        true => (qpx_nspsn::OFFSET, 1 + input.below(6)),
        false => (qpx_nrpsn::OFFSET, input.below(16).saturating_sub(11)),
    };
    let next = guest.adapter.load(Bar::Pages, queue.page + register);
    packet.psn = Psn::new(input.near(next.wrapping_sub(behind)) as u32);
    packet.syndrome = match input.below(12) {
        0 => Rnr(input.byte()),
        1 => SequenceError,
        2 => input.pick(&[InvalidRequest, AccessError, OperationError]),
        _ => Ack,
    };
    (packet.address, packet.rkey) = guest.place(input);
    packet.immediate = input.flag().then_some(1);
    packet.invalidate = input.flag().then(|| guest.key_to_invalidate(input));
    let mtu = 128_u32 << scene.attributes.path_mtu.get();
    let length = match packet.kind {
        Send | Write | ReadResponse if packet.last => input.pick(&[8, 0, mtu, 256]),
        Send | Write | ReadResponse => mtu,
        _ => 0,
    };
    let whole = match packet.kind {
        Write if packet.last => length,
        _ => mtu + input.pick(&[8, mtu, 256]),
    };
    packet.dma_length = input.near(whole) as u32;

    let (payload, mut bytes) = (vec![0xee; input.near(length) as usize % 5000], Vec::new());
    wire::encode(&packet, &payload, &mut bytes);
    bytes.truncate(bytes.len() - 6);
    bytes
}
