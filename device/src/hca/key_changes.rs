//! The work requests that change keys: binds, fast registration and invalidation.
//!
//! One that is refused changes nothing that a key grants.

use std::sync::Arc;

use ehca_mmio::hypercall::{PageSize, Rights};
use ehca_mmio::work::{Bind, BindRights, FastRegister};
use ehca_qp::Sge;
use zerocopy::IntoBytes;

use super::keys::{
    Denial, Grant, Keys, Needs, REMOTE_CHANGES, Region, RegionKind, Window, WindowKind, is_remote,
};
use crate::memory::Memory;

/// The rule that a request breaks, and the cure.
#[derive(Clone, Copy)]
pub(super) struct Breach(pub(super) &'static str, pub(super) &'static str);

impl From<Denial> for Breach {
    fn from(denial: Denial) -> Self {
        Self(denial.rule(), denial.cure())
    }
}

fn require(holds: bool, rule: &'static str, cure: &'static str) -> Result<(), Breach> {
    holds.then_some(()).ok_or(Breach(rule, cure))
}

/// The queue pair that a request comes through, and its protection domain.
#[derive(Clone, Copy)]
pub(super) struct Owner {
    pub(super) qp: u32,
    pub(super) pd: u32,
}

impl Keys {
    pub(super) fn bind_type_1(&mut self, owner: Owner, request: &Bind) -> Result<(), Breach> {
        let (old_key, key) = (request.old_rkey.get(), request.rkey.get());
        let is_named = |window: &Window| {
            (window.grant.key, window.grant.pd, window.kind)
                == (old_key, owner.pd, WindowKind::Type1)
        };
        require(
            self.windows.get(old_key >> 8).is_some_and(is_named),
            "old_rkey names no window of this protection domain",
            "use the key of a type 1 window's latest bind",
        )?;
        require(
            key >> 8 == old_key >> 8,
            "rkey may differ from old_rkey only in its low byte",
            "add 1 to the low byte",
        )?;
        self.bind(owner, key, request)
    }

    pub(super) fn bind_type_2(&mut self, owner: Owner, request: &Bind) -> Result<(), Breach> {
        let number = request.old_rkey.get() >> 8;
        let is_named = |it: &&Window| it.grant.pd == owner.pd && it.kind != WindowKind::Type1;
        let window = self.windows.get(number).filter(is_named).ok_or(Breach(
            "old_rkey names no type 2 window of this protection domain",
            "allocate it with type_2_window and the queue pair's domain",
        ))?;
        require(
            window.region.is_none(),
            "the type 2 window is bound already",
            "invalidate it first",
        )?;
        require(
            request.length > 0,
            "a type 2 window cannot be empty",
            "unbind it with LOCAL_INVALIDATE",
        )?;
        self.bind(owner, number << 8 | request.rkey.get() & 0xff, request)?;
        let window = &mut self.windows[number];
        window.kind = WindowKind::Type2 { qp: owner.qp };
        if request.lr_ctl & BindRights::ZERO_BASED.bits() != 0 {
            window.grant.address = 0;
        }
        Ok(())
    }

    /// Gives the window that `key` names that key, and the range and rights of `request`.
    fn bind(&mut self, Owner { qp, pd }: Owner, key: u32, request: &Bind) -> Result<(), Breach> {
        // The bits stand in the same order as in an access word.
        let asked = BindRights::from_bits_truncate(request.lr_ctl) - BindRights::ZERO_BASED;
        let granted = Rights::from_bits_truncate(u32::from(asked.bits()) << 16);
        let range = Sge {
            address: request.virtual_address.get(),
            key: request.lkey.get(),
            length: request.length.get(),
        };
        let region = (range.length > 0).then_some(range.key >> 8);
        if region.is_some() {
            let mut rights = Rights::BIND;
            rights.set(Rights::LOCAL_WRITE, granted.intersects(REMOTE_CHANGES));
            self.authorize(Needs { qp, pd, rights }, range)?;
        }
        self.set_window_region(key >> 8, region);
        let window = &mut self.windows[key >> 8];
        window.start = range.address;
        window.grant = Grant {
            key,
            pd,
            address: range.address,
            length: range.length.into(),
            rights: granted,
        };
        Ok(())
    }

