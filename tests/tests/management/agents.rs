//! The subnet management agents under the built-in manager.

use ehca_driver::device::{Memory, Subnet};
use ehca_driver::mmio::hypercall::{Opcode, ReturnCode};
use ehca_driver::*;

use crate::console::*;
use crate::support::*;

#[test]
fn a_route_and_a_lid_reach_the_same_node_across_the_spine() -> Result<()> {
    let subnet = Subnet::new();
    let console = Console::on(&Context::attach(&subnet)?);
    let _others: Vec<_> = (1..256)
        .map(|_| subnet.attach(Memory::new(), |_: u16| {}))
        .collect();
    let node_info = request(GET, NODE_INFO, 0, &[]);
    // The routes to the first leaf, the spine, the last leaf, and port 2 of the last adapter.
    for (route, lid, kind, arrival) in [
        (&[1][..], 1, 2, 1),
        (&[1, 129], 517, 2, 1),
        (&[1, 129, 4], 516, 2, 129),
        (&[1, 129, 4, 128], 513, 1, 2),
    ] {
        let info = console.ask(route, node_info).unwrap();
        assert_eq!((info[2], info[36]), (kind, arrival), "{route:?}");
        assert_eq!(outcome(console.send(0, lid, &node_info)[0]), Ok(info));
    }

    // By LID to the spine, and directed from there.
    let mut mixed = directed(node_info, &[4, 128]);
    (mixed[6], mixed[32], mixed[33]) = (0, 0, 2);
    let reply = console.send(0, 517, &mixed)[0];
    assert_eq!(outcome(reply), console.ask(&[1, 129, 4, 128], node_info));
    assert_eq!((reply[6], &reply[193..195]), (0, &[129, 2][..]));
    Ok(())
}

#[test]
fn the_built_in_manager_lets_nobody_set_anything() -> Result<()> {
    let Bench { a, b, .. } = Bench::new()?;
    let console = Console::on(&a.context);
    for route in [&[][..], &[1], &[1, 3]] {
        for attribute in 0..=0x40 {
            let read = || console.ask(route, request(GET, attribute, 0, &[]));
            let before = read();
            assert_eq!(
                console.ask(route, request(SET, attribute, 0, &[0x11; 64])),
                Err(0x0c)
            );
            assert_eq!(read(), before, "{route:?} {attribute:#x}");
        }
    }
    assert_eq!(
        console.change_port(&[1], 3, |info| info[33] = 0x30),
        Err(0x0c)
    );
    exchange(&a, &b);
    Ok(())
}

#[test]
fn malformed_packets_get_a_status_or_nothing() -> Result<()> {
    let Bench { a, b: _b, .. } = Bench::new()?;
    let (console, valid) = (
        Console::on(&a.context),
        directed(request(GET, PORT_INFO, 0, &[]), &[1, 3]),
    );
    let with = |offset: usize, value| {
        let mut mad = valid;
        mad[offset] = value;
        console
            .send(0, PERMISSIVE, &mad)
            .into_iter()
            .map(|reply| reply[5])
            .collect::<Vec<_>>()
    };
    assert_eq!(with(15, 7), [0]);
    assert_eq!(
        [with(0, 2), with(2, 2), with(17, 0x77), with(23, 3)],
        [[4], [4], [0x0c], [0x1c]]
    );
    // The class, the method, the direction, the pointer, the count, and each hop.
    for (offset, value) in [
        (1, 3),
        (3, 9),
        (4, 0x80),
        (6, 2),
        (7, 3),
        (7, 64),
        (129, 2),
        (130, 0),
        (130, 9),
        (130, 200),
    ] {
        assert!(with(offset, value).is_empty(), "{offset}: {value}");
    }
    assert!(console.send(0, PERMISSIVE, &valid[..255]).is_empty());
    Ok(())
}

#[test]
fn only_a_qp0_reaches_the_agents() -> Result<()> {
    let Bench {
        subnet, a, b: _b, ..
    } = Bench::builder().transport(Transport::Ud).build()?;
    let (tap, address) = (Tap::on(&subnet), a.context.create_address(1, &Path::to(4))?);
    a.buffer.write(0, &request(GET, NODE_INFO, 0, &[]));
    assert_eq!(
        attempt(&a, Work::datagram(a.buffer.sge(..256), &address, 0, 0)),
        Status::SUCCESS
    );
    assert_eq!(tap.packets(&subnet).len(), 1);

    let Bench { a, .. } = Bench::builder()
        .transport(Transport::Ud)
        .features(Features::empty())
        .build()?;
    for opcode in [Opcode::H_DEFINE_AQP0, Opcode::H_PROCESS_MAD] {
        assert_eq!(
            call(&a.context, opcode, &[a.qp.handle(), 1]).0,
            ReturnCode::H_FUNCTION
        );
    }
    Ok(())
}
