//! What the adapters of a subnet share, and the limits of a connection.

use std::io::Cursor;
use std::time::Duration;

use crc::{CRC_32_ISO_HDLC, Crc};
use ehca_device::{Action, Fault, Replay, Subnet};
use ehca_driver::{
    Bench, Connection, GRH_SPACE, Mtu, Path, QP1_QKEY, Qp, QpOptions, Status, Transport, Work,
};

use crate::caps::{MIB, within};

#[test]
fn fault_rules_run_out_and_a_delay_has_an_end() {
    within(MIB, || {
        let subnet = Subnet::new();
        let delay = |time| subnet.inject(Fault::new(Action::Delay(time)));
        let hour = Duration::from_secs(3600);
        for time in [hour + Duration::from_nanos(1), Duration::MAX] {
            assert!(delay(time).unwrap_err().to_string().contains("an hour"));
        }
        (0..256).for_each(|_| _ = delay(hour).unwrap());
        for _ in 0..25_600 {
            assert!(delay(hour).unwrap_err().to_string().contains("256"));
        }
        subnet.clear_faults();
        delay(hour).unwrap();
    });
}

/// Sends so many packets of 256 bytes, which nothing acknowledges.
fn send_packets(bench: &Bench, count: usize) {
    let Bench { a, b, .. } = bench;
    for _ in 0..count / 256 {
        let work = Work::write(a.buffer.sge(..), b.buffer.remote(0));
        a.qp.post(work).unwrap();
        a.cq.wait().unwrap().ok().unwrap();
    }
}

fn unreliable_bench() -> Bench {
    let builder = Bench::builder().transport(Transport::Uc);
    builder.mtu(Mtu::BYTES_256).build().unwrap()
}

#[test]
fn the_switch_holds_so_many_packets_and_loses_the_rest() {
    for count in [16_384, 4 * 16_384] {
        let bench = unreliable_bench();
        let (subnet, time) = (&bench.subnet, Duration::from_secs(3600));
        subnet.inject(Fault::new(Action::Delay(time))).unwrap();
        // Half a KiB of bookkeeping for each.
        within(16_384 * (256 + 512), || send_packets(&bench, count));
        subnet.advance(2 * time);
        let counters = subnet.status().adapters[1].counters;
        assert_eq!(counters.packets_received, 16_384);
    }
}

#[test]
fn a_trace_that_is_not_read_keeps_so_many_events_and_counts_the_rest() {
    let bench = unreliable_bench();
    let trace = bench.subnet.trace();
    within(32 * MIB, || {
        send_packets(&bench, 240 * 256);
        assert_eq!(trace.lost(), 0);
        assert!(trace.take().len() > 64_000);
        send_packets(&bench, 4 * 65_536);
        assert_eq!(trace.take().len(), 65_536);
        assert!(trace.lost() > 3 * 65_536);
    });
}

#[test]
fn so_many_shadows_are_polled_and_other_queues_are_kicked() {
    let Bench { subnet, a, .. } = Bench::new().unwrap();
    let options = QpOptions::default().send_depth(4).receive_depth(1);
    let new_qp = |_| {
        let qp = a.pd.create_qp(&a.cq, &a.cq, &options).unwrap();
        (qp.connect(&qp.endpoint().unwrap(), &Connection::default())).unwrap();
        qp
    };
    let qps: Vec<_> = (0..2500).map(new_qp).collect();
    let counters = || subnet.status().adapters[0].counters;
    let kicks_to_write_on = |qps: &[Qp]| {
        let before = counters();
        for qp in qps {
            let work = Work::write(a.buffer.sge(..1), a.buffer.remote(1));
            qp.post(work.signalled(false)).unwrap();
        }
        subnet.settle();
        let after = counters();
        assert_eq!(
            after.bytes_received - before.bytes_received,
            qps.len() as u64
        );
        after.doorbells - before.doorbells
    };
    within(4 * MIB, || {
        let kicks = [1024, 1024, 2500, 2500].map(|count| kicks_to_write_on(&qps[..count]));
        assert_eq!(kicks, [1024, 0, 2500 - 1024, 2500 - 1024]);
    });
}

