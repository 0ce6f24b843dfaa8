//! Clients that misbehave towards a real `ehca serve`, while adapters 0 and 1 move checked data.

mod memory;
mod messages;
#[path = "../serve/process.rs"]
mod process;
#[path = "../../../device/tests/vfio_user/raw.rs"]
mod raw;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use process::{Serve, eventually};

struct Scene {
    serve: Serve,
    transfers: AtomicU64,
    over: AtomicBool,
    /// How many descriptors the server holds with only the working pair.
    idle_descriptors: OnceLock<usize>,
}

impl Scene {
    /// Waits until only the working pair is left. A socket that we have closed stays open while another
    /// test's child, which has a copy of it, is starting.
    fn await_departures(&self) {
        eventually(|| self.serve.descriptors() <= *self.idle_descriptors.wait());
    }

    /// Waits for a transfer that starts after now.
    fn assert_others_progress(&self) {
        let before = self.transfers.load(Ordering::SeqCst);
        eventually(|| {
            self.transfers.load(Ordering::SeqCst) >= before + 2 || self.over.load(Ordering::SeqCst)
        });
        assert!(
            !self.over.load(Ordering::SeqCst),
            "the other pair has failed"
        );
    }
}

struct EndOnDrop<'a>(&'a Scene);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.over.store(true, Ordering::SeqCst);
    }
}

/// Runs `misbehave`, which may use adapters 2 and up. Afterwards the server must hold no more
/// descriptors than before, and adapter 2 must serve a new client.
fn beside_a_working_pair(misbehave: impl FnOnce(&Scene)) {
    let scene = Scene {
        serve: Serve::start(&["--adapters", "3"]),
        transfers: AtomicU64::new(0),
        over: AtomicBool::new(false),
        idle_descriptors: OnceLock::new(),
    };
    let pair = scene.serve.pair();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _end = EndOnDrop(&scene);
            while !scene.over.load(Ordering::SeqCst) {
                pair.transfer(scene.transfers.fetch_add(1, Ordering::SeqCst));
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        let _end = EndOnDrop(&scene);
        scene.assert_others_progress();
        (scene.idle_descriptors.set(scene.serve.descriptors())).unwrap();
        misbehave(&scene);
        scene.assert_others_progress();
        scene.await_departures();
        raw::Raw::open(&scene.serve.socket(2)).assert_alive();
    });
}
