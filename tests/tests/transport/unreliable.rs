//! UC and UD, with global route headers, keys and multicast.

use ehca_device::{Action, Fault};
use ehca_driver::*;

use crate::support::*;

fn bench(transport: Transport) -> Result<Bench> {
    Bench::builder()
        .transport(transport)
        .mtu(Mtu::BYTES_256)
        .build()
}

#[test]
fn uc_loses_only_the_message_with_a_gap_and_uses_its_receive_again() -> Result<()> {
    for lost in 1..=3 {
        let Bench { subnet, a, b, .. } = bench(Transport::Uc)?;
        let data = scribble(&a.buffer, 700, 1);
        subnet.inject(Fault::new(Action::Drop).nth(lost)).unwrap();
        b.qp.post_receive(1, &[b.buffer.sge(..)])?;
        b.qp.post_receive(2, &[b.buffer.sge(..)])?;
        a.qp.post_all([
            Work::send(a.buffer.sge(..700)),
            Work::send(a.buffer.sge(100..700)),
        ])?;
        assert_eq!(outcomes(&a.cq), [(0, Status::SUCCESS); 2]);
        assert_eq!(outcomes(&b.cq), [(1, Status::SUCCESS)]);
        assert_eq!(b.buffer.to_vec(..600), data[100..]);
    }
    Ok(())
}

#[test]
fn uc_drops_a_write_with_a_bad_key_and_carries_on() -> Result<()> {
    let Bench { a, b, .. } = bench(Transport::Uc)?;
    a.buffer.fill(0xaa);
    let overrun = Work::write(a.buffer.sge(..700), b.buffer.remote(b.buffer.size() - 699));
    assert_eq!(attempt(&a, overrun), Status::SUCCESS);
    assert!(is_untouched(&b.buffer));
    exchange(&a, &b);
    Ok(())
}

#[test]
fn a_message_with_no_receive_is_dropped_without_a_reply() -> Result<()> {
    for transport in [Transport::Uc, Transport::Ud] {
        let Bench { subnet, a, b, .. } = bench(transport)?;
        let tap = Tap::on(&subnet);
        assert_eq!(attempt(&a, a.send(a.buffer.sge(..20))), Status::SUCCESS);
        assert_eq!(tap.packets(&subnet).len(), 1);
        let skipped = if transport == Transport::Ud { 40 } else { 0 };
        assert_eq!(exchange(&a, &b).length, skipped + 8);
    }
    Ok(())
}

#[test]
fn a_datagram_brings_its_grh_and_its_senders_address() -> Result<()> {
    let Bench { a, b, .. } = bench(Transport::Ud)?;
    let (source, destination) = (a.context.gid(1, 0)?, b.context.gid(1, 0)?);
    let route = GlobalRoute {
        destination,
        traffic_class: 0xab,
        flow_label: 0x12345,
        hop_limit: 9,
        source_index: 0,
    };
    let path = Path {
        service_level: 5,
        grh: Some(route),
        ..Path::to(b.context.lid(1)?)
    };
    let address = a.context.create_address(1, &path)?;
    b.qp.post_receive(1, &[b.buffer.sge(..7), b.buffer.sge(7..45)])?;
    a.qp.post(Work::datagram(
        Data::Inline(b"hello"),
        &address,
        b.qp.number(),
        QKEY,
    ))?;

    let done = b.cq.wait()?.ok()?;
    assert!(done.flags.contains(CompletionFlags::GRH));
    assert_eq!((done.length, done.service_level), (45, 5));
    assert_eq!(
        (done.source_lid, done.source_qp),
        (a.context.lid(1)?, a.qp.number())
    );
    let first_words = [0x6a, 0xb1, 0x23, 0x45, 0, 12 + 8 + 8 + 4, 0x1b, 9];
    assert_eq!(
        b.buffer.to_vec(..45),
        [&first_words[..], &source, &destination, b"hello"].concat()
    );
    Ok(())
}

#[test]
fn a_datagram_for_another_gid_or_qkey_is_dropped() -> Result<()> {
    let Bench { a, b, .. } = bench(Transport::Ud)?;
    b.qp.post_receive(1, &[b.buffer.sge(..)])?;
    for (gid_port, qkey, violations) in [(2, QKEY, 0), (1, QKEY + 1, 1), (1, 0, 2)] {
        let path = Path::to(b.context.lid(1)?).global(b.context.gid(gid_port, 0)?);
        let address = a.context.create_address(1, &path)?;
        a.qp.post(Work::datagram(
            a.buffer.sge(..8),
            &address,
            b.qp.number(),
            qkey,
        ))?;
        assert_eq!(outcomes(&b.cq), []);
        assert_eq!(b.context.query_port(1)?.qkey_viol_cntr.get(), violations);
    }
    assert!(is_untouched(&b.buffer));
    Ok(())
}

