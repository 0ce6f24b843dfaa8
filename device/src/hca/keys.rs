//! The key table. Memory regions and windows lead from a key and a virtual address to DMA addresses.

use std::cell::Cell;
use std::sync::Arc;

use ehca_mmio::decode::Number;
use ehca_mmio::hypercall::{PageSize, ResourceType, Rights};
use ehca_qp::{Sge, Span};

use super::table::{Handle, Table};

/// The rights by which a peer changes memory. They need local write beside them.
pub(super) const REMOTE_CHANGES: Rights = Rights::REMOTE_WRITE.union(Rights::REMOTE_ATOMIC);
const REMOTE: Rights = REMOTE_CHANGES.union(Rights::REMOTE_READ);

/// What a key grants.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    /// The number of the region or window, and then 8 bits that change when the number is used again.
    pub(super) key: u32,
    pub(super) pd: u32,
    pub(super) address: u64,
    pub(super) length: u64,
    pub(super) rights: Rights,
}

pub(super) fn first_key(handle: Handle) -> u32 {
    handle.number << 8 | handle.generation & 0xff
}

#[derive(Clone)]
pub(super) struct PageList {
    pub(super) addresses: Vec<u64>,
    pub(super) needed: u64,
    /// Its share of the adapter's limit, which a re-registration can fill again.
    pub(super) promised: u64,
    /// Each page so far starts where the one before it ends.
    pub(super) is_one_run: bool,
}

impl PageList {
    pub(super) fn new(needed: u64, promised: u64) -> Arc<Self> {
        Arc::new(Self {
            addresses: Vec::new(),
            needed,
            promised,
            is_one_run: true,
        })
    }
}

/// Who gives a region its memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RegionKind {
    /// Hypercalls do.
    Ordinary,
    /// Work requests do. An invalid region has no length and no rights, and its latest key.
    Fast { is_valid: bool },
}

#[derive(Clone)]
pub(super) struct Region {
    pub(super) grant: Grant,
    pub(super) kind: RegionKind,
    pub(super) page_size: PageSize,
    /// Where the first byte is in the first page; in a direct region, its DMA address.
    pub(super) start: u64,
    /// Shared regions have their parent's.
    pub(super) pages: Arc<PageList>,
    pub(super) bound_windows: u32,
}

impl Region {
    #[inline]
    pub(super) fn missing_pages(&self) -> u64 {
        self.pages.needed - self.pages.addresses.len() as u64
    }

    pub(super) fn add_pages(&mut self, addresses: &[u64]) {
        let size = self.page_size.bytes().unwrap_or(0);
        let list = Arc::make_mut(&mut self.pages);
        for &address in addresses {
            let last = list.addresses.last();
            list.is_one_run &= last.is_none_or(|last| last.checked_add(size) == Some(address));
            list.addresses.push(address);
        }
    }

    /// Where a virtual address that has been checked is, counted from the start of the first page.
    #[inline]
    fn offset(&self, address: u64) -> u64 {
        self.start + (address - self.grant.address)
    }

    /// The DMA address of a range that has been checked and is not empty, if it is plainly one run.
    #[inline]
    fn run(&self, address: u64, length: u32) -> Option<u64> {
        let offset = self.offset(address);
        if self.pages.is_one_run {
            // A direct region has no pages.
            return Some(self.pages.addresses.first().unwrap_or(&0) + offset);
        }
        let page_size = self.page_size.bytes()?;
        let (page, within) = (
            offset >> page_size.trailing_zeros(),
            offset & (page_size - 1),
        );
        (within + u64::from(length) <= page_size)
            .then(|| self.pages.addresses[page as usize] + within)
    }

