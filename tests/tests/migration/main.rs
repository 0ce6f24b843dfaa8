//! Saving, restoring and migrating adapters.
//!
//! `simulation` and `fuzzing` do so at random moments and with random damage, and `pseries` under QEMU.

mod embedded;
mod format;
mod identity;
mod protocol;
#[path = "../../../device/tests/vfio_user/raw.rs"]
mod raw;
mod stored;
mod vmm;

use ehca_driver::{Side, Work};

/// Sends a few bytes, and checks that they arrive.
#[track_caller]
fn assert_connected(from: &Side, to: &Side) {
    let message = fastrand::u64(..).to_ne_bytes();
    from.buffer.write(0, &message);
    to.qp.post_receive(1, &[to.buffer.sge(..8)]).unwrap();
    from.qp.post(Work::send(from.buffer.sge(..8))).unwrap();
    for side in [from, to] {
        side.cq.wait().unwrap().ok().unwrap();
    }
    assert_eq!(to.buffer.to_vec(..8), message);
}
