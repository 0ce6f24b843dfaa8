//! Posted requests and responses in; batches and completions out.

use ehca_mmio::work::{Operation, WorkFlags};
use ehca_qp::{Answer, Body, Burst, Response, Sge, Syndrome, Transport};

use crate::end::{End, message, range};

const PLAIN: WorkFlags = WorkFlags::empty();

fn response(psn: u32, answer: Answer, syndrome: Syndrome, length: u32) -> Burst {
    let response = Response {
        answer,
        syndrome,
        msn: 0,
    };
    message(psn, Body::Response(response), length)
}

fn ack(psn: u32, syndrome: Syndrome) -> [Burst; 1] {
    [response(psn, Answer::Acknowledge, syndrome, 0)]
}

fn sending(transport: Transport, lengths: &[u32]) -> End {
    let mut end = End::new(transport);
    (lengths.iter()).for_each(|&length| end.post(Operation::SEND, PLAIN, range(length)));
    end
}

#[test]
fn a_batch_fills_the_window_and_one_ack_completes_all_that_it_covers() {
    let mut end = sending(Transport::Rc, &[8, 600, 8, 8, 9]);
    assert_eq!(
        end.output(),
        ["send [0 Send 8B, 1 Send x3 600B, 4 Send 8B, 5 Send 8B]"]
    );
    end.receive(&ack(3, Syndrome::Ack));
    assert_eq!(
        end.output(),
        [
            "complete 0 SUCCESS",
            "complete 1 SUCCESS",
            "send [6 Send 9B]"
        ]
    );
}

#[test]
fn a_long_message_is_cut_into_bursts_of_64_packets() {
    let mut end = sending(Transport::Rc, &[64 * 256 + 1]);
    assert_eq!(end.output(), ["send [0 Send x64 16384B, 64 Send 1B]"]);
}

#[test]
fn a_nak_sends_again_from_the_middle_of_a_message_and_only_once() {
    let mut end = sending(Transport::Rc, &[600, 8]);
    end.output();
    end.receive(&ack(1, Syndrome::SequenceError));
    assert_eq!(end.output(), ["send [1 Send x2 344B, 3 Send 8B]"]);
    end.receive(&ack(1, Syndrome::SequenceError));
    assert_eq!(end.output(), [""; 0]);
}

#[test]
fn silence_uses_up_the_retries() {
    let mut end = sending(Transport::Rc, &[8, 8]);
    for _ in 0..3 {
        assert_eq!(end.output(), ["send [0 Send 8B, 1 Send 8B]"]);
        assert_eq!(end.wait(), 4096 << 10);
    }
    assert_eq!(
        end.output(),
        ["complete 0 RETRY_EXCEEDED", "complete 1 FLUSHED"]
    );
}

#[test]
fn an_rnr_nak_stops_it_for_the_time_that_the_nak_names() {
    let mut end = sending(Transport::Rc, &[8, 8]);
    end.output();
    end.receive(&ack(1, Syndrome::Rnr(12)));
    assert_eq!(end.output(), ["complete 0 SUCCESS"]);
    assert_eq!(end.wait(), 640_000);
    assert_eq!(end.output(), ["send [1 Send 8B]"]);
}

#[test]
fn a_fence_ends_the_batch_and_a_repeated_read_asks_only_for_the_rest() {
    let mut end = End::new(Transport::Rc);
    end.post(Operation::RDMA_READ, PLAIN, range(600));
    end.post(Operation::SEND, WorkFlags::FENCE, range(8));
    assert_eq!(end.output(), ["send [0 ReadRequest 600@0]"]);
    let data = response(0, Answer::Read, Syndrome::Ack, 600);
    end.receive(&[data.part(0, 1), data.part(2, 1)]);
    assert_eq!(
        end.output(),
        [
            "drop 2: an earlier response is missing",
            "send [1 ReadRequest 344@256]"
        ]
    );
    end.receive(&[data.part(1, 2)]);
    assert_eq!(end.output(), ["complete 0 SUCCESS", "send [3 Send 8B]"]);
    assert_eq!(end.host.memory[..601], [&[0xee; 600][..], &[0]].concat());
}

#[test]
fn a_bind_waits_until_it_is_the_oldest() {
    let mut end = sending(Transport::Rc, &[8]);
    end.post(Operation::BIND_MW, PLAIN, range(0));
    end.post(Operation::SEND, PLAIN, range(8));
    assert_eq!(end.output(), ["send [0 Send 8B]"]);
    end.receive(&ack(0, Syndrome::Ack));
    assert_eq!(
        end.output(),
        [
            "complete 0 SUCCESS",
            "bind",
            "complete 1 SUCCESS",
            "send [1 Send 8B]"
        ]
    );
}

#[test]
fn a_bad_key_is_reported_once_and_fails_in_its_place() {
    let mut end = sending(Transport::Rc, &[8]);
    end.post(Operation::SEND, PLAIN, Sge { key: 1, ..range(8) });
    end.post(Operation::SEND, PLAIN, range(8));
    assert_eq!(
        end.output(),
        ["send [0 Send 8B]", "report: the key is unknown"]
    );
    end.receive(&ack(0, Syndrome::Ack));
    assert_eq!(
        end.output(),
        [
            "complete 0 SUCCESS",
            "complete 1 LOCAL_PROTECTION",
            "complete 2 FLUSHED"
        ]
    );
}

#[test]
fn the_bursts_after_an_unreadable_payload_are_taken_back() {
    let mut end = sending(Transport::Uc, &[8, 8, 8]);
    end.transmit_once();
    end.fail_burst(1);
    let sent = "send [0 Send 8B, 1 Send 8B, 2 Send 8B]";
    assert_eq!(
        end.output(),
        [
            sent,
            "complete 0 SUCCESS",
            "complete 1 LOCAL_PROTECTION",
            "complete 2 FLUSHED"
        ]
    );
    assert_eq!(end.qp.query().send_psn, 2);
}
