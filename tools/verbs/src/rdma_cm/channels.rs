//! Event channels, and which id belongs to which.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::io;
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::epoll;
use rustix::net::{RecvFlags, SendFlags};

use super::abi::EventReply;
use crate::cm::{Event, EventKind};
use crate::error::{Error, Result};
use crate::node::{self, Descriptors};

pub(super) static CHANNELS: Descriptors = Descriptors::new();

/// The channel that a command was written to.
#[derive(Clone, Copy)]
pub(super) struct Opened<'a> {
    pub(super) inode: u32,
    pub(super) descriptor: BorrowedFd<'a>,
}

impl Opened<'_> {
    pub(super) fn find(descriptor: c_int) -> Result<Self> {
        let inode = CHANNELS
            .inode(descriptor)
            .ok_or(Error::new(libc::EBADF, "it is not a channel"))?;
        // SAFETY: it is open, and the program is in a call that uses it.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        Ok(Self { inode, descriptor })
    }
}

struct Channel {
    /// The other end of the program's socket, which is readable while events are waiting.
    bell: UnixStream,
    waiting: VecDeque<Waiting>,
}

pub(super) struct Waiting {
    pub(super) id: u32,
    /// The new id that a connection request brings.
    pub(super) child: Option<u32>,
    membership: Option<u32>,
    pub(super) reply: EventReply,
}

/// What the program knows an id or a membership by, and how many of its events it has been given.
/// librdmacm frees one only when it has seen that many acknowledged.
#[derive(Clone, Copy)]
struct Account {
    /// 0 until a new id is accepted. Linux drops its events until then.
    uid: u64,
    reported: u32,
    /// An id's channel, or a membership's id.
    holder: u32,
}

pub(crate) struct Channels {
    /// By inode.
    all: BTreeMap<u32, Channel>,
    ids: BTreeMap<u32, Account>,
    memberships: BTreeMap<u32, Account>,
    /// An epoll descriptor that reports the channels which the program has closed.
    closings: OwnedFd,
}

impl Channels {
    pub(super) fn new(closings: OwnedFd) -> Self {
        let (all, ids, memberships) = Default::default();
        Self {
            all,
            ids,
            memberships,
            closings,
        }
    }

    /// A copy of the epoll descriptor, for `umad`: the service's thread waits on this one alone.
    pub(crate) fn share_closings(&self) -> io::Result<OwnedFd> {
        self.closings.try_clone()
    }

    pub(super) fn open(&mut self, flags: c_int) -> Result<OwnedFd> {
        let (theirs, bell, inode) = CHANNELS.open(flags, &self.closings)?;
        self.all.insert(
            inode,
            Channel {
                bell,
                waiting: VecDeque::new(),
            },
        );
        Ok(theirs)
    }

    /// Forgets some of the channels that have been closed, and gives the ids that they held.
    pub(super) fn take_closed(&mut self) -> Vec<u32> {
        let mut orphans = Vec::new();
        for inode in node::closed(&self.closings) {
            if let Some(channel) = self.all.remove(&inode) {
                // Closing is not enough while a forked child holds a copy.
                _ = epoll::delete(&self.closings, &channel.bell);
            }
            orphans.extend(
                self.ids
                    .extract_if(.., |_, id| id.holder == inode)
                    .map(|(id, _)| id),
            );
        }
        if !orphans.is_empty() {
            self.memberships
                .retain(|_, it| self.ids.contains_key(&it.holder));
        }
        orphans
    }

    pub(super) fn require_own(&self, channel: Opened<'_>) -> Result<()> {
        let rule = "the channel belongs to the parent process: make a new one after fork";
        (self.all.contains_key(&channel.inode).then_some(())).ok_or(Error::new(libc::EACCES, rule))
    }

    pub(super) fn add_id(&mut self, channel: Opened<'_>, id: u32, uid: u64) {
        self.ids.insert(
            id,
            Account {
                uid,
                reported: 0,
                holder: channel.inode,
            },
        );
    }

    pub(super) fn add_membership(&mut self, id: u32, membership: u32, uid: u64) {
        self.memberships.insert(
            membership,
            Account {
                uid,
                reported: 0,
                holder: id,
            },
        );
    }

    /// Gives `id` back if it belongs to the channel.
    pub(super) fn id(&self, channel: Opened<'_>, id: u32) -> Result<u32> {
        match self.ids.get(&id) {
            Some(account) if account.holder == channel.inode => Ok(id),
            Some(_) => Err(Error::invalid("the id belongs to another channel")),
            None => Err(Error::new(libc::ENOENT, "there is no such id")),
        }
    }

    pub(super) fn set_uid(&mut self, id: u32, uid: u64) {
        self.ids.entry(id).and_modify(|account| account.uid = uid);
    }

