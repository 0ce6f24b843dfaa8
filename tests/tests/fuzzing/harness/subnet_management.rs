//! Datagrams for the agents of adapters and switches, and acknowledgements of the administrator's tables.

#[path = "../../management/console.rs"]
mod console;

use ehca_device::{Memory, Subnet};
use ehca_driver::{Bench, Context};

use super::input::Input;
use console::*;

/// Under the built-in manager a connection must outlive them all. Under an external one, whatever they leave must
/// be saved and restored. Counts the replies that say success.
pub fn subnet_management(bytes: &[u8]) -> u64 {
    let (input, subnet) = (&mut Input(bytes), Subnet::new());
    let is_external = input.flag();
    if is_external {
        subnet.use_external_manager().unwrap();
    }
    let [first, second] = [(); 2].map(|()| Context::attach(&subnet).unwrap());
    let console = Console::on(&first);
    if is_external {
        console.bring_up();
    }
    let (a, b) = Bench::builder().pair(&first, &second).unwrap();
    let (mut others, mut successes) = (Vec::new(), 0);
    while input.has_more() {
        let lid = input.pick(&[1, 2, 4, 6, 10, 20, 30, 514, 517, 0, 0xc000]);
        let (number, lid, mut mad) = match input.below(16) {
            0..7 => (0, PERMISSIVE, directed(smp(input), route(input))),
            7..11 => (0, lid, smp(input)),
            11..13 => (1, lid, performance(input)),
            13..15 => (1, 1, table(input)),
            _ => {
                let count = input.pick(&[0, 1, 2, 1, 70]);
                others.resize_with(count, || subnet.attach(Memory::new(), |_: u16| {}));
                continue;
            }
        };
        input.scramble(&mut mad[..36]);
        input.scramble(&mut mad[64..200]);
        let replies = match input.rarely() {
            true => vec![console.process(mad).1],
            false => console.send(number, input.near(lid) as u16, &mad),
        };
        successes += replies
            .iter()
            .filter(|it| it[3] >= 0x80 && it[5] == 0)
            .count() as u64;
    }
    let saved = subnet.save().unwrap();
    subnet.restore(&saved).unwrap();
    assert!(subnet.save().unwrap() == saved);
    if !is_external {
        b.qp.post_receive(1, &[b.buffer.sge(..)]).unwrap();
        a.qp.post(a.send(a.buffer.sge(..8))).unwrap();
        a.cq.wait().unwrap().ok().unwrap();
    }
    successes
}

fn route(input: &mut Input) -> &'static [u8] {
    input.pick(&[
        &[1][..],
        &[1],
        &[1, 3],
        &[1, 2],
        &[1, 129],
        &[1, 129, 2],
        &[1, 129, 2, 1],
        &[1, 3, 1],
    ])
}

fn smp(input: &mut Input) -> Mad {
    let attribute = input.pick(&[
        0x10, 0x11, 0x12, 0x14, 0x15, 0x15, 0x15, 0x16, 0x19, 0x1b, 0x20,
    ]);
    let modifier = input.pick(&[0_u32, 0, 0, 1, 2, 3, 129, 511, 767, 8 << 28]);
    let mut data = [0; 64];
    match attribute {
        PORT_INFO => {
            (data[17], data[19]) = (input.pick(&[10, 20, 30, 0]), 10);
            (data[32], data[33]) = (input.below(5) as u8, input.pick(&[0, 0, 0, 0x20, 0x30]));
            data[51] = input.byte();
        }
        _ => data.fill(input.pick(&[1, 3, 129, 0, 0xff])),
    }
    request(
        input.pick(&[GET, SET]),
        attribute,
        input.near(modifier) as u32,
        &data,
    )
}

fn performance(input: &mut Input) -> Mad {
    let selection = [
        0,
        input.pick(&[0, 1, 2, 3, 129, 0xff]),
        input.byte(),
        input.byte(),
    ];
    let mut mad = request(
        input.pick(&[GET, SET]),
        input.pick(&[1, 0x12, 0x1d]),
        0,
        &selection,
    );
    mad[1] = 4;
    mad
}

fn table(input: &mut Input) -> Mad {
    let mut mad = request(
        0x12,
        input.pick(&[0x11, 0x12, 0x14, 0x15, 0x18, 0x20, 0x33, 0x35]),
        0,
        &[],
    );
    (mad[1], mad[2]) = (3, 2);
    if input.flag() {
        mad[24..27].copy_from_slice(&[1, input.pick(&[2, 2, 3, 4]), 1]);
        for at in [28, 32] {
            let segment = input.below(8);
            mad[at..][..4].copy_from_slice(&(input.near(segment) as u32).to_be_bytes());
        }
    } else {
        mad[48..56].copy_from_slice(&input.near(0_u8).to_be_bytes());
    }
    mad
}
