//! Messages, good and bad, and interrupts.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use ehca_device::mmio::hypercall::Opcode;
use ehca_device::mmio::query::HcaBlock;
use libc::{EINVAL, ENOTSUP};
use rustix::event::{EventfdFlags, eventfd};
use zerocopy::FromBytes;

use crate::raw::*;
use crate::serve;

fn new_eventfd() -> OwnedFd {
    eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap()
}

fn take_count(eventfd: &OwnedFd) -> u64 {
    let mut count = [0; 8];
    _ = rustix::io::read(eventfd, &mut count);
    u64::from_ne_bytes(count)
}

#[test]
fn the_vfio_user_crate_drives_the_server() {
    let served = serve();
    let mut client = vfio_user::Client::new(&served.socket).unwrap();
    let sizes: Vec<_> = (0..9)
        .map(|index| client.region(index).unwrap().size)
        .collect();
    assert_eq!(sizes, [0x4000, 0, 1 << 30, 0, 0, 0, 0, 4096, 0]);
    let mut ids = [0; 4];
    client.region_read(7, 0, &mut ids).unwrap();
    assert_eq!(ids, [0x14, 0x10, 0xca, 0xe4]);

    let ram = memfd(0x3000);
    client
        .dma_map(0x1000, 5 << 32, 0x2000, ram.as_raw_fd())
        .unwrap();
    client.reset().unwrap();
    let mut mailbox = [[0; 8]; 10];
    client.region_read(0, 0x18, &mut mailbox[0]).unwrap();
    mailbox[1] = (5u64 << 32 | 0x1000).to_be_bytes();
    mailbox[9] = Opcode::H_QUERY_HCA.0.to_be_bytes();
    client
        .region_write(0, 0x100, mailbox.as_flattened())
        .unwrap();
    client
        .region_read(0, 0x100, mailbox.as_flattened_mut())
        .unwrap();
    assert_eq!(mailbox[9], [0; 8]);
    let mut page = [0; 4096];
    ram.read_exact_at(&mut page, 0x2000).unwrap();
    assert_eq!(HcaBlock::read_from_prefix(&page).unwrap().0.num_ports, 2);
    client.dma_unmap(5 << 32, 0x2000).unwrap();

    assert_eq!(client.get_irq_info(2).unwrap().count, 16);
    let eventfds = [(); 16].map(|()| new_eventfd());
    client
        .set_irqs(2, 0x24, 0, 16, &eventfds.each_ref().map(AsRawFd::as_raw_fd))
        .unwrap();
    for vector in 0..16 {
        client.set_irqs(2, 0x21, vector, 16 - vector, &[]).unwrap();
    }
    assert_eq!(
        eventfds.each_ref().map(take_count),
        std::array::from_fn(|vector| vector as u64 + 1)
    );
}

#[test]
fn interrupts_follow_qemus_sequence_and_none_is_lost() {
    let served = serve();
    let (raw, eventfd) = (Raw::open(&served.socket), new_eventfd());
    let set = |body: Vec<u8>, descriptors: &[_]| raw.call(SET_IRQS, &body, descriptors).unwrap();
    set(assign(0, 1), &[]);
    set(trigger(4), &[]);
    assert_eq!(raw.load(0x3000).swap_bytes(), 1 << 4);
    set(assign(4, 1), &[eventfd.as_fd()]);
    assert_eq!((take_count(&eventfd), raw.load(0x3000)), (1, 0));

    raw.call(13, &[], &[]).unwrap();
    for _ in 0..3000 {
        raw.send(&message(0, SET_IRQS, NO_REPLY, &trigger(4)), &[]);
    }
    raw.assert_alive();
    assert_eq!(take_count(&eventfd), 3000);

    set(words(&[20, 0x21, 2, 0, 0]), &[]);
    set(trigger(4), &[]);
    assert_eq!(take_count(&eventfd), 0);
}

#[test]
fn a_bad_handshake_ends_only_that_connection() {
    let served = serve();
    let major_nine = [9u16, 0].map(u16::to_ne_bytes).concat();
    for (command, body, errno) in [
        (VERSION, &b""[..], EINVAL),
        (VERSION, b"\0\0\0\0{}", EINVAL),
        (VERSION, b"\0\0\0\0{\"capabilities\":\0", EINVAL),
        (VERSION, &major_nine, ENOTSUP),
        (READ, &access(0, 0, 8), EINVAL),
    ] {
        let raw = Raw::connect(&served.socket);
        assert_eq!(raw.call(command, body, &[]), Err(errno));
        raw.assert_closed();
    }
    let raw = Raw::connect(&served.socket);
    let reply = raw
        .call(VERSION, b"\0\0\0\0{\"capabilities\":{\"new\":[]}}\0", &[])
        .unwrap();
    assert_eq!(reply, b"\0\0\0\0{\"capabilities\":{}}\0");
}

