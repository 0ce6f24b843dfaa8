//! The names of registers, fields, structures and constants, from `ehca-mmio`'s tables.

use ehca_mmio::hypercall::{Opcode, ReturnCode};
use ehca_mmio::{BLOCKS, CONSTANTS, Constants, Field, LAYOUTS, Layout, Member, Register, WORDS};

use crate::types::Format;

/// Named values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Set {
    pub(crate) name: &'static str,
    pub(crate) values: &'static [(&'static str, i128)],
}

impl Set {
    pub(crate) const fn of(constants: Constants) -> Self {
        Self {
            name: constants.name,
            values: constants.values,
        }
    }

    /// Negative values are kept in two's complement.
    pub(crate) fn iter(self) -> impl Iterator<Item = (&'static str, u64)> + Clone {
        (self.values.iter()).map(|&(name, value)| (name, value as u64))
    }

    pub(crate) fn names(self) -> impl Iterator<Item = &'static str> {
        self.iter().map(|(name, _)| name)
    }

    pub(crate) fn value(self, name: &str) -> Option<u64> {
        let found = self.iter().find(|(own, _)| own.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value)
    }
}

/// The sets whose names, which all start with `H_`, need no context.
pub(crate) const GLOBAL_SETS: [Set; 2] =
    [Set::of(Opcode::CONSTANTS), Set::of(ReturnCode::CONSTANTS)];

pub(crate) fn sets() -> impl Iterator<Item = Set> {
    let of_adapter = CONSTANTS.iter().copied().map(Set::of);
    of_adapter.chain(crate::functions::SETS.iter().copied())
}

pub(crate) fn set(name: &str) -> Option<Set> {
    sets().find(|set| set.name == name)
}

/// A register or a packed word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Word {
    pub(crate) name: &'static str,
    pub(crate) fields: &'static [Field],
    pub(crate) about: &'static str,
}

impl Word {
    pub(crate) fn of(register: &Register) -> Self {
        Self {
            name: register.name,
            fields: register.fields,
            about: register.about,
        }
    }

    pub(crate) fn field(self, name: &str) -> Option<Field> {
        let mut fields = self.fields.iter().copied();
        fields.find(|field| field.name.eq_ignore_ascii_case(name))
    }

    pub(crate) fn field_names(self) -> impl Iterator<Item = String> {
        (self.fields.iter()).map(|field| field.name.to_ascii_lowercase())
    }

    pub(crate) fn format_of(self, field: Field) -> Format {
        meaning(self.name, &field.name.to_ascii_lowercase())
    }
}

pub(crate) fn registers() -> impl Iterator<Item = &'static Register> {
    BLOCKS.iter().flat_map(|block| block.registers)
}

pub(crate) fn words() -> impl Iterator<Item = Word> {
    let packed = WORDS.iter().map(|word| Word {
        name: word.name,
        fields: word.fields,
        about: word.about,
    });
    packed.chain(registers().map(Word::of))
}

pub(crate) fn word(name: &str) -> Option<Word> {
    words().find(|word| word.name == name)
}

pub(crate) fn layout(name: &str) -> Option<&'static Layout> {
    LAYOUTS.iter().find(|layout| layout.name == name)
}

pub(crate) fn member(layout: &Layout, name: &str) -> Option<Member> {
    let mut members = layout.members.iter().copied();
    members.find(|member| member.name == name)
}

/// How to read and show the field or member `name` of `owner`.
pub(crate) fn meaning(owner: &str, name: &str) -> Format {
    let constants = ehca_mmio::decode::meaning(owner, name);
    constants.map_or(Format::Plain, |set| Format::Named(Set::of(set)))
}

/// Words of other languages, with what to write here.
const FOREIGN: &[(&[&str], &str)] = &[
    (&["true", "false"], "write 1 or 0"),
    (&["assert", "check"], "write `expect CONDITION`"),
    (&["for", "loop"], "write `repeat COUNT as NAME` ... `end`"),
    (&["if"], "write `repeat CONDITION` ... `end`"),
    (&["while"], "write `wait CONDITION`"),
    (&["sleep"], "write advance(TIME)"),
];

/// The end of a message about `name`: the nearest of the known names.
pub(crate) fn suggest<T: AsRef<str>>(name: &str, known: impl IntoIterator<Item = T>) -> String {
    if let Some((_, cure)) = FOREIGN.iter().find(|(words, _)| words.contains(&name)) {
        return format!("; {cure}");
    }
    let distance = |known: &T| {
        let known = known.as_ref().to_ascii_lowercase();
        let last_part = known.rsplit("::").next().unwrap_or_default();
        // One who writes `rrva0` means `qpedx_rrva0`, however many letters that lacks.
        let edits = match strsim::osa_distance(name, last_part) {
            2.. if name.len() > 2 && last_part.split('_').any(|part| part == name) => 1,
            edits => edits,
        };
        (edits, known.contains("::"))
    };
    let nearest = known.into_iter().min_by_key(distance);
    nearest.map_or_else(String::new, |nearest| {
        format!("; the nearest known name is `{}`", nearest.as_ref())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_things_that_can_be_called_share_a_name() {
        let functions = crate::functions::all().map(|function| function.name);
        let words = words().map(|word| word.name);
        let callable = functions.chain(words).chain(LAYOUTS.iter().map(|l| l.name));
        for mut names in [
            callable.collect::<Vec<_>>(),
            sets().map(|set| set.name).collect(),
        ] {
            names.sort_unstable();
            assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
        }
    }
}
