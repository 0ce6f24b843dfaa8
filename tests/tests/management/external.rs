//! A subnet that is left to a manager outside the emulator.

use ehca_driver::device::{Memory, Replay, Subnet};
use ehca_driver::mmio::hypercall::Opcode;
use ehca_driver::mmio::query::PortState;
use ehca_driver::*;

use crate::console::*;
use crate::support::*;

fn external() -> Subnet {
    let subnet = Subnet::new();
    subnet.use_external_manager().unwrap();
    subnet
}

fn state(context: &Context) -> PortState {
    PortState(context.query_port(1).unwrap().state.get())
}

/// Two adapters that the first has brought up, with datagrams between them.
fn brought_up(subnet: &Subnet) -> Result<(Console, Side, Side)> {
    let (first, second) = (Context::attach(subnet)?, Context::attach(subnet)?);
    assert_eq!((state(&second), second.lid(1)?), (PortState::INIT, 0));
    let console = Console::on(&first);
    console.bring_up();
    assert_eq!(
        events(&second),
        [
            Event::PortChanged { port: 1 },
            Event::PortActive { port: 1 }
        ]
    );
    let (a, b) = Bench::builder()
        .transport(Transport::Ud)
        .pair(&first, &second)?;
    Ok((console, a, b))
}

/// Whether a datagram gets through. A receive is left posted if it does not.
fn arrives(work: Work, a: &Side, b: &Side) -> bool {
    b.qp.post_receive(1, &[b.buffer.sge(..)]).unwrap();
    attempt(a, work);
    !completions(&b.cq).is_empty()
}

fn passes(a: &Side, b: &Side) -> bool {
    arrives(a.send(a.buffer.sge(..8)), a, b)
}

#[test]
fn packets_follow_the_linear_table() -> Result<()> {
    let (console, a, b) = brought_up(&external())?;
    assert_eq!(exchange(&a, &b).source_lid, 10);
    let mut table = console
        .ask(&[1], request(GET, LINEAR_TABLE, 0, &[]))
        .unwrap();
    for port in [0xff, 0, 1, 4, 129, 200, 3] {
        table[20] = port;
        console
            .ask(&[1], request(SET, LINEAR_TABLE, 0, &table))
            .unwrap();
        assert_eq!(passes(&a, &b), port == 3, "port {port}");
    }
    console
        .ask(
            &[1],
            request(SET, SWITCH_INFO, 0, &[0, 0, 0, 0, 0, 0, 0, 19]),
        )
        .unwrap();
    assert!(!passes(&a, &b));
    Ok(())
}

#[test]
fn multicast_follows_its_table() -> Result<()> {
    let (console, a, b) = brought_up(&external())?;
    let group = a
        .context
        .create_address(1, &Path::to(0xc021).global([0xff; 16]))?;
    b.qp.attach([0xff; 16], 0xc021)?;
    for mask in [0, 1 << 4, 1 << 3] {
        console
            .ask(&[1], request(SET, MULTICAST_TABLE, 1, &[0, 0, 0, mask]))
            .unwrap();
        let work = Work::datagram(a.buffer.sge(..8), &group, 0xff_ffff, QKEY);
        assert_eq!(arrives(work, &a, &b), mask == 1 << 3);
    }
    Ok(())
}

#[test]
fn a_withdrawn_partition_stops_traffic_and_is_counted() -> Result<()> {
    let (console, a, b) = brought_up(&external())?;
    console
        .ask(&[1, 3], request(SET, PKEY_TABLE, 0, &[0x80, 5]))
        .unwrap();
    assert_eq!(events(&b.context), [Event::PortChanged { port: 1 }]);
    assert!(!passes(&a, &b));
    assert_eq!(
        console.change_port(&[1, 3], 1, |_| {}).unwrap()[46..48],
        [0, 1]
    );
    assert_eq!(
        console
            .change_port(&[1, 3], 1, |info| info[47] = 0)
            .unwrap()[46..48],
        [0, 0]
    );
    Ok(())
}

