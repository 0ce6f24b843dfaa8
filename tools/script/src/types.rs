//! What the checker knows of a value before anything runs.

use std::fmt::{self, Display, Formatter};

use ehca_mmio::{Block, Layout, Register, bar0, cqtemm, qpedmm, qptemm};

use crate::names::{Set, Word};

/// How a number is shown, and which names it has. It never limits what the number can be used for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    Plain,
    Named(Set),
    Packed(Word),
}

/// The members of something that a function gives back.
#[derive(Debug)]
pub(crate) struct Shape {
    pub(crate) name: &'static str,
    pub(crate) members: &'static [(&'static str, Type)],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Type {
    Nothing,
    Number(Format),
    Fraction,
    Time,
    Text,
    Memory,
    Structure(&'static Layout),
    /// An array member of a structure, with elements of this size.
    Array(usize),
    Record(&'static Shape),
    Adapter,
    /// An adapter that our driver has opened.
    Driven,
    QpPage,
    Qp,
    CqPage,
    Cq,
    Fault,
    Snapshot,
    /// Only for parameters: anything that has registers.
    Registers,
    /// Only for parameters: a buffer, or an address and a key.
    Remote,
    /// Only for parameters.
    Any,
}

pub(crate) const NUMBER: Type = Type::Number(Format::Plain);

pub(crate) const fn named(constants: ehca_mmio::Constants) -> Type {
    one_of(Set::of(constants))
}

pub(crate) const fn one_of(set: Set) -> Type {
    Type::Number(Format::Named(set))
}

impl Type {
    /// Whether `given` can be passed where this is wanted.
    pub(crate) fn accepts(self, given: Self) -> bool {
        match (self, given) {
            (_, Self::Nothing) => false,
            (Self::Any, _)
            | (Self::Fraction, Self::Number(_))
            | (Self::Adapter, Self::Driven)
            | (Self::QpPage | Self::Cq, Self::Qp)
            | (Self::Remote, Self::Memory) => true,
            (Self::Remote, Self::Record(shape)) => shape.name == "remote",
            (Self::Memory, _) => given.has_bytes(),
            (Self::Registers, _) => !given.blocks().is_empty(),
            _ => self.is(given),
        }
    }

    /// Whether the two are the same but for their format.
    pub(crate) fn is(self, other: Self) -> bool {
        match (self, other) {
            (Self::Structure(a), Self::Structure(b)) => a.name == b.name,
            (Self::Record(a), Self::Record(b)) => a.name == b.name,
            (Self::Array(a), Self::Array(b)) => a == b,
            _ => std::mem::discriminant(&self) == std::mem::discriminant(&other),
        }
    }

    pub(crate) fn has_bytes(self) -> bool {
        matches!(
            self,
            Self::Text | Self::Memory | Self::Structure(_) | Self::Array(_)
        )
    }

    /// The constants that need no `set::` where a value of this type is wanted.
    pub(crate) fn set(self) -> Option<Set> {
        match self {
            Self::Number(Format::Named(set)) => Some(set),
            Self::Number(Format::Packed(word)) => match *word.fields {
                [only] if only.last == 63 => Self::Number(word.format_of(only)).set(),
                _ => None,
            },
            _ => None,
        }
    }

    fn blocks(self) -> &'static [Block] {
        match self {
            Self::Adapter | Self::Driven => &[bar0::BLOCK],
            Self::QpPage | Self::Qp => &[qptemm::BLOCK, qpedmm::BLOCK],
            Self::CqPage | Self::Cq => &[cqtemm::BLOCK],
            _ => &[],
        }
    }

    pub(crate) fn registers(self) -> impl Iterator<Item = &'static Register> {
        self.blocks().iter().flat_map(|block| block.registers)
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Number(Format::Packed(word)) => return write!(f, "a {} word", word.name),
            Self::Structure(layout) => return write!(f, "a structure {}", layout.name),
            Self::Record(shape) => return write!(f, "a record of {}", shape.name),
            Self::Nothing => "nothing",
            Self::Number(_) => "a number",
            Self::Fraction => "a fraction",
            Self::Time => "a time with its unit",
            Self::Text => "text",
            Self::Memory => "memory",
            Self::Array(_) => "an array",
            Self::Adapter => "an adapter",
            Self::Driven => "an adapter from adapter()",
            Self::QpPage => "a queue pair's page",
            Self::Qp => "a queue pair from qp()",
            Self::CqPage => "a completion queue's page",
            Self::Cq => "a completion queue",
            Self::Fault => "a fault",
            Self::Snapshot => "a snapshot",
            Self::Registers => "an adapter, a queue or a page",
            Self::Remote => "a buffer or a remote()",
            Self::Any => "a value",
        })
    }
}
