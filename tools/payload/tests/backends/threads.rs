//! A GPU's context is current only on the threads that have made it so.

use ehca_payload::halo::{Fermion, Layout, Packer};
use ehca_payload::{Backend, Element, Operation, Operator};

fn on_new_thread<T: Send>(call: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(call).join().unwrap())
}

pub(crate) fn each_call_works_as_the_first_of_a_new_thread(backend: &Backend) {
    let operator = Operator::builtin(Operation::Sum, Element::U32).unwrap();
    // The second time, the modules have been loaded already.
    for _ in 0..2 {
        on_new_thread(|| Packer::new(backend, &Layout::new(Fermion::Staggered, [2; 4])).map(drop))
            .unwrap();
        let sum = on_new_thread(|| backend.bind(&operator)).unwrap();
        let values =
            on_new_thread(|| backend.upload([3_u32, 4].map(u32::to_ne_bytes).as_flattened()))
                .unwrap();
        let mut total = on_new_thread(|| backend.alloc(4)).unwrap();
        on_new_thread(|| sum.reduce(&mut total, &values)).unwrap();
        assert_eq!(
            on_new_thread(|| backend.download(&total)).unwrap(),
            7_u32.to_ne_bytes()
        );
        on_new_thread(|| drop(values));
    }
}
