//! Mappings that many small maps share. Behind a virtual IOMMU, a VMM maps its memory page by page.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;

use super::protocol::Map;
use crate::error::Error;
use crate::memory::FileWindow;

/// Which part of which file a window is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    device: u64,
    inode: u64,
    start: u64,
    end: u64,
    writable: bool,
}

/// One client's windows, each with the number of its maps.
#[derive(Default)]
pub(super) struct Windows(BTreeMap<Place, (FileWindow, usize)>);

impl Windows {
    pub(super) const SIZE: u64 = 64 << 20;

    /// The window that can hold a map, if there may be one.
    pub(super) fn place(&self, file: &File, map: Map, writable: bool) -> Option<Place> {
        let metadata = file.metadata().ok().filter(|it| it.is_file())?;
        let start = map.offset - map.offset % Self::SIZE;
        let place = Place {
            device: metadata.dev(),
            inode: metadata.ino(),
            start,
            end: start.saturating_add(Self::SIZE).min(metadata.len()),
            writable,
        };
        let fits = match self.0.get(&place) {
            Some((window, _)) => window.holds(map.offset, map.size),
            None => map.offset.checked_add(map.size)? <= place.end,
        };
        fits.then_some(place)
    }

    pub(super) fn is_open(&self, place: Place) -> bool {
        self.0.contains_key(&place)
    }

    /// A new window is kept only once a map has entered it.
    pub(super) fn find_or_map(&self, file: &File, place: Place) -> Result<FileWindow, Error> {
        match self.0.get(&place) {
            Some((window, _)) => Ok(window.clone()),
            None => FileWindow::new(file, place.start..place.end, place.writable),
        }
    }

    pub(super) fn enter(&mut self, place: Place, window: FileWindow) {
        self.0.entry(place).or_insert((window, 0)).1 += 1;
    }

    /// Says whether that was the window's last map.
    pub(super) fn leave(&mut self, place: Place) -> bool {
        let is_empty = |_: &Place, (_, maps): &mut (FileWindow, usize)| {
            *maps -= 1;
            *maps == 0
        };
        self.0.extract_if(place..=place, is_empty).count() > 0
    }
}
