//! A driver's QP0 and QP1 on port 1, and datagrams built from byte offsets so that the layouts are tested too.

#![allow(dead_code, reason = "each suite uses a part")]

use ehca_driver::mmio::hypercall::{Opcode, ReturnCode};
use ehca_driver::*;

pub(crate) type Mad = [u8; 256];

pub(crate) const GET: u8 = 1;
pub(crate) const SET: u8 = 2;
pub(crate) const NODE_INFO: u8 = 0x11;
pub(crate) const SWITCH_INFO: u8 = 0x12;
pub(crate) const PORT_INFO: u8 = 0x15;
pub(crate) const PKEY_TABLE: u8 = 0x16;
pub(crate) const LINEAR_TABLE: u8 = 0x19;
pub(crate) const MULTICAST_TABLE: u8 = 0x1b;
pub(crate) const PERMISSIVE: u16 = 0xffff;

const SLOT: usize = 512;
const RECEIVES: usize = 32;

/// A request by LID, in class 1 unless that is changed.
pub(crate) fn request(method: u8, attribute: u8, modifier: u32, data: &[u8]) -> Mad {
    let mut mad = [0; 256];
    mad[..4].copy_from_slice(&[1, 1, 1, method]);
    mad[17] = attribute;
    mad[20..24].copy_from_slice(&modifier.to_be_bytes());
    mad[64..][..data.len()].copy_from_slice(data);
    mad
}

/// The same request, as it leaves on a directed route.
pub(crate) fn directed(mut mad: Mad, route: &[u8]) -> Mad {
    (mad[1], mad[6], mad[7]) = (0x81, 1, route.len() as u8);
    mad[32..36].fill(0xff);
    mad[129..][..route.len()].copy_from_slice(route);
    mad
}

/// A reply's attribute, or its status.
pub(crate) fn outcome(reply: Mad) -> Result<[u8; 64], u8> {
    (reply[5] == 0)
        .then(|| reply[64..128].try_into().unwrap())
        .ok_or(reply[5])
}

pub(crate) struct Console {
    pub(crate) context: Context,
    qp0: Qp,
    buffers: [Buffer; 2],
}

impl Console {
    pub(crate) fn on(context: &Context) -> Self {
        let cq = context.create_cq(256).unwrap();
        let options = QpOptions::default()
            .transport(Transport::Ud)
            .receive_depth(RECEIVES as u32);
        let qp0 = context.create_pd().create_qp(&cq, &cq, &options).unwrap();
        let buffers = [&qp0, context.qp1(1).unwrap()]
            .map(|qp| qp.pd().allocate(SLOT * (RECEIVES + 1)).unwrap());
        let console = Self {
            context: context.clone(),
            qp0,
            buffers,
        };
        console.call(Opcode::H_DEFINE_AQP0, console.qp0.handle(), 1);
        console.qp0.start_datagrams(&Connection::default()).unwrap();
        for slot in 1..=RECEIVES {
            (0..2).for_each(|number| console.post_receive(number, slot * SLOT));
        }
        console
    }

    pub(crate) fn call(&self, opcode: Opcode, r5: u64, r6: u64) -> u64 {
        let arguments = [self.context.handle(), r5, r6, 0, 0, 0, 0, 0, 0];
        let (code, outputs) = self.context.hypercall(opcode, arguments).unwrap();
        assert_eq!(code, ReturnCode::H_SUCCESS);
        outputs[0]
    }

    fn qp(&self, number: usize) -> &Qp {
        if number == 0 {
            &self.qp0
        } else {
            self.context.qp1(1).unwrap()
        }
    }

    fn post_receive(&self, number: usize, start: usize) {
        let room = self.buffers[number].sge(start..start + SLOT);
        self.qp(number).post_receive(start as u64, &[room]).unwrap();
    }

