//! What each command does, once a client has an adapter.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use ehca_mmio::bar0::{MSIX_VECTORS, r3};
use rustix::io::Errno;
use rustix::net::UCred;
use vfio_bindings::bindings::vfio::{
    VFIO_DEVICE_FLAGS_PCI, VFIO_DEVICE_FLAGS_RESET, VFIO_IRQ_INFO_EVENTFD,
    VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_IRQ_SET_DATA_BOOL, VFIO_IRQ_SET_DATA_EVENTFD,
    VFIO_IRQ_SET_DATA_NONE, VFIO_PCI_BAR0_REGION_INDEX, VFIO_PCI_BAR2_REGION_INDEX,
    VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_MSIX_IRQ_INDEX, VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS,
    VFIO_REGION_INFO_FLAG_READ, VFIO_REGION_INFO_FLAG_WRITE,
};
use zerocopy::IntoBytes;

use super::directory::{Directory, Tenant};
use super::eventfd::Eventfd;
use super::maps::Maps;
use super::migration::Migration;
use super::protocol::{
    Access, DeviceInfo, IrqInfo, MAX_TRANSFER, Refusal, RegionInfo, SetIrqs, Unmap, command,
    require_room, split,
};
use crate::lock;
use crate::{Bar, Error, Memory, Msi, PciFunction, PciIds, Subnet};

/// A PCI function whose interrupts go to eventfds.
pub(super) struct Device {
    pub(super) function: PciFunction,
    /// Set for a host program's adapter.
    directory: Option<Directory>,
    eventfds: Arc<Mutex<[Option<Eventfd>; MSIX_VECTORS as usize]>>,
}

impl Device {
    pub(super) fn attach(
        subnet: &Subnet,
        ids: PciIds,
        directory: Option<Directory>,
    ) -> Result<Arc<Self>, Error> {
        let eventfds = Arc::new(Mutex::new([const { None::<Eventfd> }; _]));
        let signalled = Arc::clone(&eventfds);
        let function = PciFunction::attach(subnet, Memory::new(), ids, move |message: Msi| {
            if let Some(eventfd) = &lock(&signalled)[usize::from(message.vector)] {
                eventfd.signal();
            }
        })?;
        if directory.is_some() {
            function.adapter().offer_roce(true);
        }
        Ok(Arc::new(Self {
            function,
            directory,
            eventfds,
        }))
    }

    fn set_eventfd(&self, vector: u16, eventfd: Option<Eventfd>) {
        // In this order, an interrupt raised in between is left pending and not lost.
        self.function.route(vector, false);
        let routed = eventfd.is_some();
        lock(&self.eventfds)[usize::from(vector)] = eventfd;
        self.function.route(vector, routed);
    }

    fn clear_eventfds(&self) {
        (0..MSIX_VECTORS).for_each(|vector| self.set_eventfd(vector, None));
    }
}

#[derive(Clone, Copy)]
enum Region {
    Bar(Bar),
    Config,
}

impl Region {
    fn from_index(index: u32) -> Option<Self> {
        match index {
            VFIO_PCI_BAR0_REGION_INDEX => Some(Self::Bar(Bar::Control)),
            VFIO_PCI_BAR2_REGION_INDEX => Some(Self::Bar(Bar::Pages)),
            VFIO_PCI_CONFIG_REGION_INDEX => Some(Self::Config),
            _ => None,
        }
    }

    fn size(self, function: &PciFunction) -> u64 {
        match self {
            Self::Bar(bar) => function.bar_size(bar),
            Self::Config => PciFunction::CONFIG_SIZE,
        }
    }

    /// The region that holds the whole of an access.
    fn of(access: Access, function: &PciFunction) -> Result<Self, Refusal> {
        let Access {
            offset,
            region,
            count,
        } = access;
        if count as usize > MAX_TRANSFER {
            return Err(Refusal::invalid(format!(
                "an access may have {MAX_TRANSFER} bytes"
            )));
        }
        let end = offset.checked_add(count.into());
        Self::from_index(region)
            .filter(|region| end.is_some_and(|end| end <= region.size(function)))
            .ok_or_else(|| {
                Refusal::invalid(format!(
                    "region {region} has no {count} bytes at {offset:#x}"
                ))
            })
    }
}

