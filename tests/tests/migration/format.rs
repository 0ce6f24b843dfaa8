//! State that cannot be used, and state that an earlier release has stored.

use ehca_device::{Adapter, Error};
use ehca_driver::Bench;

use crate::assert_connected;

const HEADER: usize = 20;

/// Replaces some bytes of the body, and makes the checksum right.
fn edited(saved: &[u8], from: &[u8], to: &[u8]) -> Vec<u8> {
    let (header, body) = saved.split_at(HEADER);
    let at = body.windows(from.len()).position(|it| it == from).unwrap();
    let body = [&body[..at], to, &body[at + from.len()..]].concat();
    let checksum = crc::Crc::<u32>::new(&crc::CRC_32_ISO_HDLC).checksum(&body);
    let words = [body.len() as u32, checksum].map(u32::to_be_bytes);
    [&header[..12], words.as_flattened(), &body].concat()
}

#[track_caller]
fn assert_refused(adapter: &Adapter, bytes: &[u8], reason: &str) {
    let error = adapter.restore(bytes).unwrap_err();
    assert!(matches!(error, Error::BadState(_)), "{error}");
    assert!(error.to_string().contains(reason), "{error}");
}

#[test]
fn bad_state_gets_a_clear_error_and_changes_nothing() {
    let Bench { subnet, a, b, .. } = Bench::new().unwrap();
    let adapter = a.context.adapter().unwrap();
    adapter.stop();
    let (saved, before) = (adapter.save().unwrap(), subnet.save().unwrap());
    let patched = |at: usize, byte: u8| {
        let mut bytes = saved.clone();
        bytes[at] ^= byte;
        bytes
    };
    for length in (0..saved.len()).step_by(7) {
        assert_refused(adapter, &saved[..length], "is cut short");
    }
    for at in (HEADER..saved.len()).step_by(7) {
        assert_refused(adapter, &patched(at, 0x10), "is damaged");
    }
    for (bytes, reason) in [
        (b"EHCAREC\0".repeat(9), "is not that of an ehca"),
        (patched(11, 3), "has version 2"),
        (patched(12, 0x7f), "is larger than 512 MiB"),
        ([&saved, &b"\n"[..]].concat(), "more bytes after its end"),
        (before.clone(), "is that of a subnet, not of an adapter"),
        (edited(&saved, b"\xa4qkey", b"\xa4zkey"), "later release"),
        (
            edited(&saved, b"\xa4sges", b"\xa5lanes"),
            "offered \"lanes\"",
        ),
        (
            edited(&saved, b"lids\x92\x02", b"lids\x92\x01"),
            "LIDs and GUIDs",
        ),
        (
            edited(&saved, b"\xa2eq\x01", b"\xa2eq\x09"),
            "no usable event queue",
        ),
    ] {
        assert_refused(adapter, &bytes, reason);
    }
    assert!(subnet.save().unwrap() == before);
    adapter.start().unwrap();
    assert_connected(&a, &b);

    let error = ehca_device::Subnet::new().restore(&before).unwrap_err();
    assert!(error.to_string().contains("has the adapters [0, 1]"));
}
