//! The records that describe the subnet's nodes, ports and links, and the queries that choose among them.

use super::mad::Mad;

/// A kind of record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Record {
    Node,
    Port,
    Switch,
    LinearTable,
    Manager,
    Link,
    PkeyTable,
}

/// The component of a port record that holds its capabilities.
const CAPABILITY_MASK: usize = 7;
/// With this bit in its modifier, a query asks for ports that have at least those capabilities.
const MATCH_SUBSET: u32 = 1 << 31;

impl Record {
    pub(super) fn of(attribute: u16) -> Option<Self> {
        Some(match attribute {
            0x11 => Self::Node,
            0x12 => Self::Port,
            0x14 => Self::Switch,
            0x15 => Self::LinearTable,
            0x18 => Self::Manager,
            0x20 => Self::Link,
            0x33 => Self::PkeyTable,
            _ => return None,
        })
    }

    /// The width in bits of each member, in the order of the component mask.
    fn widths(self) -> &'static [usize] {
        match self {
            Self::Node => &[16, 16, 8, 8, 8, 8, 64, 64, 64, 16, 16, 32, 8, 24, 512],
            Self::Port => &[
                16, 8, 8, 64, 64, 16, 16, 32, 16, 16, 8, 8, 8, 8, 4, 4, 4, 4, 2, 3, 3, 4, 4, 4, 4,
                4, 4, 8, 8, 8, 4, 4, 3, 5, 4, 1, 1, 1, 1, 16, 16, 16, 8, 1, 2, 5, 3, 5, 4, 4, 16,
                8, 24, 16, 4, 4, 3, 5,
            ],
            Self::Switch => &[
                16, 16, 16, 16, 16, 16, 8, 8, 8, 5, 1, 2, 16, 16, 1, 1, 1, 1, 1, 3, 8, 16,
            ],
            Self::LinearTable => &[16, 16, 32, 512],
            Self::Manager => &[16, 16, 64, 64, 32, 4, 4],
            Self::Link => &[16, 8, 8, 16, 16],
            Self::PkeyTable => &[16, 16, 8, 24, 512],
        }
    }

    /// Its size in a table, which is a multiple of 8 bytes.
    pub(super) fn size(self) -> usize {
        self.widths().iter().sum::<usize>().div_ceil(64) * 8
    }

    /// Those of `records` that a request asks for, each padded to [`Self::size`].
    pub(super) fn select(self, request: &Mad, records: Vec<Vec<u8>>) -> Vec<u8> {
        let care = self.bits_that_count(request);
        let matches = |record: &Vec<u8>| {
            (record.iter().zip(&request.data).zip(&care))
                .all(|((has, asked), care)| (has ^ asked) & care == 0)
        };
        let pad = |mut record: Vec<u8>| {
            record.resize(self.size(), 0);
            record
        };
        records.into_iter().filter(matches).flat_map(pad).collect()
    }

    fn bits_that_count(self, request: &Mad) -> Vec<u8> {
        let (mut care, mut start) = (vec![0; self.size()], 0);
        for (component, width) in self.widths().iter().enumerate() {
            let is_subset = (self, component) == (Self::Port, CAPABILITY_MASK)
                && request.modifier.get() & MATCH_SUBSET != 0;
            if request.component_mask.get() >> component & 1 != 0 {
                for bit in start..start + width {
                    let counted = if is_subset {
                        request.data[bit / 8]
                    } else {
                        0xff
                    };
                    care[bit / 8] |= counted & 0x80 >> (bit % 8);
                }
            }
            start += width;
        }
        care
    }
}
