//! Why a responder does not carry a request out.
//!
//! The classes are those of `rxe_responder` in Linux. On RC each [`Fatal`] gets a NAK and ends the
//! connection. UC and UD drop a message that is the peer's fault, and keep its receive for the next.

use ehca_mmio::completion::Status;
use ehca_mmio::query::ErrorCause;

use crate::work::NoReceive;
use crate::{Denied, PlaceError, Syndrome};

/// A failure that ends a reliable connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fatal {
    pub(super) syndrome: Syndrome,
    pub(super) cause: ErrorCause,
    /// The status of the receive in progress, if there is one.
    pub(super) status: Status,
    pub(super) reason: &'static str,
}

impl Fatal {
    pub(super) const INVALID: Self = Self {
        syndrome: Syndrome::InvalidRequest,
        cause: ErrorCause::INVALID_REQUEST,
        status: Status::RECEIVE_OPERATION,
        reason: "it is an invalid request",
    };
    pub(super) const FORBIDDEN: Self = Self::invalid("the queue pair's access flags forbid it");
    pub(super) const OUT_OF_TURN: Self =
        Self::invalid("its opcode does not follow from the packet before it");
    pub(super) const OVERSIZED: Self = Self::invalid("the message is longer than 2 GiB");
    pub(super) const OPERATION: Self = Self {
        syndrome: Syndrome::OperationError,
        cause: ErrorCause::OPERATION,
        status: Status::RECEIVE_FLUSHED,
        reason: "its read slot no longer has the length that was asked for",
    };
    pub(super) const BAD_BUFFER: Self = Self {
        cause: ErrorCause::WORK_REQUEST,
        status: Status::RECEIVE_PROTECTION,
        reason: "the receive's scatter list cannot be written to",
        ..Self::OPERATION
    };
    pub(super) const TOO_LONG: Self = Self {
        syndrome: Syndrome::InvalidRequest,
        status: Status::RECEIVE_LENGTH,
        reason: "the message is longer than the receive",
        ..Self::BAD_BUFFER
    };
    const BAD_ENTRY: Self = Self {
        status: Status::RECEIVE_OPERATION,
        reason: "the receive's entry is malformed",
        ..Self::BAD_BUFFER
    };
    const BAD_RING: Self = Self {
        cause: ErrorCause::DMA,
        reason: "the receive ring is out of reach",
        ..Self::OPERATION
    };

    pub(super) const fn invalid(reason: &'static str) -> Self {
        Self {
            reason,
            ..Self::INVALID
        }
    }

    pub(super) fn access(Denied(reason): Denied) -> Self {
        Self {
            syndrome: Syndrome::AccessError,
            cause: ErrorCause::ACCESS_VIOLATION,
            status: Status::RECEIVE_FLUSHED,
            reason,
        }
    }

    /// A bad R_Key in a message that consumes a receive.
    pub(super) fn access_with_receive(denied: Denied) -> Self {
        Self {
            status: Status::RECEIVE_ACCESS,
            ..Self::access(denied)
        }
    }

    /// Whether the peer's request is at fault, and not this side's receive.
    pub(super) fn blames_peer(self) -> bool {
        self.syndrome != Syndrome::OperationError
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    NoReceive,
    /// An atomic kept losing its race with a CPU.
    Contended,
    /// The sender's memory failed, so it is as if the packet never came.
    Unreadable,
    Fatal(Fatal),
}

impl Refusal {
    /// The refusal for a failed copy. `denied` gives the one for a destination that is out of reach.
    #[inline]
    pub(super) fn of_copy(error: PlaceError, denied: impl FnOnce(Denied) -> Fatal) -> Self {
        match error {
            PlaceError::Denied(why) => Self::Fatal(denied(why)),
            PlaceError::Source => Self::Unreadable,
        }
    }
}

impl From<Fatal> for Refusal {
    #[inline]
    fn from(fatal: Fatal) -> Self {
        Self::Fatal(fatal)
    }
}

impl From<NoReceive> for Refusal {
    #[inline]
    fn from(reason: NoReceive) -> Self {
        match reason {
            NoReceive::Empty => Self::NoReceive,
            NoReceive::Unreadable => Fatal::BAD_RING.into(),
            NoReceive::Malformed => Fatal::BAD_ENTRY.into(),
        }
    }
}
