//! Recordings: everything that a subnet was given, and everything that its guests could see of it.
//!
//! `format` is the file, and `offers` is how it names what the adapters offered. `recorder` turns inputs
//! and the adapters' taps into frames, and `writer` is the thread that compresses and writes them.

pub(crate) mod format;
pub(crate) mod offers;
mod recorder;
mod writer;

pub(crate) use format::Input;
pub(crate) use recorder::Recorder;
