//! Noticing QEMU's `share=off`.
//!
//! QEMU passes its memfd even then, but maps it privately, so the file stays full of zeros. By the time
//! that a driver runs, the firmware has always written to the start of memory.

use std::fs::File;
use std::os::fd::AsRawFd;

use super::protocol::Map;
use crate::adapter::Adapter;

const QEMU_MEMFD: &str = "/memfd:memory-backend-memfd (deleted)";
/// How much of the start of memory is looked at.
const START: usize = 64 << 10;

#[derive(Default)]
pub(super) struct SharingCheck {
    /// The start of a memory back end has been mapped at address 0.
    is_due: bool,
    is_done: bool,
}

impl SharingCheck {
    pub(super) fn note_map(&mut self, file: &File, map: Map) {
        let name = || std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
        if !self.is_done
            && (map.address, map.offset) == (0, 0)
            && name().is_ok_and(|name| name.as_os_str() == QEMU_MEMFD)
        {
            self.is_due = true;
        }
    }

    /// Call it when the driver makes a hypercall. A VMM may store to other registers before it boots.
    pub(super) fn check(&mut self, adapter: &Adapter) {
        if !std::mem::take(&mut self.is_due) {
            return;
        }
        self.is_done = true;
        let mut start = vec![0; START];
        if adapter.read_memory(0, &mut start).is_ok() && start.iter().all(|&byte| byte == 0) {
            log::error!(
                "adapter {}: the guest's memory reads as zeros, so QEMU is not sharing it, and the \
                 driver is not to blame for what follows. Give its memory-backend-memfd share=on",
                adapter.index()
            );
        }
    }
}
