//! Work requests for a send queue, and their encoding.

use ehca_device::Transport;
use ehca_mmio::work::{
    self as wqe, AddressVector, Bind, FastRegister, Header, SGE_OFFSET, UD_SGE_OFFSET, WorkFlags,
};

use crate::error::require;
use crate::work_queue::{Outstanding, write_sges};
use crate::{
    Address, Context, Error, Features, Grant, Mapping, Operation, Region, Remote, Result, Rights,
    Sge, Window,
};

/// The local side of a work request. An [`Sge`] or a list of them converts into it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Data<'a> {
    /// One piece of registered memory.
    One(Sge),
    /// Several, or none.
    List(&'a [Sge]),
    /// Bytes that are copied into the queue when posted. For sends and writes only.
    Inline(&'a [u8]),
}

impl From<Sge> for Data<'_> {
    #[inline]
    fn from(sge: Sge) -> Self {
        Self::One(sge)
    }
}

impl<'a, T: AsRef<[Sge]> + ?Sized> From<&'a T> for Data<'a> {
    #[inline]
    fn from(sges: &'a T) -> Self {
        Self::List(sges.as_ref())
    }
}

#[derive(Clone, Copy)]
enum Target<'a> {
    /// The connected peer's next receive, or nothing.
    Peer,
    Memory {
        remote: Remote,
        operands: [u64; 2],
    },
    Datagram {
        address: &'a Address,
        qp: u32,
        qkey: u32,
    },
    Window {
        window: &'a Window,
        region: &'a Region,
        address: u64,
        length: u32,
        rights: Rights,
    },
    Mapping(&'a Mapping<'a>),
    Grant(&'a Grant),
}

/// A work request for a send queue. It has id 0 and is signalled unless told otherwise.
#[derive(Clone, Copy)]
#[must_use = "it does nothing until it is posted"]
pub struct Work<'a> {
    id: u64,
    operation: Operation,
    flags: WorkFlags,
    immediate: u32,
    pkey_index: u16,
    data: Data<'a>,
    target: Target<'a>,
}

impl<'a> Work<'a> {
    #[inline]
    fn new(operation: Operation, data: Data<'a>, target: Target<'a>) -> Self {
        Self {
            id: 0,
            operation,
            flags: WorkFlags::SIGNALLED,
            immediate: 0,
            pkey_index: 0,
            data,
            target,
        }
    }

    #[inline]
    fn rdma(operation: Operation, data: Data<'a>, remote: Remote, operands: [u64; 2]) -> Self {
        Self::new(operation, data, Target::Memory { remote, operands })
    }

    /// A send on a connected queue pair.
    #[inline]
    pub fn send(data: impl Into<Data<'a>>) -> Self {
        Self::new(Operation::SEND, data.into(), Target::Peer)
    }

    /// A send on a UD queue pair, to queue pair `qp` at `address`. For multicast `qp` is 0xffffff.
    /// A `qkey` with its top bit set stands for the sender's own.
    #[inline]
    pub fn datagram(data: impl Into<Data<'a>>, address: &'a Address, qp: u32, qkey: u32) -> Self {
        let target = Target::Datagram { address, qp, qkey };
        Self::new(Operation::SEND, data.into(), target)
    }

    /// An RDMA write.
    #[inline]
    pub fn write(data: impl Into<Data<'a>>, to: Remote) -> Self {
        Self::rdma(Operation::RDMA_WRITE, data.into(), to, [0; 2])
    }

    /// An RDMA read.
    #[inline]
    pub fn read(into: impl Into<Data<'a>>, from: Remote) -> Self {
        Self::rdma(Operation::RDMA_READ, into.into(), from, [0; 2])
    }

    /// Adds to 8 aligned bytes, whose old value goes to `old`.
    #[inline]
    pub fn fetch_add(old: impl Into<Data<'a>>, at: Remote, add: u64) -> Self {
        Self::rdma(Operation::FETCH_ADD, old.into(), at, [add, 0])
    }

