//! A list of what is alive, from which a snapshot learns what there is to save.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::lock;

/// Its entries have serial numbers, which are never used again.
pub(crate) struct Roster<T>(Mutex<State<T>>);

struct State<T> {
    last_serial: u64,
    entries: BTreeMap<u64, T>,
}

impl<T> Default for Roster<T> {
    fn default() -> Self {
        Self(Mutex::new(State {
            last_serial: 0,
            entries: BTreeMap::new(),
        }))
    }
}

impl<T: Clone> Roster<T> {
    pub(crate) fn enter(&self, entry: T) -> u64 {
        let state = &mut *lock(&self.0);
        state.last_serial += 1;
        state.entries.insert(state.last_serial, entry);
        state.last_serial
    }

    pub(crate) fn replace(&self, serial: u64, entry: T) {
        lock(&self.0).entries.insert(serial, entry);
    }

    pub(crate) fn leave(&self, serial: u64) {
        // The binding makes the entry drop after the lock is released.
        let _entry = lock(&self.0).entries.remove(&serial);
    }

    pub(crate) fn entries(&self) -> BTreeMap<u64, T> {
        lock(&self.0).entries.clone()
    }
}

/// Puts back what was saved, as often as it is called.
pub(crate) type Rewind = Box<dyn Fn() + Send + Sync>;

/// An object with state that is neither in the adapter nor in DMA memory.
pub(crate) trait Stateful: Send + Sync {
    fn save(self: Arc<Self>) -> Rewind;
}

/// A [`Rewind`] that does not keep its object alive.
pub(crate) fn rewind<T: Send + Sync + 'static>(
    object: &Arc<T>,
    restore: impl Fn(&T) + Send + Sync + 'static,
) -> Rewind {
    let object = Arc::downgrade(object);
    Box::new(move || object.upgrade().iter().for_each(|object| restore(object)))
}
