//! The extension for a process's ordinary memory.

use std::fs::File;
use std::os::fd::AsFd;

use ehca_device::vfio_user::Client;
use libc::{EINVAL, ENOTSUP, EPERM};

use crate::raw::*;
use crate::{Served, serve};

static SECRET: [u8; 6] = *b"secret";

fn address_of<T>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

fn sees_secret(served: &Served, address: u64) -> bool {
    let mut bytes = [0; 6];
    served
        .subnet
        .adapter(0)
        .unwrap()
        .read_memory(address, &mut bytes)
        .is_ok()
        && bytes == SECRET
}

#[test]
fn a_client_maps_its_ordinary_memory() {
    let served = serve();
    let client = Client::connect(&served.socket).unwrap();
    // SAFETY: the adapter only reads.
    unsafe { client.expose_process(1 << 56, 1 << 48, 0) }.unwrap();
    assert!(sees_secret(&served, (1 << 56) + address_of(&SECRET)));
    assert!(!sees_secret(&served, 1 << 56));
    client.unmap(1 << 56, 1 << 48).unwrap();
    assert!(!sees_secret(&served, (1 << 56) + address_of(&SECRET)));
}

fn ask_for_challenge(raw: &Raw) -> u64 {
    let offer = b"\0\0\0\0{\"capabilities\":{\"ehca_process_memory\":1}}\0";
    let reply = raw.call(VERSION, offer, &[]).unwrap();
    let reply: serde_json::Value = serde_json::from_slice(&reply[4..reply.len() - 1]).unwrap();
    reply["capabilities"]["ehca_process_memory"]
        .as_u64()
        .unwrap()
}

#[test]
fn a_connection_that_was_handed_on_does_not_give_its_makers_memory() {
    let served = serve();
    let raw = Raw(ehca_device::vfio_user::connect_for_another(&served.socket).unwrap());
    let challenge = ask_for_challenge(&raw);
    let body = longs(&[address_of(&SECRET), 0, 6, address_of(&challenge)]);
    assert_eq!(raw.call(PROCESS_MAP, &body, &[]), Err(EPERM));
    assert!(!sees_secret(&served, 0));
}

#[test]
fn process_memory_needs_the_handshake_and_proof() {
    let served = serve();
    let body = |address, proof| longs(&[address_of(&SECRET), address, 6, proof]);
    assert_eq!(
        Raw::open(&served.socket).call(PROCESS_MAP, &body(0, 0), &[]),
        Err(ENOTSUP)
    );

    let raw = Raw::connect(&served.socket);
    let challenge = ask_for_challenge(&raw);
    let wrong = challenge ^ 1;
    for proof in [0, address_of(&wrong)] {
        assert_eq!(raw.call(PROCESS_MAP, &body(0, proof), &[]), Err(EPERM));
    }
    for other in [memfd(4096), File::open("/proc/self/status").unwrap()] {
        assert_eq!(
            raw.call(PROCESS_MAP, &body(0, 0), &[other.as_fd()]),
            Err(EINVAL)
        );
    }
    assert!(!sees_secret(&served, 0));

    raw.call(PROCESS_MAP, &body(0, address_of(&challenge)), &[])
        .unwrap();
    let memory = File::open("/proc/self/mem").unwrap();
    raw.call(PROCESS_MAP, &body(4096, 0), &[memory.as_fd()])
        .unwrap();
    assert!(sees_secret(&served, 0) && sees_secret(&served, 4096));
}

#[test]
fn only_a_process_that_is_mapped_by_its_pid_has_a_copier_and_only_one() {
    const COPIER: u16 = 0xe4cc;
    let (served, desk) = (serve(), memfd(0));
    let raw = Raw::connect(&served.socket);
    let challenge = ask_for_challenge(&raw);
    assert_eq!(raw.call(COPIER, &[], &[desk.as_fd()]), Err(EINVAL));
    let body = longs(&[address_of(&SECRET), 0, 6, address_of(&challenge)]);
    raw.call(PROCESS_MAP, &body, &[]).unwrap();
    assert_eq!(raw.call(COPIER, &[], &[]), Err(EINVAL));
    // The file is too short to be used.
    assert_eq!(raw.call(COPIER, &[], &[desk.as_fd()]), Ok(vec![0]));
    assert_eq!(raw.call(COPIER, &[], &[desk.as_fd()]), Err(EINVAL));
}
