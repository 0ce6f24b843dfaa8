//! What can go wrong.

use ehca_mmio::completion::Status;
use ehca_mmio::hypercall::{Opcode, ReturnCode};

/// The result of a driver call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a driver call failed.
///
/// `Debug`, which a failing test prints, gives the message and then what adapters in this process had to say.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the members")]
pub enum Error {
    /// The adapter refused a hypercall.
    #[error("{opcode} failed with {code}")]
    Hypercall { opcode: Opcode, code: ReturnCode },
    /// The adapter could not be reached, or memory could not be had.
    #[error(transparent)]
    Link(#[from] std::io::Error),
    /// The driver refused the request, and the adapter never saw it.
    #[error("{0}")]
    Invalid(&'static str),
    /// The work queue has no free entry until a completion is polled.
    #[error("the work queue is full")]
    QueueFull,
    /// Nothing came in time.
    #[error("timed out waiting for the adapter")]
    Timeout,
    /// From [`Completion::ok`](crate::Completion::ok).
    #[error("work request {id} on queue pair {qp} completed with {status}")]
    Failed { id: u64, qp: u32, status: Status },
}

impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let message = self.to_string();
        f.write_str(&message)?;
        (crate::notes::of_error(&message).iter()).try_for_each(|note| write!(f, "\nnote: {note}"))
    }
}

#[inline]
pub(crate) fn require(condition: bool, rule: &'static str) -> Result<()> {
    if condition {
        Ok(())
    } else {
        Err(Error::Invalid(rule))
    }
}
