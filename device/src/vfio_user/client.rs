//! A small blocking client, for drivers that run as host processes.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use ehca_mmio::bar0::r4;
use ehca_mmio::hypercall::{Opcode, ReturnCode};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{DumpableBehavior, geteuid, set_dumpable_behavior};
use vfio_bindings::bindings::vfio::{
    VFIO_DMA_MAP_FLAG_READ, VFIO_DMA_MAP_FLAG_WRITE, VFIO_IRQ_SET_ACTION_TRIGGER,
    VFIO_IRQ_SET_DATA_EVENTFD, VFIO_PCI_MSIX_IRQ_INDEX,
};
use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use super::protocol::{
    Access, Capabilities, Handshake, Header, MAX_DESCRIPTORS, MAX_MESSAGE, MAX_TRANSFER, Map,
    ProcessMap, SetIrqs, Unmap, Version, command, flag, region, split,
};
use crate::lock;
use crate::memory::CopyingThread;
use crate::socket::listener::is_limit;
use crate::socket::listener::{connect, explain_loss};
use crate::{Bar, Reply};

/// A connection to one adapter of a [`Server`](super::Server). Threads may share it.
///
/// The adapter is reset when the connection closes. The descriptor is for noticing that the server
/// has gone, by `poll`.
pub struct Client {
    socket: UnixStream,
    /// Held from a command to its reply.
    exchange: Mutex<Exchange>,
    challenge: Option<u64>,
    /// The process is mapped by its pid, and has not yet offered a thread.
    may_lend: AtomicBool,
}

#[derive(Default)]
struct Exchange {
    id: u16,
    command: u16,
    bytes: Vec<u8>,
}

impl Exchange {
    fn push(&mut self, command: u16, flags: u32, fixed: &[u8], data: &[u8]) {
        (self.id, self.command) = (self.id.wrapping_add(1), command);
        let header = Header {
            id: self.id,
            command,
            size: (size_of::<Header>() + fixed.len() + data.len()) as u32,
            flags,
            error: 0,
        };
        for part in [header.as_bytes(), fixed, data] {
            self.bytes.extend(part);
        }
    }

    /// Gives the access that covers the mailbox.
    fn push_hypercall(&mut self, opcode: Opcode, args: [u64; 9]) -> io::Result<Access> {
        let mut mailbox = [U64::new(opcode.0); 10];
        mailbox[..9].copy_from_slice(&args.map(U64::new));
        let access = access(Bar::Control, r4::OFFSET, size_of_val(&mailbox))?;
        let (fixed, data) = (access.as_bytes(), mailbox.as_bytes());
        self.push(command::REGION_WRITE, flag::NO_REPLY, fixed, data);
        Ok(access)
    }

    /// Sends all that has been pushed.
    fn send(&mut self, socket: &UnixStream, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        while !self.bytes.is_empty() {
            let rest = [IoSlice::new(&self.bytes)];
            match retry_on_intr(|| sendmsg(socket, &rest, &mut ancillary, SendFlags::NOSIGNAL)) {
                Ok(sent) => drop(self.bytes.drain(..sent)),
                Err(error) => {
                    self.bytes.clear();
                    return Err(explain_loss(error.into()));
                }
            }
            ancillary.clear();
        }
        Ok(())
    }

    /// The body of the reply to the last command.
    fn receive(&self, socket: &UnixStream) -> io::Result<Vec<u8>> {
        let mut socket = Uncancellable(socket);
        let mut header = Header::default();
        socket
            .read_exact(header.as_mut_bytes())
            .map_err(explain_loss)?;
        let size = header.size as usize;
        if (header.id, header.command) != (self.id, self.command)
            || header.flags & flag::TYPE != flag::REPLY
            || !(size_of::<Header>()..=MAX_MESSAGE).contains(&size)
        {
            return Err(malformed());
        }
        let mut body = vec![0; size - size_of::<Header>()];
        socket.read_exact(&mut body).map_err(explain_loss)?;
        if header.flags & flag::ERROR != 0 {
            return Err(io::Error::from_raw_os_error(header.error.cast_signed()));
        }
        Ok(body)
    }
}

/// Reads by a raw system call. libc's is a cancellation point, and a thread that was cancelled there
/// would leave its reply for the next command to find.
struct Uncancellable<'a>(&'a UnixStream);

impl Read for Uncancellable<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(self.0, buffer)?)
    }
}

impl Client {
    /// Connects and shakes hands. The error's kind is `ResourceBusy` if the adapter has a client.
    pub fn connect(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        Self::over(connect(path)?).map_err(|error| {
            let reason = match Errno::from_io_error(&error) {
                Some(Errno::BUSY) => "it is in use by another client".into(),
                Some(Errno::NOSPC) => "the subnet has no room for another adapter".into(),
                _ => error.to_string(),
            };
            io::Error::new(error.kind(), format!("cannot use {path:?}: {reason}"))
        })
    }

