//! The ordinary memory of a process, reached by system calls that fail where it is not mapped.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::unix::fs::FileExt;

use super::access::{Why, tail_length};
use crate::Error;
use crate::error::require;

enum Door {
    Pid(i32),
    File(File),
}

pub(super) struct Process {
    door: Door,
    start: u64,
}

fn vector(address: u64, length: usize) -> libc::iovec {
    libc::iovec {
        iov_base: std::ptr::with_exposed_provenance_mut(address as usize),
        iov_len: length,
    }
}

fn whole(moved: io::Result<usize>, length: usize) -> Result<(), Why> {
    match moved {
        Ok(moved) if moved == length => Ok(()),
        // This is how `/proc/PID/mem` says that the address space is no more.
        Ok(0) => Err(Why::Ended),
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Err(Why::Ended),
        _ => Err(Why::Gone),
    }
}

impl Process {
    pub(super) fn by_pid(pid: i32, start: u64, size: u64) -> Result<Self, Error> {
        Self::new(Door::Pid(pid), start, size)
    }

    pub(super) fn by_file(file: File, start: u64, size: u64) -> Result<Self, Error> {
        Self::new(Door::File(file), start, size)
    }

    fn new(door: Door, start: u64, size: u64) -> Result<Self, Error> {
        require(
            start.checked_add(size).is_some(),
            "the range wraps around in the process",
        )?;
        Ok(Self { door, start })
    }

    pub(super) fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Why> {
        let (address, length) = (self.start + offset, into.len());
        let moved = match &self.door {
            Door::File(file) => file.read_at(into, address),
            Door::Pid(pid) => {
                let local = vector(into.as_mut_ptr().expose_provenance() as u64, length);
                // SAFETY: the kernel writes only to `into`, and checks the remote range itself.
                let moved = unsafe {
                    libc::process_vm_readv(*pid, &local, 1, &vector(address, length), 1, 0)
                };
                moved.try_into().map_err(|_| io::Error::last_os_error())
            }
        };
        whole(moved, length)
    }

    pub(super) fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Why> {
        let address = self.start + offset;
        // The kernel copies one vector after the other, so the end lands last.
        let (body, tail) = bytes.split_at(bytes.len() - tail_length(address, bytes.len()));
        let parts = [IoSlice::new(body), IoSlice::new(tail)];
        let moved = match &self.door {
            Door::File(file) => rustix::io::pwritev(file, &parts, address).map_err(Into::into),
            Door::Pid(pid) => {
                let remote = vector(address, bytes.len());
                // SAFETY: `IoSlice` has the layout of `iovec`. The kernel checks the remote range, which
                // whoever made the map has given over to the adapter.
                let moved = unsafe {
                    libc::process_vm_writev(*pid, parts.as_ptr().cast(), 2, &remote, 1, 0)
                };
                moved.try_into().map_err(|_| io::Error::last_os_error())
            }
        };
        whole(moved, bytes.len())
    }
}
