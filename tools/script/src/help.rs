//! The shell's help, made from the same tables as the checker uses.

use ehca_mmio::hypercall::Opcode;
use ehca_mmio::{BLOCKS, LAYOUTS, Layout};

use crate::check::member_names;
use crate::functions::{self, Function, Reach};
use crate::names::{self, Set, Word, meaning, suggest};
use crate::show;
use crate::syntax::{KEYWORDS, UNRESERVED_KEYWORDS};
use crate::types::{Format, Type};

const OPCODES: Set = Set::of(Opcode::CONSTANTS);
/// Its tables are the one place that says what a hypercall's registers hold.
const REFERENCE: &str = include_str!("../programming.md");

const STATEMENTS: &str = "\
Statements
  let NAME = VALUE                     let a = adapter()
  PLACE = VALUE                        q.qpedx_hcr.hold_reads = 1      buf[0..5] = \"hello\"
  expect CONDITION                     expect poll(q).status == SUCCESS
  wait CONDITION [within TIME]         wait q.qpx_c.state == ERR within 2s
  repeat COUNT [as NAME] ... end
  test \"NAME\" ... end
  include \"FILE\"
  VALUE                                q.qpx_c     (the shell prints it)
";
const MORE: &str = "
hca0, hca1 and so on are the adapters of the subnet, whoever made them.
`help NAME` explains a function, hypercall, register, block, word, structure or set of constants,
and `help names` lists those. Tab completes, Ctrl-C interrupts, and `quit` or Ctrl-D leaves.";

/// The shell's help on a name, or with an empty `topic` an overview. The error names the nearest topic.
pub fn help(topic: &str) -> Result<String, String> {
    let topic = topic
        .trim()
        .trim_end_matches(['(', ')', ':'])
        .to_ascii_lowercase();
    let named = |name: &str| name == topic;
    let is_keyword = KEYWORDS
        .iter()
        .chain(UNRESERVED_KEYWORDS)
        .any(|it| named(it));
    let block = BLOCKS.iter().find(|block| named(block.name));
    let pages: Vec<_> = [
        (topic.is_empty() || is_keyword).then(overview),
        named("names").then(index),
        functions::find(&topic).map(function),
        names::word(&topic).map(word),
        names::layout(&topic).map(structure),
        block.map(|block| {
            list(
                block.name,
                block.registers.iter().map(|register| register.name),
            )
        }),
        names::set(&topic).map(constants),
        hypercall(&topic),
    ]
    .into_iter()
    .flatten()
    .chain(
        names::sets()
            .filter(|set| *set != OPCODES && set.value(&topic).is_some())
            .map(constants),
    )
    .collect();
    if pages.is_empty() {
        let topic = crate::error::printable(&topic);
        return Err(format!(
            "there is no help on `{topic}`{}",
            suggest(&topic, topics())
        ));
    }
    Ok(pages.join("\n\n"))
}

pub(crate) fn topics() -> impl Iterator<Item = &'static str> {
    (functions::all().map(|function| function.name))
        .chain(names::words().map(|word| word.name))
        .chain(LAYOUTS.iter().map(|layout| layout.name))
        .chain(BLOCKS.iter().map(|block| block.name))
        .chain(names::sets().map(|set| set.name))
        .chain(OPCODES.names())
        .chain(["names"])
}

/// A heading, and names under it in lines that fit a terminal.
fn list<T: AsRef<str>>(heading: &str, names: impl IntoIterator<Item = T>) -> String {
    let (mut text, mut column) = (heading.to_string(), usize::MAX / 2);
    for name in names {
        if column + name.as_ref().len() > 96 {
            text += "\n ";
            column = 1;
        }
        text += &format!(" {}", name.as_ref());
        column += 1 + name.as_ref().len();
    }
    text
}

fn overview() -> String {
    let group = |(heading, functions): &(&str, Vec<Function>)| {
        list(heading, functions.iter().map(|function| function.name)) + "\n"
    };
    STATEMENTS.to_string() + &functions::groups().iter().map(group).collect::<String>() + MORE
}

fn index() -> String {
    [
        list("Blocks of registers", BLOCKS.iter().map(|block| block.name)),
        list("Hypercalls", OPCODES.names()),
        list("Words", ehca_mmio::WORDS.iter().map(|word| word.name)),
        list("Structures", LAYOUTS.iter().map(|layout| layout.name)),
        list("Sets of constants", names::sets().map(|set| set.name)),
    ]
    .join("\n")
}

fn set_of(ty: Type) -> String {
    ty.set()
        .map_or_else(String::new, |set| format!(", from {}::", set.name))
}

fn function(function: &Function) -> String {
    let mut text = list(&function.to_string(), function.about.split(' '));
    for parameter in &function.parameters {
        let (name, ty) = (parameter.name, parameter.ty);
        text += &format!("\n    {name}: {ty}{}", set_of(ty));
        if parameter.most != u64::MAX && ty.set().is_none() {
            text += &format!(", at most {}", show::quantity(parameter.most, ty));
        }
    }
    match function.gives {
        Type::Nothing => {}
        record @ Type::Record(_) => {
            text += &list("\n  It gives these members:", member_names(record))
        }
        other => text += &format!("\n  It gives {other}."),
    }
    text + match function.reach {
        Reach::Adapter => "",
        Reach::Subnet => "\n  Not with --pci.",
        Reach::Packets => "\n  Not with --pci or --dir.",
    }
}