    /// Visits the runs of a range that has been checked, and is not empty.
    fn for_each_run(&self, address: u64, length: u32, mut visit: impl FnMut(Span)) {
        if let Some(address) = self.run(address, length) {
            return visit(Span { address, length });
        }
        let Some(page_size) = self.page_size.bytes() else {
            return;
        };
        let (mut offset, mut left) = (self.offset(address), length);
        while left > 0 {
            let (page, within) = (
                offset >> page_size.trailing_zeros(),
                offset & (page_size - 1),
            );
            let length = left.min((page_size - within) as u32);
            let address = self.pages.addresses[page as usize] + within;
            visit(Span { address, length });
            (offset, left) = (offset + u64::from(length), left - length);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WindowKind {
    Type1,
    /// While it is bound, it serves only the queue pair `qp`.
    Type2 {
        qp: u32,
    },
}

pub(super) struct Window {
    pub(super) grant: Grant,
    pub(super) kind: WindowKind,
    /// What the region calls its first byte.
    pub(super) start: u64,
    pub(super) region: Option<u32>,
}

/// Why a key does not give an access.
#[derive(Clone, Copy, Debug)]
pub(super) enum Denial {
    UnknownKey,
    OtherDomain,
    NoRight,
    OutOfBounds,
    HalfRegistered,
    Invalidated,
    OtherQueuePair,
}

impl Denial {
    pub(super) fn rule(self) -> &'static str {
        match self {
            Self::UnknownKey => "the key is unknown or stale",
            Self::OtherDomain => "the key belongs to another protection domain",
            Self::NoRight => "the key does not grant the right that the access needs",
            Self::OutOfBounds => "the range is not within the key's region",
            Self::HalfRegistered => "the key's region is half-registered",
            Self::Invalidated => "the key has been invalidated, or was never made valid",
            Self::OtherQueuePair => "the key's window was bound by another queue pair",
        }
    }

    pub(super) fn cure(self) -> &'static str {
        match self {
            Self::UnknownKey => {
                "use the region's latest L_Key, in big-endian order, and free the region only when its work has completed"
            }
            Self::OtherDomain => "allocate the region with the queue pair's protection domain",
            Self::NoRight => {
                "give the region LOCAL_WRITE to receive into it, and BIND to bind windows to it"
            }
            Self::OutOfBounds => "use the region's virtual addresses, not DMA addresses",
            Self::HalfRegistered => "call H_REGISTER_RPAGES until it returns H_SUCCESS",
            Self::Invalidated => {
                "register the key first, and give FENCE to an invalidation that follows requests which use it"
            }
            Self::OtherQueuePair => "use a type 2 window only on the queue pair that bound it",
        }
    }
}

impl Grant {
    #[inline]
    fn check(&self, pd: u32, range: Sge, rights: Rights) -> Result<(), Denial> {
        let room = (range.address.checked_sub(self.address))
            .and_then(|offset| self.length.checked_sub(offset));
        if self.key != range.key {
            Err(Denial::UnknownKey)
        } else if self.pd != pd {
            Err(Denial::OtherDomain)
        } else if !self.rights.contains(rights) {
            Err(Denial::NoRight)
        } else if room.is_none_or(|room| room < range.length.into()) {
            Err(Denial::OutOfBounds)
        } else {
            Ok(())
        }
    }
}

#[inline]
pub(super) fn is_remote(rights: Rights) -> bool {
    rights.intersects(REMOTE)
}

/// The queue pair that uses a key, the protection domain that the key must belong to, and the rights
/// that it must grant.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub(super) qp: u32,
    pub(super) pd: u32,
    pub(super) rights: Rights,
}

/// All that one key grants, where that is one run of DMA addresses.
#[derive(Clone, Copy, Default)]
pub(super) struct Run {
    key: u32,
    address: u64,
    length: u64,
    dma_address: u64,
}

impl Run {
    /// The DMA address of a range that is not empty, if the run has it.
    #[inline(always)]
    pub(super) fn locate(&self, range: &Sge) -> Option<u64> {
        let offset = range.address.wrapping_sub(self.address);
        let is_within = offset < self.length && u64::from(range.length) <= self.length - offset;
        (range.key == self.key && is_within).then(|| self.dma_address + offset)
    }
}

/// Windows are numbered after regions, so a key names only one of either.
pub(super) struct Keys {
    pub(super) regions: Table<Region>,
    pub(super) windows: Table<Window>,
}

impl Keys {
    pub(super) fn new(regions: u32, windows: u32) -> Self {
        Self {
            regions: Table::new(ResourceType::MR, 1..=regions),
            windows: Table::new(ResourceType::MW, regions + 1..=regions + windows),
        }
    }

    /// The region behind a range and the range's address there, if its key grants what is needed.
    #[inline]
    pub(super) fn authorize(&self, needs: Needs, range: Sge) -> Result<(&Region, u64), Denial> {
        let (region, address) = match self.regions.get(range.key >> 8) {
            Some(region) => match region.grant.check(needs.pd, range, needs.rights) {
                Ok(()) => (region, range.address),
                Err(_) if region.kind == (RegionKind::Fast { is_valid: false }) => {
                    return Err(Denial::Invalidated);
                }
                Err(denial) => return Err(denial),
            },
            None => self.authorize_window(needs, range)?,
        };
        match region.missing_pages() {
            0 => Ok((region, address)),
            _ => Err(Denial::HalfRegistered),
        }
    }

