//! Two programs' agents, joined by a wire that loses datagrams.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::abi::Header;
use super::agents::{Agent, Agents, Datagram, Message};

const GET_TABLE: u8 = 0x12;
const HEADERS: usize = 56;

fn administration(methods: u128) -> Agents {
    let mut agents = Agents::new(methods as u32);
    let agent = Agent {
        port: 1,
        qp: 1,
        class: 3,
        class_version: 2,
        methods,
        has_rmpp: true,
        ..Agent::default()
    };
    assert_eq!(agents.register(agent).ok(), Some(0));
    agents
}

fn query() -> Vec<u8> {
    [&[1, 3, 2, GET_TABLE][..], &[0; 252]].concat()
}

fn patient(retries: u32) -> Header {
    Header {
        timeout_ms: 5000,
        retries,
        ..Header::default()
    }
}

/// Runs both until nothing more happens, and gives what the client has got. The server answers with `table`.
/// `is_lost` sees each datagram, and may change it.
fn exchange(table: &[u8], mut is_lost: impl FnMut(&mut Datagram) -> bool) -> Vec<Message> {
    let (mut client, mut server, mut now) = (
        administration(0),
        administration(1 << GET_TABLE),
        Duration::ZERO,
    );
    assert!(client.send(now, 0, patient(20), &query()).is_ok());
    loop {
        for mut datagram in std::mem::take(&mut client.outbox) {
            _ = !is_lost(&mut datagram) && server.receive(now, datagram);
        }
        for Message {
            bytes: mut reply, ..
        } in std::mem::take(&mut server.inbox)
        {
            if reply.len() > HEADERS {
                (reply[3], reply[26]) = (GET_TABLE | 0x80, 1);
                let header = Header {
                    retries: 20,
                    ..Header::default()
                };
                // A damaged request can give a reply that is refused.
                _ = server.send(now, 0, header, &[&reply[..HEADERS], table].concat());
            }
        }
        for mut datagram in std::mem::take(&mut server.outbox) {
            _ = !is_lost(&mut datagram) && client.receive(now, datagram);
        }
        if client.outbox.is_empty() {
            let Some(next) = client
                .next_deadline()
                .into_iter()
                .chain(server.next_deadline())
                .min()
            else {
                return client.inbox;
            };
            now = next;
            client.expire(now);
            server.expire(now);
        }
    }
}

#[test]
fn a_table_of_any_length_arrives_whole_and_once() {
    let mut random = fastrand::Rng::with_seed(1);
    for length in [0, 8, 200, 201, 400, 13_000, 13_001, 40_000] {
        let table: Vec<_> = (0..length).map(|_| random.u8(..)).collect();
        for loss in [0.0, 0.02] {
            let messages = exchange(&table, |_| random.f32() < loss);
            assert_eq!(messages.len(), 1, "{length} bytes");
            assert_eq!(messages[0].header.status, 0, "{length} bytes, {loss} lost");
            assert!(messages[0].bytes[HEADERS..] == table, "{length} bytes");
        }
    }
}

#[test]
fn an_exchange_of_damaged_datagrams_ends() {
    for seed in crate::seeds(300) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (table, mut sent) = (vec![0; random.usize(..5000)], 0);
        let messages = exchange(&table, |datagram| {
            sent += 1;
            assert!(sent < 100_000, "seed {seed}");
            if random.u8(..8) == 0 {
                let byte = [random.u8(..), random.u8(..4)][random.usize(..2)];
                datagram.mad.as_mut_bytes()[random.usize(..HEADERS)] = byte;
            }
            false
        });
        assert!(messages.len() <= sent, "seed {seed}");
        assert!(!messages.is_empty(), "seed {seed}");
    }
}

#[test]
fn a_request_is_repeated_and_then_comes_back() {
    let mut sent = 0;
    let messages = exchange(&[], |_| {
        sent += 1;
        true
    });
    assert_eq!((sent, messages.len()), (21, 1));
    assert_eq!(messages[0].header.status, libc::ETIMEDOUT as u32);
    assert_eq!(messages[0].bytes[..4], query()[..4]);
}

#[test]
fn what_linux_refuses_is_refused() {
    let mut agents = administration(1 << GET_TABLE);
    let base = Agent {
        port: 1,
        qp: 1,
        class: 3,
        class_version: 2,
        ..Agent::default()
    };
    for wrong in [
        Agent {
            methods: 1 << GET_TABLE,
            ..base
        },
        Agent { qp: 0, ..base },
        Agent { qp: 2, ..base },
        Agent {
            class: 0x81,
            ..base
        },
        Agent {
            class: 0x32,
            ..base
        },
        Agent {
            class: 4,
            has_rmpp: true,
            ..base
        },
    ] {
        assert!(agents.register(wrong).is_err());
    }
    assert_eq!(
        (0..40).filter(|_| agents.register(base).is_ok()).count(),
        31
    );

    let mut send = |header, message: &[u8]| agents.send(Duration::ZERO, 0, header, message).is_ok();
    assert!(!send(patient(0), &query()[..35]));
    assert!(!send(patient(0), &[query(), vec![0]].concat()));
    assert!(!send(
        Header {
            agent: 32,
            ..patient(0)
        },
        &query()
    ));
    assert!(send(patient(0), &query()));
    assert!(!send(patient(0), &query()));
}