    /// Changes 8 aligned bytes to `swap` if they equal `compare`. Their old value goes to `old`.
    #[inline]
    pub fn compare_swap(old: impl Into<Data<'a>>, at: Remote, compare: u64, swap: u64) -> Self {
        Self::rdma(Operation::COMP_SWAP, old.into(), at, [compare, swap])
    }

    /// Binds `window` to `length` bytes of `region` from virtual address `address`, with the remote
    /// ones of `rights`. Length 0 unbinds. Posting it makes a hypercall, and changes
    /// [`Window::key`]. Let it complete before binding the window on another queue pair.
    pub fn bind(
        window: &'a Window,
        region: &'a Region,
        address: u64,
        length: u32,
        rights: Rights,
    ) -> Self {
        let target = Target::Window {
            window,
            region,
            address,
            length,
            rights,
        };
        Self::new(Operation::BIND_MW, Data::List(&[]), target)
    }

    /// Makes the key of `mapping` valid. Its region must be invalid when the request's turn comes.
    /// Requests that are posted after it can use the key at once.
    pub fn fast_register(mapping: &'a Mapping<'a>) -> Self {
        let target = Target::Mapping(mapping);
        Self::new(Operation::FAST_REGISTER, Data::List(&[]), target)
    }

    /// Binds a type 2 window, which must be invalid when the request's turn comes.
    pub fn bind_type_2(grant: &'a Grant) -> Self {
        Self::new(
            Operation::BIND_TYPE_2,
            Data::List(&[]),
            Target::Grant(grant),
        )
    }

    /// Invalidates the latest key of a fast region, or of a type 2 window that this queue pair has bound.
    /// Make it [`fenced`](Self::fenced) if an earlier request that has not completed uses the key.
    pub fn invalidate(key: u32) -> Self {
        Self {
            immediate: key,
            ..Self::new(Operation::LOCAL_INVALIDATE, Data::List(&[]), Target::Peer)
        }
    }

    /// Has the receiver of an RC send invalidate one of its keys. It excludes immediate data.
    #[inline]
    pub fn invalidating(self, key: u32) -> Self {
        let immediate = key;
        Self { immediate, ..self }.flag(WorkFlags::INVALIDATE, true)
    }

    /// Sets the id that its completion carries.
    #[inline]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Adds immediate data to a send or write. A write with it consumes a receive.
    #[inline]
    pub fn immediate(self, immediate: u32) -> Self {
        Self { immediate, ..self }.flag(WorkFlags::IMMEDIATE, true)
    }

    /// Whether it completes even when it succeeds. An unsignalled request holds its place in the
    /// queue until a later one's completion is polled.
    #[inline]
    pub fn signalled(self, on: bool) -> Self {
        self.flag(WorkFlags::SIGNALLED, on)
    }

    /// Whether it waits for earlier reads and atomics to finish. A fast registration, an invalidation or
    /// a type 2 bind then waits for all earlier requests.
    #[inline]
    pub fn fenced(self, on: bool) -> Self {
        self.flag(WorkFlags::FENCE, on)
    }

    /// Whether it wakes a receiver that is armed with [`Notify::Solicited`](crate::Notify::Solicited).
    #[inline]
    pub fn solicited(self, on: bool) -> Self {
        self.flag(WorkFlags::SOLICITED, on)
    }

    /// Sets the P_Key index of a datagram on QP1.
    #[inline]
    pub fn pkey_index(self, pkey_index: u16) -> Self {
        Self { pkey_index, ..self }
    }

    #[inline]
    fn flag(mut self, flag: WorkFlags, on: bool) -> Self {
        self.flags.set(flag, on);
        self
    }

