//! DMA maps: how many a client may have, and what happens when they collide.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use libc::{EEXIST, EINVAL, ENOSPC};

use crate::raw::*;
use crate::serve;

/// Maps each page of the file by itself, with a gap after it, as QEMU does behind an IOMMU.
fn map_pages(raw: &Raw, file: &File, pages: u64) {
    for page in 0..pages {
        let request = message(0, MAP, NO_REPLY, &map(page << 13, 4096, page << 12));
        raw.send(&request, &[file.as_fd()]);
        if page % 64 == 63 {
            raw.assert_alive();
        }
    }
    raw.assert_alive();
}

#[test]
fn a_map_over_another_gets_eexist_and_only_whole_maps_are_unmapped() {
    let served = serve();
    let (raw, file) = (Raw::open(&served.socket), memfd(1 << 20));
    let add = |address, size| raw.call(MAP, &map(address, size, 0), &[file.as_fd()]);
    add(0x4000, 0x2000).unwrap();
    for (address, size) in [
        (0x4000, 0x2000),
        (0x3000, 0x2000),
        (0x5000, 1),
        (0, 1 << 20),
    ] {
        assert_eq!(add(address, size), Err(EEXIST));
    }
    assert_eq!(raw.call(UNMAP, &unmap(0, 0x4000, 0x1000), &[]), Err(EINVAL));
    raw.call(UNMAP, &unmap(0, 0, 1 << 39), &[]).unwrap();
    add(0, 1 << 20).unwrap();
}

#[test]
fn a_client_has_65535_maps() {
    let served = serve();
    let (raw, file) = (Raw::open(&served.socket), memfd(256 << 20));
    map_pages(&raw, &file, 65535);
    let one_more = || raw.call(MAP, &map(1 << 40, 4096, 0), &[file.as_fd()]);
    assert_eq!(one_more(), Err(ENOSPC));

    let adapter = served.subnet.adapter(0).unwrap();
    for page in [0_u64, 1023, 1024, 16383, 16384, 65534] {
        let mut bytes = [0; 8];
        (file.write_all_at(&page.to_ne_bytes(), (page << 12) + 4088)).unwrap();
        adapter
            .read_memory((page << 13) + 4088, &mut bytes)
            .unwrap();
        assert_eq!(bytes, page.to_ne_bytes());
        assert!(
            adapter
                .read_memory((page << 13) + 4089, &mut bytes)
                .is_err()
        );
    }
    raw.call(UNMAP, &unmap(0, 65534 << 13, 4096), &[]).unwrap();
    assert!(adapter.read_memory(65534 << 13, &mut [0]).is_err());
    one_more().unwrap();
}

#[test]
fn a_file_that_shrinks_fails_every_map_that_shares_its_mapping() {
    let served = serve();
    let (raw, file) = (Raw::open(&served.socket), memfd(8 << 20));
    map_pages(&raw, &file, 1100);
    file.set_len(0).unwrap();
    let adapter = served.subnet.adapter(0).unwrap();
    for page in (1020..1100).chain(1020..1100) {
        let error = adapter.read_memory(page << 13, &mut [0; 8]).unwrap_err();
        assert!(error.to_string().contains("shrunk"), "{error}");
    }

    file.set_len(8 << 20).unwrap();
    (raw.call(MAP, &map(1 << 40, 4096, 0), &[file.as_fd()])).unwrap();
    adapter.read_memory(1 << 40, &mut [0; 8]).unwrap();
}
