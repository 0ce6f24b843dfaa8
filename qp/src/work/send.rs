//! Send entries. One is copied and checked again when the transport returns to it from another.

use ehca_mmio::completion::Status;
use ehca_mmio::extension::Features;
use ehca_mmio::work::{
    AddressVector, Bind, FastRegister, Header, Operation, Remote, SGE_OFFSET, UD_SGE_OFFSET,
    WorkFlags, WqeFlags,
};

use super::list::{Head, SGE_SIZE, ScatterList};
use crate::{
    Atomic, Config, Extra, Host, KeyRequest, MAX_MESSAGE, MAX_MTU, Request, Sge, Transport,
};

/// A rule that a send entry breaks.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Malformed {
    InlineTooLong,
    ListTooLong,
    MessageTooLong,
    Operation,
    InlineFetch,
    AtomicLength,
    DatagramTooLong,
    Invalidate,
    Unprivileged,
}

impl Malformed {
    /// The status that the entry completes with, and the rule in words.
    pub(crate) fn describe(self) -> (Status, &'static str) {
        let (length, operation) = (Status::LOCAL_LENGTH, Status::LOCAL_OPERATION);
        match self {
            Self::InlineTooLong => (length, "inline data must fit in the entry"),
            Self::ListTooLong => (operation, "nr_of_data_seg must fit in the entry"),
            Self::MessageTooLong => (length, "a message is at most 2 GiB"),
            Self::Operation => (operation, "optype must be an operation of this transport"),
            Self::InlineFetch => (operation, "only sends and writes may be inline"),
            Self::AtomicLength => (length, "an atomic's scatter list must cover 8 bytes"),
            Self::DatagramTooLong => (length, "a datagram must fit in the port's MTU"),
            Self::Invalidate => (
                operation,
                "only an RC send with no immediate data may invalidate",
            ),
            Self::Unprivileged => (
                Status::BIND_ERROR,
                "only a privileged queue pair may register a fast region",
            ),
        }
    }
}

/// What a send entry asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    /// A message to a peer.
    Request(Request),
    /// A window bind, whose arguments [`SendCopy::bind`] gives.
    Bind,
    /// A change of a key, which [`SendCopy::key_request`] gives.
    Key,
    Malformed(Malformed),
}

/// What a checked send entry says.
#[derive(Clone, Copy)]
pub(crate) struct SendEntry {
    pub(crate) id: u64,
    pub(crate) operation: Operation,
    pub(crate) flags: WorkFlags,
    /// IBM's driver has marked it to complete without being carried out.
    pub(crate) is_purged: bool,
    pub(crate) work: Work,
    /// The bytes that it sends or fetches.
    pub(crate) length: u32,
    /// The DMA address of its data, if that stands in place of the scatter list.
    pub(crate) inline: Option<u64>,
}

/// The copy of the send entry that was last read.
#[derive(Clone, Debug)]
pub(crate) struct SendCopy {
    number: Option<u64>,
    /// `list` is of that entry too.
    has_list: bool,
    head: Head,
    pub(crate) list: ScatterList,
}

impl SendCopy {
    pub(crate) fn new(sges: usize) -> Self {
        Self {
            number: None,
            has_list: false,
            head: Head::new(),
            list: ScatterList::with_capacity(sges),
        }
    }

    /// Has the next [`Self::read`] go to the ring, whichever entry it is for.
    pub(crate) fn forget(&mut self) {
        self.number = None;
    }

    /// Copies the start of the entry with this number, unless it has it, and gives the entry's address.
    #[inline(always)]
    pub(crate) fn fetch<H: Host>(&mut self, number: u64, host: &H) -> Result<u64, H::Error> {
        let address = host.send_address(number);
        if self.number != Some(number) {
            (self.head.read(address, host)).inspect_err(|_| self.forget())?;
            (self.number, self.has_list) = (Some(number), false);
        }
        Ok(address)
    }

    /// The first entry of a connected queue pair's scatter list.
    #[inline]
    pub(crate) fn first_sge(&self) -> Sge {
        self.head.sge(SGE_OFFSET)
    }

    /// The remote range of a request for `length` bytes.
    #[inline]
    pub(crate) fn remote_range(&self, length: u32) -> Sge {
        let remote: &Remote = self.head.at(Remote::LAYOUT.base);
        Sge {
            address: remote.remote_virtual_address.get(),
            key: remote.rkey.get(),
            length,
        }
    }

    #[inline]
    pub(crate) fn immediate(&self) -> Option<u32> {
        let header = self.header();
        (header.wr_flag & WorkFlags::IMMEDIATE.bits() != 0).then(|| header.immediate_data.get())
    }

