//! The functions that take a descriptor, which may be an open node.

use std::ffi::{c_char, c_int, c_ulong, c_void};

use super::interpose;
use super::paths::{__xstat, __xstat64, stat, stat64};
use crate::rdma_cm::{command, is_channel};
use crate::umad;

type Any = *mut c_void;

/// An open node is a socket, and librdmacm requires a character device.
const CHARACTER_DEVICE: *const c_char = c"/dev/null".as_ptr();

#[inline]
fn is_node(descriptor: c_int) -> bool {
    is_channel(descriptor) || umad::is_node(descriptor)
}

interpose! {
    fn [write] (descriptor: c_int, bytes: *const u8, length: usize) -> isize =
        |next| match is_channel(descriptor) && !bytes.is_null() {
            true => command(descriptor, std::slice::from_raw_parts(bytes, length)),
            false if umad::is_node(descriptor) && !bytes.is_null() => {
                umad::write(descriptor, std::slice::from_raw_parts(bytes, length))
            }
            false => next(descriptor, bytes, length),
        };
    fn [read] (descriptor: c_int, into: Any, length: usize) -> isize =
        |next| match umad::is_node(descriptor) && !into.is_null() {
            true => umad::read(descriptor, std::slice::from_raw_parts_mut(into.cast(), length)),
            false => next(descriptor, into, length),
        };
    fn [__read_chk] (descriptor: c_int, into: Any, length: usize, room: usize) -> isize =
        |next| match umad::is_node(descriptor) && length <= room {
            true => read(descriptor, into, length),
            false => next(descriptor, into, length, room),
        };
    fn [ioctl] (descriptor: c_int, request: c_ulong; argument: Any) -> c_int =
        |next| match umad::control(descriptor, request, argument) {
            Some(result) => result,
            None => next(descriptor, request, argument),
        };
    fn [fstat] (descriptor: c_int, out: Any) -> c_int = |next| match is_node(descriptor) {
        true => stat(CHARACTER_DEVICE, out),
        false => next(descriptor, out),
    };
    fn [fstat64] (descriptor: c_int, out: Any) -> c_int = |next| match is_node(descriptor) {
        true => stat64(CHARACTER_DEVICE, out),
        false => next(descriptor, out),
    };
    fn [__fxstat] (version: c_int, descriptor: c_int, out: Any) -> c_int =
        |next| match is_node(descriptor) {
            true => __xstat(version, CHARACTER_DEVICE, out),
            false => next(version, descriptor, out),
        };
    fn [__fxstat64] (version: c_int, descriptor: c_int, out: Any) -> c_int =
        |next| match is_node(descriptor) {
            true => __xstat64(version, CHARACTER_DEVICE, out),
            false => next(version, descriptor, out),
        };
}
