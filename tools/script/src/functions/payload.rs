//! Arrays of numbers, and reductions of them.

use std::path::Path;

use ehca_payload::npy::Array;
use ehca_payload::{Backend, BackendKind, Element, Operation, Operator, RedOpDesc, Src};
use half::{bf16, f16};

use super::declare::real;
use super::{Call, Function};
use crate::error::{Outcome, fail};
use crate::limits::MAX_MEMORY;
use crate::memory::View;
use crate::types::{NUMBER, Type, one_of};
use crate::value::Value;

const MAX_DECODED: usize = 256;

choices! {
    ELEMENT = "element", ELEMENTS: Element {
        I32 => Element::I32,
        U32 => Element::U32,
        I64 => Element::I64,
        U64 => Element::U64,
        F16 => Element::F16,
        BF16 => Element::Bf16,
        F32 => Element::F32,
        F64 => Element::F64,
    }
}

choices! {
    REDUCTION = "reduction", REDUCTIONS: Operation {
        SUM => Operation::Sum,
        PRODUCT => Operation::Product,
        MIN => Operation::Min,
        MAX => Operation::Max,
        AND => Operation::And,
        OR => Operation::Or,
        XOR => Operation::Xor,
    }
}

choices! {
    BACKEND = "backend", BACKENDS: BackendKind {
        CPU => BackendKind::Cpu,
        CUDA => BackendKind::Cuda,
        WAVE => BackendKind::Wave,
    }
}

pub(super) fn functions() -> Vec<Function> {
    let typed = |function: Function| function.takes("element", one_of(ELEMENT)).choice();
    let reduction = |name, run| {
        let function = Function::new(name, run).takes("into", Type::Memory);
        let function = function.takes("reduction", one_of(REDUCTION)).choice();
        typed(function)
            .takes("array", Type::Memory)
            .gives(Type::Memory)
    };
    let placed = |function: Function| function.option("backend", one_of(BACKEND)).choice();
    vec![
        typed(Function::new("array", array))
            .about("The bytes of these values, in the CPU's byte order.")
            .many("values", Type::Fraction)
            .gives(Type::Memory),
        typed(Function::new("decode", decode))
            .about("Up to 256 such values as text, to print.")
            .takes("memory", Type::Memory)
            .gives(Type::Text),
        typed(Function::new("load_array", load_array).takes("file", Type::Text))
            .about("The values of a NumPy .npy file, which must be of this type, row by row in the CPU's byte order. The path starts from the working directory.")
            .gives(Type::Memory),
        typed(Function::new("save_array", save_array).takes("file", Type::Text))
            .about("Saves such values as a .npy file, with these extents or else as one row.")
            .takes("memory", Type::Memory)
            .many("extents", NUMBER),
        placed(reduction("reduce", reduce))
            .about("Reduces an array to one element at the start of `into`, and gives that part, ready to send or write. The back end is CPU unless given."),
        placed(reduction("combine", combine).many("more", Type::Memory))
            .about("The same for several arrays of one size, element by element."),
    ]
}

fn element(call: &Call<'_>) -> Element {
    ELEMENTS[call.get("element").number() as usize]
}

fn array(call: &mut Call<'_>) -> Outcome<Value> {
    let (element, mut bytes) = (element(call), Vec::new());
    for (value, ty) in call.each("values") {
        let (whole, real) = (value.number(), real(value, ty));
        match element {
            Element::F16 => bytes.extend(f16::from_f64(real).to_ne_bytes()),
            Element::Bf16 => bytes.extend(bf16::from_f64(real).to_ne_bytes()),
            Element::F32 => bytes.extend((real as f32).to_ne_bytes()),
            Element::F64 => bytes.extend(real.to_ne_bytes()),
            _ if ty.is(Type::Fraction) => fail!("{element} holds whole numbers, not {real}"),
            Element::I64 | Element::U64 => bytes.extend(whole.to_ne_bytes()),
            Element::I32 if let Ok(value) = i32::try_from(whole.cast_signed()) => {
                bytes.extend(value.to_ne_bytes());
            }
            Element::U32 if let Ok(value) = u32::try_from(whole) => {
                bytes.extend(value.to_ne_bytes())
            }
            _ => fail!("{element} cannot hold {}", whole.cast_signed()),
        }
    }
    Ok(View::constant(&bytes).into())
}

