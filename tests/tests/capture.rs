//! Wireshark, which knows nothing of our code, reads a capture of every packet type that we send.

#[path = "transport/support.rs"]
mod support;

use std::collections::BTreeSet;
use std::net::Ipv6Addr;
use std::process::Command;

use ehca_device::{Action, Fault, Kind, Packet, Syndrome};
use ehca_driver::*;
use ehca_qp::wire::opcode;
use support::*;

const PSN: u32 = 0xff_fffe;

/// Sends and writes of one packet and of three, with and without immediate data.
fn send_and_write(a: &Side, b: &Side) -> Result<()> {
    let is_datagram = a.qp.transport() == Transport::Ud;
    for length in [601, 10] {
        let data = a.buffer.sge(..length);
        let works = [a.send(data), Work::write(data, b.buffer.remote(0x1000))];
        for work in works.into_iter().take(if is_datagram { 1 } else { 2 }) {
            for work in [work, work.immediate(0x0a0b_0c0d).solicited(true)] {
                b.qp.post_receive(0, &[b.buffer.sge(..)])?;
                assert_eq!(attempt(a, work), Status::SUCCESS);
            }
        }
    }
    Ok(())
}

/// Gives the capture, and where its first RDMA write went.
fn capture_everything() -> Result<(Vec<u8>, Remote)> {
    let builder = || {
        Bench::builder()
            .mtu(Mtu::BYTES_256)
            .psn(PSN)
            .rnr_retry_count(0)
    };
    let Bench { subnet, a, b, .. } = builder().build()?;
    let tap = Tap::on(&subnet);
    let pair = |builder: BenchBuilder| builder.pair(&a.context, &b.context);
    send_and_write(&a, &b)?;
    for (transport, grh) in [
        (Transport::Uc, false),
        (Transport::Ud, false),
        (Transport::Ud, true),
    ] {
        let (a, b) = pair(builder().transport(transport).grh(grh))?;
        send_and_write(&a, &b)?;
    }

    let (old, remote) = (a.buffer.sge(..8), b.buffer.remote(0x2000));
    subnet
        .inject(Fault::new(Action::Drop).kind(Kind::Write).nth(1))
        .unwrap();
    for work in [
        Work::write(a.buffer.sge(..600), remote),
        Work::fetch_add(old, remote, 0x1234),
        Work::compare_swap(old, remote, 0x1234, 0x5678),
        Work::read(old, remote),
        Work::read(a.buffer.sge(..700), remote),
    ] {
        assert_eq!(attempt(&a, work), Status::SUCCESS);
    }

    let fast = b.pd.create_fast_region(&b.buffer)?;
    for length in [601, 10] {
        let mapping = fast.map(.., 0, Rights::REMOTE_READ)?;
        b.qp.post(Work::fast_register(&mapping))?;
        b.qp.post_receive(0, &[b.buffer.sge(..)])?;
        subnet.settle();
        let send = Work::send(a.buffer.sge(..length)).invalidating(mapping.key());
        assert_eq!(attempt(&a, send), Status::SUCCESS);
    }

    let unknown_key = Sge {
        key: 0x7654_3200,
        ..old
    };
    for (receive, status) in [
        (None, Status::RNR_RETRY_EXCEEDED),
        (Some(Sge::default()), Status::REMOTE_INVALID_REQUEST),
        (Some(unknown_key), Status::REMOTE_OPERATION),
    ] {
        let (a, b) = pair(builder().grh(true))?;
        receive.map_or(Ok(()), |sge| b.qp.post_receive(0, &[sge]))?;
        assert_eq!(attempt(&a, Work::send(a.buffer.sge(..8))), status);
    }
    assert_eq!(
        attempt(&a, Work::write(old, Remote::default())),
        Status::REMOTE_ACCESS
    );
    Ok((tap.file(&subnet), b.buffer.remote(0x1000)))
}

fn syndrome(packet: &Packet) -> u64 {
    match packet.syndrome {
        Syndrome::Ack => 31,
        Syndrome::Rnr(timer) => 32 + u64::from(timer),
        Syndrome::SequenceError => 96,
        Syndrome::InvalidRequest => 97,
        Syndrome::AccessError => 98,
        _ => 99,
    }
}

