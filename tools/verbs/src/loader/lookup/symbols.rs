//! Finding a symbol without `dlsym`, which is the only way to find the real `dlsym`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::with_exposed_provenance;

use libc::Elf64_Sym;

const DT_NULL: i64 = 0;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_GNU_HASH: i64 = 0x6fff_fef5;

/// The public part of `struct link_map`, from `<link.h>`.
#[repr(C)]
pub(super) struct Object {
    bias: usize,
    _name: *const c_char,
    dynamic: *const Dynamic,
    next: Option<&'static Object>,
}

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

/// The start of `struct r_debug`.
#[repr(C)]
struct Rendezvous {
    _version: c_int,
    first: Option<&'static Object>,
}

unsafe extern "C" {
    static _r_debug: Rendezvous;
    static _DYNAMIC: Dynamic;
}

impl Object {
    /// This library. It and libc are loaded with the program, so the list up to them never changes.
    pub(super) fn own() -> Option<&'static Self> {
        // SAFETY: the loader fills it before any of our code runs.
        let first = unsafe { _r_debug.first };
        std::iter::successors(first, |object| object.next)
            .find(|object| object.dynamic == &raw const _DYNAMIC)
    }

    pub(super) fn followers(&self) -> impl Iterator<Item = &'static Self> {
        std::iter::successors(self.next, |object| object.next)
    }

    fn table<T>(&self, tag: i64) -> Option<*const T> {
        // SAFETY: the entries are read up to the one that ends them.
        let entries = (0..).map(|index| unsafe { &*self.dynamic.add(index) });
        let mut entries = entries.take_while(|entry| entry.tag != DT_NULL);
        let address = entries.find(|entry| entry.tag == tag)?.value;
        // The loader has added the bias unless the section is read-only.
        let missing_bias = if address < self.bias { self.bias } else { 0 };
        Some(with_exposed_provenance(address + missing_bias))
    }

    /// What the object defines under `name`, in any version.
    pub(super) fn symbol(&self, name: &CStr) -> Option<*const c_void> {
        let header = self.table::<u32>(DT_GNU_HASH)?;
        let symbols = self.table::<Elf64_Sym>(DT_SYMTAB)?;
        let strings = self.table::<u8>(DT_STRTAB)?;
        let hash = (name.to_bytes().iter()).fold(5381_u32, |hash, &byte| {
            hash.wrapping_mul(33).wrapping_add(byte.into())
        });
        // SAFETY: this follows the format of a GNU hash table, on which the loader has relied too.
        unsafe {
            let (bucket_count, first_hashed, filter_words) =
                (*header, *header.add(1), *header.add(2));
            let buckets = header.add(4 + 2 * filter_words as usize);
            let chains = buckets.add(bucket_count as usize);
            let mut index = *buckets.add(hash.checked_rem(bucket_count)? as usize);
            loop {
                let link = *chains.add(index.checked_sub(first_hashed)? as usize);
                let symbol = &*symbols.add(index as usize);
                let text = strings.add(symbol.st_name as usize);
                let mut bytes = name.to_bytes_with_nul().iter().enumerate();
                if bytes.all(|(offset, &byte)| *text.add(offset) == byte) {
                    return Some(with_exposed_provenance(
                        self.bias + symbol.st_value as usize,
                    ));
                }
                // The low bit ends a chain.
                if link & 1 != 0 {
                    return None;
                }
                index += 1;
            }
        }
    }
}
