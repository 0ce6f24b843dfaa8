//! The user's end of the control socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ehca_mmio::hypercall::{Opcode, ReturnCode};
use serde::de::DeserializeOwned;

use super::protocol::{MAX_READ, Request, TraceFilter, TraceLine};
use crate::socket::listener::{connect, explain_loss};
use crate::socket::outbox::Outbox;
use crate::{Bar, Fault, FaultId, Reply, RingDump, RingKind, Status};

const MAX_ANSWER: u64 = 1 << 30;
const PATIENCE: Duration = Duration::from_secs(60);

/// The control socket in an `ehca serve` directory.
pub fn socket(directory: impl AsRef<Path>) -> PathBuf {
    directory.as_ref().join("control.sock")
}

/// A connection to a running server. Its methods are those of [`Subnet`](crate::Subnet) and
/// [`Adapter`](crate::Adapter), with adapters named by index.
pub struct Client {
    socket: BufReader<UnixStream>,
}

impl Client {
    /// Connects to the server of an `ehca serve` directory.
    pub fn connect(directory: impl AsRef<Path>) -> io::Result<Self> {
        let socket = connect(&socket(directory))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Self {
            socket: BufReader::new(socket),
        })
    }

    /// Adapters, ports, queue pairs, counters, mistakes and faults.
    pub fn status(&mut self) -> io::Result<Status> {
        self.call(&Request::Status)
    }

    /// Starts a fault.
    pub fn inject(&mut self, fault: Fault) -> io::Result<FaultId> {
        self.call(&Request::Inject(fault))
    }

    /// Ends all faults and brings every link up.
    pub fn clear_faults(&mut self) -> io::Result<()> {
        self.call(&Request::ClearFaults)
    }

    /// Takes a port's link down, or brings it up.
    pub fn set_link(&mut self, adapter: usize, port: u8, up: bool) -> io::Result<()> {
        self.call(&Request::SetLink { adapter, port, up })
    }

    /// Loads a register.
    pub fn load(&mut self, adapter: usize, bar: Bar, offset: u64) -> io::Result<u64> {
        self.call(&Request::Load {
            adapter,
            bar,
            offset,
        })
    }

    /// Stores to a register.
    pub fn store(&mut self, adapter: usize, bar: Bar, offset: u64, value: u64) -> io::Result<()> {
        self.call(&Request::Store {
            adapter,
            bar,
            offset,
            value,
        })
    }

    /// Makes a hypercall, without disturbing the mailbox that the adapter's driver uses.
    pub fn hypercall(
        &mut self,
        adapter: usize,
        opcode: Opcode,
        args: [u64; 9],
    ) -> io::Result<Reply> {
        let opcode = opcode.0;
        let (code, outputs) = self.call(&Request::Hypercall {
            adapter,
            opcode,
            args,
        })?;
        Ok(Reply {
            code: ReturnCode(code),
            outputs,
        })
    }

    /// Reads the adapter's guest memory at a DMA address.
    pub fn read_memory(&mut self, adapter: usize, address: u64, data: &mut [u8]) -> io::Result<()> {
        for (offset, part) in (0..).step_by(MAX_READ).zip(data.chunks_mut(MAX_READ)) {
            let address = address.checked_add(offset).ok_or(ErrorKind::InvalidInput)?;
            let length = part.len();
            let bytes: Vec<u8> = self.call(&Request::ReadMemory {
                adapter,
                address,
                length,
            })?;
            bytes.as_slice().read_exact(part)?;
        }
        Ok(())
    }

    /// Decodes a ring of the queue with this number.
    pub fn dump(&mut self, adapter: usize, kind: RingKind, number: u32) -> io::Result<RingDump> {
        self.call(&Request::Dump {
            adapter,
            kind,
            number,
        })
    }

    /// Follows what happens from now on.
    #[doc(hidden)]
    pub fn trace(mut self, filter: TraceFilter) -> io::Result<TraceStream> {
        self.call::<()>(&Request::Trace(filter))?;
        self.socket.get_ref().set_read_timeout(None)?;
        Ok(TraceStream(self))
    }

    fn call<T: DeserializeOwned>(&mut self, request: &Request) -> io::Result<T> {
        let mut outbox = Outbox::default();
        serde_json::to_writer(&mut outbox.bytes, request)?;
        outbox.bytes.push(b'\n');
        // The socket always has room for one request. If the server has hung up, it may have said why.
        _ = outbox.flush(self.socket.get_ref());
        match self.read_line::<Result<T, String>>()? {
            Some(answer) => answer.map_err(io::Error::other),
            None => Err(explain_loss(ErrorKind::UnexpectedEof.into())),
        }
    }

    /// `None` once the server has gone, even in the middle of a line.
    fn read_line<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let mut line = Vec::new();
        let read = (&mut self.socket)
            .take(MAX_ANSWER)
            .read_until(b'\n', &mut line);
        read.map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => {
                let reason = format!("the server has not answered in {PATIENCE:?}");
                io::Error::new(ErrorKind::TimedOut, reason)
            }
            _ => explain_loss(error),
        })?;
        if !line.ends_with(b"\n") {
            return Ok(None);
        }
        serde_json::from_slice(&line).map(Some).map_err(|error| {
            let reason = format!("the server's answer is not one of this version's: {error}");
            io::Error::new(ErrorKind::InvalidData, reason)
        })
    }
}

/// The lines of a trace, as they happen. It ends when the server stops, or when its descriptor is
/// shut down.
pub struct TraceStream(Client);

impl Iterator for TraceStream {
    type Item = io::Result<TraceLine>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.read_line().transpose()
    }
}

impl AsFd for TraceStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.socket.get_ref().as_fd()
    }
}
