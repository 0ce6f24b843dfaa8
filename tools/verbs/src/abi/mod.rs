//! The structures and numbers of `<infiniband/verbs.h>`, under that header's names.
//!
//! A union is declared as its widest member. `layout_test` checks all of it against the header.

#![allow(non_camel_case_types, non_snake_case, reason = "they are C's names")]
#![allow(dead_code, reason = "a structure needs all its members")]

macro_rules! structures {
    ($($(#[$meta:meta])* $name:ident $(<$life:lifetime>)? { $($member:ident: $type:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            $(#[$meta])*
            pub(crate) struct $name $(<$life>)? { $(pub(crate) $member: $type),* }
        )*

        #[cfg(test)]
        pub(super) fn facts() -> Vec<(String, usize)> {
            let mut facts = Vec::new();
            $(
                let name = stringify!($name);
                facts.push((format!("sizeof(struct {name})"), size_of::<$name>()));
                for (member, offset) in [$((stringify!($member), std::mem::offset_of!($name, $member))),*] {
                    // These stand for members that we leave zero.
                    if !member.starts_with("unused") {
                        facts.push((format!("offsetof(struct {name}, {})", member.trim_start_matches("r#")), offset));
                    }
                }
            )*
            facts
        }
    };
}

mod attributes;
#[cfg(test)]
mod layout_test;
pub(crate) mod newer;
mod numbers;
mod objects;

pub(crate) use attributes::*;
pub(crate) use numbers::*;
pub(crate) use objects::*;

use crate::error::{Error, Result};

/// A C array as a slice. If `count` is 0, the pointer may be anything.
///
/// # Safety
/// `first` must point to `count` elements that do not change during `'a`.
#[inline]
pub(crate) unsafe fn array<'a, T>(first: *const T, count: impl TryInto<usize>) -> Result<&'a [T]> {
    match count.try_into() {
        Ok(0) => Ok(&[]),
        // SAFETY: as the caller promises.
        Ok(count) if !first.is_null() => Ok(unsafe { std::slice::from_raw_parts(first, count) }),
        _ => Err(Error::invalid("a list is NULL, or its length is negative")),
    }
}

/// Copies `value` into the program's structure of `size` bytes, cut short or padded with zeros,
/// since the program's header may declare `T` with fewer or more members.
///
/// # Safety
/// `size` bytes at `to` must be writable.
pub(crate) unsafe fn fill<T>(to: *mut u8, size: usize, value: &T) {
    // SAFETY: neither call goes beyond `size`, or beyond `value`.
    unsafe {
        to.write_bytes(0, size);
        to.copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
}

/// Text as a `char` array, which must have room for a NUL after it.
pub(crate) const fn text<const N: usize>(text: &str) -> [u8; N] {
    assert!(text.len() < N);
    let mut bytes = [0; N];
    (bytes.split_at_mut(text.len()).0).copy_from_slice(text.as_bytes());
    bytes
}
