//! Values in words: numbers by name and by field, memory as a dump.

use std::fmt::Write as _;
use std::time::Duration;

use ehca_mmio::decode::{Number, Packed, Structure};
use ehca_mmio::{Access, Layout};

use crate::error::Outcome;
use crate::memory::View;
use crate::names::Word;
use crate::types::{Format, Type};
use crate::value::Value;

const ROW: usize = 16;
/// The most bytes of memory that are shown at once.
const DUMPED: usize = 4096;

fn plain(value: u64) -> String {
    Number(value, &[]).to_string()
}

fn by_field(value: u64, word: Word) -> String {
    let (owner, fields) = (word.name, word.fields);
    Packed {
        owner,
        fields,
        value,
    }
    .to_string()
}

pub(crate) fn number(value: u64, format: Format) -> String {
    match format {
        Format::Plain => plain(value),
        Format::Named(set) => Number(value, set.values).to_string(),
        Format::Packed(word) => by_field(value, word),
    }
}

/// A number, a time or a fraction.
pub(crate) fn quantity(value: u64, ty: Type) -> String {
    match ty {
        Type::Time => format!("{:?}", Duration::from_nanos(value)).replace('µ', "u"),
        Type::Fraction => f64::from_bits(value).to_string(),
        Type::Number(format) => number(value, format),
        _ => plain(value),
    }
}

pub(crate) fn value(value: &Value, ty: Type) -> Outcome<String> {
    Ok(match (value, ty) {
        (Value::Nothing, _) => String::new(),
        (Value::Number(number), _) => quantity(*number, ty),
        (Value::Memory(view), Type::Text) => view.text()?,
        (Value::Memory(view), Type::Structure(layout)) => structure(view, layout)?,
        (Value::Memory(view), _) => dump(view)?,
        (Value::Record(items), Type::Record(shape)) => {
            let mut parts = Vec::new();
            for (item, &(name, ty)) in items.iter().zip(shape.members) {
                let shown = self::value(item, ty)?;
                parts.push(match ty {
                    Type::Text => format!("{name}={shown:?}"),
                    _ => format!("{name}={shown}"),
                });
            }
            parts.join(", ")
        }
        (Value::Fault(id), _) => format!("fault {id}"),
        (Value::Snapshot(snapshot), _) => format!("a snapshot of {} bytes", snapshot.size()),
        _ => registers(value, ty)?,
    })
}

/// Those that are not 0. Loading a register changes nothing.
fn registers(owner: &Value, ty: Type) -> Outcome<String> {
    let (page, mut lines) = (owner.page(), Vec::new());
    let holds_a_value = |access| matches!(access, Access::ReadOnly | Access::ReadWrite);
    for register in ty
        .registers()
        .filter(|register| holds_a_value(register.access))
    {
        let value = page.load(register.offset, 8)?;
        if value != 0 {
            lines.push(format!(
                "{:<15}{}",
                register.name,
                by_field(value, Word::of(register))
            ));
        }
    }
    Ok(lines.join("\n"))
}

/// The members that are not 0.
fn structure(view: &View, layout: &Layout) -> Outcome<String> {
    Ok(Structure(layout, &view.slice(0, layout.size as u64)?.read()?).to_string())
}

fn row(bytes: &[u8]) -> String {
    let hex: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    let letter = |&byte: &u8| {
        if matches!(byte, b' '..=b'~') {
            byte as char
        } else {
            '.'
        }
    };
    format!(
        "{}  |{}|",
        hex.join(" "),
        bytes.iter().map(letter).collect::<String>()
    )
}

fn dump(view: &View) -> Outcome<String> {
    let bytes = view.slice(0, view.length.min(DUMPED) as u64)?.read()?;
    if view.length <= ROW {
        return Ok(row(&bytes));
    }
    let (mut text, mut previous) = (format!("{} bytes", view.length), None);
    for (bytes, offset) in bytes.chunks(ROW).zip((0..).step_by(ROW)) {
        if previous.replace(bytes) != Some(bytes) {
            write!(text, "\n{offset:04x}  {}", row(bytes))?;
        } else if !text.ends_with('*') {
            text += "\n*";
        }
    }
    if view.length > DUMPED {
        write!(text, "\n(only the first {DUMPED} are shown)")?;
    }
    Ok(text)
}

/// Both sides of a comparison that came out wrong, a line each, and where they differ.
pub(crate) fn sides(values: [&Value; 2], types: [Type; 2]) -> Outcome<String> {
    let (left, right, difference) = match (values, types) {
        ([&Value::Number(left), &Value::Number(right)], _) => numbers([left, right], types),
        ([left, right], [Type::Text, Type::Text]) => {
            let [left, right] = [left.memory().text()?, right.memory().text()?];
            (format!("{left:?}"), format!("{right:?}"), String::new())
        }
        ([left, right], [Type::Structure(layout), other]) if types[0].is(other) => {
            let [left, right] = [left, right].map(|side| structure(&side.memory(), layout));
            (left?, right?, String::new())
        }
        ([left, right], _) => memories(&left.memory().read()?, &right.memory().read()?),
    };
    Ok(format!("left:  {left}\nright: {right}{difference}"))
}

fn numbers(values: [u64; 2], types: [Type; 2]) -> (String, String, String) {
    // Both sides are shown in the format that says more.
    let detail = |ty: &Type| match ty {
        Type::Number(Format::Plain) => 0,
        Type::Number(Format::Packed(word)) if word.fields.len() < 2 => 1,
        _ => 2,
    };
    let ty = std::cmp::max_by_key(types[1], types[0], detail);
    let [left, right] = values.map(|value| match quantity(value, ty) {
        shown if value > 9 && shown == value.to_string() => format!("{value} ({value:#x})"),
        shown => shown,
    });
    let mut difference = String::new();
    if let Type::Number(Format::Packed(word)) = ty
        && word.fields.len() > 1
    {
        let fields = word.fields.iter().zip(word.field_names());
        let differing = fields.filter(|(field, _)| field.is_set(values[0] ^ values[1]));
        let names: Vec<_> = differing.map(|(_, name)| name).collect();
        if !names.is_empty() {
            difference = format!("\nthey differ in {}", names.join(", "));
        }
    }
    (left, right, difference)
}

fn memories(left: &[u8], right: &[u8]) -> (String, String, String) {
    let first = left.iter().zip(right).position(|(a, b)| a != b);
    let start = first.unwrap_or(0) / ROW * ROW;
    let [left_row, right_row] = [left, right].map(|bytes| {
        format!(
            "{start:04x}  {}",
            row(&bytes[start..bytes.len().min(start + ROW)])
        )
    });
    let mut difference = String::new();
    if let Some(first) = first {
        let count = left.iter().zip(right).filter(|(a, b)| a != b).count();
        difference += &format!("\nthey differ in {count} of their bytes, first at offset {first}");
    }
    if left.len() != right.len() {
        difference += &format!(
            "\ntheir sizes differ: {} and {} bytes",
            left.len(),
            right.len()
        );
    }
    (left_row, right_row, difference)
}