    /// Copies all of the entry with this number, unless it has it, and checks it.
    #[inline]
    pub(crate) fn read<H: Host>(
        &mut self,
        number: u64,
        config: &Config,
        host: &H,
    ) -> Result<SendEntry, H::Error> {
        let address = self.fetch(number, host)?;
        let header = *self.header();
        let mut entry = SendEntry {
            id: header.work_request_id.get(),
            operation: Operation(header.optype),
            flags: WorkFlags::from_bits_retain(header.wr_flag),
            is_purged: header.wqef & WqeFlags::PURGE.bits() != 0,
            work: Work::Bind,
            length: 0,
            inline: None,
        };
        let start = match config.transport {
            Transport::Ud => UD_SGE_OFFSET,
            Transport::Rc | Transport::Uc => SGE_OFFSET,
        };
        let room = SGE_OFFSET + config.send_sges * SGE_SIZE - start;
        let count = usize::from(header.nr_of_data_seg);
        let measured = if entry.operation == Operation::BIND_MW {
            Ok(())
        } else if entry.flags.contains(WorkFlags::INLINE) {
            (entry.inline, entry.length) =
                (Some(address + start as u64), header.resync_psn_sqp.get());
            require(entry.length as usize <= room, Malformed::InlineTooLong)
        } else if count > room / SGE_SIZE {
            Err(Malformed::ListTooLong)
        } else {
            if !self.has_list {
                self.list.read((&self.head, address), start, count, host)?;
                self.has_list = true;
            }
            let total = self.list.total();
            entry.length = total as u32;
            require(total <= MAX_MESSAGE.into(), Malformed::MessageTooLong)
        };
        let decoded = measured.and_then(|()| self.decode(&entry, config));
        entry.work = decoded.unwrap_or_else(Work::Malformed);
        Ok(entry)
    }

    #[inline]
    fn decode(&self, entry: &SendEntry, config: &Config) -> Result<Work, Malformed> {
        let transport = config.transport;
        let has_keys = || config.features.contains(Features::FAST_REGISTRATION);
        let remote: &Remote = self.head.at(Remote::LAYOUT.base);
        let (range, immediate) = (self.remote_range(entry.length), self.immediate());
        let atomic = |operation| {
            require(entry.inline.is_none(), Malformed::InlineFetch)?;
            require(entry.length == 8, Malformed::AtomicLength)?;
            Ok(Request::Atomic {
                address: range.address,
                key: range.key,
                operation,
            })
        };
        let (first, second) = (remote.atomic_1st_op_dma_len, remote.atomic_2nd_op);
        let request = match (entry.operation, transport) {
            (Operation::SEND, Transport::Ud) if entry.length > MAX_MTU => {
                return Err(Malformed::DatagramTooLong);
            }
            (Operation::SEND, _) if entry.flags.contains(WorkFlags::INVALIDATE) && has_keys() => {
                let is_allowed = transport == Transport::Rc && immediate.is_none();
                require(is_allowed, Malformed::Invalidate)?;
                let extra = Extra::Invalidate(self.header().immediate_data.get());
                Request::Send { extra }
            }
            (Operation::SEND, _) => Request::Send {
                extra: immediate.into(),
            },
            (Operation::RDMA_WRITE, Transport::Rc | Transport::Uc) => Request::Write {
                target: range,
                immediate,
            },
            (Operation::BIND_MW, Transport::Rc | Transport::Uc) => return Ok(Work::Bind),
            (Operation::RDMA_READ, Transport::Rc) => {
                require(entry.inline.is_none(), Malformed::InlineFetch)?;
                Request::Read { source: range }
            }
            (Operation::COMP_SWAP, Transport::Rc) => atomic(Atomic::CompareSwap {
                compare: first.get(),
                swap: second.get(),
            })?,
            (Operation::FETCH_ADD, Transport::Rc) => atomic(Atomic::FetchAdd { add: first.get() })?,
            (operation, Transport::Rc | Transport::Uc)
                if changes_a_key(operation) && has_keys() =>
            {
                let is_allowed = config.is_privileged || operation != Operation::FAST_REGISTER;
                return require(is_allowed, Malformed::Unprivileged).map(|()| Work::Key);
            }
            // The guest may have written any byte.
            _ => return Err(Malformed::Operation),
        };
        Ok(Work::Request(request))
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        self.head.at(0)
    }

    pub(crate) fn address_vector(&self) -> &AddressVector {
        self.head.at(AddressVector::LAYOUT.base)
    }

    pub(crate) fn bind(&self) -> &Bind {
        self.head.at(Bind::LAYOUT.base)
    }

    /// What an entry of [`Work::Key`] asks for.
    pub(crate) fn key_request(&self) -> KeyRequest<'_> {
        match Operation(self.header().optype) {
            Operation::FAST_REGISTER => {
                KeyRequest::Register(self.head.at(FastRegister::LAYOUT.base))
            }
            Operation::BIND_TYPE_2 => KeyRequest::Bind(self.bind()),
            _ => KeyRequest::Invalidate(self.header().immediate_data.get()),
        }
    }
}

#[inline]
fn require(holds: bool, otherwise: Malformed) -> Result<(), Malformed> {
    holds.then_some(()).ok_or(otherwise)
}

/// Whether the operation is one of the fast registration extension's.
#[inline]
pub(crate) fn changes_a_key(operation: Operation) -> bool {
    matches!(
        operation,
        Operation::BIND_TYPE_2 | Operation::FAST_REGISTER | Operation::LOCAL_INVALIDATE
    )
}

/// Whether the operation brings data back, so that only its own response can complete it.
#[inline]
pub(crate) fn fetches(operation: Operation) -> bool {
    matches!(
        operation,
        Operation::RDMA_READ | Operation::COMP_SWAP | Operation::FETCH_ADD
    )
}
