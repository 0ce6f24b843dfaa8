//! Ctrl-C in `ehca run`, `shell` and `replay`.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ehca_script::Session;

use crate::signals;

/// Makes SIGINT, SIGTERM and SIGHUP fail the running script, so that its adapters are stopped in good
/// order. If no script reacts within two seconds, as while input is awaited, the process exits.
#[derive(Clone, Default)]
pub(crate) struct Interrupts {
    /// The flag of the session that is running.
    flag: Arc<Mutex<Arc<AtomicBool>>>,
    was_signalled: Arc<AtomicBool>,
}

impl Interrupts {
    /// Call it before any thread starts.
    pub(crate) fn watch() -> io::Result<Self> {
        let (requests, interrupts) = (signals::stop_requests()?, Self::default());
        let watcher = interrupts.clone();
        std::thread::spawn(move || {
            while rustix::io::retry_on_intr(|| rustix::io::read(&requests, &mut [0; 128])).is_ok() {
                let flag = watcher.flag().clone();
                watcher.was_signalled.store(true, Ordering::Relaxed);
                flag.store(true, Ordering::Relaxed);
                std::thread::sleep(std::time::Duration::from_secs(2));
                if flag.load(Ordering::Relaxed) {
                    std::process::exit(1);
                }
            }
        });
        Ok(interrupts)
    }

    fn flag(&self) -> MutexGuard<'_, Arc<AtomicBool>> {
        self.flag.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn direct_to(&self, session: &Session) {
        *self.flag() = session.interrupt_flag();
    }

    pub(crate) fn was_signalled(&self) -> bool {
        self.was_signalled.load(Ordering::Relaxed)
    }
}
