//! What a client can ask of a real `ehca serve`.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Instant;

use ehca_device::vfio_user::Client;
use ehca_device::{Bar, control};
use ehca_mmio::bar0::adapter_handle;
use ehca_mmio::hypercall::{Opcode, ReturnCode};
use libc::{EINVAL, ENOSPC};
use rustix::event::{EventfdFlags, eventfd};

use crate::caps::on_a_capped_server;
use crate::process::{Serve, eventually};
use crate::raw::*;

/// A map that is too large to share a mapping.
const LARGE: u64 = 65 << 20;
const TIB: u64 = 1 << 40;

fn add_map(raw: &Raw, file: &File, address: u64, size: u64) -> Result<(), i32> {
    (raw.call(MAP, &map(address, size, 0), &[file.as_fd()])).map(drop)
}

#[test]
fn adapters_run_out() {
    on_a_capped_server(|serve| {
        let connect = || Client::connect(serve.any());
        let mut clients: Vec<_> = (3..256).map(|_| connect().unwrap()).collect();
        for _ in 0..500 {
            let message = connect().err().unwrap().to_string();
            assert!(message.contains("no room for another adapter"), "{message}");
        }
        clients.pop();
        eventually(|| connect().is_ok());
    });
}

#[test]
fn an_access_and_a_message_have_a_largest_size() {
    on_a_capped_server(|serve| {
        let raw = Raw::open(&serve.socket(2));
        let read = |count| Ok(raw.call(READ, &access(2, 0, count), &[])?.len() - 16);
        let lengths = [16_384, 16_385, 1 << 30, u32::MAX].map(read);
        assert_eq!(lengths, [Ok(16_384), Err(EINVAL), Err(EINVAL), Err(EINVAL)]);
        let largest = [access(2, 0, 16_384), vec![0; 16_384]].concat();
        raw.call(WRITE, &largest, &[]).unwrap();

        for size in [0u32, 15, 32 + 16_385, u32::MAX] {
            let (raw, mut header) = (Raw::open(&serve.any()), message(3, WRITE, 0, &[]));
            header[4..8].copy_from_slice(&size.to_ne_bytes());
            raw.send(&header, &[]);
            assert_eq!(raw.reply(3, WRITE), Err(EINVAL));
            raw.assert_closed();
        }
    });
}

#[test]
fn a_message_has_at_most_16_descriptors() {
    on_a_capped_server(|serve| {
        let raw = Raw::open(&serve.socket(2));
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        let send = |count| raw.call(SET_IRQS, &assign(0, 16), &vec![eventfd.as_fd(); count]);
        let outcomes = [16, 17, 253].map(send);
        assert_eq!(outcomes, [Ok(vec![]), Err(EINVAL), Err(EINVAL)]);
    });
}

#[test]
fn one_clients_maps_run_out_and_unmapping_makes_room() {
    on_a_capped_server(|serve| {
        let (raw, file) = (Raw::open(&serve.socket(2)), memfd(1 << 60));
        let add = |address, size| add_map(&raw, &file, address, size);
        let add_large = |index| add(index * LARGE, LARGE);
        (0..4096).for_each(|index| add_large(index).unwrap());
        (4096..5000).for_each(|index| assert_eq!(add_large(index), Err(ENOSPC)));
        raw.call(UNMAP, &unmap(0, 0, 2 * LARGE), &[]).unwrap();
        let outcomes = [5001, 5002, 5003].map(add_large);
        assert_eq!(outcomes, [Ok(()), Ok(()), Err(ENOSPC)]);

        raw.call(UNMAP, &unmap(2, 0, 0), &[]).unwrap();
        assert_eq!(add(0, 1 << 60), Err(ENOSPC));
        assert_eq!([add(0, 4 * TIB), add(4 * TIB, 4096)], [Ok(()), Err(ENOSPC)]);
    });
}

#[test]
fn maps_of_a_process_run_out() {
    on_a_capped_server(|serve| {
        let client = Client::connect(serve.socket(2)).unwrap();
        for index in 0..160 {
            // SAFETY: the adapter is never pointed at it.
            let outcome = unsafe { client.expose_process(index << 12, 4096, 0) };
            let errno = outcome.err().and_then(|error| error.raw_os_error());
            assert_eq!(errno, (index >= 16).then_some(ENOSPC));
        }
    });
}

/// Has new clients map `size` bytes, `each` times each, until one is refused. Gives how many were mapped.
fn map_until_refused(serve: &Serve, size: u64, each: u64) -> u64 {
    let (file, mut clients, mut mapped) = (memfd(size), Vec::new(), 0);
    loop {
        let raw = Raw::open(&serve.any());
        // Unanswered, which spares most of the round trips.
        for index in 0..each {
            let request = message(0, MAP, NO_REPLY, &map(index * size, size, 0));
            raw.send(&request, &[file.as_fd()]);
            if index % 64 == 63 {
                raw.assert_alive();
            }
        }
        raw.assert_alive();
        let maps = std::fs::read_to_string(serve.proc("maps")).unwrap();
        let now = maps.matches("memfd:guest").count() as u64;
        if std::mem::replace(&mut mapped, now) == now {
            assert_eq!(add_map(&raw, &file, 0, size), Err(ENOSPC));
            return mapped;
        }
        clients.push(raw);
    }
}