#[test]
fn the_reply_names_only_the_capabilities_that_were_proposed() {
    let served = serve();
    let version =
        |limits: &str| format!("\0\0\0\0{{\"capabilities\":{{{limits}}}}}\0").into_bytes();
    for (proposed, agreed) in [
        (r#""max_dma_maps":9"#, r#""max_dma_maps":65535"#),
        (
            r#""max_msg_fds":1,"max_data_xfer_size":1048576,"write_multiple":true"#,
            r#""max_msg_fds":16,"max_data_xfer_size":16384"#,
        ),
    ] {
        let reply = Raw::connect(&served.socket).call(VERSION, &version(proposed), &[]);
        assert_eq!(reply, Ok(version(agreed)));
    }
}

#[test]
fn a_bad_command_is_refused_and_framing_is_kept() {
    let served = serve();
    let raw = Raw::open(&served.socket);
    let (file, eventfd) = (memfd(4096), new_eventfd());
    let (file, eventfd) = (file.as_fd(), eventfd.as_fd());
    for (command, body, descriptors) in [
        (VERSION, vec![0; 4], &[][..]),
        (READ, vec![0; 15], &[]),
        (READ, access(1, 0, 8), &[]),
        (READ, access(0, 0x3ffc, 8), &[]),
        (READ, access(2, 0, 16385), &[]),
        (READ, access(2, 0, u32::MAX), &[]),
        (WRITE, access(0, 0x10, 8), &[]),
        (MAP, map(0, 0, 0), &[file]),
        (MAP, map(u64::MAX - 4095, 8192, 0), &[]),
        (MAP, map(0, 4096, u64::MAX - 4095), &[file]),
        (MAP, map(0, 4096, 0), &[eventfd]),
        (MAP, map(0, 4096, 0), &[file, file]),
        (MAP, [words(&[32, 7]), longs(&[0, 0, 4096])].concat(), &[]),
        (UNMAP, unmap(1, 0, 4096), &[]),
        (UNMAP, unmap(2, 0, 4096), &[]),
        (REGION_INFO, words(&[32, 0, 9, 0, 0, 0, 0, 0]), &[]),
        (SET_IRQS, assign(16, 1), &[eventfd]),
        (SET_IRQS, assign(u32::MAX, 2), &[]),
        (SET_IRQS, assign(0, 2), &[eventfd]),
        (SET_IRQS, assign(0, 1), &[file]),
        (SET_IRQS, assign(0, 16), &[eventfd; 17]),
    ] {
        assert_eq!(
            raw.call(command, &body, descriptors),
            Err(EINVAL),
            "{command} {body:x?}"
        );
        raw.assert_alive();
    }
    assert_eq!(
        raw.call(READ, &access(0, 0, 16384), &[]).unwrap().len(),
        16 + 16384
    );
}

#[test]
fn descriptors_stay_with_their_message_however_it_is_split() {
    let served = serve();
    let raw = Raw::open(&served.socket);
    let file = memfd(4096);
    file.write_all_at(b"here", 0).unwrap();
    raw.send(&message(1, MAP, NO_REPLY, &map(0, 4096, 0)), &[]);
    let second = message(2, MAP, 0, &map(4096, 4096, 0));
    raw.send(&second[..1], &[file.as_fd()]);
    second[1..].chunks(5).for_each(|part| raw.send(part, &[]));
    raw.reply(2, MAP).unwrap();

    let (adapter, mut bytes) = (served.subnet.adapter(0).unwrap(), [0; 4]);
    adapter.read_memory(4096, &mut bytes).unwrap();
    assert_eq!(&bytes, b"here");
    assert!(
        adapter
            .read_memory(0, &mut bytes)
            .unwrap_err()
            .to_string()
            .contains("share=on")
    );
}

#[test]
fn random_messages_each_get_one_reply() {
    let served = serve();
    let raw = Raw::open(&served.socket);
    let (file, eventfd) = (memfd(1 << 20), new_eventfd());
    let mut random = fastrand::Rng::with_seed(1);
    let likely = [
        0, 0, 0, 0, 1, 2, 3, 7, 8, 16, 0x21, 0x24, 0x100, 0x148, 0x1000, 0x2000, !0xfff, !0,
    ];
    let mut accepted = 0;
    for _ in 0..5000 {
        let length = random.usize(3..10);
        let body: Vec<_> = (0..length)
            .map(|_| random.choice(likely).unwrap())
            .collect();
        let descriptors = [file.as_fd(), eventfd.as_fd()];
        let descriptors = &descriptors[random.usize(..=1)..random.usize(1..=2)];
        accepted += usize::from(
            raw.call(random.u16(..16), &words(&body), descriptors)
                .is_ok(),
        );
    }
    assert!((100..4900).contains(&accepted), "{accepted}");
    raw.assert_alive();
}