/// A client's hold on a device. Dropping it leaves the device as new.
pub(super) struct Session {
    pub(super) device: Arc<Device>,
    pub(super) maps: Maps,
    pub(super) migration: Migration,
    /// Set if the client may map its ordinary memory.
    challenge: Option<u64>,
    peer: Option<UCred>,
    tenant: Option<Tenant>,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.device.clear_eventfds();
        self.device.function.reset();
        self.migration.set_log(&self.device.function, None);
    }
}

impl Session {
    pub(super) fn new(device: Arc<Device>, challenge: Option<u64>, peer: Option<UCred>) -> Self {
        Self {
            maps: Maps::new(device.function.adapter().clone()),
            migration: Migration::default(),
            tenant: device.directory.as_ref().map(Directory::admit),
            device,
            challenge,
            peer,
        }
    }

    /// Runs one command, and appends its reply's body to `out`.
    pub(super) fn run(
        &mut self,
        command: u16,
        body: &[u8],
        descriptors: Vec<OwnedFd>,
        out: &mut Vec<u8>,
    ) -> Result<(), Refusal> {
        let function = &self.device.function;
        match (command, self.challenge) {
            (command::REGION_READ, _) => self.read(split(body)?.0, out),
            (command::REGION_WRITE, _) => self.write(split(body)?, out),
            (command::DMA_MAP, _) => self.maps.map(split(body)?.0, one_file(descriptors)?),
            (command::PROCESS_MAP, Some(challenge)) => match one_file(descriptors)? {
                Some(file) => self.maps.map_process_file(split(body)?.0, file),
                None => self.maps.map_process(split(body)?.0, self.peer, challenge),
            },
            (command::COPIER, Some(_)) => {
                let is_wanted = self.maps.attach_copier(self.peer, one_file(descriptors)?)?;
                out.push(is_wanted.into());
                Ok(())
            }
            (command::DIRECTORY, _) if let Some(tenant) = &mut self.tenant => {
                tenant.answer(body, out)
            }
            (command::DMA_UNMAP, _) => {
                let (unmap, _) = split::<Unmap>(body)?;
                out.extend(unmap.as_bytes());
                self.maps.unmap(unmap)
            }
            (command::DEVICE_GET_INFO, _) => device_info(split(body)?.0, out),
            (command::DEVICE_GET_REGION_INFO, _) => region_info(function, split(body)?.0, out),
            (command::DEVICE_GET_IRQ_INFO, _) => irq_info(split(body)?.0, out),
            (command::DEVICE_SET_IRQS, _) => self.set_irqs(split(body)?, descriptors),
            (command::DEVICE_RESET, _) => {
                function.reset();
                self.migration.reset();
                Ok(())
            }
            (command::DEVICE_FEATURE, _) => self.migration.feature(function, split(body)?, out),
            (command::MIG_DATA_READ, _) => self.migration.read(split(body)?.0, out),
            (command::MIG_DATA_WRITE, _) => self.migration.write(split(body)?),
            (command::VERSION, _) => Err(Refusal::invalid("the version is already agreed")),
            _ => Err(Refusal::new(Errno::NOTSUP, "unknown command")),
        }
    }

    fn read(&self, access: Access, out: &mut Vec<u8>) -> Result<(), Refusal> {
        let region = Region::of(access, &self.device.function)?;
        out.extend(access.as_bytes());
        let start = out.len();
        out.resize(start + access.count as usize, 0);
        let (function, data) = (&self.device.function, &mut out[start..]);
        match region {
            Region::Bar(bar) => function.bar_read(bar, access.offset, data),
            Region::Config => function.config_read(access.offset, data),
        }
        Ok(())
    }

    fn write(&mut self, (access, data): (Access, &[u8]), out: &mut Vec<u8>) -> Result<(), Refusal> {
        if data.len() != access.count as usize {
            return Err(Refusal::invalid(
                "a write's count differs from its data's length",
            ));
        }
        match Region::of(access, &self.device.function)? {
            Region::Bar(bar) => {
                let bytes = access.offset..access.offset + u64::from(access.count);
                if bar == Bar::Control && bytes.contains(&r3::OFFSET) {
                    self.maps.sharing.check(self.device.function.adapter());
                }
                self.device.function.bar_write(bar, access.offset, data);
            }
            Region::Config => self.device.function.config_write(access.offset, data),
        }
        out.extend(access.as_bytes());
        Ok(())
    }