    pub(super) fn fast_register(
        &mut self,
        owner: Owner,
        request: &FastRegister,
        memory: &Memory,
    ) -> Result<(), Breach> {
        let (key, word) = (request.key.get(), request.access_word.get());
        let is_named =
            |it: &&mut Region| it.grant.pd == owner.pd && it.kind != RegionKind::Ordinary;
        let region = self
            .regions
            .get_mut(key >> 8)
            .filter(is_named)
            .ok_or(Breach(
                "the key names no fast region of this protection domain",
                "allocate it with the page size FAST and the queue pair's domain",
            ))?;
        require(
            region.kind == RegionKind::Fast { is_valid: false },
            "the fast region is valid already",
            "invalidate it first",
        )?;
        let grant = Grant {
            key,
            pd: owner.pd,
            address: request.virtual_address.get(),
            length: request.length.get(),
            rights: Rights::from_bits_truncate(word),
        };
        require(
            !grant.rights.contains(Rights::BIND),
            "windows cannot be bound to a fast region",
            "leave BIND out",
        )?;
        require(
            grant.rights.contains(Rights::LOCAL_WRITE) || !grant.rights.intersects(REMOTE_CHANGES),
            "remote write and atomic rights need local write",
            "add LOCAL_WRITE",
        )?;
        require_no_wrap(grant.address, grant.length)?;
        let page_size = PageSize((word >> 24) as u8);
        region.start = load_pages(region, page_size, request, memory)?;
        (region.grant, region.page_size) = (grant, page_size);
        region.kind = RegionKind::Fast { is_valid: true };
        Ok(())
    }

    /// Invalidates a key for the adapter's own driver, or for a peer.
    pub(super) fn invalidate(
        &mut self,
        owner: Owner,
        key: u32,
        is_for_peer: bool,
    ) -> Result<(), Breach> {
        let number = key >> 8;
        let (grant, is_valid, qp) = match (self.regions.get(number), self.windows.get(number)) {
            (
                Some(&Region {
                    grant,
                    kind: RegionKind::Fast { is_valid },
                    ..
                }),
                _,
            ) => (grant, is_valid, owner.qp),
            (
                _,
                Some(&Window {
                    grant,
                    kind: WindowKind::Type2 { qp },
                    region,
                    ..
                }),
            ) => (grant, region.is_some(), qp),
            _ => {
                return Err(Breach(
                    "the key to invalidate names no fast region or type 2 window",
                    "free any other region, and bind a type 1 window with length 0",
                ));
            }
        };
        let denial = if grant.key != key {
            Denial::UnknownKey
        } else if grant.pd != owner.pd {
            Denial::OtherDomain
        } else if is_valid && qp != owner.qp {
            Denial::OtherQueuePair
        } else if is_for_peer && !is_valid {
            Denial::Invalidated
        } else if is_for_peer && !is_remote(grant.rights) {
            Denial::NoRight
        } else {
            match self.regions.get_mut(number) {
                Some(region) => {
                    region.kind = RegionKind::Fast { is_valid: false };
                    (region.grant.length, region.grant.rights) = (0, Rights::empty());
                }
                None => self.set_window_region(number, None),
            }
            return Ok(());
        };
        Err(denial.into())
    }

    /// Invalidates the type 2 windows of a queue pair whose number may be used again.
    pub(super) fn forget_queue_pair(&mut self, qp: u32) {
        let is_its = |it: &Window| it.region.is_some() && it.kind == WindowKind::Type2 { qp };
        let windows = self.windows.iter().filter(|(_, window)| is_its(window));
        for number in windows.map(|(number, _)| number).collect::<Vec<_>>() {
            self.set_window_region(number, None);
        }
    }
}

fn require_no_wrap(start: u64, length: u64) -> Result<(), Breach> {
    let fits = start.checked_add(length.saturating_sub(1)).is_some();
    require(fits, "the region wraps around", "shorten it")
}

/// Copies the page list of an invalid fast region, and gives the region's `start`.
fn load_pages(
    region: &mut Region,
    page_size: PageSize,
    request: &FastRegister,
    memory: &Memory,
) -> Result<u64, Breach> {
    let (address, length) = (request.page_list.get(), request.length.get());
    let list = Arc::make_mut(&mut region.pages);
    list.addresses.clear();
    (list.needed, list.is_one_run) = (0, true);
    if page_size == PageSize::DIRECT {
        return require_no_wrap(address, length).map(|()| address);
    }
    let size = page_size.bytes().ok_or(Breach(
        "there is no such page size",
        "put a code from 0 to 3, or DIRECT, in the top byte of access_word",
    ))?;
    let start = u64::from(request.first_offset.get());
    require(
        start < size,
        "first_offset is beyond the first page",
        "list the pages from the one that holds the first byte",
    )?;
    let count = match length {
        0 => 0,
        _ => start.saturating_add(length).div_ceil(size),
    };
    require(
        count <= list.promised,
        "the range has more pages than the fast region was allocated for",
        "allocate it with more, up to 512",
    )?;
    list.addresses.resize(count as usize, 0);
    list.needed = count;
    if count > 0 {
        (memory.read(address, list.addresses.as_mut_bytes()))
            .map_err(|failure| Breach("the page list is out of reach", failure.why.cure()))?;
    }
    (list.addresses.iter_mut()).for_each(|page| *page = u64::from_be(*page));
    list.is_one_run = (list.addresses.windows(2)).all(|it| it[0].checked_add(size) == Some(it[1]));
    require(
        list.addresses.iter().all(|page| page.is_multiple_of(size)),
        "a page is not aligned to its size",
        "list each page's start, in big-endian order",
    )?;
    Ok(start)
}
