//! The ordinary memory of a process, reached by system calls that fail where it is not mapped.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;

use super::access::{Why, tail_length};
use crate::Error;
use crate::error::require;

/// The most that one call scatters to.
pub(super) const MAX_RANGES: usize = 64;

/// A range of a process's memory, reached by its pid, by its `/proc/PID/mem`, or by both.
pub(super) struct Process {
    /// The fast way. Linux checks the right to use it at each call, against the main thread.
    pid: Option<i32>,
    /// It goes on working when the process changes user or ends its main thread.
    file: Option<File>,
    start: u64,
    is_own: bool,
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

/// Whether `/proc` was mounted for our pid namespace. Otherwise a pid names another process there.
pub(super) fn proc_is_ours() -> bool {
    let own = std::process::id().to_string();
    std::fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == own.as_str())
}

/// Reads 8 bytes of a process by its pid alone, with no fallback to its memory file.
pub(crate) fn read_process_word(pid: i32, address: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    let process = Process::new(Some(pid), None, address, bytes.len() as u64).ok()?;
    process.read(0, &mut bytes).ok()?;
    Some(u64::from_ne_bytes(bytes))
}

fn memory_file(pid: i32) -> Option<File> {
    let open = || {
        File::options()
            .read(true)
            .write(true)
            .open(format!("/proc/{pid}/mem"))
    };
    proc_is_ours().then(open)?.ok()
}

impl Process {
    pub(super) fn by_pid(pid: i32, start: u64, size: u64) -> Result<Self, Error> {
        Self::new(Some(pid), memory_file(pid), start, size)
    }

    pub(super) fn by_file(file: File, start: u64, size: u64) -> Result<Self, Error> {
        Self::new(None, Some(file), start, size)
    }

    fn new(pid: Option<i32>, file: Option<File>, start: u64, size: u64) -> Result<Self, Error> {
        require(
            start.checked_add(size).is_some(),
            "the range wraps around in the process",
        )?;
        let is_own = pid == Some(std::process::id().cast_signed());
        Ok(Self {
            pid,
            file,
            start,
            is_own,
        })
    }

    /// Gives `moved`, the outcome of a call by pid. If there is no pid, or it was refused, it tries `by_file`.
    fn or_by_file(
        &self,
        moved: Option<isize>,
        by_file: impl FnOnce(&File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let error = match moved.map(usize::try_from) {
            Some(Ok(moved)) => return Ok(moved),
            Some(Err(_)) => io::Error::last_os_error(),
            None => io::Error::from_raw_os_error(libc::EPERM),
        };
        match (error.raw_os_error(), &self.file) {
            (Some(libc::EPERM | libc::ESRCH), Some(file)) => by_file(file),
            _ => Err(error),
        }
    }

    /// The place at `offset`, if this is another process than ours and its pid is known.
    pub(super) fn remote(&self, offset: u64) -> Option<Remote> {
        let (pid, address) = (self.pid.filter(|_| !self.is_own)?, self.start + offset);
        Some(Remote { pid, address })
    }

    pub(super) fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Why> {
        let (address, length) = (self.start + offset, into.len());
        let local = vector(into.as_mut_ptr().expose_provenance() as u64, length);
        let remote = vector(address, length);
        // SAFETY: the kernel writes only to `into`, and checks the remote range itself.
        let by_pid = |pid| unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) };
        let moved = self.pid.map(by_pid);
        whole(
            self.or_by_file(moved, |file| file.read_at(into, address)),
            length,
        )
    }

    pub(super) fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Why> {
        // The kernel copies one vector after the other, so the end lands last.
        let tail = tail_length(self.start + offset, bytes.len());
        let (body, tail) = bytes.split_at(bytes.len() - tail);
        let parts = [IoSlice::new(body), IoSlice::new(tail)];
        self.scatter(offset, &[(0, bytes.len())], &parts)
    }

    /// Writes `parts` in order to `ranges`, each a distance from `offset` and a length. No part lies in two.
    pub(super) fn scatter(
        &self,
        offset: u64,
        ranges: &[(usize, usize)],
        parts: &[IoSlice],
    ) -> Result<(), Why> {
        let address = |distance| self.start + offset + distance as u64;
        let mut remote = [const { MaybeUninit::uninit() }; MAX_RANGES];
        for (slot, &(distance, length)) in remote[..ranges.len()].iter_mut().zip(ranges) {
            slot.write(vector(address(distance), length));
        }
        // SAFETY: `IoSlice` has the layout of `iovec`, and that many of `remote` are set. The kernel
        // checks the remote ranges, which whoever made the map has given over to the adapter.
        let moved = self.pid.map(|pid| unsafe {
            let (local, remote) = (parts.as_ptr().cast(), remote.as_ptr().cast());
            libc::process_vm_writev(pid, local, parts.len() as _, remote, ranges.len() as _, 0)
        });
        let by_file = |file: &File| {
            let (mut rest, mut moved) = (parts, 0);
            for &(distance, length) in ranges {
                let mut left = length;
                let is_in_range = |part: &&IoSlice| {
                    (left.checked_sub(part.len()).map(|less| left = less)).is_some()
                };
                let own;
                (own, rest) = rest.split_at(rest.iter().take_while(is_in_range).count());
                moved += rustix::io::pwritev(file, own, address(distance))?;
            }
            Ok(moved)
        };
        let length = ranges.iter().map(|range| range.1).sum();
        whole(self.or_by_file(moved, by_file), length)
    }
}

/// An address in another process.
#[derive(Clone, Copy)]
pub(super) struct Remote {
    pub(super) pid: i32,
    pub(super) address: u64,
}
