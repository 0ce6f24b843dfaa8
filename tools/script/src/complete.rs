//! What may come next in a line that is being typed.

use ehca_mmio::LAYOUTS;

use crate::check::{Checker, Scope, member_names};
use crate::functions::{self, Given, Reach};
use crate::names::{self, GLOBAL_SETS, Set, meaning};
use crate::syntax::{self, Action, KEYWORDS, UNRESERVED_KEYWORDS};
use crate::types::Type;

/// Completes names for a shell. [`Session::completer`](crate::Session::completer) makes one.
pub struct Completer {
    scope: Scope,
    reach: Reach,
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// `text` without the name at its end, and that name.
fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.trim_end_matches(is_in_name).len())
}

/// Where the last character that `stops` is, outside the brackets that close after it.
fn last_outside_brackets(text: &str, stops: impl Fn(char) -> bool) -> Option<(usize, char)> {
    let mut depth = 0;
    text.char_indices().rfind(|&(_, character)| {
        let is_outside = depth == 0;
        match character {
            ')' | ']' => depth += 1,
            '(' | '[' if !is_outside => depth -= 1,
            _ => return is_outside && stops(character),
        }
        false
    })
}

impl Completer {
    pub(crate) fn new(scope: Scope, reach: Reach) -> Self {
        Self { scope, reach }
    }

    /// Where the unfinished name at the end of `text` starts, and what it could be, in order.
    pub fn complete(&self, text: &str) -> (usize, Vec<String>) {
        let text = text.to_ascii_lowercase();
        let (before, begun) = split_name(&text);
        let mut names = if let Some(owner) = before.strip_suffix('.').filter(|o| !o.ends_with('.'))
        {
            self.type_before(owner)
                .map(member_names)
                .unwrap_or_default()
        } else if let Some(set) = before.strip_suffix("::") {
            constants(names::set(split_name(set).1))
        } else if before.trim() == "help" {
            crate::help::topics().map(String::from).collect()
        } else {
            self.values(before.trim_end(), begun)
        };
        names.retain(|name| name.to_ascii_lowercase().starts_with(begun));
        names.sort();
        names.dedup();
        (before.len(), names)
    }

    /// The type of the operand that `text` ends with.
    fn type_before(&self, text: &str) -> Option<Type> {
        let edge = last_outside_brackets(text, |c| !is_in_name(c) && c != '.');
        let start = edge.map_or(0, |(at, character)| at + character.len_utf8());
        let Action::Evaluate(operand) = syntax::parse(&text[start..], 0).ok()?.pop()?.action else {
            return None;
        };
        let checker = Checker {
            tests: Vec::new(),
            scope: &mut self.scope.clone(),
            reach: self.reach,
            shows_values: true,
        };
        Some(checker.term(&operand, None).ok()?.ty)
    }

    fn values(&self, before: &str, begun: &str) -> Vec<String> {
        let open = last_outside_brackets(before, |character| character == '(');
        let keys = open.map_or_else(Vec::new, |(at, _)| keys(split_name(&before[..at]).1));
        let operand = before.trim_end_matches(['=', '!']).trim_end();
        let wanted = match keys.iter().find(|(key, _)| key == split_name(operand).1) {
            _ if operand == before => None,
            Some((_, ty)) => Some(*ty),
            None => self.type_before(operand),
        };
        let mut names = constants(wanted.and_then(Type::set));
        if !names.is_empty() {
            return names;
        }
        names.extend(self.scope.names().map(String::from));
        if before.ends_with(['(', ',']) {
            names.extend(keys.iter().map(|(key, _)| format!("{key}=")));
        }
        let usable = functions::all().filter(|function| function.reach <= self.reach);
        names.extend(usable.map(|function| format!("{}(", function.name)));
        if before.is_empty() {
            names.extend(
                KEYWORDS
                    .iter()
                    .chain(UNRESERVED_KEYWORDS)
                    .chain(&["help", "quit"])
                    .map(|&word| word.into()),
            );
        }
        // The tables' names are hundreds, so they are offered only once one is begun.
        if !begun.is_empty() {
            let callable = names::words()
                .map(|word| word.name)
                .chain(LAYOUTS.iter().map(|l| l.name));
            names.extend(callable.map(|name| format!("{name}(")));
            names.extend(names::sets().map(|set| format!("{}::", set.name)));
            names.extend(constants(GLOBAL_SETS));
        }
        names
    }
}

fn constants(sets: impl IntoIterator<Item = Set>) -> Vec<String> {
    sets.into_iter()
        .flat_map(Set::names)
        .map(String::from)
        .collect()
}

/// The arguments that a function, a word or a structure takes by name.
fn keys(callee: &str) -> Vec<(String, Type)> {
    let number = |name: String| {
        let ty = Type::Number(meaning(callee, &name));
        (name, ty)
    };
    if let Some(function) = functions::find(callee) {
        let named = function
            .parameters
            .iter()
            .filter(|p| matches!(p.given, Given::ByName | Given::Optionally));
        named
            .map(|parameter| (parameter.name.into(), parameter.ty))
            .collect()
    } else if let Some(layout) = names::layout(callee) {
        layout
            .members
            .iter()
            .map(|member| number(member.name.into()))
            .collect()
    } else {
        names::word(callee)
            .into_iter()
            .flat_map(|word| word.field_names())
            .map(number)
            .collect()
    }
}