/// The rows of the first table under a heading of the reference.
fn table(heading: &str) -> impl Iterator<Item = [&'static str; 3]> {
    let section = REFERENCE.lines().skip_while(move |&line| line != heading);
    let rows = section.skip_while(|line| !line.starts_with("|---")).skip(1);
    rows.map_while(|row| row.strip_prefix('|')).map(|row| {
        let mut cells = row.split('|').map(str::trim);
        std::array::from_fn(|_| cells.next().unwrap_or_default())
    })
}

fn hypercall(topic: &str) -> Option<String> {
    let opcode = Opcode(OPCODES.value(topic)?);
    let name = opcode.name()?;
    let rows: Vec<_> = match opcode {
        Opcode::H_ALLOC_RESOURCE => table("### H_ALLOC_RESOURCE").collect(),
        _ => (table("## Hypercalls").filter(|row| row[0].split(", ").any(|call| call == name)))
            .collect(),
    };
    let mut text = format!("{name} is opcode {:#x}.", opcode.0);
    if rows.is_empty() {
        text += " It is not offered, and returns H_FUNCTION.";
    }
    for [title, inputs, outputs] in rows {
        let outputs = if outputs.is_empty() {
            "nothing"
        } else {
            outputs
        };
        let about = format!("In: {inputs}. Out: {outputs}.").replace('`', "");
        text += &list(&format!("\n{title}"), about.split(' '));
    }
    Some(text)
}

fn word(word: Word) -> String {
    let register = names::registers().find(|register| register.name == word.name);
    let place = register.map_or_else(String::new, |r| {
        format!(", at {:#x}, {:?}", r.offset, r.access)
    });
    let mut text = list(
        &format!("{}{place}", word.name),
        word.about.split_whitespace(),
    );
    for (&field, name) in word.fields.iter().zip(word.field_names()) {
        let set = set_of(Type::Number(word.format_of(field)));
        text += &match (field.first, field.last) {
            (first, last) if first == last => format!("\n    {name}: bit {first}{set}"),
            (first, last) => format!("\n    {name}: bits {first} to {last}{set}"),
        };
    }
    text
}

fn structure(layout: &Layout) -> String {
    let (name, size, base) = (layout.name, layout.size, layout.base);
    let mut text =
        format!("{name}(memory, MEMBER=, ...)\n  {size} bytes, from offset {base} of the memory");
    for member in layout.members {
        let (offset, bits) = (base + member.offset, 8 * member.size);
        let count = if member.count > 1 {
            format!("[{}]", member.count)
        } else {
            String::new()
        };
        let set = set_of(Type::Number(meaning(name, member.name)));
        text += &format!(
            "\n    {offset:#05x} {}{count}: {bits} bits{set}",
            member.name
        );
    }
    text
}

fn constants(set: Set) -> String {
    let value = |value: i128| match value {
        ..0 => value.to_string(),
        _ => show::number(value as u64, Format::Plain),
    };
    let pairs = set
        .values
        .iter()
        .map(|&(name, number)| format!("{name}={}", value(number)));
    list(&format!("{}::", set.name), pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_topic_has_help() {
        for topic in topics() {
            assert!(
                help(topic).unwrap().contains(topic) || topic == "names",
                "{topic}"
            );
        }
        assert_eq!([help("test"), help("include")], [help(""), help("repeat")]);
        assert!(help("rrva0").unwrap_err().ends_with("`qpedx_rrva0`"));
    }

    #[test]
    fn a_hypercall_has_its_registers_explained_if_it_is_offered() {
        let adapter = ehca_driver::Context::attach(&ehca_driver::Subnet::new()).unwrap();
        for (name, opcode) in OPCODES.iter() {
            let args = [adapter.handle(), 0, 0, 0, 0, 0, 0, 0, 0];
            let (code, _) = adapter.link().hypercall(Opcode(opcode), args).unwrap();
            let is_offered = code != ehca_mmio::hypercall::ReturnCode::H_FUNCTION;
            assert_eq!(help(name).unwrap().contains("In: r5"), is_offered, "{name}");
        }
        assert!(
            help("h_modify_qp")
                .unwrap()
                .contains("r6 qp_mask; r7 block")
        );
    }

    #[test]
    fn the_manual_lists_every_function() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/scripts.md");
        let manual = std::fs::read_to_string(path).unwrap();
        let mut missing = String::new();
        for (heading, functions) in functions::groups() {
            let mut table = format!("### {heading}\n\n| Function | Does |\n|---|---|\n");
            for function in functions {
                let reach = ["", " †", " ‡"][function.reach as usize];
                let members = match function.gives {
                    Type::Record(_) => {
                        format!(" Gives `{}`.", member_names(function.gives).join("`, `"))
                    }
                    _ => String::new(),
                };
                table += &format!("| `{function}`{reach} | {}{members} |\n", function.about);
            }
            if !manual.contains(&table) {
                missing += &format!("{table}\n");
            }
        }
        assert!(
            missing.is_empty(),
            "docs/scripts.md should have:\n\n{missing}"
        );
    }
}
