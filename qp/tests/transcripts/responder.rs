//! Batches of requests in; completions and responses out.

use ehca_qp::{Atomic, Body, Burst, Extra, Request, Sge, Transport};

use crate::end::{End, KEY, message, range};

fn send(psn: u32, length: u32) -> Burst {
    message(
        psn,
        Body::Request(Request::Send { extra: Extra::None }),
        length,
    )
}

fn add_five(psn: u32) -> [Burst; 1] {
    let request = Request::Atomic {
        address: 0,
        key: KEY,
        operation: Atomic::FetchAdd { add: 5 },
    };
    [message(psn, Body::Request(request), 0)]
}

fn receiving(transport: Transport, lengths: &[u32]) -> End {
    let mut end = End::new(transport);
    ((0..).zip(lengths)).for_each(|(id, &length)| end.post_receive(id, range(length)));
    end
}

#[test]
fn a_batch_gets_one_ack_and_so_does_its_duplicate() {
    let mut end = receiving(Transport::Rc, &[8, 600, 8]);
    end.receive(&[send(0, 8), send(1, 600)]);
    assert_eq!(
        end.output(),
        [
            "complete 0 SUCCESS",
            "complete 1 SUCCESS",
            "send [3 Acknowledge]"
        ]
    );
    end.receive(&[send(0, 8), send(1, 600)]);
    assert_eq!(end.output(), ["send [3 Acknowledge]"]);
}

#[test]
fn a_gap_gets_one_nak() {
    let mut end = receiving(Transport::Rc, &[8; 3]);
    end.receive(&[send(0, 8), send(2, 8)]);
    let nak = "send [1 Acknowledge SequenceError]";
    assert_eq!(
        end.output(),
        [
            "complete 0 SUCCESS",
            "drop 2: an earlier packet is missing",
            nak
        ]
    );
    end.receive(&[send(3, 8)]);
    assert_eq!(end.output(), ["drop 3: an earlier packet is missing"]);
}

#[test]
fn a_batch_that_runs_out_of_receives_gets_an_rnr_nak_where_they_ran_out() {
    let mut end = receiving(Transport::Rc, &[8]);
    end.receive(&[send(0, 8), send(1, 8), send(2, 8)]);
    let expected = [
        "complete 0 SUCCESS",
        "drop 1: no receive is posted",
        "drop 2: an earlier packet is missing",
        "send [1 Acknowledge Rnr(12)]",
    ];
    assert_eq!(end.output(), expected);
}

#[test]
fn a_message_that_is_too_long_ends_rc_and_is_dropped_by_uc() {
    let (batch, dropped) = (
        [send(0, 9), send(1, 8)],
        "drop 0: the message is longer than the receive",
    );
    let mut end = receiving(Transport::Uc, &[8]);
    end.receive(&batch);
    assert_eq!(end.output(), [dropped, "complete 0 SUCCESS"]);

    let mut end = receiving(Transport::Rc, &[8]);
    end.receive(&batch);
    let expected = [
        dropped,
        "drop 1: the responder has failed",
        "complete 0 RECEIVE_LENGTH",
        "send [0 Acknowledge InvalidRequest]",
    ];
    assert_eq!(end.output(), expected);
}

#[test]
fn what_the_access_flags_forbid_is_an_invalid_request() {
    let mut end = End::new(Transport::Rc);
    end.receive(&[message(
        0,
        Body::Request(Request::Read { source: range(8) }),
        0,
    )]);
    let expected = [
        "drop 0: the queue pair's access flags forbid it",
        "event QP_ERROR",
        "send [0 Acknowledge InvalidRequest]",
    ];
    assert_eq!(end.output(), expected);
}

#[test]
fn immediate_data_with_a_bad_key_fails_a_receive() {
    let mut end = receiving(Transport::Rc, &[0, 0]);
    let (target, immediate) = (Sge { key: 1, ..range(8) }, Some(7));
    end.receive(&[message(
        0,
        Body::Request(Request::Write { target, immediate }),
        8,
    )]);
    let expected = [
        "drop 0: the key is unknown",
        "complete 0 RECEIVE_ACCESS",
        "event QP_ERROR",
        "send [0 Acknowledge AccessError]",
        "complete 1 RECEIVE_FLUSHED",
    ];
    assert_eq!(end.output(), expected);
}

#[test]
fn a_duplicate_atomic_is_answered_again_and_not_carried_out() {
    let mut end = End::new(Transport::Rc);
    for (psn, original) in [(0, 0), (1, 5), (0, 0), (2, 10)] {
        end.receive(&add_five(psn));
        assert_eq!(
            end.output(),
            [format!("send [{psn} AtomicAcknowledge ={original}]")]
        );
    }
}

#[test]
fn an_atomic_that_loses_its_race_is_asked_for_again() {
    let mut end = End::new(Transport::Rc);
    end.host.contended = 1;
    end.receive(&add_five(0));
    let dropped = "drop 0: a CPU keeps changing the atomic's target";
    assert_eq!(end.output(), [dropped, "send [0 Acknowledge Rnr(1)]"]);
    end.receive(&add_five(0));
    assert_eq!(end.output(), ["send [0 AtomicAcknowledge =0]"]);
    assert_eq!(end.host.memory[..8], 5_u64.to_be_bytes());
}