fn decode(call: &mut Call<'_>) -> Outcome<Value> {
    let (element, memory) = (element(call), call.get("memory").memory());
    if !memory.length.is_multiple_of(element.size()) || memory.length / element.size() > MAX_DECODED
    {
        fail!(
            "{} bytes are not up to {MAX_DECODED} whole elements of {element}",
            memory.length
        );
    }
    let bytes = memory.read()?;
    macro_rules! texts {
        ($type:ty) => {
            (bytes.as_chunks().0.iter())
                .map(|&one| <$type>::from_ne_bytes(one).to_string())
                .collect()
        };
    }
    let texts: Vec<String> = match element {
        Element::I32 => texts!(i32),
        Element::U32 => texts!(u32),
        Element::I64 => texts!(i64),
        Element::U64 => texts!(u64),
        Element::F16 => texts!(f16),
        Element::Bf16 => texts!(bf16),
        Element::F32 => texts!(f32),
        Element::F64 => texts!(f64),
        _ => fail!("{element} cannot be decoded"),
    };
    Ok(texts.join(", ").as_str().into())
}

fn load_array(call: &mut Call<'_>) -> Outcome<Value> {
    let (file, element) = (call.get("file").memory().text()?, element(call));
    // Opening a FIFO would wait for a writer, and could not be interrupted.
    if Path::new(&file).metadata().is_ok_and(|it| !it.is_file()) {
        fail!("{file:?} is not a plain file");
    }
    let array = Array::load(Path::new(&file), MAX_MEMORY as usize)?;
    if array.element != element {
        fail!("{file:?} holds {array}, not {element}");
    }
    call.world.charge(array.bytes.len() as u64)?;
    Ok(View::constant(&array.bytes).into())
}

fn save_array(call: &mut Call<'_>) -> Outcome<Value> {
    let (file, element) = (call.get("file").memory().text()?, element(call));
    let bytes = call.get("memory").memory().read()?;
    let mut shape: Vec<_> = call
        .each("extents")
        .map(|(extent, _)| extent.number())
        .collect();
    if shape.is_empty() {
        shape.push((bytes.len() / element.size()) as u64);
    }
    Ok(Array {
        element,
        is_complex: false,
        shape,
        bytes,
    }
    .save(Path::new(&file))?
    .into())
}

fn operator(call: &Call<'_>) -> Outcome<RedOpDesc> {
    let backend = Backend::open(call.chosen("backend", BACKENDS).unwrap_or(BackendKind::Cpu))?;
    let reduction = REDUCTIONS[call.get("reduction").number() as usize];
    Ok(backend.bind(&Operator::builtin(reduction, element(call))?)?)
}

fn deliver(call: &Call<'_>, result: &[u8]) -> Outcome<Value> {
    let into = call.get("into").memory();
    into.write(result)?;
    Ok(into.slice(0, result.len() as u64)?.into())
}

fn reduce(call: &mut Call<'_>) -> Outcome<Value> {
    let mut result = vec![0; element(call).size()];
    operator(call)?.reduce(&mut result[..], &call.get("array").memory().read()?[..])?;
    deliver(call, &result)
}

fn combine(call: &mut Call<'_>) -> Outcome<Value> {
    let views: Vec<_> = (call.each("array").chain(call.each("more")))
        .map(|(a, _)| a.memory())
        .collect();
    if views.iter().map(|view| view.length as u64).sum::<u64>() > MAX_MEMORY {
        fail!("the arrays have more than {} MiB in all", MAX_MEMORY >> 20);
    }
    let copies = views.iter().map(View::read).collect::<Outcome<Vec<_>>>()?;
    let arrays: Vec<Src<'_>> = copies.iter().map(|copy| copy[..].into()).collect();
    let mut result = vec![0; copies[0].len()];
    operator(call)?.combine(&mut result[..], &arrays)?;
    deliver(call, &result)
}
