//! Why a replay stops.

use std::io;

use crate::record::format::VERSION;

/// Why a replay has stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The file does not start with a whole header.
    #[error("it is not a recording: it has no whole header")]
    NotARecording,
    /// The file is of a version that this one cannot read.
    #[error("it is a recording of version {0}, and this ehca reads up to version {VERSION}")]
    Version(u32),
    /// The file has been changed.
    #[error("the recording is damaged near byte {offset}: {reason}")]
    Damaged {
        /// Where in the file.
        offset: u64,
        /// How it shows.
        reason: &'static str,
    },
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The device did not do what was recorded.
    #[error("event {event} ({input}) differs: {difference}")]
    Mismatch {
        /// The event's number, from 1.
        event: u64,
        /// What the device was given.
        input: String,
        /// What was recorded, and what happened.
        difference: String,
    },
    /// The adapters that were recorded offered a feature or a limit that these cannot.
    #[error("its adapters offered {name:?} as {value:#x}, and this ehca cannot: use a newer one")]
    Unsupported {
        /// What the recording calls it.
        name: String,
        /// The bits or the limit.
        value: u64,
    },
}
