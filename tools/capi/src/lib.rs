//! Emulated eHCAs for C unit tests.
//!
//! `include/ehca_sim.h` declares and documents these functions, each a thin wrapper around
//! `ehca-device` or `ehca-driver`. `include/ehca.h` is generated from `ehca-mmio`, and needs no library.
//! The crate offers nothing to Rust.

#![allow(
    missing_docs,
    clippy::missing_safety_doc,
    reason = "the header is the documentation"
)]

#[doc(hidden)]
pub mod bench;
#[doc(hidden)]
pub mod faults;
#[doc(hidden)]
pub mod packets;

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt::Display;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ehca_device::{Adapter, Backing, Bar, Memory, Subnet};
use ehca_mmio::bar0::MSIX_VECTORS;
use ehca_mmio::hypercall::Opcode;

pub struct SimAdapter {
    adapter: Adapter,
    interrupts: Arc<[AtomicU64; MSIX_VECTORS as usize]>,
}

thread_local!(static ERROR: RefCell<CString> = RefCell::default());

/// Keeps an error for `ehca_sim_error`.
fn remember<T>(result: Result<T, impl Display>) -> Option<T> {
    let keep = |error: &_| ERROR.set(CString::new(format!("{error}")).unwrap_or_default());
    result.inspect_err(keep).ok()
}

/// 0, or -1 with the error kept.
fn code(result: Result<(), impl Display>) -> c_int {
    remember(result).map_or(-1, |()| 0)
}

fn start_log() {
    // It fails only if it was done before.
    let _ = env_logger::try_init();
}

fn to_bar(bar: c_int) -> Option<Bar> {
    match bar {
        0 => Some(Bar::Control),
        2 => Some(Bar::Pages),
        _ => None,
    }
}

/// Behaves as `snprintf`.
///
/// # Safety
/// `out` must have room for `size` bytes.
unsafe fn copy_text(text: &str, out: *mut c_char, size: usize) -> usize {
    if let Some(room) = size.checked_sub(1) {
        let length = text.floor_char_boundary(room);
        // SAFETY: `length` is less than `size`.
        unsafe {
            out.copy_from(text.as_ptr().cast(), length);
            out.add(length).write(0);
        }
    }
    text.len()
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_error() -> *const c_char {
    ERROR.with_borrow(|error| error.as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_subnet_new() -> Box<Subnet> {
    start_log();
    Box::default()
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_subnet_free(_subnet: Option<Box<Subnet>>) {}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_settle(subnet: &Subnet) {
    subnet.settle();
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_advance(subnet: &Subnet, nanoseconds: u64) {
    subnet.advance(Duration::from_nanos(nanoseconds));
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_step(subnet: &Subnet) -> bool {
    subnet.step(subnet.now()).busy
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_set_strict(subnet: &Subnet, strict: bool) {
    subnet.set_strict(strict);
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_set_conformance(subnet: &Subnet, is_on: bool) {
    subnet.set_conformance(is_on);
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_findings(subnet: &Subnet) -> usize {
    subnet.conformance().findings.len()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ehca_sim_conformance(
    subnet: &Subnet,
    text: *mut c_char,
    size: usize,
) -> usize {
    // SAFETY: the caller gives room for `size` bytes.
    unsafe { copy_text(&subnet.conformance().to_string(), text, size) }
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_driver_unloaded(sim: &SimAdapter) {
    sim.adapter.driver_unloaded();
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ehca_sim_status(subnet: &Subnet, text: *mut c_char, size: usize) -> usize {
    // SAFETY: the caller gives room for `size` bytes.
    unsafe { copy_text(&subnet.status().to_string(), text, size) }
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_adapter_new(subnet: &Subnet) -> Option<Box<SimAdapter>> {
    let interrupts = Arc::<[AtomicU64; _]>::default();
    let counts = Arc::clone(&interrupts);
    let raise = move |vector: u16| {
        if let Some(count) = counts.get(usize::from(vector)) {
            count.fetch_add(1, Ordering::Relaxed);
        }
    };
    let adapter = remember(subnet.attach(Memory::new(), raise))?;
    Some(Box::new(SimAdapter {
        adapter,
        interrupts,
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_adapter_free(_sim: Option<Box<SimAdapter>>) {}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_reset(sim: &SimAdapter) {
    sim.adapter.reset();
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_set_link(sim: &SimAdapter, port: u8, up: bool) -> c_int {
    code(sim.adapter.subnet().set_link(sim.adapter.index(), port, up))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ehca_sim_map(
    sim: &SimAdapter,
    address: u64,
    memory: *mut c_void,
    size: usize,
) -> c_int {
    // By system calls, so that DMA to memory that is gone is the adapter's error and not a crash.
    let (pid, start) = (
        std::process::id().cast_signed(),
        memory.expose_provenance() as u64,
    );
    // SAFETY: the C caller gives the memory over to the adapter.
    let backing = unsafe { Backing::process(pid, start) };
    code(sim.adapter.map(address, size as u64, backing))
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_unmap(sim: &SimAdapter, address: u64, size: u64) -> c_int {
    code(sim.adapter.unmap(address, size))
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_hypercall(
    sim: &SimAdapter,
    opcode: u64,
    registers: &mut [u64; 9],
) -> i64 {
    let reply = sim.adapter.hypercall(Opcode(opcode), *registers);
    *registers = reply.outputs;
    reply.code.0
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_load(sim: &SimAdapter, bar: c_int, offset: u64) -> u64 {
    to_bar(bar).map_or(u64::MAX, |bar| sim.adapter.load(bar, offset))
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_store(sim: &SimAdapter, bar: c_int, offset: u64, value: u64) {
    if let Some(bar) = to_bar(bar) {
        sim.adapter.store(bar, offset, value);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ehca_sim_read(
    sim: &SimAdapter,
    bar: c_int,
    offset: u64,
    data: *mut u8,
    size: usize,
) {
    // SAFETY: the caller gives room for `size` bytes, which are initialised before they are borrowed.
    let data = unsafe {
        data.write_bytes(0xff, size);
        slice::from_raw_parts_mut(data, size)
    };
    if let Some(bar) = to_bar(bar) {
        sim.adapter.mmio_read(bar, offset, data);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ehca_sim_write(
    sim: &SimAdapter,
    bar: c_int,
    offset: u64,
    data: *const u8,
    size: usize,
) {
    // SAFETY: the caller gives `size` bytes.
    let data = unsafe { slice::from_raw_parts(data, size) };
    if let Some(bar) = to_bar(bar) {
        sim.adapter.mmio_write(bar, offset, data);
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_take_interrupts(sim: &SimAdapter, vector: u16) -> u64 {
    (sim.interrupts.get(usize::from(vector))).map_or(0, |count| count.swap(0, Ordering::Relaxed))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ehca_sim_mistakes(
    sim: &SimAdapter,
    text: *mut c_char,
    size: usize,
) -> usize {
    let mistakes = sim.adapter.mistakes();
    let lines: String = mistakes.iter().map(|it| it.to_string() + "\n").collect();
    // SAFETY: the caller gives room for `size` bytes.
    unsafe { copy_text(&lines, text, size) }
}
