//! Two connected guests that keep moving among three sockets of one server.

use std::sync::Arc;

use ehca_driver::{BenchBuilder, Context, Options, Work};

use crate::process::{Pair, Serve};
use crate::vmm::{Host, MEMORY, Machine, RESET, RUNNING};

pub(crate) struct Migrants {
    pub(crate) pair: Pair,
    machines: [Arc<Machine>; 2],
    /// The socket that neither guest is on.
    spare: Option<Host>,
}

impl Migrants {
    /// They take three adapters, from `first` on.
    pub(crate) fn new(serve: &Serve, first: usize, builder: &BenchBuilder) -> Self {
        let machines = [0, 1].map(|index| Machine::new(&serve.socket(first + index)));
        let open = |link| Context::open_shared(link, Options::default()).unwrap();
        let [a, b] = machines.clone().map(|link: Arc<Machine>| open(link));
        Self {
            pair: Pair::new(builder, &a, &b),
            machines,
            spare: Some(Host::new(&serve.socket(first + 2))),
        }
    }

    /// Moves guest 0 or 1 while a write of `bytes` is under way, and checks what arrives.
    pub(crate) fn migrate(&mut self, guest: usize, bytes: &[u8]) {
        let (Pair { a, b }, machine) = (&self.pair, &self.machines[guest]);
        a.buffer.write(0, bytes);
        let work = Work::write(a.buffer.sge(..bytes.len()), b.buffer.remote(0));
        a.qp.post(work).unwrap();

        let target = self.spare.take().unwrap();
        target.raw.restore(&machine.host().raw.save()).unwrap();
        machine.host().copy_to(&target, 0, MEMORY);
        target.raw.enter(RUNNING).unwrap();
        let source = machine.move_to(target);
        source.raw.call(RESET, &[], &[]).unwrap();
        self.spare = Some(source);

        a.cq.wait().unwrap().ok().unwrap();
        assert!(b.buffer.to_vec(..bytes.len()) == bytes);
    }
}
