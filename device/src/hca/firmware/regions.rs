//! The hypercalls of memory regions and windows.

use std::fmt::Display;
use std::sync::Arc;

use ehca_mmio::PAGE_SIZE;
use ehca_mmio::extension::{Features, MAX_FAST_PAGES};
use ehca_mmio::hypercall::{
    PageSize, ResourceType, ReturnCode, Rights, alloc_controls, region_controls, region_keys,
};

use super::call::{
    ADAPTER, Args, Outcome, REGISTER_ALL, bare, can_promise, ensure, exhausted, find, progress,
    read_page_list, success, unreachable,
};
use crate::hca::adapter::Hca;
use crate::hca::keys::{
    Grant, PageList, REMOTE_CHANGES, Region, RegionKind, Window, WindowKind, first_key,
};
use crate::hca::table::Handle;
use crate::mistake::SWAP_BYTES;

/// The most addresses in one page list.
pub(super) const LIST_LENGTH: u64 = PAGE_SIZE / 8;

/// A grant without its key, from a range and a register with the access word in its high half.
fn describe(
    resource: impl Display,
    address: u64,
    length: u64,
    controls: u64,
    pd: u64,
) -> Outcome<Grant> {
    let wraps = address.checked_add(length.saturating_sub(1)).is_none();
    ensure!(
        !wraps,
        H_MLENGTH_PARM,
        resource,
        "{length} bytes at {address:#x} wrap around",
        "shorten the region"
    );
    let rights = Rights::from_bits_truncate(region_controls::ACCESS_WORD.get(controls) as u32);
    let is_consistent = rights.contains(Rights::LOCAL_WRITE) || !rights.intersects(REMOTE_CHANGES);
    ensure!(
        is_consistent,
        H_MEM_ACCESS_PARM,
        resource,
        "remote write and atomic rights need local write",
        "add LOCAL_WRITE"
    );
    Ok(Grant {
        key: 0,
        pd: pd as u32,
        address,
        length,
        rights,
    })
}

fn page_size_in(controls: u64) -> PageSize {
    PageSize(region_controls::PAGE_SIZE.get(controls) as u8)
}

/// Where a range starts in its first page, and how many pages it touches.
fn paginate(grant: &Grant, page_size: u64) -> (u64, u64) {
    let start = grant.address % page_size;
    let pages = (u128::from(start) + u128::from(grant.length)).div_ceil(page_size.into());
    (start, if grant.length == 0 { 0 } else { pages as u64 })
}

fn has_fast_registration(hca: &Hca) -> bool {
    hca.setup.features.contains(Features::FAST_REGISTRATION)
}

fn allocate_fast_region(hca: &mut Hca, args: Args) -> Outcome {
    let most = args.r(7);
    ensure!(
        (1..=MAX_FAST_PAGES.into()).contains(&most),
        H_MLENGTH_PARM,
        ADAPTER,
        "a fast region has 1 to {MAX_FAST_PAGES} pages, not {most}",
        "pass the number of pages in r7"
    );
    let region = Region {
        grant: describe(ADAPTER, 0, 0, 0, args.r(9))?,
        kind: RegionKind::Fast { is_valid: false },
        page_size: PageSize::FAST,
        start: 0,
        pages: PageList::new(0, most),
        bound_windows: 0,
    };
    add_promised_region(hca, region)
}

/// A region that hypercalls may change or share.
fn find_ordinary(hca: &Hca, given: u64) -> Outcome<Handle> {
    let handle = find(hca, given, ResourceType::MR)?;
    ensure!(
        hca.keys.regions[handle.number].kind == RegionKind::Ordinary,
        H_RH_PARM,
        handle,
        "it is a fast region",
        "post FAST_REGISTER to give it memory"
    );
    Ok(handle)
}