    fn set_irqs(
        &self,
        (set, data): (SetIrqs, &[u8]),
        descriptors: Vec<OwnedFd>,
    ) -> Result<(), Refusal> {
        let available = irq_count(set.index)?;
        let end = set
            .start
            .checked_add(set.count)
            .filter(|&end| end <= available);
        let end = end.ok_or_else(|| Refusal::invalid("no such interrupt vectors"))?;
        let vectors = set.start as u16..end as u16;
        match set.flags ^ VFIO_IRQ_SET_ACTION_TRIGGER {
            VFIO_IRQ_SET_DATA_NONE if set.count == 0 => {
                if set.index == VFIO_PCI_MSIX_IRQ_INDEX {
                    self.device.clear_eventfds();
                }
            }
            VFIO_IRQ_SET_DATA_NONE => vectors.for_each(|vector| self.device.function.raise(vector)),
            VFIO_IRQ_SET_DATA_BOOL if data.len() == vectors.len() => {
                for (vector, _) in vectors.zip(data).filter(|(_, chosen)| **chosen != 0) {
                    self.device.function.raise(vector);
                }
            }
            // With no descriptors, the vectors lose theirs.
            VFIO_IRQ_SET_DATA_EVENTFD if [0, vectors.len()].contains(&descriptors.len()) => {
                let eventfds: Option<Vec<_>> = descriptors.into_iter().map(Eventfd::new).collect();
                let mut eventfds = eventfds
                    .ok_or_else(|| Refusal::invalid("an interrupt descriptor is not an eventfd"))?
                    .into_iter();
                vectors.for_each(|vector| self.device.set_eventfd(vector, eventfds.next()));
            }
            _ => {
                return Err(Refusal::invalid(
                    "bad flags, data or descriptors for interrupts",
                ));
            }
        }
        Ok(())
    }
}

fn one_file(mut descriptors: Vec<OwnedFd>) -> Result<Option<File>, Refusal> {
    if descriptors.len() > 1 {
        return Err(Refusal::invalid("a map takes one descriptor at most"));
    }
    Ok(descriptors.pop().map(File::from))
}

/// The size of a reply of type `T`, if the client has left room for it.
fn reply_size<T>(argsz: u32) -> Result<u32, Refusal> {
    require_room(argsz, size_of::<T>())?;
    Ok(size_of::<T>() as u32)
}

fn device_info(asked: DeviceInfo, out: &mut Vec<u8>) -> Result<(), Refusal> {
    let info = DeviceInfo {
        argsz: reply_size::<DeviceInfo>(asked.argsz)?,
        flags: VFIO_DEVICE_FLAGS_PCI | VFIO_DEVICE_FLAGS_RESET,
        regions: VFIO_PCI_NUM_REGIONS,
        irqs: VFIO_PCI_NUM_IRQS,
    };
    out.extend(info.as_bytes());
    Ok(())
}

/// No region can be mapped, so none has a capability list or a descriptor.
fn region_info(
    function: &PciFunction,
    asked: RegionInfo,
    out: &mut Vec<u8>,
) -> Result<(), Refusal> {
    if asked.index >= VFIO_PCI_NUM_REGIONS {
        return Err(Refusal::invalid("no such region"));
    }
    let region = Region::from_index(asked.index);
    let info = RegionInfo {
        argsz: reply_size::<RegionInfo>(asked.argsz)?,
        flags: region.map_or(0, |_| {
            VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE
        }),
        index: asked.index,
        size: region.map_or(0, |region| region.size(function)),
        ..RegionInfo::default()
    };
    out.extend(info.as_bytes());
    Ok(())
}

fn irq_count(index: u32) -> Result<u32, Refusal> {
    match index {
        VFIO_PCI_MSIX_IRQ_INDEX => Ok(MSIX_VECTORS.into()),
        VFIO_PCI_NUM_IRQS.. => Err(Refusal::invalid("no such kind of interrupt")),
        _ => Ok(0),
    }
}

fn irq_info(asked: IrqInfo, out: &mut Vec<u8>) -> Result<(), Refusal> {
    let count = irq_count(asked.index)?;
    let info = IrqInfo {
        argsz: reply_size::<IrqInfo>(asked.argsz)?,
        flags: if count == 0 { 0 } else { VFIO_IRQ_INFO_EVENTFD },
        index: asked.index,
        count,
    };
    out.extend(info.as_bytes());
    Ok(())
}