    /// Gives how many of its events the program has had, and the new ids of those that it has not.
    pub(super) fn remove_id(&mut self, channel: Opened<'_>, id: u32) -> (u32, Vec<u32>) {
        let unseen = self.withdraw(channel, |event| event.id == id);
        let children: Vec<u32> = unseen.iter().filter_map(|event| event.child).collect();
        children.iter().for_each(|child| _ = self.ids.remove(child));
        self.memberships
            .retain(|_, membership| membership.holder != id);
        (
            self.ids.remove(&id).map_or(0, |account| account.reported),
            children,
        )
    }

    /// Gives how many of its events the program has had.
    pub(super) fn remove_membership(
        &mut self,
        channel: Opened<'_>,
        membership: u32,
    ) -> Result<u32> {
        let account = self.memberships.get(&membership).copied();
        let account = account.ok_or(Error::new(libc::ENOENT, "there is no such membership"))?;
        self.id(channel, account.holder)?;
        self.memberships.remove(&membership);
        self.withdraw(channel, |event| event.membership == Some(membership));
        Ok(account.reported)
    }

    /// Moves an id with its waiting events, and gives how many events the program has had.
    pub(super) fn migrate(&mut self, id: u32, from: Opened<'_>, to: Opened<'_>) -> u32 {
        let moved = self.withdraw(from, |event| event.id == id);
        for id in moved.iter().filter_map(|event| event.child).chain([id]) {
            self.ids
                .entry(id)
                .and_modify(|account| account.holder = to.inode);
        }
        moved
            .into_iter()
            .for_each(|event| self.queue(to.inode, event));
        self.ids.get(&id).map_or(0, |account| account.reported)
    }

    pub(super) fn deliver(&mut self, id: u32, event: &Event) {
        let is_request = event.kind == EventKind::ConnectRequest;
        let (child, membership) = (
            event.subject.filter(|_| is_request),
            event.subject.filter(|_| !is_request),
        );
        self.post(Waiting {
            id,
            child,
            membership,
            reply: EventReply::of(event),
        });
    }

    /// Delivers an event that the program has written itself.
    pub(super) fn echo(&mut self, id: u32, reply: EventReply) {
        self.post(Waiting {
            id,
            child: None,
            membership: None,
            reply,
        });
    }

    fn post(&mut self, mut event: Waiting) {
        let Some(&account) = self.ids.get(&event.id) else {
            return;
        };
        let membership = event.membership.and_then(|it| self.memberships.get(&it));
        (event.reply.uid, event.reply.id) = (membership.unwrap_or(&account).uid, event.id);
        if let Some(child) = event.child {
            event.reply.id = child;
            self.ids.insert(
                child,
                Account {
                    uid: 0,
                    reported: 0,
                    ..account
                },
            );
        }
        if event.reply.uid != 0 {
            self.queue(account.holder, event);
        }
    }

    fn queue(&mut self, inode: u32, event: Waiting) {
        if let Some(channel) = self.all.get_mut(&inode) {
            // A byte for every event, since `EPOLLET` wakes a program only when a byte arrives.
            _ = rustix::net::send(
                &channel.bell,
                &[0],
                SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
            );
            channel.waiting.push_back(event);
        }
    }

    fn withdraw(
        &mut self,
        opened: Opened<'_>,
        which: impl Fn(&Waiting) -> bool,
    ) -> VecDeque<Waiting> {
        let Some(channel) = self.all.get_mut(&opened.inode) else {
            return VecDeque::new();
        };
        let withdrawn;
        (withdrawn, channel.waiting) = std::mem::take(&mut channel.waiting)
            .into_iter()
            .partition(which);
        channel.silence_if_empty(opened);
        withdrawn
    }

    pub(super) fn take(&mut self, opened: Opened<'_>) -> Option<Waiting> {
        let channel = self.all.get_mut(&opened.inode)?;
        let event = channel.waiting.pop_front();
        channel.silence_if_empty(opened);
        let event = event?;
        let count = |account: &mut Account| account.reported = account.reported.wrapping_add(1);
        self.ids.entry(event.id).and_modify(count);
        event
            .membership
            .and_then(|it| self.memberships.get_mut(&it))
            .map(count);
        Some(event)
    }

    /// The adapter is lost. Each id is told so, and after that a wait for an event fails.
    pub(super) fn end(&mut self) {
        for id in self.ids.keys().copied().collect::<Vec<_>>() {
            self.deliver(id, &Event::new(EventKind::DeviceRemoval));
        }
        self.all
            .values()
            .for_each(|channel| _ = channel.bell.shutdown(Shutdown::Write));
    }
}

impl Channel {
    fn silence_if_empty(&self, opened: Opened<'_>) {
        if self.waiting.is_empty() {
            while let Ok((1.., _)) =
                rustix::net::recv(opened.descriptor, &mut [0; 256], RecvFlags::DONTWAIT)
            {
            }
        }
    }
}