#[test]
fn the_maps_of_all_clients_run_out() {
    // The working pair has a few small ones.
    on_a_capped_server(|serve| assert_eq!(map_until_refused(serve, TIB, 4), 31));
    on_a_capped_server(|serve| {
        assert!((32_750..32_768).contains(&map_until_refused(serve, LARGE, 4096)));
    });
}

#[test]
fn connections_that_never_shake_hands_make_way() {
    on_a_capped_server(|serve| {
        // Closing is not enough to free the adapter: another test's child may have a copy of the socket.
        let leave = |raw: &Raw| raw.0.shutdown(Shutdown::Both).unwrap();
        let crowd = |path: &PathBuf, count| -> Vec<_> {
            let silent = (1..count).map(|_| Raw::connect(path)).collect();
            // Connections are accepted in order.
            let last = Raw::open(path);
            last.assert_alive();
            leave(&last);
            silent
        };
        for (path, limit) in [(serve.socket(2), 8), (serve.any(), 256)] {
            let few = crowd(&path, limit);
            few[0].call(VERSION, &[0; 4], &[]).unwrap();
            few.into_iter().for_each(|raw| leave(&raw));
            let silent = crowd(&path, limit + 200);
            silent[..200].iter().for_each(Raw::assert_closed);
            silent[200].call(VERSION, &[0; 4], &[]).unwrap();
        }
    });
}

#[test]
fn control_clients_run_out() {
    on_a_capped_server(|serve| {
        let connect = || control::Client::connect(&serve.directory).unwrap();
        let mut clients: Vec<_> = (0..64).map(|_| connect()).collect();
        for _ in 0..500 {
            let message = connect().clear_faults().unwrap_err().to_string();
            assert!(message.contains("64 control clients"), "{message}");
        }
        clients[63].clear_faults().unwrap();
    });
}

#[test]
fn a_control_request_has_a_largest_size() {
    on_a_capped_server(|serve| {
        let answer = |length: usize| {
            let raw = Raw::connect(&control::socket(&serve.directory));
            let request = format!("\"clear_faults\"{}\n", " ".repeat(length - 15));
            // The server may hang up before the end.
            _ = (&raw.0).write_all(request.as_bytes());
            BufReader::new(&raw.0).lines().next().unwrap().unwrap()
        };
        assert_eq!(answer(4096), r#"{"Ok":null}"#);
        for length in [4097, 64 << 20] {
            assert!(answer(length).contains("may have 4096 bytes"));
        }
    });
}

#[test]
fn a_file_far_larger_than_the_servers_memory_can_shrink() {
    on_a_capped_server(|serve| {
        let (client, file) = (Client::connect(serve.socket(2)).unwrap(), memfd(TIB));
        let mut handle = [0; 8];
        (client.read(Bar::Control, adapter_handle::OFFSET, &mut handle)).unwrap();
        let query = [u64::from_be_bytes(handle), 1 << 30, 0, 0, 0, 0, 0, 0, 0];
        let query = || client.hypercall(Opcode::H_QUERY_HCA, query).unwrap().code;
        let maps = || std::fs::read_to_string(serve.proc("maps")).unwrap();
        client.map(0, TIB, file.as_fd(), 0).unwrap();
        assert_eq!(query(), ReturnCode::H_SUCCESS);
        let before = maps().lines().count();
        file.set_len(0).unwrap();
        assert_eq!([query(), query()], [ReturnCode::H_PARAMETER; 2]);
        assert!(maps().lines().count() <= before, "the mapping is in pieces");
        // The server needs more heap for these.
        let _others = [(); 100].map(|()| Client::connect(serve.any()).unwrap());
    });
}

#[test]
fn a_client_cannot_fill_the_log() {
    let (start, serve) = (Instant::now(), Serve::start(&[]));
    let raw = Raw::open(&serve.socket(0));
    for page in 1..=1000 {
        raw.call(READ, &access(2, page << 12, 8), &[]).unwrap();
        raw.call(READ, &access(9, 0, 8), &[]).unwrap_err();
    }
    let (_, log) = serve.finish();
    let seconds = start.elapsed().as_secs() as usize;
    let mistakes = log.matches("driver mistake").count();
    let refusals = log.matches("region 9").count();
    assert!((10..=10 * (seconds + 1)).contains(&mistakes), "{log}");
    assert!((20..=20 * (seconds / 60 + 1)).contains(&refusals), "{log}");
}