pub(super) fn allocate_region(hca: &mut Hca, args: Args) -> Outcome {
    if page_size_in(args.r(8)) == PageSize::FAST && has_fast_registration(hca) {
        return allocate_fast_region(hca, args);
    }
    let grant = describe(ADAPTER, args.r(6), args.r(7), args.r(8), args.r(9))?;
    ensure!(
        grant.length > 0 || hca.setup.features.contains(Features::EMPTY_REGIONS),
        H_MLENGTH_PARM,
        ADAPTER,
        "a region cannot be empty",
        "pass its length in r7"
    );
    let page_size = page_size_in(args.r(8));
    let (start, needed) = match page_size.bytes() {
        Some(bytes) => paginate(&grant, bytes),
        None if page_size == PageSize::DIRECT
            && hca.setup.features.contains(Features::DIRECT_REGIONS) =>
        {
            let (start, length) = (args.r(10), grant.length);
            let wraps = start.checked_add(length.saturating_sub(1)).is_none();
            ensure!(
                !wraps,
                H_MLENGTH_PARM,
                ADAPTER,
                "{length} bytes at DMA address {start:#x} wrap around",
                "shorten the region"
            );
            (start, 0)
        }
        // IBM's driver parks a large fast-mapped region under a nonsense size. It never gets its page.
        None => (0, 1),
    };
    let region = Region {
        grant,
        kind: RegionKind::Ordinary,
        page_size,
        start,
        pages: PageList::new(needed, needed),
        bound_windows: 0,
    };
    add_promised_region(hca, region)
}

/// Adds a region whose pages count against the adapter's limit.
fn add_promised_region(hca: &mut Hca, region: Region) -> Outcome {
    let needed = region.pages.promised;
    if !can_promise(hca, needed) {
        return exhausted(hca, "pages");
    }
    let reply = add_region(hca, region)?;
    if reply.code == ReturnCode::H_SUCCESS {
        hca.promised_pages += needed;
    }
    Ok(reply)
}

fn add_region(hca: &mut Hca, mut region: Region) -> Outcome {
    let inserted = hca.keys.regions.insert(|handle| {
        region.grant.key = first_key(handle);
        region
    });
    match inserted {
        Some(handle) => success([
            (4, handle.into()),
            (6, first_key(handle).into()),
            (7, first_key(handle).into()),
        ]),
        None => exhausted(hca, "regions"),
    }
}

/// Checks the part of each page that the region covers. They follow those that it has.
fn check_pages(hca: &Hca, handle: Handle, region: &Region, pages: &[u64]) -> Outcome<()> {
    let (memory, size) = (&hca.memory, region.page_size.bytes().unwrap_or(PAGE_SIZE));
    let end = region.start + region.grant.length;
    for (index, &page) in (region.pages.addresses.len() as u64..).zip(pages) {
        let first = if index == 0 { region.start } else { 0 };
        let length = ((end - index * size).min(size) - first) as usize;
        let is_aligned = page.is_multiple_of(size);
        let is_usable =
            |page: u64| page.is_multiple_of(size) && memory.probe(page + first, length).is_ok();
        if !is_usable(page) {
            ensure!(
                !is_usable(page.swap_bytes()),
                H_PARAMETER,
                handle,
                "the page address {page:#x} looks little-endian",
                SWAP_BYTES
            );
            ensure!(
                is_aligned,
                H_PARAMETER,
                handle,
                "the page at {page:#x} is not aligned to {size} bytes",
                "give each page's start; the region's address gives the offset"
            );
            memory
                .probe(page + first, length)
                .map_err(|failure| unreachable(handle, failure))?;
        }
    }
    Ok(())
}

pub(super) fn add_region_pages(
    hca: &mut Hca,
    handle: Handle,
    size: PageSize,
    address: u64,
    count: u64,
) -> Outcome {
    let region = &hca.keys.regions[handle.number];
    let (missing, own_size) = (region.missing_pages(), region.page_size);
    let cure = "a region takes ceil((address mod page size + length) / page size) pages, at most 512 in a call";
    ensure!(
        missing > 0,
        H_TABLE_FULL,
        handle,
        "all its pages are registered already",
        cure
    );
    let fits = (1..=missing.min(LIST_LENGTH)).contains(&count);
    ensure!(
        fits,
        H_PARAMETER,
        handle,
        "{count} pages were given, and it lacks {missing}",
        cure
    );
    let bytes = own_size.bytes().filter(|_| size == own_size).unwrap_or(0);
    let cure = "use one page size code, from 0 to 3, in the access word and in r5; direct regions need their bit in features_on";
    ensure!(
        bytes > 0,
        H_PARAMETER,
        handle,
        "it has page size {own_size}, and the call {size}",
        cure
    );
    // With 16 MiB pages, IBM's driver passes a list even of one.
    let is_list = count > 1 || (size == PageSize::SIZE_16M && !address.is_multiple_of(bytes));
    let pages = if is_list {
        read_page_list(hca, address, count)?
    } else {
        vec![address]
    };
    check_pages(hca, handle, region, &pages)?;
    hca.keys.regions[handle.number].add_pages(&pages);
    progress(missing - count)
}