    #[inline]
    fn authorize_window(&self, needs: Needs, range: Sge) -> Result<(&Region, u64), Denial> {
        let window = (self.windows.get(range.key >> 8)).filter(|_| is_remote(needs.rights));
        let window = window.ok_or(Denial::UnknownKey)?;
        window.grant.check(needs.pd, range, needs.rights)?;
        let region = match window.kind {
            WindowKind::Type1 => window.region.ok_or(Denial::UnknownKey)?,
            WindowKind::Type2 { qp } if qp != needs.qp => return Err(Denial::OtherQueuePair),
            WindowKind::Type2 { .. } => window.region.ok_or(Denial::Invalidated)?,
        };
        let address = (window.start).wrapping_add(range.address - window.grant.address);
        Ok((&self.regions[region], address))
    }

    /// The DMA address of `length` bytes, at least one, from `offset` of `range`, if they are granted and
    /// plainly one run. If all that the key grants is one run, that is left in `whole`.
    #[inline(never)]
    pub(super) fn translate_run(
        &self,
        needs: Needs,
        range: Sge,
        (offset, length): (u32, u32),
        whole: &Cell<Run>,
    ) -> Option<u64> {
        let (region, start) = self.authorize(needs, range).ok()?;
        let Grant { key, address, .. } = region.grant;
        if region.pages.is_one_run && key == range.key {
            whole.set(Run {
                key,
                address,
                length: region.grant.length,
                dma_address: region.run(address, 1)?,
            });
        }
        region.run(start + u64::from(offset), length)
    }

    /// Adds to `spans` the DMA addresses of `length` bytes from `offset` of a scatter list.
    #[inline(never)]
    pub(super) fn translate(
        &self,
        needs: Needs,
        list: &[Sge],
        mut offset: u32,
        mut length: u32,
        spans: &mut Vec<Span>,
    ) -> Result<(), (Denial, Sge)> {
        let earlier = spans.len();
        for &sge in list {
            if length == 0 {
                break;
            }
            if offset >= sge.length {
                offset -= sge.length;
                continue;
            }
            let (region, address) = self.authorize(needs, sge).map_err(|denial| (denial, sge))?;
            let count = length.min(sge.length - offset);
            region.for_each_run(address + u64::from(offset), count, |run| {
                let continues = |last: &&mut Span| {
                    last.address.checked_add(last.length.into()) == Some(run.address)
                };
                match spans[earlier..].last_mut().filter(continues) {
                    Some(last) => last.length += run.length,
                    None => spans.push(run),
                }
            });
            (offset, length) = (0, length - count);
        }
        match length {
            0 => Ok(()),
            _ => Err((Denial::OutOfBounds, Sge::default())),
        }
    }

    /// A peer's access that was denied, beside what its key grants.
    pub(super) fn describe_denial(&self, denial: Denial, range: Sge, needed: Rights) -> String {
        let rights = |rights: Rights| Number(rights.bits().into(), Rights::CONSTANTS.values);
        let (key, length, address) = (range.key, range.length, range.address);
        let grant = (self.regions.get(key >> 8).map(|region| region.grant))
            .or(self.windows.get(key >> 8).map(|window| window.grant));
        let granted = match (denial, grant.filter(|grant| grant.key == key)) {
            (Denial::NoRight, Some(grant)) if grant.rights.is_empty() => {
                ", which has no rights".into()
            }
            (Denial::NoRight, Some(grant)) => format!(", which has {}", rights(grant.rights)),
            (Denial::OtherDomain, Some(grant)) => format!(", which is in PD {}", grant.pd),
            (Denial::OutOfBounds, Some(grant)) => {
                format!(", which has {} bytes at {:#x}", grant.length, grant.address)
            }
            _ => String::new(),
        };
        let (rule, needed) = (denial.rule(), rights(needed));
        format!("{rule} ({needed} of {length} bytes at {address:#x} with R_Key {key:#x}{granted})")
    }

    pub(super) fn set_window_region(&mut self, window: u32, region: Option<u32>) {
        if let Some(old) = std::mem::replace(&mut self.windows[window].region, region) {
            self.regions[old].bound_windows -= 1;
        }
        if let Some(new) = region {
            self.regions[new].bound_windows += 1;
        }
    }
}
