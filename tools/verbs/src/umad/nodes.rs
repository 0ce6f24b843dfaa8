//! The nodes that the program has open, and what its calls on them do.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::epoll;
use rustix::net::{RecvFlags, SendFlags};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{self, Header, OLD_HEADER_SIZE, OldRegistration, Registration, USER_RMPP};
use super::agents::{Agent, Agents, Message};
use super::mad::{SIZE, is_subnet_class};
use super::ports::{self, Ports};
use crate::adapter::Adapter;
use crate::cm::Host;
use crate::error::{Error, Result, require};
use crate::node::{self, Descriptors};
use crate::rdma_cm::{Incoming, Link};

/// Past this, messages for a program that does not read are dropped.
const MAX_WAITING: usize = 65536;

pub(super) static DESCRIPTORS: Descriptors = Descriptors::new();

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// `umad`, which sends and receives.
    Datagrams,
    /// `issm`, which marks its port as a subnet manager's while it is open.
    Manager,
}

struct Node {
    kind: Kind,
    port: u8,
    /// The other end of the program's socket, which is readable while messages are waiting.
    bell: UnixStream,
    waiting: VecDeque<Message>,
    /// Whether headers have `pkey_index`. The first registration or `ENABLE_PKEY` fixes it.
    header_size: Option<usize>,
}

pub(crate) struct Nodes {
    /// By inode.
    all: BTreeMap<u32, Node>,
    agents: Agents,
    ports: Ports,
    /// An epoll descriptor that reports the nodes which the program has closed. It reports RDMA CM's
    /// channels too.
    closings: OwnedFd,
}

impl Nodes {
    pub(super) fn new(adapter: &'static Adapter, closings: OwnedFd, random: u32) -> Self {
        let (all, agents, ports) = (BTreeMap::new(), Agents::new(random), Ports::new(adapter));
        Self {
            all,
            agents,
            ports,
            closings,
        }
    }

    pub(super) fn open(&mut self, kind: Kind, port: u8, flags: c_int) -> Result<OwnedFd> {
        self.forget_closed()?;
        if kind == Kind::Manager
            && self
                .all
                .values()
                .any(|it| (it.kind, it.port) == (kind, port))
        {
            return Err(Error::new(
                libc::EAGAIN,
                "the port has a subnet manager already",
            ));
        }
        let (theirs, bell, inode) = DESCRIPTORS.open(flags, &self.closings)?;
        let node = Node {
            kind,
            port,
            bell,
            waiting: VecDeque::new(),
            header_size: None,
        };
        self.all.insert(inode, node);
        if kind == Kind::Manager {
            self.ports.declare_manager(port, true)?;
        }
        Ok(theirs)
    }

    fn forget_closed(&mut self) -> Result<()> {
        for inode in node::closed(&self.closings) {
            if let Some(node) = self.all.remove(&inode) {
                // Closing is not enough while a forked child holds a copy.
                _ = epoll::delete(&self.closings, &node.bell);
                self.agents.close(inode);
                if node.kind == Kind::Manager {
                    self.ports.declare_manager(node.port, false)?;
                }
            }
        }
        Ok(())
    }

    fn node(&mut self, inode: u32) -> Result<&mut Node> {
        let rule = "the descriptor belongs to the parent process: open the node again after fork";
        let node = self
            .all
            .get_mut(&inode)
            .ok_or(Error::new(libc::EACCES, rule))?;
        require(
            node.kind == Kind::Datagrams,
            "an issm node can only be held open",
        )?;
        Ok(node)
    }

    /// An `ioctl`. A registration leaves the agent's number at the start of `argument`.
    pub(super) fn control(&mut self, inode: u32, request: u32, argument: &mut [u8]) -> Result<()> {
        const SIZED: &str = "the request says how long its argument is";
        self.forget_closed()?;
        let node = self.node(inode)?;
        let agent = Agent {
            node: inode,
            port: node.port,
            ..Agent::default()
        };
        let both = |[low, high]: [u64; 2]| u128::from(high) << 64 | u128::from(low);
        let (agent, header_size) = match request {
            abi::ENABLE_PKEY => {
                let size = *node.header_size.get_or_insert(size_of::<Header>());
                return require(
                    size == size_of::<Header>(),
                    "an agent has been registered without it",
                );
            }
            abi::UNREGISTER => {
                return self
                    .agents
                    .unregister(inode, u32::read_from_bytes(argument).expect(SIZED));
            }
            abi::REGISTER_OLD => {
                let asked = OldRegistration::read_from_bytes(argument).expect(SIZED);
                let agent = Agent {
                    qp: asked.qp.into(),
                    class: asked.class,
                    class_version: asked.class_version,
                    oui: u32::from_be_bytes([0, asked.oui[0], asked.oui[1], asked.oui[2]]),
                    methods: both(asked.methods.map(u64::from_ne_bytes)),
                    has_rmpp: asked.rmpp_version != 0,
                    ..agent
                };
                (agent, OLD_HEADER_SIZE)
            }
            _ => {
                let asked = Registration::read_from_bytes(argument).expect(SIZED);
                if asked.flags & !USER_RMPP != 0 {
                    argument[offset_of!(Registration, flags)..][..4]
                        .copy_from_slice(USER_RMPP.as_bytes());
                    return Err(Error::invalid("the registration has an unknown flag"));
                }
                let agent = Agent {
                    qp: asked.qp,
                    class: asked.class,
                    class_version: asked.class_version,
                    oui: asked.oui,
                    methods: both(asked.methods),
                    has_rmpp: asked.rmpp_version != 0 && asked.flags == 0,
                    ..agent
                };
                (agent, size_of::<Header>())
            }
        };
        node.header_size.get_or_insert(header_size);
        if agent.qp == 0 {
            self.ports.open_qp0(agent.port)?;
        }
        argument[..4].copy_from_slice(self.agents.register(agent)?.as_bytes());
        Ok(())
    }

