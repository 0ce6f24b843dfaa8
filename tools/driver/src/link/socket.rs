//! An adapter behind a vfio-user socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use ehca_device::Bar;
use ehca_device::vfio_user::Client;
use ehca_mmio::hypercall::{Opcode, ReturnCode};

use super::memfd::Memfds;
use super::{Link, PROCESS_BASE, PROCESS_SIZE};
use crate::DmaMemory;

/// A link to an adapter that a vfio-user server offers, such as `ehca serve`.
pub struct SocketLink {
    client: Arc<Client>,
    memory: Memfds,
}

impl SocketLink {
    /// Connects to the socket at `path`.
    pub fn connect(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self::from(Client::connect(path.as_ref())?))
    }

    /// The connection, for the verbs library's own commands.
    #[doc(hidden)]
    pub fn client(&self) -> &Client {
        &self.client
    }
}

impl From<Client> for SocketLink {
    fn from(client: Client) -> Self {
        Self {
            client: Arc::new(client),
            memory: Memfds::default(),
        }
    }
}

/// The socket, to poll for the server hanging up.
impl AsFd for SocketLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.client.as_fd()
    }
}

impl Link for SocketLink {
    fn load(&self, bar: Bar, offset: u64) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.client.read(bar, offset, &mut bytes)?;
        Ok(u64::from_be_bytes(bytes))
    }

    fn store(&self, bar: Bar, offset: u64, value: u64) -> io::Result<()> {
        // Not posted: a peer on another socket may rely on a receive doorbell having acted.
        self.client.write(bar, offset, &value.to_be_bytes())
    }

    fn allocate(&self, length: usize) -> io::Result<DmaMemory> {
        let client = Arc::clone(&self.client);
        self.memory.allocate(
            length,
            |address, size, file, _| self.client.map(address, size, file.as_fd(), 0),
            move |address, size| drop(client.unmap(address, size)),
        )
    }

    fn route_interrupts(&self, vectors: u16, eventfd: BorrowedFd<'_>) -> io::Result<()> {
        (self.client).set_interrupts(0, &vec![eventfd; vectors.into()])
    }

    fn hypercall(&self, opcode: Opcode, args: [u64; 9]) -> io::Result<(ReturnCode, [u64; 9])> {
        let reply = self.client.hypercall(opcode, args)?;
        Ok((reply.code, reply.outputs))
    }

    fn queue_hypercall(&self, opcode: Opcode, args: [u64; 9]) -> io::Result<Option<ReturnCode>> {
        self.client.queue_hypercall(opcode, args).map(|()| None)
    }

    fn map_process(&self) -> io::Result<u64> {
        // SAFETY: the caller of `Link::expose_process` promises it. Calling this method directly skips that
        // promise, which is why it is deprecated.
        unsafe { self.client.expose_process(PROCESS_BASE, PROCESS_SIZE, 0) }?;
        Ok(PROCESS_BASE)
    }
}
