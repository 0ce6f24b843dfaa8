//! The list of devices, which always holds `ehca0` alone.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::abi::*;
use crate::adapter::Adapter;

#[repr(C)]
pub(crate) struct Device {
    pub(crate) public: ibv_device,
    /// Vendors' libraries look behind a device to see whether it is theirs.
    not_theirs: [usize; 32],
}

const DEVICE: Device = Device {
    public: ibv_device {
        _ops: [0; 2],
        node_type: IBV_NODE_CA,
        transport_type: IBV_TRANSPORT_IB,
        name: text("ehca0"),
        dev_name: text("uverbs0"),
        dev_path: text(ehca_sysfs::VERBS_PATH),
        ibdev_path: text(ehca_sysfs::DEVICE_PATH),
    },
    not_theirs: [0; _],
};

/// librdmacm asks for a device's GUID once, and knows the device by its address. A forked child has an
/// adapter with another GUID, so it needs a device at another address. It takes the next of these.
static DEVICES: [Device; 8] = [DEVICE; _];
static FORKS: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn current() -> &'static Device {
    &DEVICES[FORKS.load(Ordering::Relaxed) % DEVICES.len()]
}

/// The process has let go of its parent's adapter.
pub(crate) fn advance_after_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

type List = [Option<&'static Device>; 2];

/// Each caller gets its own list, since some sort or filter it in place.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut MaybeUninit<c_int>>) -> Box<List> {
    if let Some(count) = count {
        count.write(1);
    }
    Box::new([Some(current()), None])
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_: Option<Box<List>>) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(_: *const Device) -> *const c_char {
    current().public.name.as_ptr().cast()
}

/// The kernel has no index for it.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: *const Device) -> c_int {
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(_: *const Device) -> u64 {
    let adapter = Adapter::get().map_err(|error| error.report("ibv_get_device_guid"));
    adapter.map_or(0, |adapter| adapter.limits.node_guid.get().to_be())
}

/// The adapter goes by virtual addresses, so copy-on-write cannot take a page from it.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}
