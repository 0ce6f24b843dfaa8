//! The ordinary memory of a process, reached by system calls that fail where it is not mapped.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::unix::fs::FileExt;

use super::access::{Why, tail_length};
use crate::Error;
use crate::error::require;

/// It has a number, a memory file, or both.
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

/// There is none if `/proc` numbers processes as another namespace does.
fn memory_file(pid: i32) -> Option<File> {
    let own = std::fs::read_link("/proc/self").ok()?;
    let is_ours = own.as_os_str() == std::process::id().to_string().as_str();
    let open = || {
        File::options()
            .read(true)
            .write(true)
            .open(format!("/proc/{pid}/mem"))
    };
    is_ours.then(open)?.ok()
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

    /// `moved` is the outcome by the process's number, if it has one.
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

    /// The place at `offset`, if this is another process than ours and has a number.
    pub(super) fn remote(&self, offset: u64) -> Option<Remote> {
        let (pid, address) = (self.pid.filter(|_| !self.is_own)?, self.start + offset);
        Some(Remote { pid, address })
    }

    pub(super) fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Why> {
        let (address, length) = (self.start + offset, into.len());
        let moved = (self.pid).map(|pid| Remote { pid, address }.read_some(into));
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
        self.write_parts(offset, &parts, bytes.len())
    }

    /// Writes `parts`, which have `length` bytes in all, side by side and in order.
    pub(super) fn write_parts(
        &self,
        offset: u64,
        parts: &[IoSlice],
        length: usize,
    ) -> Result<(), Why> {
        let address = self.start + offset;
        let moved = (self.pid).map(|pid| Remote { pid, address }.write_some(parts, length));
        let by_file = |file: &File| Ok(rustix::io::pwritev(file, parts, address)?);
        whole(self.or_by_file(moved, by_file), length)
    }
}

/// A place in a process that any thread can reach by the process's number.
#[derive(Clone, Copy, Default)]
pub(super) struct Remote {
    pid: i32,
    pub(super) address: u64,
}

impl Remote {
    pub(super) fn after(self, length: usize) -> Self {
        let address = self.address + length as u64;
        Self { address, ..self }
    }

    /// Says whether it has read everything.
    pub(super) fn read(self, into: &mut [u8]) -> bool {
        self.read_some(into) == into.len().cast_signed()
    }

    /// Says whether it has written everything.
    pub(super) fn write(self, bytes: &[u8]) -> bool {
        self.write_some(&[IoSlice::new(bytes)], bytes.len()) == bytes.len().cast_signed()
    }

    fn read_some(self, into: &mut [u8]) -> isize {
        let local = vector(into.as_mut_ptr().expose_provenance() as u64, into.len());
        let remote = vector(self.address, into.len());
        // SAFETY: the kernel writes only to `into`, and checks the remote range itself.
        unsafe { libc::process_vm_readv(self.pid, &local, 1, &remote, 1, 0) }
    }

    fn write_some(self, parts: &[IoSlice], length: usize) -> isize {
        let (local, remote) = (parts.as_ptr().cast(), vector(self.address, length));
        // SAFETY: `IoSlice` has the layout of `iovec`. The kernel checks the remote range, which
        // whoever made the map has given over to the adapter.
        unsafe { libc::process_vm_writev(self.pid, local, parts.len() as _, &remote, 1, 0) }
    }
}
