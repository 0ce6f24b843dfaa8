//! The functions that take a descriptor, which may be one of RDMA CM's channels.

use std::ffi::{c_char, c_int, c_void};

use super::interpose;
use super::paths::{__xstat, __xstat64, stat, stat64};
use crate::rdma_cm::{command, is_channel};

type Any = *mut c_void;

/// A channel is a socket, and librdmacm requires a character device.
const CHARACTER_DEVICE: *const c_char = c"/dev/null".as_ptr();

interpose! {
    fn [write] (descriptor: c_int, bytes: *const u8, length: usize) -> isize =
        |next| match is_channel(descriptor) && !bytes.is_null() {
            true => command(descriptor, std::slice::from_raw_parts(bytes, length)),
            false => next(descriptor, bytes, length),
        };
    fn [fstat] (descriptor: c_int, out: Any) -> c_int = |next| match is_channel(descriptor) {
        true => stat(CHARACTER_DEVICE, out),
        false => next(descriptor, out),
    };
    fn [fstat64] (descriptor: c_int, out: Any) -> c_int = |next| match is_channel(descriptor) {
        true => stat64(CHARACTER_DEVICE, out),
        false => next(descriptor, out),
    };
    fn [__fxstat] (version: c_int, descriptor: c_int, out: Any) -> c_int =
        |next| match is_channel(descriptor) {
            true => __xstat(version, CHARACTER_DEVICE, out),
            false => next(version, descriptor, out),
        };
    fn [__fxstat64] (version: c_int, descriptor: c_int, out: Any) -> c_int =
        |next| match is_channel(descriptor) {
            true => __xstat64(version, CHARACTER_DEVICE, out),
            false => next(version, descriptor, out),
        };
}