pub(super) fn share_region(hca: &mut Hca, args: Args) -> Outcome {
    let handle = find_ordinary(hca, args.r(5))?;
    let parent = &hca.keys.regions[handle.number];
    ensure!(
        parent.missing_pages() == 0,
        H_RH_PARM,
        handle,
        "it is half-registered",
        REGISTER_ALL
    );
    let grant = describe(handle, args.r(6), parent.grant.length, args.r(7), args.r(8))?;
    add_region(
        hca,
        Region {
            grant,
            bound_windows: 0,
            ..parent.clone()
        },
    )
}

pub(super) fn reregister_region(hca: &mut Hca, args: Args) -> Outcome {
    let handle = find_ordinary(hca, args.r(5))?;
    let mut grant = describe(
        handle,
        args.r(6),
        args.r(7),
        args.r(8),
        region_controls::PD.get(args.r(8)),
    )?;
    let (old, page_size) = (&hca.keys.regions[handle.number], page_size_in(args.r(8)));
    let bytes = page_size.bytes().unwrap_or(0);
    ensure!(
        bytes > 0,
        H_MEM_ACCESS_PARM,
        handle,
        "there is no page size {page_size}",
        "use a code from 0 to 3"
    );
    let keeps_pages = hca.setup.features.contains(Features::DIRECT_REGIONS)
        && args.r(9) == 0
        && (grant.address, grant.length) == (old.grant.address, old.grant.length);
    if keeps_pages && old.bound_windows == 0 {
        let key = old.grant.key;
        hca.keys.regions[handle.number].grant = Grant { key, ..grant };
        return success([(5, grant.address), (6, key.into()), (7, key.into())]);
    }
    let ((start, needed), promised) = (paginate(&grant, bytes), old.pages.promised);
    // This tells the driver to free the region and register it afresh.
    if needed > promised.min(LIST_LENGTH)
        || old.bound_windows > 0
        || Arc::strong_count(&old.pages) > 1
    {
        return Ok(bare(ReturnCode::H_MR_CONDITION));
    }
    grant.key = old.grant.key & !0xff | old.grant.key.wrapping_add(1) & 0xff;
    let pages = PageList::new(needed, promised);
    let mut region = Region {
        grant,
        kind: RegionKind::Ordinary,
        page_size,
        start,
        pages,
        bound_windows: 0,
    };
    if needed > 0 {
        let addresses = read_page_list(hca, args.r(9), needed)?;
        check_pages(hca, handle, &region, &addresses)?;
        region.add_pages(&addresses);
    }
    hca.keys.regions[handle.number] = region;
    success([
        (5, grant.address),
        (6, grant.key.into()),
        (7, grant.key.into()),
    ])
}

pub(super) fn query_region(hca: &mut Hca, args: Args) -> Outcome {
    let region = &hca.keys.regions[find(hca, args.r(5), ResourceType::MR)?.number];
    let Grant {
        key,
        pd,
        address,
        length,
        rights,
    } = region.grant;
    let controls = region_controls::ACCESS_WORD.put(rights.bits().into())
        | region_controls::PAGE_SIZE.put(region.page_size.0.into())
        | region_controls::PD.put(pd.into());
    let keys = region_keys::LKEY.put(key.into()) | region_keys::RKEY.put(key.into());
    let windows = match has_fast_registration(hca) {
        true => region.bound_windows,
        false => 0,
    };
    success([
        (4, length),
        (5, address),
        (6, length),
        (7, address),
        (8, controls),
        (9, keys),
        (10, windows.into()),
    ])
}

pub(super) fn allocate_window(hca: &mut Hca, args: Args) -> Outcome {
    let unbound = describe(ADAPTER, 0, 0, 0, args.r(6))?;
    let kind = match alloc_controls::TYPE_2_WINDOW.is_set(args.r(5)) && has_fast_registration(hca) {
        true => WindowKind::Type2 { qp: 0 },
        false => WindowKind::Type1,
    };
    let window = |handle| Window {
        kind,
        start: 0,
        grant: Grant {
            key: first_key(handle),
            ..unbound
        },
        region: None,
    };
    match hca.keys.windows.insert(window) {
        Some(handle) => success([(4, handle.into()), (7, first_key(handle).into())]),
        None => exhausted(hca, "windows"),
    }
}

pub(super) fn query_window(hca: &mut Hca, args: Args) -> Outcome {
    let grant = hca.keys.windows[find(hca, args.r(5), ResourceType::MW)?.number].grant;
    success([(7, grant.key.into()), (8, grant.pd.into())])
}
