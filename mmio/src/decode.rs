//! Numbers in words: by name, by field and by member.

use core::fmt::{self, Display, Formatter};

use crate::completion::CompletionFlags;
use crate::control::{MigrationState, Mtu, QpState};
use crate::event::{EventCode, Notification};
use crate::extension::Features;
use crate::hypercall::{QpKind, Rights, SmallQueue};
use crate::query::{Capabilities, ErrorCause, PortCapabilities, PortState};
use crate::work::{BindRights, Operation, WorkFlags, WqeFlags};
use crate::{CONSTANTS, Constants, Field, Layout};

/// The set that a field or member holds, where the two are not named alike. An empty owner is any.
const MEANINGS: &[(&str, &str, Constants)] = &[
    ("", "access_word", Rights::CONSTANTS),
    ("", "aer", ErrorCause::CONSTANTS),
    ("", "capabilities", PortCapabilities::CONSTANTS),
    ("", "cause", ErrorCause::CONSTANTS),
    ("", "features", Features::CONSTANTS),
    ("", "hca_cap_indicators", Capabilities::CONSTANTS),
    ("", "lr_ctl", BindRights::CONSTANTS),
    ("", "max_mtu", Mtu::CONSTANTS),
    ("", "optype", Operation::CONSTANTS),
    ("", "path_migration_state", MigrationState::CONSTANTS),
    ("", "path_mtu", Mtu::CONSTANTS),
    ("", "phys_state", PortState::CONSTANTS),
    ("", "pmtu", Mtu::CONSTANTS),
    ("", "small_rq", SmallQueue::CONSTANTS),
    ("", "small_sq", SmallQueue::CONSTANTS),
    ("", "w_completion_flags", CompletionFlags::CONSTANTS),
    ("", "wqef", WqeFlags::CONSTANTS),
    ("", "wr_flag", WorkFlags::CONSTANTS),
    ("alloc_controls", "kind", QpKind::CONSTANTS),
    ("eqe", "code", EventCode::CONSTANTS),
    ("hipz_query_port", "state", PortState::CONSTANTS),
    ("neqe", "code", Notification::CONSTANTS),
    ("qpx_c", "state", QpState::CONSTANTS),
    ("qpx_pmstate", "state", MigrationState::CONSTANTS),
];

/// The named values of the field or member `name` of `owner`, if it has any.
pub fn meaning(owner: &str, name: &str) -> Option<Constants> {
    let listed = (MEANINGS.iter())
        .find(|row| row.1.eq_ignore_ascii_case(name) && ["", owner].contains(&row.0));
    let alike = || (CONSTANTS.iter()).find(|set| set.name.eq_ignore_ascii_case(name));
    listed.map(|row| &row.2).or_else(alike).copied()
}

/// A number, by its name or its flags if these values have them. Otherwise a small one is a count,
/// and a large one an address or a key.
#[derive(Clone, Copy)]
pub struct Number(pub u64, pub &'static [(&'static str, i128)]);

impl Number {
    /// The value of the field or member `name` of `owner`.
    pub fn of(owner: &str, name: &str, value: u64) -> Self {
        Self(value, meaning(owner, name).map_or(&[], |set| set.values))
    }
}

impl Display for Number {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (value, names) = (self.0, self.1.iter().map(|&(name, it)| (name, it as u64)));
        if let Some((name, _)) = names.clone().find(|&(_, own)| own == value) {
            return f.write_str(name);
        }
        let are_flags = !self.1.is_empty() && names.clone().all(|(_, it)| it.is_power_of_two());
        if value == 0 || !are_flags {
            return match value {
                0..0x1_0000 => write!(f, "{value}"),
                _ => write!(f, "{value:#x}"),
            };
        }
        let (mut rest, mut separator) = (value, "");
        for (name, flag) in names.filter(|(_, flag)| value & flag != 0) {
            write!(f, "{separator}{name}")?;
            (rest, separator) = (rest & !flag, " | ");
        }
        match rest {
            0 => Ok(()),
            _ => write!(f, "{separator}{rest:#x}"),
        }
    }
}

/// What a register or a packed word holds, with its fields.
#[derive(Clone, Copy)]
pub struct Packed {
    /// The register's or word's name.
    pub owner: &'static str,
    /// Its fields.
    pub fields: &'static [Field],
    /// What it holds.
    pub value: u64,
}

impl Display for Packed {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let number = |field: &Field| Number::of(self.owner, field.name, field.get(self.value));
        match self.fields {
            [] => return Number(self.value, &[]).fmt(f),
            [only] if only.mask() == u64::MAX => return number(only).fmt(f),
            _ => write!(f, "{:#018x} (", self.value)?,
        }
        let (mut reserved, mut separator) = (self.value, "");
        for field in self.fields {
            f.write_str(separator)?;
            (field.name.chars()).try_for_each(|it| it.to_ascii_lowercase().fmt(f))?;
            write!(f, "={}", number(field))?;
            (reserved, separator) = (reserved & !field.mask(), ", ");
        }
        if reserved != 0 {
            write!(f, ", reserved bits {reserved:#x}")?;
        }
        f.write_str(")")
    }
}

/// A member of a structure, or one element of a member that is an array.
#[derive(Clone, Copy)]
pub struct Element {
    /// The member's name.
    pub name: &'static str,
    /// Its place in an array.
    pub index: Option<usize>,
    /// What it holds.
    pub value: Number,
}

impl Element {
    /// Its name, with its index.
    pub fn label(self) -> impl Display {
        fmt::from_fn(move |f| match self.index {
            Some(index) => write!(f, "{}[{index}]", self.name),
            None => f.write_str(self.name),
        })
    }
}

/// A structure, and bytes that start with one. It shows the members that are not 0.
#[derive(Clone, Copy)]
pub struct Structure<'a>(pub &'a Layout, pub &'a [u8]);

impl Structure<'_> {
    /// All that it holds.
    pub fn elements(self) -> impl Iterator<Item = Element> {
        let Self(layout, bytes) = self;
        layout.members.iter().flat_map(move |member| {
            let Number(_, names) = Number::of(layout.name, member.name, 0);
            let pieces = bytes[member.offset..].chunks(member.size);
            let add = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
            (pieces.take(member.count).enumerate()).map(move |(index, piece)| Element {
                name: member.name,
                index: (member.count > 1).then_some(index),
                value: Number(piece.iter().fold(0, add), names),
            })
        })
    }
}

impl Display for Structure<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}(", self.0.name)?;
        let mut separator = "";
        for element in self.elements().filter(|it| it.value.0 != 0) {
            write!(f, "{separator}{}={}", element.label(), element.value)?;
            separator = ", ";
        }
        f.write_str(")")
    }
}

#[cfg(test)]
mod tests {
    use super::MEANINGS;
    use crate::{BLOCKS, LAYOUTS, WORDS};

    #[test]
    fn every_meaning_belongs_to_a_field_or_member() {
        let registers = BLOCKS.iter().flat_map(|block| block.registers);
        let words = (WORDS.iter().map(|word| (word.name, word.fields)))
            .chain(registers.map(|register| (register.name, register.fields)));
        let fields = words.flat_map(|(owner, all)| all.iter().map(move |it| (owner, it.name)));
        let members = (LAYOUTS.iter())
            .flat_map(|layout| layout.members.iter().map(|it| (layout.name, it.name)));
        let all = fields.chain(members);
        for &(owner, name, _) in MEANINGS {
            let is_it = |(own, it): (&str, &str)| {
                ["", own].contains(&owner) && it.eq_ignore_ascii_case(name)
            };
            assert!(all.clone().any(is_it), "{owner}.{name}");
        }
    }
}
