//! The PCI function from inside a guest, through sysfs, with no kernel driver.

mod find;
mod memory;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ehca_driver::{Bar, DmaMemory, Link};
use ehca_mmio::bar0::{BAR0_SIZE, BAR2_SIZE, MAGIC, magic};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory};

pub(crate) use find::find;

/// The command register in configuration space, and its bits.
const COMMAND: u64 = 4;
const MEMORY_SPACE: u8 = 1 << 1;
const BUS_MASTER: u8 = 1 << 2;

/// Puts a path into an error's message.
fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        let cure = match error.kind() {
            ErrorKind::PermissionDenied => "; --pci needs root",
            _ => "",
        };
        io::Error::new(error.kind(), format!("{}: {error}{cure}", path.display()))
    }
}

/// Clones share the function.
#[derive(Clone)]
pub(crate) struct PciLink(Arc<Function>);

struct Function {
    folder: PathBuf,
    /// It holds a lock that keeps other sessions out.
    config: File,
    control: MmapRegion,
    pages: MmapRegion,
}

impl PciLink {
    /// Resets the function, and lets it reach memory.
    pub(crate) fn open(folder: &Path) -> io::Result<Self> {
        let translation = fs::read_to_string(folder.join("iommu_group/type"));
        if translation.is_ok_and(|kind| kind.trim() != "identity") {
            return Err(io::Error::other(
                "an IOMMU translates the adapter's addresses: boot with iommu=pt",
            ));
        }
        let open = |name| {
            let path = folder.join(name);
            File::options()
                .read(true)
                .write(true)
                .open(&path)
                .map_err(naming(&path))
        };
        let map = |name, size: u64| {
            let region = MmapRegion::from_file(FileOffset::new(open(name)?, 0), size as usize);
            region.map_err(|error| naming(&folder.join(name))(io::Error::other(error)))
        };
        let config = open("config")?;
        config
            .try_lock()
            .map_err(|_| naming(folder)(io::Error::other("another script is using it")))?;
        let link = Self(Arc::new(Function {
            folder: folder.into(),
            config,
            control: map("resource0", BAR0_SIZE)?,
            pages: map("resource2", BAR2_SIZE)?,
        }));
        link.set_command(MEMORY_SPACE)?;
        if link.load(Bar::Control, magic::OFFSET)? != MAGIC {
            return Err(naming(folder)(io::Error::other(
                "it is not an emulated eHCA",
            )));
        }
        link.reset()?;
        link.set_command(MEMORY_SPACE | BUS_MASTER)?;
        Ok(link)
    }

    fn set_command(&self, bits: u8) -> io::Result<()> {
        (self.0.config.write_all_at(&[bits], COMMAND)).map_err(naming(&self.0.folder))
    }

    /// Ends all DMA, and frees every resource.
    pub(crate) fn reset(&self) -> io::Result<()> {
        // With memory decoding left on, this would count as a driver that unloads.
        self.set_command(0)?;
        let path = self.0.folder.join("reset");
        fs::write(&path, "1").map_err(naming(&path))
    }

    /// Where an access of `size` bytes goes, if the CPU can make it as one.
    fn locate(&self, bar: Bar, offset: u64, size: usize) -> io::Result<*mut u8> {
        let region = match bar {
            Bar::Control => &self.0.control,
            Bar::Pages => &self.0.pages,
        };
        let is_single = size.is_power_of_two() && size <= 8 && offset.is_multiple_of(size as u64);
        match region.get_slice(offset as usize, size) {
            Ok(_) if is_single => Ok(region.as_ptr().wrapping_add(offset as usize)),
            _ => Err(io::Error::other(
                "over PCI an access is 1, 2, 4 or 8 aligned bytes within its BAR",
            )),
        }
    }

    pub(crate) fn read(&self, bar: Bar, offset: u64, data: &mut [u8]) -> io::Result<()> {
        let from = self.locate(bar, offset, data.len())?;
        // SAFETY: `locate` has checked the range and the alignment, and `self` holds the mapping.
        unsafe {
            match data.len() {
                1 => data[0] = from.read_volatile(),
                2 => data.copy_from_slice(&from.cast::<u16>().read_volatile().to_ne_bytes()),
                4 => data.copy_from_slice(&from.cast::<u32>().read_volatile().to_ne_bytes()),
                _ => data.copy_from_slice(&from.cast::<u64>().read_volatile().to_ne_bytes()),
            }
        }
        Ok(())
    }

    pub(crate) fn write(&self, bar: Bar, offset: u64, data: &[u8]) -> io::Result<()> {
        let (to, from) = (self.locate(bar, offset, data.len())?, data.as_ptr());
        // What a doorbell announces must be in memory first.
        fence(Ordering::SeqCst);
        // SAFETY: as in `read`, and each arm takes as many bytes as `data` has.
        unsafe {
            match data.len() {
                1 => to.write_volatile(data[0]),
                2 => to
                    .cast::<u16>()
                    .write_volatile(from.cast::<u16>().read_unaligned()),
                4 => to
                    .cast::<u32>()
                    .write_volatile(from.cast::<u32>().read_unaligned()),
                _ => to
                    .cast::<u64>()
                    .write_volatile(from.cast::<u64>().read_unaligned()),
            }
        }
        // A load flushes the posted store, so that another function's next access comes after it.
        self.load(Bar::Control, magic::OFFSET).map(drop)
    }
}

impl Link for PciLink {
    fn load(&self, bar: Bar, offset: u64) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.read(bar, offset, &mut bytes)?;
        Ok(u64::from_be_bytes(bytes))
    }

    fn store(&self, bar: Bar, offset: u64, value: u64) -> io::Result<()> {
        self.write(bar, offset, &value.to_be_bytes())
    }

    fn allocate(&self, length: usize) -> io::Result<DmaMemory> {
        memory::allocate(length)
    }
}