#[test]
fn the_capture_has_every_opcode_and_syndrome() -> Result<()> {
    let packets = packets_in(&capture_everything()?.0);
    let opcodes: BTreeSet<_> = packets.iter().map(opcode).collect();
    assert_eq!(
        opcodes,
        (0..=0x14)
            .chain(0x20..=0x2b)
            .chain([0x16, 0x17, 0x64, 0x65])
            .collect()
    );
    let syndromes: BTreeSet<_> = packets.iter().map(syndrome).collect();
    assert_eq!(syndromes, [31, 32 + 12, 96, 97, 98, 99].into());
    Ok(())
}

/// Wireshark's name for each number in a packet. It omits a header that is absent, and we have 0.
fn numbers(p: &Packet) -> [(&'static str, u64); 20] {
    let (is_result, grh) = (p.kind == Kind::AtomicAcknowledge, p.grh.unwrap_or_default());
    let is_middle = !p.first && !p.last;
    [
        ("bth.opcode", opcode(p).into()),
        ("bth.psn", p.psn.get().into()),
        ("reth.va", p.address),
        ("reth.r_key", p.rkey.into()),
        ("reth.dmalen", p.dma_length.into()),
        ("lrh.slid", p.slid.into()),
        ("lrh.dlid", p.dlid.into()),
        ("bth.p_key", p.pkey.into()),
        ("bth.destqp", p.destination_qp.into()),
        ("bth.se", p.solicited.into()),
        ("bth.a", p.ack_request.into()),
        ("bth.padcnt", (p.length.wrapping_neg() % 4).into()),
        ("grh.hoplmt", grh.hop_limit.into()),
        ("deth.q_key", p.qkey.into()),
        ("deth.srcqp", p.source_qp.into()),
        (
            "aeth.syndrome",
            if p.kind.is_response() && !is_middle {
                syndrome(p)
            } else {
                0
            },
        ),
        ("aeth.msn", p.msn.into()),
        ("atomiceth.swapdt", if is_result { 0 } else { p.operand }),
        ("atomiceth.cmpdt", p.compare),
        (
            "atomicacketh.origremdt",
            if is_result { p.operand } else { 0 },
        ),
    ]
}

fn parse(text: &str) -> u64 {
    match text {
        "" | "False" => 0,
        "True" => 1,
        _ => match text.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).unwrap(),
            None => text.parse().unwrap(),
        },
    }
}

#[test]
#[ignore = "needs tshark"]
fn tshark_decodes_every_packet_type() -> Result<()> {
    let (bytes, first_target) = capture_everything()?;
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, &bytes)?;
    let names = numbers(&Packet::default()).map(|(name, _)| name);
    let mut tshark = Command::new("tshark");
    tshark
        .args(["-n", "-T", "fields", "-E", "occurrence=f", "-r"])
        .arg(file.path());
    for name in names
        .iter()
        .chain(&["grh.sgid", "grh.dgid", "immdt", "ieth"])
    {
        tshark.arg("-e").arg(format!("infiniband.{name}"));
    }
    let output = tshark.output().expect("tshark is installed");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let text = String::from_utf8_lossy(&output.stdout);
    let rows: Vec<Vec<_>> = text
        .lines()
        .map(|line| line.split('\t').collect())
        .collect();

    let packets = packets_in(&bytes);
    assert_eq!(rows.len(), packets.len());
    for (row, packet) in rows.iter().zip(&packets) {
        for (text, (name, value)) in row.iter().zip(numbers(packet)) {
            assert_eq!(parse(text), value, "{name} of {packet}");
        }
        let gids = packet.grh.map(|grh| [grh.source_gid, grh.destination_gid]);
        let gids = gids.map(|gids| gids.map(|gid| Ipv6Addr::from(gid).to_string()));
        assert_eq!(row[names.len()..][..2], gids.unwrap_or_default());
        let immediate = packet.immediate.map_or("", |_| "0a0b0c0d");
        assert_eq!(row[names.len() + 2], immediate);
        let key = packet.invalidate.map(|key| format!("{key:08x}"));
        assert_eq!(row[names.len() + 3], key.unwrap_or_default());
    }

    // The same fields against what was posted, with no use of our decoder.
    let leading = |row: &Vec<&str>| std::array::from_fn(|column| parse(row[column]));
    let first_write = rows.iter().map(leading).find(|row: &[u64; 5]| row[0] == 6);
    let psn = u64::from(PSN + 6) & 0xff_ffff;
    assert_eq!(
        first_write,
        Some([6, psn, first_target.address, first_target.key.into(), 601])
    );
    Ok(())
}