#[test]
fn pkeys_must_name_one_partition_with_a_full_member() -> Result<()> {
    for transport in [Transport::Rc, Transport::Uc, Transport::Ud] {
        for (pkeys, arrives) in [
            ([0x8001, 1], true),
            ([1, 0x8001], true),
            ([1, 1], false),
            ([0x8001, 0x8002], false),
        ] {
            let Bench { subnet, a, b, .. } = Bench::new()?;
            for (adapter, pkey) in pkeys.into_iter().enumerate() {
                subnet.set_pkeys(adapter, 1, &[0xffff, pkey]).unwrap();
            }
            let settings = Connection::default().pkey_index(1).retry_count(0);
            let builder = Bench::builder().transport(transport).connection(settings);
            let (a, b) = builder.pair(&a.context, &b.context)?;
            b.qp.post_receive(1, &[b.buffer.sge(..)])?;
            a.qp.post(a.send(a.buffer.sge(..8)))?;
            assert_eq!(outcomes(&b.cq).len(), usize::from(arrives));
            assert_eq!(
                b.context.query_port(1)?.bad_pkey_cntr.get(),
                u32::from(!arrives)
            );
        }
    }
    Ok(())
}

#[test]
fn multicast_reaches_each_attached_queue_pair_once() -> Result<()> {
    let Bench { a, b, .. } = bench(Transport::Ud)?;
    let (c, d) = Bench::builder()
        .transport(Transport::Ud)
        .pair(&a.context, &b.context)?;
    let [mgid, other] = [1, 2].map(|number| (0xff12_u128 << 112 | number).to_be_bytes());
    let group = a
        .context
        .create_address(1, &Path::to(0xc123).global(mgid))?;
    let data = scribble(&a.buffer, 100, 2);
    let reached = || {
        let send = Work::datagram(a.buffer.sge(..100), &group, 0xff_ffff, QKEY);
        assert_eq!(attempt(&a, send), Status::SUCCESS);
        [&b, &c, &d].map(|side| completions(&side.cq).len())
    };
    for side in [&b, &c, &d].repeat(4) {
        side.qp.post_receive(1, &[side.buffer.sge(..)])?;
    }
    b.qp.attach(mgid, 0xc123)?;
    c.qp.attach(mgid, 0xc123)?;
    d.qp.attach(other, 0xc123)?;
    assert_eq!(reached(), [1, 1, 0]);
    assert_eq!(c.buffer.to_vec(24..140), [&mgid[..], &data].concat());
    d.qp.attach(mgid, 0xc123)?;
    c.qp.detach(mgid, 0xc123)?;
    assert_eq!(reached(), [1, 0, 1]);
    Ok(())
}

#[test]
fn a_message_longer_than_its_receive_is_dropped_and_the_receive_serves_the_next() -> Result<()> {
    for (transport, skipped) in [(Transport::Uc, 0), (Transport::Ud, GRH_SPACE)] {
        // On UC the second has three packets, of which only the first fits.
        for (room, length) in [(8, 9), (300, 700)] {
            let Bench { a, b, .. } = bench(transport)?;
            let data = scribble(&a.buffer, 700, 1);
            b.qp.post_receive(1, &[b.buffer.sge(..skipped + room)])?;
            assert_eq!(attempt(&a, a.send(a.buffer.sge(..length))), Status::SUCCESS);
            assert_eq!((outcomes(&b.cq), b.qp.state()?), (vec![], QpState::RTS));
            assert_eq!(events(&b.context), []);
            assert_eq!(attempt(&a, a.send(a.buffer.sge(1..9))), Status::SUCCESS);
            assert_eq!(outcomes(&b.cq), [(1, Status::SUCCESS)]);
            assert_eq!(b.buffer.to_vec(skipped..skipped + 8), data[1..9]);
            assert_eq!(
                b.buffer.to_vec(skipped + room..1000),
                vec![0; 1000 - skipped - room]
            );
        }
    }
    Ok(())
}

#[test]
fn a_datagram_must_fit_the_mtu() -> Result<()> {
    let Bench { a, .. } = bench(Transport::Ud)?;
    assert_eq!(
        attempt(&a, a.send(a.buffer.sge(..4097))),
        Status::LOCAL_LENGTH
    );
    Ok(())
}