    /// Shakes hands on a socket that another process has connected.
    #[doc(hidden)]
    pub fn over(socket: UnixStream) -> io::Result<Self> {
        let mut client = Self {
            socket,
            exchange: Mutex::default(),
            challenge: None,
            may_lend: false.into(),
        };
        client.challenge = client.shake_hands()?;
        Ok(client)
    }

    fn shake_hands(&self) -> io::Result<Option<u64>> {
        let capabilities = Capabilities {
            ehca_process_memory: Some(1),
            ..Capabilities::default()
        };
        let version = Version { major: 0, minor: 1 };
        let text = Handshake { capabilities }.to_bytes();
        let reply = self.call(command::VERSION, version.as_bytes(), &text, &[])?;
        let agreed = split::<Version>(&reply).and_then(|(_, text)| Handshake::parse(text));
        Ok(agreed
            .map_err(|_| malformed())?
            .capabilities
            .ehca_process_memory)
    }

    fn call(
        &self,
        command: u16,
        fixed: &[u8],
        data: &[u8],
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<Vec<u8>> {
        let mut exchange = lock(&self.exchange);
        if !descriptors.is_empty() {
            // They belong to the first message that is sent with them.
            exchange.send(&self.socket, &[])?;
        }
        exchange.push(command, 0, fixed, data);
        exchange.send(&self.socket, descriptors)?;
        exchange.receive(&self.socket)
    }

    /// Reads up to 16 KiB from a BAR.
    pub fn read(&self, bar: Bar, offset: u64, data: &mut [u8]) -> io::Result<()> {
        let access = access(bar, offset, data.len())?;
        copy_data(
            &self.call(command::REGION_READ, access.as_bytes(), &[], &[])?,
            data,
        )
    }

    /// Writes up to 16 KiB to a BAR, and waits until the adapter has taken them.
    pub fn write(&self, bar: Bar, offset: u64, data: &[u8]) -> io::Result<()> {
        let access = access(bar, offset, data.len())?;
        self.call(command::REGION_WRITE, access.as_bytes(), data, &[])
            .map(drop)
    }

    /// Makes a hypercall through BAR0's mailbox, in one round trip. `args` are r4 to r12.
    pub fn hypercall(&self, opcode: Opcode, args: [u64; 9]) -> io::Result<Reply> {
        let mut mailbox = [U64::ZERO; 10];
        let mut exchange = lock(&self.exchange);
        let access = exchange.push_hypercall(opcode, args)?;
        exchange.push(command::REGION_READ, 0, access.as_bytes(), &[]);
        exchange.send(&self.socket, &[])?;
        copy_data(&exchange.receive(&self.socket)?, mailbox.as_mut_bytes())?;
        let [outputs @ .., code] = mailbox.map(U64::get);
        Ok(Reply {
            code: ReturnCode(code.cast_signed()),
            outputs,
        })
    }

    /// Has a hypercall go out in front of the next command, with no reply.
    #[doc(hidden)]
    pub fn queue_hypercall(&self, opcode: Opcode, args: [u64; 9]) -> io::Result<()> {
        lock(&self.exchange).push_hypercall(opcode, args).map(drop)
    }

    /// Lets the adapter read and write `size` bytes of `file`, from `offset`, at DMA address `address`.
    pub fn map(
        &self,
        address: u64,
        size: u64,
        file: BorrowedFd<'_>,
        offset: u64,
    ) -> io::Result<()> {
        let map = Map {
            argsz: size_of::<Map>() as u32,
            flags: VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
            offset,
            address,
            size,
        };
        self.call(command::DMA_MAP, map.as_bytes(), &[], &[file])
            .map(drop)
    }

    /// Lets the adapter reach this process's ordinary memory, from `own_address`, at DMA address
    /// `address`. The range may have holes; DMA to one fails.
    ///
    /// The server uses `process_vm_readv` and `process_vm_writev` where it may, and otherwise gets a
    /// descriptor of `/proc/self/mem`, which is slower.
    ///
    /// # Safety
    /// Until the range is unmapped, the adapter reads and writes whatever part of it the driver points it
    /// at. No Rust reference may forbid those accesses.
    pub unsafe fn expose_process(
        &self,
        address: u64,
        size: u64,
        own_address: u64,
    ) -> io::Result<()> {
        self.request_process_map(address, size, own_address)
    }

    /// The same as [`Self::expose_process`].
    #[deprecated(note = "it lets safe code write anywhere in the process; call `expose_process`")]
    pub fn map_process(&self, address: u64, size: u64, own_address: u64) -> io::Result<()> {
        self.request_process_map(address, size, own_address)
    }

    fn request_process_map(&self, address: u64, size: u64, own_address: u64) -> io::Result<()> {
        let Some(challenge) = &self.challenge else {
            let reason = "this server cannot map a process's memory";
            return Err(io::Error::new(ErrorKind::Unsupported, reason));
        };
        let map = ProcessMap {
            own_address,
            address,
            size,
            proof_address: std::ptr::from_ref(challenge).expose_provenance() as u64,
        };
        match self.call(command::PROCESS_MAP, map.as_bytes(), &[], &[]) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            result => return result.map(|_| self.may_lend.store(true, Ordering::Relaxed)),
        }
        let memory = open_own_memory().map_err(|error| {
            if is_limit(&error) {
                return error;
            }
            let reason = format!(
                "the system forbids the server access to this process's memory, \
                 and /proc/self/mem cannot be opened for it: {error}"
            );
            io::Error::new(ErrorKind::PermissionDenied, reason)
        })?;
        self.call(command::PROCESS_MAP, map.as_bytes(), &[], &[memory.as_fd()])
            .map(drop)
    }

