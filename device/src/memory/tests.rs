use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ehca_qp::{Payload, Span};
use vm_memory::bitmap::{AtomicBitmap, Bitmap};
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, MmapRegion,
    VolatileMemory,
};

use super::tap::{Event, Tap};
use super::{Backing, Memory, Source, Staging, Why};

/// A page at DMA address 0, with the guest's own way to it.
fn one_page(is_recorded: bool) -> (Memory, Arc<MmapRegion>) {
    let (mut memory, page) = (Memory::new(), Arc::new(MmapRegion::new(4096).unwrap()));
    (memory.map(0, 4096, Backing::Mapped(Arc::clone(&page)))).unwrap();
    memory.set_tap(is_recorded.then(Tap::recording));
    (memory, page)
}

fn first_word(page: &MmapRegion) -> &AtomicU64 {
    page.get_atomic_ref(0).unwrap()
}

fn add_one(bytes: [u8; 8]) -> [u8; 8] {
    (u64::from_ne_bytes(bytes) + 1).to_ne_bytes()
}

#[test]
fn an_atomic_does_not_undo_a_store_that_comes_between_its_read_and_its_write() {
    for is_recorded in [false, true] {
        let ((memory, page), is_first) = (one_page(is_recorded), AtomicBool::new(true));
        let interrupted = |bytes| {
            if is_first.swap(false, Ordering::Relaxed) {
                first_word(&page).fetch_add(100, Ordering::SeqCst);
            }
            add_one(bytes)
        };
        assert_eq!(
            memory.update(0, &interrupted).unwrap(),
            100_u64.to_ne_bytes()
        );
        assert_eq!(first_word(&page).load(Ordering::SeqCst), 101);
        if let Some(tap) = &memory.tap {
            let (old, new) = (100_u64.to_ne_bytes(), 101_u64.to_ne_bytes());
            let expected = [
                (Event::Read { address: 0 }, &old[..]),
                (Event::Write { address: 0 }, &new[..]),
            ];
            assert!(tap.borrow().log.iter().eq(expected));
        }
    }
}

#[test]
fn an_atomic_that_always_loses_its_race_stores_nothing() {
    for is_recorded in [false, true] {
        let ((memory, page), stores) = (one_page(is_recorded), Cell::new(0));
        let overtaken = |_| {
            stores.set(first_word(&page).fetch_add(1, Ordering::SeqCst) + 1);
            [0xff; 8]
        };
        assert_eq!(
            memory.update(0, &overtaken).unwrap_err().why,
            Why::Contended
        );
        assert_eq!(first_word(&page).load(Ordering::SeqCst), stores.get());
    }
}

#[test]
fn each_kind_of_write_marks_its_pages_dirty_and_no_read_does() {
    const START: u64 = 1 << 20;
    // No less than the bitmap's own, which is the host's.
    let page_size = 64 << 10;
    let range = [(GuestAddress(START), 10 * page_size as usize)];
    let guest = Arc::new(GuestMemoryMmap::<AtomicBitmap>::from_ranges(&range).unwrap());
    let memory = Memory::from_address_space(Arc::clone(&guest));
    let page = |number: u64| START + number * page_size;

    memory.read(page(0), &mut [0; 100]).unwrap();
    memory.write(page(1), &[1, 2]).unwrap();
    memory.write_words(page(3), [1, 2]).unwrap();
    memory.update(page(5), &add_one).unwrap();
    let source = Source::Guest {
        memory: None,
        spans: &[],
        staging: &Staging::default(),
    };
    let (payload, address) = (Payload::run(page(0), 64), page(8));
    assert!(memory.copy_to_run(&source, &payload, page(6)).is_ok());
    assert!(
        (memory.copy_to_spans(
            &source,
            payload,
            &[Span {
                address,
                length: 64
            }]
        ))
        .is_ok()
    );

    let bitmap = guest.iter().next().unwrap().bitmap();
    let dirty = (0..10).filter(|number| bitmap.dirty_at((number * page_size) as usize));
    assert_eq!(dirty.collect::<Vec<_>>(), [1, 3, 5, 6, 8]);
}