    /// What has come to QP0 or QP1, once the subnet has settled.
    pub(crate) fn arrivals(&self, number: usize) -> Vec<Mad> {
        self.context.adapter().unwrap().subnet().settle();
        let completions = std::iter::from_fn(|| self.qp(number).send_cq().poll().unwrap());
        let read = |done: Completion| {
            let start = done.ok().unwrap().id as usize;
            let mad = self.buffers[number].to_vec(start + GRH_SPACE..start + GRH_SPACE + 256);
            self.post_receive(number, start);
            mad.try_into().unwrap()
        };
        completions
            .filter(Completion::is_receive)
            .map(read)
            .collect()
    }

    /// Sends from QP0 or QP1 to its like, and gives all that has arrived then.
    pub(crate) fn send(&self, number: usize, lid: u16, mad: &[u8]) -> Vec<Mad> {
        let address = self.context.create_address(1, &Path::to(lid)).unwrap();
        self.buffers[number].write(0, mad);
        let (data, qkey) = (
            self.buffers[number].sge(..mad.len()),
            QP1_QKEY * number as u32,
        );
        self.qp(number)
            .post(Work::datagram(data, &address, number as u32, qkey))
            .unwrap();
        self.arrivals(number)
    }

    /// Gives a datagram to the firmware of port 1, with the verdict.
    pub(crate) fn process(&self, mad: Mad) -> (u64, Mad) {
        let block = self.context.allocate_dma(4096).unwrap();
        block.write(0, &mad);
        (
            self.call(Opcode::H_PROCESS_MAD, 1, block.address(0)),
            block.get(0),
        )
    }

    /// Asks the node at the end of a route. Traps are ignored.
    #[track_caller]
    pub(crate) fn ask(&self, route: &[u8], request: Mad) -> Result<[u8; 64], u8> {
        let mad = directed(request, route);
        outcome(match route {
            [] => self.process(mad).1,
            _ => *self
                .send(0, PERMISSIVE, &mad)
                .iter()
                .find(|it| it[3] == 0x81)
                .expect("a reply"),
        })
    }

    /// Changes a PortInfo as a manager does, which names no state unless it wants another.
    #[track_caller]
    pub(crate) fn change_port(
        &self,
        route: &[u8],
        port: u8,
        change: impl FnOnce(&mut [u8; 64]),
    ) -> Result<[u8; 64], u8> {
        let mut info = self.ask(route, request(GET, PORT_INFO, port.into(), &[]))?;
        (info[32], info[33]) = (0, 0);
        change(&mut info);
        self.ask(route, request(SET, PORT_INFO, port.into(), &info))
    }

    /// Sets up the first ports of adapters 0 and 1 from adapter 0, with LIDs 10 and 20. The switch gets 30.
    pub(crate) fn bring_up(&self) {
        self.ask(&[1], request(GET, SWITCH_INFO, 0, &[])).unwrap();
        let mut table = [0xff; 64];
        (table[10], table[20], table[30]) = (1, 3, 0);
        self.ask(&[1], request(SET, LINEAR_TABLE, 0, &table))
            .unwrap();
        self.ask(
            &[1],
            request(SET, SWITCH_INFO, 0, &[0, 0, 0, 0, 0, 0, 0, 30, 0, 0, 0, 4]),
        )
        .unwrap();
        for (route, lid) in [(&[][..], 10), (&[1, 3], 20), (&[1], 30)] {
            self.change_port(route, 0, |info| (info[17], info[19]) = (lid, 10))
                .unwrap();
        }
        for state in [3, 4] {
            for (route, port) in [(&[][..], 1), (&[1, 3], 1), (&[1], 1), (&[1], 3)] {
                self.change_port(route, port, |info| info[32] = state)
                    .unwrap();
            }
        }
    }

    /// A PortCounters or PortCountersExtended.
    pub(crate) fn counters(&self, method: u8, attribute: u8, lid: u16, port: u8) -> Vec<u8> {
        let mut mad = request(method, attribute, 0, &[0, port, 0xff, 0xff]);
        mad[1] = 4;
        let reply = match lid {
            0 => self.process(mad).1,
            _ => self.send(1, lid, &mad)[0],
        };
        assert_eq!(reply[3..6], [0x81, 0, 0]);
        reply[64..].into()
    }
}
