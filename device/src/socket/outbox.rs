//! Bytes that wait for a peer to read them.

use std::io;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{SendFlags, send};

/// A connection reads nothing while its outbox holds anything, which bounds it to one reply.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) bytes: Vec<u8>,
    sent: usize,
}

impl Outbox {
    const KEPT_CAPACITY: usize = 64 << 10;

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Sends what the socket will take, and says whether that was all.
    pub(crate) fn flush(&mut self, socket: &UnixStream) -> io::Result<bool> {
        while self.sent < self.bytes.len() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match send(socket, &self.bytes[self.sent..], flags) {
                Ok(count) => self.sent += count,
                Err(Errno::AGAIN) => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
        self.sent = 0;
        self.bytes.clear();
        self.bytes.shrink_to(Self::KEPT_CAPACITY);
        Ok(true)
    }
}