#[test]
fn changes_raise_traps() -> Result<()> {
    let subnet = external();
    let (console, _, b) = brought_up(&subnet)?;
    // Each one's number and issuer, after which the switch may send another.
    let traps = || {
        let traps: Vec<_> = console
            .arrivals(0)
            .iter()
            .map(|mad| (mad[3], mad[69], mad[71]))
            .collect();
        console
            .ask(&[1], request(GET, SWITCH_INFO, 0, &[]))
            .unwrap();
        traps
    };
    assert_eq!(traps(), []);
    let newcomer = subnet.attach(Memory::new(), |_: u16| {});
    assert_eq!(traps(), [(5, 128, 30)]);
    drop(newcomer);
    assert_eq!(traps(), [(5, 128, 30)]);

    let is_expected = || {
        console.call(
            Opcode::H_QUERY_PORT,
            1,
            console.context.allocate_dma(4096).unwrap().address(0),
        )
    };
    assert_eq!(is_expected(), 0);
    call(&b.context, Opcode::H_MODIFY_PORT, &[1, 2]);
    assert_eq!((traps(), is_expected()), (vec![(5, 144, 20)], 1));

    subnet.set_link(1, 1, false).unwrap();
    subnet.set_link(1, 1, true).unwrap();
    assert_eq!(traps(), [(5, 128, 30)]);
    assert_eq!(
        (state(&b.context), events(&b.context)),
        (PortState::INIT, vec![Event::PortDown { port: 1 }])
    );
    Ok(())
}

#[test]
fn a_port_changes_only_as_the_rules_allow() -> Result<()> {
    let (console, a, b) = brought_up(&external())?;
    // Back to INIT or ARMED, a multicast LID, and an LMC.
    for (offset, value) in [(32, 2), (32, 3), (16, 0xc0), (34, 1)] {
        assert_eq!(
            console.change_port(&[1, 3], 1, |info| info[offset] = value),
            Err(0x1c)
        );
    }
    console.change_port(&[1, 3], 1, |info| info[7] = 9).unwrap();
    let without_key = directed(request(SET, PKEY_TABLE, 0, &[]), &[1, 3]);
    assert!(console.send(0, PERMISSIVE, &without_key).is_empty());
    assert!(passes(&a, &b));

    assert_eq!(
        console
            .change_port(&[1], 3, |info| info[33] = 0x30)
            .unwrap()[32..34],
        [0x31, 0x32]
    );
    assert_eq!(state(&b.context), PortState::DOWN);
    assert_eq!(
        console
            .change_port(&[1], 3, |info| info[33] = 0x20)
            .unwrap()[32..34],
        [0x32, 0x52]
    );
    assert_eq!(state(&b.context), PortState::INIT);
    Ok(())
}

#[test]
fn what_a_manager_has_set_is_saved() -> Result<()> {
    let subnet = external();
    let (console, a, b) = brought_up(&subnet)?;
    let saved = subnet.save().unwrap();
    subnet.set_link(1, 1, false).unwrap();
    subnet.restore(&saved).unwrap();
    assert!(subnet.save().unwrap() == saved);
    assert!(passes(&a, &b));

    let adapter = b.context.adapter().unwrap();
    adapter.stop();
    let moved = adapter.save().unwrap();
    adapter.restore(&moved).unwrap();
    adapter.start().unwrap();
    assert!(passes(&a, &b) && console.arrivals(0).is_empty());

    let elsewhere = Subnet::new().attach(Memory::new(), |_: u16| {}).unwrap();
    elsewhere.stop();
    assert!(
        elsewhere
            .restore(&moved)
            .unwrap_err()
            .to_string()
            .contains("another kind of manager")
    );
    Ok(())
}

#[test]
fn a_recording_replays() -> Result<()> {
    let (subnet, file) = (external(), tempfile::NamedTempFile::new().unwrap());
    subnet.record(file.reopen().unwrap()).unwrap();
    let (_console, a, b) = brought_up(&subnet)?;
    exchange(&a, &b);
    subnet.end_recording().unwrap();
    let mut replay = Replay::open(file.reopen().unwrap()).unwrap();
    replay.finish().unwrap();
    assert_eq!(replay.subnet().status().adapters[1].ports[0].lid, 20);
    Ok(())
}

#[test]
fn the_manager_is_chosen_first_and_not_with_roce() {
    let (used, address) = (Subnet::new(), [192, 0, 2, 1].into());
    let _adapter = used.attach(Memory::new(), |_: u16| {});
    assert!(used.use_external_manager().is_err());
    assert!(
        external()
            .simulate_roce(address, 1500, 1, |_, _| {})
            .is_err()
    );
    let ethernet = Subnet::new();
    ethernet.simulate_roce(address, 1500, 1, |_, _| {}).unwrap();
    assert!(ethernet.use_external_manager().is_err());
}