    pub(super) fn write(&mut self, link: &mut Link, inode: u32, bytes: &[u8]) -> Result<()> {
        let size = self.node(inode)?.header_size.unwrap_or(OLD_HEADER_SIZE);
        let (start, message) = bytes
            .split_at_checked(size)
            .ok_or(Error::invalid("the header is cut short"))?;
        let mut header = Header::default();
        header.as_mut_bytes()[..size].copy_from_slice(start);
        require(header.service_level < 16, "a service level has 4 bits")?;
        self.agents.send(link.now(), inode, header, message)?;
        self.flush(link);
        Ok(())
    }

    /// Gives the length that has been read, or `None` if nothing waits.
    pub(super) fn read(
        &mut self,
        (inode, descriptor): (u32, BorrowedFd<'_>),
        into: &mut [MaybeUninit<u8>],
    ) -> Result<Option<usize>> {
        let node = self.node(inode)?;
        let size = node.header_size.unwrap_or(OLD_HEADER_SIZE);
        let Some(Message { header, bytes, .. }) = node.waiting.front() else {
            return Ok(None);
        };
        let length = size + bytes.len();
        require(
            into.len() >= length.min(size + SIZE),
            "the buffer cannot hold a datagram",
        )?;
        let header = Header {
            length: length as u32,
            ..*header
        };
        // Of a message that does not fit, the program gets the start, and so learns its length.
        for (place, &byte) in into
            .iter_mut()
            .zip(header.as_bytes()[..size].iter().chain(bytes))
        {
            place.write(byte);
        }
        if into.len() < length {
            return Err(Error::new(
                libc::ENOSPC,
                "the message is longer than the buffer",
            ));
        }
        node.waiting.pop_front();
        if node.waiting.is_empty() {
            _ = rustix::net::recv(descriptor, &mut [0], RecvFlags::DONTWAIT);
        }
        Ok(Some(length))
    }

    /// Takes a datagram from a QP1, and says whether it is an agent's.
    pub(crate) fn offer(&mut self, now: Duration, port: u8, incoming: &Incoming) -> bool {
        let datagram = ports::arrival(port, incoming).filter(|it| !is_subnet_class(it.mad.class));
        datagram.is_some_and(|datagram| self.agents.receive(now, datagram))
    }

    pub(crate) fn take_turn(&mut self, link: &mut Link) -> Result<()> {
        self.forget_closed()?;
        for datagram in self.ports.receive()? {
            self.agents.receive(link.now(), datagram);
        }
        self.agents.expire(link.now());
        self.flush(link);
        Ok(())
    }

    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        self.agents.next_deadline()
    }

    /// Makes every wait fail, since the adapter is lost.
    pub(crate) fn end(&self) {
        self.all
            .values()
            .for_each(|node| _ = node.bell.shutdown(Shutdown::Write));
    }

    fn flush(&mut self, link: &mut Link) {
        for datagram in std::mem::take(&mut self.agents.outbox) {
            match self.ports.send(link, datagram) {
                Ok(Some(local)) => _ = self.agents.receive(link.now(), local),
                Ok(None) => {}
                Err(error) => log::info!("umad has lost a datagram: {error}"),
            }
        }
        for message in self.agents.inbox.drain(..) {
            if let Some(node) = self
                .all
                .get_mut(&message.node)
                .filter(|it| it.waiting.len() < MAX_WAITING)
            {
                if node.waiting.is_empty() {
                    _ = rustix::net::send(&node.bell, &[0], SendFlags::NOSIGNAL);
                }
                node.waiting.push_back(message);
            }
        }
    }
}