    #[inline]
    fn check(&self, transport: Transport, context: &Context) -> Result<()> {
        let carries_data = matches!(self.operation, Operation::SEND | Operation::RDMA_WRITE);
        require(
            matches!(self.target, Target::Datagram { .. }) == (transport == Transport::Ud),
            "a UD queue pair takes only datagrams, and no other takes them",
        )?;
        let is_invalidating = self.flags.contains(WorkFlags::INVALIDATE);
        if carries_data && !is_invalidating {
            return Ok(());
        }
        let changes_a_key = matches!(
            self.operation,
            Operation::FAST_REGISTER | Operation::LOCAL_INVALIDATE | Operation::BIND_TYPE_2
        );
        require(
            !(changes_a_key || is_invalidating) || context.has(Features::FAST_REGISTRATION),
            "the FAST_REGISTRATION extension is not in use",
        )?;
        if is_invalidating {
            return require(
                (self.operation, transport) == (Operation::SEND, Transport::Rc)
                    && !self.flags.contains(WorkFlags::IMMEDIATE),
                "only an RC send with no immediate data can invalidate a key",
            );
        }
        require(
            transport == Transport::Rc || changes_a_key || self.operation == Operation::BIND_MW,
            "reads and atomics need an RC queue pair",
        )?;
        require(
            !matches!(self.data, Data::Inline(_)) && !self.flags.contains(WorkFlags::IMMEDIATE),
            "only sends and writes take inline or immediate data",
        )
    }

    /// Writes the entry at `offset`, which follows those that are `outstanding`.
    #[inline(always)]
    pub(crate) fn encode(
        &self,
        outstanding: Outstanding<'_>,
        offset: usize,
        (transport, context): (Transport, &Context),
        own_qkey: u32,
    ) -> Result<()> {
        self.check(transport, context)?;
        let (ring, size) = (&outstanding.queue.ring, outstanding.queue.entry_size);
        let mut header = Header {
            work_request_id: self.id.into(),
            optype: self.operation.0,
            wr_flag: self.flags.bits(),
            pkeyi: self.pkey_index.into(),
            immediate_data: self.immediate.into(),
            ..Header::default()
        };

        let start = data_offset(transport);
        let (at, room) = (offset + start, size - start);
        match self.data {
            Data::One(sge) => header.nr_of_data_seg = write_sges(ring, at, room, &[sge])?,
            Data::List(sges) => header.nr_of_data_seg = write_sges(ring, at, room, sges)?,
            Data::Inline(bytes) if bytes.len() <= room => {
                header.wr_flag |= WorkFlags::INLINE.bits();
                header.resync_psn_sqp.set(bytes.len() as u32);
                ring.write(at, bytes);
            }
            Data::Inline(_) => return Err(Error::Invalid("too much inline data")),
        }

        match self.target {
            Target::Peer => {}
            Target::Memory { remote, operands } => {
                let remote = wqe::Remote {
                    remote_virtual_address: remote.address.into(),
                    rkey: remote.key.into(),
                    reserved: 0.into(),
                    atomic_1st_op_dma_len: operands[0].into(),
                    atomic_2nd_op: operands[1].into(),
                };
                ring.put(offset + wqe::Remote::LAYOUT.base, &remote);
            }
            Target::Datagram { address, qp, qkey } => {
                require(qp < 1 << 24, "a queue pair number has 24 bits")?;
                header.destination_qp_number.set(qp << 8);
                let qkey = if qkey >> 31 == 0 { qkey } else { own_qkey };
                header.local_ee_context_qkey.set(qkey);
                ring.put(offset + AddressVector::LAYOUT.base, &address.vector);
            }
            Target::Window {
                window,
                region,
                address,
                length,
                rights,
            } => {
                let bind = window.prepare_bind(outstanding, region, address, length, rights)?;
                ring.put(offset + Bind::LAYOUT.base, &bind);
            }
            Target::Mapping(mapping) => {
                context.require_same(mapping.pd().context())?;
                ring.put(offset + FastRegister::LAYOUT.base, &mapping.request);
            }
            Target::Grant(grant) => {
                context.require_same(grant.pd.context())?;
                ring.put(offset + Bind::LAYOUT.base, &grant.request);
            }
        }
        ring.put(offset, &header);
        Ok(())
    }
}

/// Where a send entry's scatter list or inline data starts.
#[inline]
pub(crate) fn data_offset(transport: Transport) -> usize {
    match transport {
        Transport::Ud => UD_SGE_OFFSET,
        _ => SGE_OFFSET,
    }
}