    /// Offers the server a thread that fetches long payloads for this process. If the server wants it, the
    /// caller should run the result on a new thread. Only the first call after [`Self::expose_process`] makes
    /// an offer.
    #[doc(hidden)]
    pub fn lend_thread(&self) -> io::Result<Option<CopyingThread>> {
        if !self.may_lend.swap(false, Ordering::Relaxed) {
            return Ok(None);
        }
        let (thread, desk) = CopyingThread::new()?;
        let is_wanted = self.call(command::COPIER, &[], &[], &[desk.as_fd()])? == [1];
        Ok(is_wanted.then_some(thread))
    }

    /// Removes every map that lies in the range. The adapter never touches it once this returns.
    pub fn unmap(&self, address: u64, size: u64) -> io::Result<()> {
        let unmap = Unmap {
            argsz: size_of::<Unmap>() as u32,
            flags: 0,
            address,
            size,
        };
        self.call(command::DMA_UNMAP, unmap.as_bytes(), &[], &[])
            .map(drop)
    }

    /// Has MSI-X vectors signal `eventfds`, from `first_vector` on. They survive a reset.
    pub fn set_interrupts(&self, first_vector: u16, eventfds: &[BorrowedFd<'_>]) -> io::Result<()> {
        if eventfds.len() > MAX_DESCRIPTORS {
            let reason = format!("an adapter has {MAX_DESCRIPTORS} interrupt vectors");
            return Err(io::Error::new(ErrorKind::InvalidInput, reason));
        }
        let set = SetIrqs {
            argsz: size_of::<SetIrqs>() as u32,
            flags: VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER,
            index: VFIO_PCI_MSIX_IRQ_INDEX,
            start: first_vector.into(),
            count: eventfds.len() as u32,
        };
        self.call(command::DEVICE_SET_IRQS, set.as_bytes(), &[], eventfds)
            .map(drop)
    }

    /// Asks RDMA CM's directory, which only the `any` socket offers.
    #[doc(hidden)]
    pub fn ask_directory<T: serde::de::DeserializeOwned>(
        &self,
        request: &super::directory::Request,
    ) -> io::Result<T> {
        let answer = self.call(command::DIRECTORY, &serde_json::to_vec(request)?, &[], &[])?;
        serde_json::from_slice(&answer).map_err(|_| malformed())
    }

    /// Frees every resource of the adapter. Maps survive.
    pub fn reset(&self) -> io::Result<()> {
        self.call(command::DEVICE_RESET, &[], &[], &[]).map(drop)
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn open_own_memory() -> io::Result<File> {
    let open = || {
        File::options()
            .read(true)
            .write(true)
            .open("/proc/thread-self/mem")
    };
    // SAFETY: it only reads the auxiliary vector.
    let at_start = |entry| unsafe { libc::getauxval(entry) };
    let has_dropped_root =
        at_start(libc::AT_EUID) == 0 && at_start(libc::AT_SECURE) == 0 && !geteuid().is_root();
    match open() {
        // Linux shuts a process out of its own memory file when it changes user. The program has
        // not asked for that, unlike one that calls `prctl`, so it is lifted for this one call.
        Err(error) if error.kind() == ErrorKind::PermissionDenied && has_dropped_root => {
            set_dumpable_behavior(DumpableBehavior::Dumpable)?;
            let memory = open();
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
            memory
        }
        memory => memory,
    }
}

fn access(bar: Bar, offset: u64, length: usize) -> io::Result<Access> {
    if length > MAX_TRANSFER {
        let reason = format!("an access may have {MAX_TRANSFER} bytes, not {length}");
        return Err(io::Error::new(ErrorKind::InvalidInput, reason));
    }
    Ok(Access {
        offset,
        region: region(bar),
        count: length as u32,
    })
}

fn copy_data(reply: &[u8], data: &mut [u8]) -> io::Result<()> {
    let read = reply
        .get(size_of::<Access>()..)
        .filter(|read| read.len() == data.len());
    data.copy_from_slice(read.ok_or_else(malformed)?);
    Ok(())
}

fn malformed() -> io::Error {
    io::Error::new(
        ErrorKind::InvalidData,
        "the server's reply is not valid vfio-user",
    )
}
