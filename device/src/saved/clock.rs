//! Carrying times from one subnet's clock to another's.

use ehca_qp::Nanos;

use crate::time::NEVER;

/// The same moment on the clock that state was saved by, and on the one that it is restored by.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    pub(crate) saved: Nanos,
    pub(crate) now: Nanos,
}

impl Clock {
    pub(crate) fn rebase(self, time: Nanos) -> Nanos {
        match time.checked_sub(self.saved) {
            _ if time == NEVER => NEVER,
            Some(ahead) => self.now.saturating_add(ahead),
            None => self.now.saturating_sub(self.saved - time),
        }
    }

    /// The same for something that has happened already.
    pub(crate) fn rebase_past(self, time: Nanos) -> Nanos {
        self.rebase(time).min(self.now)
    }
}
