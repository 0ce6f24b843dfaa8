//! Where the intercepted `open`, `read`, `write` and `ioctl` arrive.

use std::ffi::{c_int, c_ulong, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use super::abi;
use super::nodes::{DESCRIPTORS, Kind, Nodes};
use crate::adapter::Adapter;
use crate::cm::Host;
use crate::error::{Error, Result, or_minus_one};
use crate::ethernet::is_ethernet;
use crate::node;
use crate::rdma_cm::{Link, with_service};
use crate::signals::SignalsBlocked;

#[inline]
pub(crate) fn is_node(descriptor: c_int) -> bool {
    DESCRIPTORS.inode(descriptor).is_some()
}

fn inode(descriptor: c_int) -> Result<u32> {
    DESCRIPTORS
        .inode(descriptor)
        .ok_or(Error::new(libc::EBADF, "it has been closed"))
}

fn with_nodes<T>(action: impl FnOnce(&mut Nodes, &mut Link) -> Result<T>) -> Result<T> {
    let _signals = SignalsBlocked::new();
    let adapter = Adapter::get()?;
    adapter.require_alive()?;
    with_service(adapter, |service| {
        let nodes = match &mut service.umad {
            Some(nodes) => nodes,
            none => none.insert(Nodes::new(
                adapter,
                service.channels.share_closings()?,
                service.link.random(),
            )),
        };
        action(nodes, &mut service.link)
    })
}

pub(crate) fn open(kind: Kind, port: u8, flags: c_int) -> Result<OwnedFd> {
    with_nodes(|nodes, _| match is_ethernet() {
        true => Err(Error::new(
            libc::ENOENT,
            "a RoCE port has no subnet management",
        )),
        false => nodes.open(kind, port, flags),
    })
}

pub(crate) fn write(descriptor: c_int, bytes: &[u8]) -> isize {
    let send = || with_nodes(|nodes, link| nodes.write(link, inode(descriptor)?, bytes));
    or_minus_one("umad", || send().map(|()| bytes.len() as c_int)) as isize
}

/// A wait honours `O_NONBLOCK`, `SA_RESTART` and cancellation.
pub(crate) fn read(descriptor: c_int, into: &mut [MaybeUninit<u8>]) -> isize {
    // SAFETY: it is open, and the program is in a call that uses it.
    let borrowed = unsafe { BorrowedFd::borrow_raw(descriptor) };
    loop {
        let take = || {
            let length = with_nodes(|nodes, _| nodes.read((inode(descriptor)?, borrowed), into))?;
            Ok(length.unwrap_or(0) as c_int)
        };
        // No message is empty, so 0 means that none is waiting.
        match or_minus_one("umad", take) {
            0 if node::await_readable(descriptor, "umad") => {}
            0 => return -1,
            length => return length as isize,
        }
    }
}

/// Gives `None` for a request that is not about agents, such as FIONBIO.
///
/// # Safety
/// `argument` must be what `<rdma/ib_user_mad.h>` says that it is.
pub(crate) unsafe fn control(
    descriptor: c_int,
    request: c_ulong,
    argument: *mut c_void,
) -> Option<c_int> {
    let size = abi::argument_size(request).filter(|_| is_node(descriptor))?;
    Some(or_minus_one("umad", || {
        let argument = match size {
            0 => &mut [],
            _ if argument.is_null() => {
                return Err(Error::new(libc::EFAULT, "the argument is NULL"));
            }
            // SAFETY: as the caller promises.
            _ => unsafe { std::slice::from_raw_parts_mut(argument.cast(), size) },
        };
        with_nodes(|nodes, _| nodes.control(inode(descriptor)?, request as u32, argument))
            .map(|()| 0)
    }))
}
