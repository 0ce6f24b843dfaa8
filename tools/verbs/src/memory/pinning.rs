//! Refusing memory that the kernel could not pin.

use std::ffi::c_void;
use std::ops::Range;

use rustix::io::Errno;
use rustix::mm::{Advice, madvise};

use crate::error::{Error, Result};

/// A longer range is judged by the process's list of mappings, so that it does not become resident.
const MAX_TO_POPULATE: usize = 4 << 20;

fn not_mapped() -> Error {
    Error::new(libc::EFAULT, "part of the range is not mapped")
}

fn protected(is_written: bool) -> Error {
    let reason = match is_written {
        true => "part of the range is not writable, which the access flags need",
        false => "part of the range is not readable",
    };
    Error::new(libc::EFAULT, reason)
}

/// The whole pages that a range touches.
fn pages_of(start: usize, length: usize) -> Result<Range<usize>> {
    let page_size = rustix::param::page_size();
    let end = (start.checked_add(length)).and_then(|end| end.checked_next_multiple_of(page_size));
    Ok(start & !(page_size - 1)..end.ok_or(Error::invalid("the range wraps around"))?)
}

fn populate_pages(pages: Range<usize>, is_written: bool) -> Result<()> {
    let advice = match is_written {
        true => Advice::LinuxPopulateWrite,
        false => Advice::LinuxPopulateRead,
    };
    let start = std::ptr::with_exposed_provenance_mut(pages.start);
    // SAFETY: this checks the addresses, and changes no byte.
    match unsafe { madvise(start, pages.len(), advice) } {
        Ok(()) => Ok(()),
        Err(Errno::NOMEM) => Err(not_mapped()),
        Err(_) => Err(protected(is_written)),
    }
}

/// Makes a range resident, where Linux can, and checks it in any case.
pub(super) fn populate(start: usize, length: usize, is_written: bool) -> Result<()> {
    populate_pages(pages_of(start, length)?, is_written).or_else(|_| {
        check(
            std::ptr::with_exposed_provenance_mut(start),
            length,
            is_written,
        )
    })
}

/// Follows Linux's `ib_umem_get`, apart from the limit on locked memory.
pub(super) fn check(start: *mut c_void, length: usize, is_written: bool) -> Result<()> {
    let (page_size, pages) = (rustix::param::page_size(), pages_of(start.addr(), length)?);
    let populate = |pages| populate_pages(pages, is_written);
    // Linux has had that advice since 5.14.
    let can_populate = populate(pages.start..pages.start).is_ok();
    if !can_populate || pages.len() > MAX_TO_POPULATE {
        match std::fs::read("/proc/thread-self/maps") {
            Ok(maps) => check_mappings(&String::from_utf8_lossy(&maps), pages.clone(), is_written)?,
            Err(_) if can_populate => return populate(pages),
            Err(error) => return Err(error.into()),
        }
        // A mapping may run past the end of its file.
        let last_page = pages.end - page_size..pages.end;
        return if can_populate {
            populate(last_page)
        } else {
            Ok(())
        };
    }
    populate(pages)
}

/// `maps` is the text of `/proc/thread-self/maps`, whose lines ascend.
fn check_mappings(maps: &str, mut unchecked: Range<usize>, is_written: bool) -> Result<()> {
    let parse = |line: &str| {
        let (start, rest) = line.split_once('-')?;
        let (end, rights) = rest.split_once(' ')?;
        let [start, end] = [start, end].map(|text| usize::from_str_radix(text, 16).ok());
        let allows = match is_written {
            true => rights.get(1..2) == Some("w"),
            false => rights.starts_with('r'),
        };
        Some((start?..end?, allows))
    };
    for (mapping, allows) in maps.lines().filter_map(parse) {
        if mapping.contains(&unchecked.start) {
            if !allows {
                return Err(protected(is_written));
            }
            if mapping.end >= unchecked.end {
                return Ok(());
            }
            unchecked.start = mapping.end;
        }
    }
    Err(not_mapped())
}
