//! Management datagrams, to the subnet administrator and to an adapter's own agents.

use ehca_device::{Packet, Subnet, Transport};
use ehca_qp::wire;

use super::guest::{DATA, DATA_SIZE, Guest, PAGE, QKEY};
use super::input::Input;
use super::scene::Scene;

const GRH_SIZE: u64 = 40;
/// Where a region's first byte is in memory, since its pages are backwards.
const REPLY: u64 = DATA + DATA_SIZE - PAGE + GRH_SIZE;
const RECORD: usize = 56;

/// Each request gets at most one reply, which is a response to it. Counts those that say success.
pub fn datagrams(bytes: &[u8]) -> u64 {
    let input = &mut Input(bytes);
    // With no input, it is all stock and valid.
    let valid = &mut Input(&[]);
    let mut scene = Scene::new(Subnet::new(), valid);
    let (mut successes, mut has_receive) = (0, [false; 2]);
    while input.has_more() {
        let (side, port) = (input.below(2) as usize, input.pick(&[1, 2]));
        if input.rarely() {
            let pkeys = [0xffff, input.pick(&[0, 5, 0x8005]), input.near(0_u8) as u16];
            scene.subnet.set_pkeys(side, port, &pkeys).unwrap();
            scene.subnet.set_link(side, port, input.flag()).unwrap();
        }
        let request = request(&scene, side, input);
        let guest = &mut scene.guests[side];
        if !std::mem::replace(&mut has_receive[side], true) {
            guest.post_receive(0, &[GRH_SIZE + 256], valid);
        }
        let Some(reply) = ask(guest, &request, input) else {
            continue;
        };
        has_receive[side] = false;
        assert!(request[3] < 0x80 && reply[3] >= 0x80);
        assert_eq!(
            (&reply[..3], &reply[8..24]),
            (&request[..3], &request[8..24])
        );
        successes += u64::from(reply[4..6] == [0, 0]);
    }
    scene.finish();
    successes
}

fn ask(guest: &Guest, request: &[u8; 256], input: &mut Input) -> Option<[u8; 256]> {
    let (mut packet, mut bytes) = (Packet::default(), Vec::new());
    (packet.transport, packet.first, packet.last) = (Transport::Ud, true, true);
    (packet.pkey, packet.qkey) = (0xffff, QKEY);
    (packet.slid, packet.source_qp) = (guest.lid(1), 1);
    (packet.dlid, packet.destination_qp) = if input.rarely() { (2, 2) } else { (1, 1) };
    wire::encode(&packet, request, &mut bytes);

    let subnet = guest.adapter.subnet();
    let received = || subnet.status().adapters[guest.adapter.index()].counters;
    let before = received();
    subnet.inject_packet(&bytes);
    subnet.settle();
    let after = received();
    assert!(after.packets_received <= before.packets_received + 1);
    let cq = guest.cq_page + ehca_mmio::cqtemm::cqx_feca::OFFSET;
    (after.bytes_received > before.bytes_received).then(|| {
        guest.adapter.store(ehca_device::Bar::Pages, cq, 1);
        guest.read(REPLY)
    })
}

fn request(scene: &Scene, side: usize, input: &mut Input) -> [u8; 256] {
    let (own_gid, mut mad) = (scene.gids[side][0], [0; 256]);
    let method = input.pick(&[0x01, 0x02, 0x02, 0x12, 0x15]);
    let attribute = input.pick(&[0x38, 0x38, 0x38, 0x35, 0x01, 0x11, 0x12, 0x20]);
    mad[..4].copy_from_slice(&[1, 3, 2, method]);
    (mad[15], mad[17]) = (input.byte(), attribute);
    let record = &mut mad[RECORD..];
    let usual_mask = if attribute == 0x35 {
        record[8..24].copy_from_slice(&input.pick(scene.gids.as_flattened()));
        record[24..40].copy_from_slice(&own_gid);
        0xc
    } else {
        let broadcast = 0xff12_401b_ffff_0000_0000_0000_ffff_ffff;
        let assigned = 0xff12_a01b << 96 | 0xc001;
        let mgid = input.pick(&[broadcast, 0, assigned, u128::MAX, u128::MAX - 1]);
        record[..16].copy_from_slice(&mgid.to_be_bytes());
        record[16..32].copy_from_slice(&own_gid);
        record[40..42].copy_from_slice(&input.pick(&[[0xff, 0xff], [0x80, 5]]));
        record[48] = input.pick(&[1, 2, 4, 8, 0xf]);
        input.pick(&[0x1_0003, 0x1_30c7, 1, 0])
    };
    input.scramble(&mut record[32..58]);
    let mask = usual_mask | if input.rarely() { input.number() } else { 0 };
    mad[48..RECORD].copy_from_slice(&mask.to_be_bytes());
    input.scramble(&mut mad[..RECORD + 32]);
    mad
}
