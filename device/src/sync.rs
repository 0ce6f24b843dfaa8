//! Locking.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic in an embedder's callback must not take the other adapters with it, so poison is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