/// The transport's own suite sends exactly 2 GiB, and one byte more.
#[test]
fn a_message_far_above_2_gib_is_refused() {
    let builder = Bench::builder().queues(QpOptions::default().send_sges(250));
    let Bench { a, .. } = builder.buffer_size(32 << 20).build().unwrap();
    within(MIB, || {
        a.qp.post(Work::send(&[a.buffer.sge(..); 250])).unwrap();
        assert_eq!(a.cq.wait().unwrap().status, Status::LOCAL_LENGTH);
    });
}

#[test]
fn a_connection_has_at_most_16_read_slots() {
    let Bench { a, b, .. } = Bench::new().unwrap();
    for depth in [16, 17, u8::MAX] {
        let builder = Bench::builder().read_depth(depth);
        let outcome = within(MIB, || builder.pair(&a.context, &b.context));
        let refused = outcome.is_err_and(|error| error.to_string().contains("H_MODIFY_QP"));
        assert_eq!(refused, depth > 16);
    }
}

#[test]
fn a_port_has_at_most_16_pkeys() {
    let Bench { subnet, a, .. } = Bench::new().unwrap();
    for count in [16, 17, 1 << 20] {
        let pkeys = vec![0x8000 | count as u16; count];
        let outcome = within(4096, || subnet.set_pkeys(0, 1, &pkeys));
        assert_eq!(outcome.is_ok(), count == 16);
    }
    assert_eq!(a.context.query_port(1).unwrap().pkey_entries[15], 0x8010);
}

#[test]
fn a_port_joins_so_many_groups_at_the_administrator() {
    const NO_RESOURCES: [u8; 2] = [1, 0];
    let Bench { a, .. } = Bench::new().unwrap();
    let qp = a.context.qp1(1).unwrap();
    let buffer = qp.pd().allocate(4096).unwrap();
    let manager = a.context.create_address(1, &Path::to(1)).unwrap();
    // A Set of an MCMemberRecord with no MGID, which makes a new group each time.
    buffer.write(0, &[1, 3, 2, 2]);
    buffer.write(16, &[0, 0x38]);
    buffer.write(48, &0x1_30c7_u64.to_be_bytes());
    buffer.write(72, &a.context.gid(1, 0).unwrap());
    buffer.write(96, &[0xff, 0xff, 0, 0, 0, 0, 0, 0, 1]);
    within(MIB, || {
        for count in 1..=3 * 1024 {
            qp.post_receive(0, &[buffer.sge(512..)]).unwrap();
            let join = Work::datagram(buffer.sge(..256), &manager, 1, QP1_QKEY);
            qp.post(join).unwrap();
            (0..2).for_each(|_| _ = qp.send_cq().wait().unwrap().ok().unwrap());
            let status = &buffer.to_vec(512 + GRH_SPACE..)[4..6];
            assert_eq!(status, if count <= 1024 { [0; 2] } else { NO_RESOURCES });
        }
    });
}

/// A recording of one frame: `size` bytes, which are all events that clear the faults.
fn dense_recording(size: usize) -> Vec<u8> {
    let crc = |bytes: &[u8]| Crc::<u32>::new(&CRC_32_ISO_HDLC).checksum(bytes);
    let body = miniz_oxide::deflate::compress_to_vec(&[2, 9].repeat(size / 2), 1);
    let length = body.len() as u32;
    let words = [1, length, crc(&length.to_be_bytes()), crc(&body)].map(u32::to_be_bytes);
    [b"EHCAREC\0", words.as_flattened(), &body].concat()
}

#[test]
fn a_frame_of_a_recording_has_a_largest_size_and_costs_little_more() {
    for (size, fits) in [(4 << 20, true), ((4 << 20) + 2, false), (16 << 20, false)] {
        let mut replay = Replay::open(Cursor::new(dense_recording(size))).unwrap();
        match within(12 * MIB, || replay.next_event()) {
            Ok(event) => assert!(fits && event.unwrap().to_string() == "faults are cleared"),
            Err(error) => assert!(!fits && error.to_string().contains("does not inflate")),
        }
    }
}
