//! Memory regions, their lists of pages, and windows.

use std::collections::BTreeMap;
use std::sync::Arc;

use ehca_mmio::extension::MAX_FAST_PAGES;
use ehca_mmio::hypercall::{PageSize, Rights};

use super::parts::{Restored, restore_addresses, save_addresses};
use crate::hca::keys::{Grant, Keys, PageList, Region, RegionKind, Window, WindowKind};
use crate::saved::{adapter as format, check};

impl Grant {
    fn save(self) -> format::Grant {
        let Self {
            key,
            pd,
            address,
            length,
            rights,
        } = self;
        format::Grant {
            key,
            pd,
            address,
            length,
            rights: rights.bits(),
        }
    }

    fn restore(saved: &format::Grant, number: u32) -> Restored<Self> {
        check(
            saved.key >> 8 == number,
            "a key does not have its owner's number",
        )?;
        Ok(Self {
            key: saved.key,
            pd: saved.pd,
            address: saved.address,
            length: saved.length,
            rights: Rights::from_bits_truncate(saved.rights),
        })
    }
}

impl PageList {
    fn save(&self) -> format::PageList {
        let Self {
            ref addresses,
            needed,
            promised,
            is_one_run: _,
        } = *self;
        format::PageList {
            addresses: save_addresses(addresses),
            needed,
            promised,
        }
    }
}

impl Region {
    /// `first_user` is an earlier region with the same list of pages.
    fn restore(
        saved: &format::Region,
        number: u32,
        list: &format::PageList,
        first_user: Option<&Self>,
    ) -> Restored<Self> {
        let mut region = Self {
            grant: Grant::restore(&saved.grant, number)?,
            kind: match saved.kind {
                format::RegionKind::Ordinary => RegionKind::Ordinary,
                format::RegionKind::Fast { is_valid } => RegionKind::Fast { is_valid },
            },
            page_size: PageSize(saved.page_size),
            start: saved.start,
            pages: PageList::new(list.needed, list.promised),
            bound_windows: 0,
        };
        let (size, length) = (region.page_size.bytes(), region.grant.length);
        let wraps = |start: u64| start.checked_add(length.saturating_sub(1)).is_none();
        let fits = match size {
            _ if region.kind == (RegionKind::Fast { is_valid: false }) => {
                length == 0 && list.needed == 0
            }
            Some(size) if length == 0 => saved.start < size && list.needed == 0,
            Some(size) => {
                let end = saved.start.checked_add(length);
                saved.start < size && end.map(|end| end.div_ceil(size)) == Some(list.needed)
            }
            None if list.needed == 0 => region.page_size == PageSize::DIRECT && !wraps(saved.start),
            None => (saved.start, list.needed) == (0, 1),
        };
        check(
            fits && !wraps(region.grant.address) && list.needed <= list.promised,
            "a region's pages do not cover it",
        )?;
        if let Some(first) = first_user {
            check(
                [first.kind, region.kind] == [RegionKind::Ordinary; 2]
                    && first.page_size == region.page_size
                    && first.missing_pages() == 0,
                "regions share pages that they cannot",
            )?;
            region.pages = Arc::clone(&first.pages);
        } else {
            let (most, alignment) = size.map_or((0, 1), |size| (list.needed, size));
            let addresses: Vec<_> = restore_addresses(&list.addresses, most, alignment)?.collect();
            region.add_pages(&addresses);
        }
        let is_sound_if_fast = list.promised <= MAX_FAST_PAGES.into()
            && region.missing_pages() == 0
            && !region.grant.rights.contains(Rights::BIND);
        check(
            region.kind == RegionKind::Ordinary || is_sound_if_fast,
            "a fast region has pages or rights that it cannot have",
        )?;
        Ok(region)
    }
}

impl Window {
    fn save(&self) -> format::Window {
        let Self {
            grant,
            kind,
            start,
            region,
        } = *self;
        format::Window {
            grant: grant.save(),
            kind: match kind {
                WindowKind::Type1 => format::WindowKind::Type1,
                WindowKind::Type2 { qp } => format::WindowKind::Type2 { qp },
            },
            start,
            region,
        }
    }
}

impl Keys {
    /// Saves the regions, and adds their lists of pages to `lists`.
    pub(super) fn save_regions<const N: usize>(
        &self,
        lists: &mut Vec<format::PageList>,
    ) -> format::Table<format::Region, N> {
        let Self {
            regions,
            windows: _,
        } = self;
        let mut places = BTreeMap::new();
        regions.save(|region| {
            let Region {
                grant,
                kind,
                page_size,
                start,
                ref pages,
                bound_windows: _,
            } = *region;
            let place = places.entry(Arc::as_ptr(pages)).or_insert_with(|| {
                let mut list = pages.save();
                // What an invalid region lists is left over, or is from a request that was refused.
                if kind == (RegionKind::Fast { is_valid: false }) {
                    (list.addresses, list.needed) = Default::default();
                }
                lists.push(list);
                lists.len() as u32 - 1
            });
            format::Region {
                grant: grant.save(),
                kind: match kind {
                    RegionKind::Ordinary => format::RegionKind::Ordinary,
                    RegionKind::Fast { is_valid } => format::RegionKind::Fast { is_valid },
                },
                page_size: page_size.0,
                start,
                pages: *place,
            }
        })
    }

    pub(super) fn save_windows<const N: usize>(&self) -> format::Table<format::Window, N> {
        self.windows.save(Window::save)
    }

    pub(super) fn restore(&mut self, saved: &format::Hca) -> Restored<()> {
        const UNLISTED: &str = "the lists of pages are not those of the regions";
        // Lists stand in the order of their first regions.
        let mut first_users: Vec<Region> = Vec::new();
        self.regions.restore(&saved.regions, |number, region| {
            let place = region.pages as usize;
            let list = saved
                .page_lists
                .get(place)
                .filter(|_| place <= first_users.len());
            let first_user = first_users.get(place);
            let region = Region::restore(region, number, list.ok_or(UNLISTED)?, first_user)?;
            if first_user.is_none() {
                first_users.push(region.clone());
            }
            Ok(region)
        })?;
        check(first_users.len() == saved.page_lists.len(), UNLISTED)?;
        self.windows.restore(&saved.windows, |number, window| {
            let grant = Grant::restore(&window.grant, number)?;
            if let Some(region) = window.region {
                let holds_it = |region: &&mut Region| {
                    let offset = window.start.checked_sub(region.grant.address);
                    let end = offset.and_then(|offset| offset.checked_add(grant.length));
                    region.kind == RegionKind::Ordinary
                        && end.is_some_and(|end| end <= region.grant.length)
                };
                let region = self.regions.get_mut(region).filter(holds_it);
                region
                    .ok_or("a window is not within its region")?
                    .bound_windows += 1;
            }
            Ok(Window {
                grant,
                kind: match window.kind {
                    format::WindowKind::Type1 => WindowKind::Type1,
                    format::WindowKind::Type2 { qp } => WindowKind::Type2 { qp },
                },
                start: window.start,
                region: window.region,
            })
        })
    }
}
