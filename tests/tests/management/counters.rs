//! The performance agents.

use ehca_driver::device::{Action, Fault, Memory, Subnet};
use ehca_driver::*;

use crate::console::*;
use crate::support::*;

const NARROW: u8 = 0x12;
const EXTENDED: u8 = 0x1d;
/// As a LID: the console's own firmware, which takes no packet to ask.
const OWN: u16 = 0;

/// Words sent and received, and packets sent and received.
fn traffic(console: &Console, lid: u16, port: u8) -> [u64; 4] {
    let data = console.counters(GET, EXTENDED, lid, port);
    [8, 16, 24, 32].map(|at| u64::from_be_bytes(data[at..][..8].try_into().unwrap()))
}

/// The same for the port with `lid`, from the lengths in a capture.
fn captured(file: &[u8], lid: u16) -> [u64; 4] {
    let (mut rest, mut counts) = (&file[24..], [0; 4]);
    while let Some((header, records)) = rest.split_first_chunk::<16>() {
        let word = |at: usize| u16::from_be_bytes([records[16 + at], records[17 + at]]);
        for (direction, at) in [(0, 6), (1, 2)] {
            counts[direction] += u64::from(word(4)) * u64::from(word(at) == lid);
            counts[direction + 2] += u64::from(word(at) == lid);
        }
        rest = &records[u32::from_le_bytes(header[8..12].try_into().unwrap()) as usize..];
    }
    counts
}

fn do_everything(a: &Side, b: &Side) -> Result<()> {
    let (transport, remote) = (a.qp.transport(), b.buffer.remote(0));
    for length in [0, 1, 6, 4096, 4097, 20_000] {
        let data = || {
            a.buffer.sge(
                ..if transport == Transport::Ud {
                    length.min(4096)
                } else {
                    length
                },
            )
        };
        let mut works = vec![a.send(data()), a.send(data()).immediate(1)];
        if transport != Transport::Ud {
            works.extend([
                Work::write(data(), remote),
                Work::write(data(), remote).immediate(1),
            ]);
        }
        if transport == Transport::Rc {
            works.extend([
                Work::read(data(), remote),
                Work::fetch_add(a.buffer.sge(..8), remote, 1),
            ]);
        }
        (0..3).try_for_each(|id| b.qp.post_receive(id, &[b.buffer.sge(..)]))?;
        works.into_iter().try_for_each(|work| a.qp.post(work))?;
        assert!(outcomes(&a.cq).iter().all(|it| it.1 == Status::SUCCESS));
        completions(&b.cq);
    }
    Ok(())
}

#[test]
fn the_counts_are_those_of_a_capture_with_or_without_one() -> Result<()> {
    for transport in [Transport::Rc, Transport::Uc, Transport::Ud] {
        for has_grh in [false, true] {
            let builder = Bench::builder().transport(transport).grh(has_grh);
            let (watched, plain) = (builder.build()?, builder.build()?);
            let tap = Tap::on(&watched.subnet);
            do_everything(&watched.a, &watched.b)?;
            do_everything(&plain.a, &plain.b)?;
            let file = tap.file(&watched.subnet);
            for (side, lid) in [
                (&watched.a, 2),
                (&watched.b, 4),
                (&plain.a, 2),
                (&plain.b, 4),
            ] {
                let counted = traffic(&Console::on(&side.context), OWN, 1);
                assert_eq!(counted, captured(&file, lid), "{transport:?}, LID {lid}");
            }
        }
    }
    Ok(())
}

#[test]
fn each_switch_on_the_way_counts_the_same_traffic() -> Result<()> {
    let subnet = Subnet::new();
    let (near, console) = (
        Context::attach(&subnet)?,
        Console::on(&Context::attach(&subnet)?),
    );
    let _others: Vec<_> = (2..64)
        .map(|_| subnet.attach(Memory::new(), |_: u16| {}))
        .collect();
    let (a, b) = Bench::builder().pair(&near, &Context::attach(&subnet)?)?;
    do_everything(&a, &b)?;
    let [words_out, words_in, packets_out, packets_in] = traffic(&Console::on(&near), OWN, 1);
    assert!(words_out > words_in && packets_in > 0);
    let backwards = [words_in, words_out, packets_in, packets_out];
    assert_eq!(traffic(&console, 1, 1), backwards);
    assert_eq!(
        traffic(&console, 1, 129),
        [words_out, words_in, packets_out, packets_in]
    );
    // The question crosses the first link between switches, but not the second.
    assert_eq!(
        traffic(&console, 517, 2),
        [words_out, words_in, packets_out, packets_in]
    );
    drop(b);
    assert_eq!(
        traffic(&console, 514, 1),
        [words_out, words_in, packets_out, packets_in]
    );
    Ok(())
}

#[test]
fn faults_show_and_can_be_cleared() -> Result<()> {
    let Bench { subnet, a, b, .. } = Bench::builder().transport(Transport::Ud).build()?;
    let send = |count| (0..count).for_each(|_| _ = attempt(&a, a.send(a.buffer.sge(..8))));
    subnet.inject(Fault::new(Action::Drop).limit(2)).unwrap();
    send(2);
    subnet.clear_faults();
    subnet.inject(Fault::new(Action::Corrupt).limit(3)).unwrap();
    send(3);
    subnet.set_link(1, 1, false).unwrap();
    send(4);
    subnet.clear_faults();
    let nowhere = a.context.create_address(1, &Path::to(99))?;
    attempt(&a, Work::datagram(a.buffer.sge(..8), &nowhere, 9, QKEY));
    subnet.restore(&subnet.save().unwrap()).unwrap();

    let console = Console::on(&b.context);
    // Link failures, receive errors, relay errors and discards.
    let errors = |method, lid, port| {
        let data = console.counters(method, NARROW, lid, port);
        [7, 9, 13, 15].map(|at| data[at])
    };
    assert_eq!(errors(GET, 2, 1), [0, 0, 0, 2]);
    assert_eq!(errors(GET, 4, 1), [1, 3, 0, 0]);
    assert_eq!(errors(GET, 1, 1), [0, 0, 1, 0]);
    assert_eq!(errors(GET, 1, 3), [1, 0, 0, 4]);
    assert_eq!(errors(GET, 1, 0xff), [1, 0, 1, 4]);
    assert_eq!(errors(SET, 1, 3), [0; 4]);
    assert_eq!(errors(GET, 1, 0xff), [0, 0, 1, 0]);
    Ok(())
}
