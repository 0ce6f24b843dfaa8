//! The attributes that depend on the adapter, in the formats of Linux's `core/sysfs.c`.

use std::{fmt, io};

use ehca_mmio::query::{HcaBlock, PortBlock};

use crate::counters::{COUNTERS, Counter};
use crate::{DEVICE_PATH, PORTS};

const PKEYS: u8 = 16;
const SECOND_GID: &str = "gids/1";

/// Where the values come from.
pub trait Adapter {
    /// The result of `H_QUERY_HCA`.
    fn describe(&self) -> &HcaBlock;
    /// The result of `H_QUERY_PORT`.
    fn port(&self, port: u8) -> io::Result<Box<PortBlock>>;
    /// The data of an attribute of a port's performance agent.
    fn counters(&self, port: u8, attribute: u8) -> io::Result<Vec<u8>>;
}

type Format<Block> = fn(&Block) -> String;

const OF_DEVICE: [(&str, Format<HcaBlock>); 3] = [
    ("node_guid", |hca| groups(&hca.node_guid.to_bytes())),
    ("sys_image_guid", |hca| groups(&hca.node_guid.to_bytes())),
    ("hw_rev", |hca| format!("{:#x}", hca.hw_ver.get())),
];

const OF_PORT: [(&str, Format<PortBlock>); 10] = [
    ("lid", |port| format!("{:#x}", port.lid.get())),
    ("lid_mask_count", |port| port.lmc.to_string()),
    ("sm_lid", |port| format!("{:#x}", port.sm_lid.get())),
    ("sm_sl", |port| port.sm_sl.to_string()),
    ("cap_mask", |port| {
        format!("{:#010x}", port.capability_mask.get())
    }),
    ("state", |port| named(port.state.get(), &STATES)),
    ("phys_state", |port| {
        named(port.phys_pstate.get(), &PHYSICAL_STATES)
    }),
    ("rate", rate),
    ("gids/0", |port| gid(port, 0)),
    (SECOND_GID, |port| gid(port, 1)),
];

const STATES: [&str; 5] = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE"];
const PHYSICAL_STATES: [&str; 6] = [
    "<unknown>",
    "Sleep",
    "Polling",
    "Disabled",
    "PortConfigurationTraining",
    "LinkUp",
];

/// A file whose text is made when it is opened.
#[derive(Clone, Copy)]
pub struct LiveAttribute(Source);

#[derive(Clone, Copy)]
enum Source {
    Device(&'static str, Format<HcaBlock>),
    Port(u8, &'static str, Format<PortBlock>),
    Pkey(u8, u8),
    Counter(u8, &'static Counter),
}

/// Every live attribute, of either kind of adapter.
pub fn live_attributes() -> impl Iterator<Item = LiveAttribute> {
    let of_port = |port| {
        let named = OF_PORT.map(|(name, format)| Source::Port(port, name, format));
        (named.into_iter())
            .chain((0..PKEYS).map(move |index| Source::Pkey(port, index)))
            .chain(
                COUNTERS
                    .iter()
                    .map(move |counter| Source::Counter(port, counter)),
            )
    };
    let of_device = OF_DEVICE.map(|(name, format)| Source::Device(name, format));
    (of_device
        .into_iter()
        .chain(PORTS.into_iter().flat_map(of_port)))
    .map(LiveAttribute)
}

/// Whether some live attribute might have this file name. It is quick, and allocates nothing.
pub fn could_be_live(name: &[u8]) -> bool {
    let mut known = (OF_DEVICE.iter().map(|it| it.0))
        .chain(OF_PORT.iter().map(|it| it.0))
        .chain(COUNTERS.iter().map(|it| it.0));
    matches!(name, [b'0'..=b'9'] | [b'1', b'0'..=b'5']) || known.any(|it| it.as_bytes() == name)
}

/// Its path, as programs know it.
impl fmt::Display for LiveAttribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Source::Device(name, _) => write!(f, "{DEVICE_PATH}/{name}"),
            Source::Port(port, name, _) => write!(f, "{DEVICE_PATH}/ports/{port}/{name}"),
            Source::Pkey(port, index) => write!(f, "{DEVICE_PATH}/ports/{port}/pkeys/{index}"),
            Source::Counter(port, (name, ..)) => {
                write!(f, "{DEVICE_PATH}/ports/{port}/counters/{name}")
            }
        }
    }
}

impl LiveAttribute {
    /// An Ethernet adapter has one port with two GIDs, and no counters. Any other has two ports with one GID each.
    pub(crate) fn exists(&self, is_ethernet: bool) -> bool {
        match self.0 {
            Source::Port(2, ..) | Source::Pkey(2, _) if is_ethernet => false,
            Source::Port(_, SECOND_GID, _) => is_ethernet,
            Source::Counter(..) => !is_ethernet,
            Source::Device(..) | Source::Port(..) | Source::Pkey(..) => true,
        }
    }

    /// Its line of text.
    pub fn read(&self, adapter: &impl Adapter) -> io::Result<String> {
        let text = match self.0 {
            Source::Device(_, format) => format(adapter.describe()),
            Source::Port(port, _, format) => format(&*adapter.port(port)?),
            Source::Counter(port, &(_, attribute, offset, size)) => {
                let data = adapter.counters(port, attribute)?;
                let bytes = data.iter().skip(offset).take(size);
                bytes
                    .fold(0, |value, &byte| value << 8 | u64::from(byte))
                    .to_string()
            }
            Source::Pkey(port, index) => {
                format!(
                    "{:#06x}",
                    adapter.port(port)?.pkey_entries[usize::from(index)].get()
                )
            }
        };
        Ok(text + "\n")
    }
}

fn gid(port: &PortBlock, index: usize) -> String {
    groups(
        [
            port.gid_prefix.to_bytes(),
            port.guid_entries[index].to_bytes(),
        ]
        .as_flattened(),
    )
}

/// A GUID or GID, as groups of four hexadecimal digits.
fn groups(bytes: &[u8]) -> String {
    let group = |[high, low]: &[u8; 2]| format!("{high:02x}{low:02x}");
    let groups: Vec<_> = bytes.as_chunks().0.iter().map(group).collect();
    groups.join(":")
}

fn named(number: u32, names: &[&str]) -> String {
    format!(
        "{number}: {}",
        names.get(number as usize).unwrap_or(&"<unknown>")
    )
}

fn rate(port: &PortBlock) -> String {
    let lanes = match port.phys_width.get() {
        2 => 4,
        4 => 8,
        8 => 12,
        _ => 1,
    };
    let (gigabits, speed) = match port.phys_speed.get() as u8 {
        2 => (5.0, "DDR"),
        4 => (10.0, "QDR"),
        _ => (2.5, "SDR"),
    };
    format!("{} Gb/sec ({lanes}X {speed})", f64::from(lanes) * gigabits)
}
