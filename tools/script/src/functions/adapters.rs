//! Making adapters, and reaching them as a driver does.

use ehca_driver::{Context, Features, Options};
use ehca_mmio::hypercall::{Opcode, ReturnCode};
use ehca_mmio::query::PortBlock;

use super::{Call, Function, Reach};
use crate::check::most_in;
use crate::error::{Outcome, fail};
use crate::types::{NUMBER, Type, named};
use crate::value::Value;

const REGISTERS: [&str; 9] = ["r4", "r5", "r6", "r7", "r8", "r9", "r10", "r11", "r12"];

record! {
    REPLY = "reply", fn reply(code: ReturnCode, outputs: [u64; 9]) {
        code: named(ReturnCode::CONSTANTS) => code.0.cast_unsigned(),
        r4: NUMBER => outputs[0],
        r5: NUMBER => outputs[1],
        r6: NUMBER => outputs[2],
        r7: NUMBER => outputs[3],
        r8: NUMBER => outputs[4],
        r9: NUMBER => outputs[5],
        r10: NUMBER => outputs[6],
        r11: NUMBER => outputs[7],
        r12: NUMBER => outputs[8],
    }
}

pub(super) fn functions() -> Vec<Function> {
    let hypercall = |function: Function| {
        let function = function.takes("adapter", Type::Adapter);
        let function = function.takes("opcode", named(Opcode::CONSTANTS));
        let function = (REGISTERS[1..].iter()).fold(function, |f, name| f.may_take(name, NUMBER));
        function.option("r4", NUMBER).gives(REPLY)
    };
    let page = |name, gives| {
        Function::new(name, |call| {
            let offset = call.get("offset").number();
            Ok(Value::Page(call.get("adapter").adapter().page(offset)))
        })
        .takes("adapter", Type::Adapter)
        .takes("offset", NUMBER)
        .gives(gives)
    };
    vec![
        Function::new("adapter", adapter)
            .about("Makes an adapter, which our driver opens: both ports are active. It accepts the extensions in `features`, by default none.")
            .option("features", named(Features::CONSTANTS))
            .gives(Type::Driven),
        Function::new("raw_adapter", |call| Ok(call.world.new_adapter()?.into()))
            .about("Makes an adapter and leaves it as after reset, for a script that is its own driver.")
            .gives(Type::Adapter),
        hypercall(Function::new("hcall", |call| hcall(call, true)))
            .about("Makes a hypercall, and fails unless it returns H_SUCCESS or H_PAGE_REGISTERED. r4 is the adapter's handle unless given, and the rest 0."),
        hypercall(Function::new("try_hcall", |call| hcall(call, false)))
            .about("The same, whatever it returns."),
        Function::new("port", port)
            .about("What H_QUERY_PORT gives for a port, by default the first.")
            .takes("adapter", Type::Adapter)
            .may_take("number", NUMBER)
            .gives(Type::Structure(&PortBlock::LAYOUT)),
        page("qp_page", Type::QpPage).about("The registers of the queue pair whose page is at this offset of BAR2."),
        page("cq_page", Type::CqPage).about("The same for a completion queue."),
        Function::new("find_qp", find_qp)
            .about("The registers of the queue pair with this number, whoever made it.")
            .takes("adapter", Type::Adapter)
            .takes("number", NUMBER)
            .gives(Type::QpPage)
            .reach(Reach::Subnet),
        Function::new("load", load)
            .about("Loads `size` bytes, by default 8, at an offset of a register page or of an adapter's BAR0.")
            .takes("registers", Type::Registers)
            .takes("offset", NUMBER)
            .option("size", NUMBER)
            .most(8_u8)
            .gives(NUMBER),
        Function::new("store", store)
            .about("Stores them.")
            .takes("registers", Type::Registers)
            .takes("offset", NUMBER)
            .takes("value", NUMBER)
            .option("size", NUMBER)
            .most(8_u8),
    ]
}

fn adapter(call: &mut Call<'_>) -> Outcome<Value> {
    let Some(features) = Features::from_bits(call.or("features", 0)) else {
        fail!("`features` has a bit that is no extension's");
    };
    let adapter = call.world.new_adapter()?;
    let options = Options::default().features(features);
    _ = adapter
        .context
        .set(Context::open_shared(adapter.link()?.clone(), options)?);
    Ok(adapter.into())
}

fn hcall(call: &Call<'_>, must_succeed: bool) -> Outcome<Value> {
    let (adapter, opcode) = (
        call.get("adapter").adapter(),
        Opcode(call.get("opcode").number()),
    );
    let mut args = REGISTERS.map(|name| call.or(name, 0));
    args[0] = call.number("r4").map_or_else(|| adapter.handle(), Ok)?;
    let (code, outputs) = adapter.hypercall(opcode, args)?;
    if must_succeed && !matches!(code, ReturnCode::H_SUCCESS | ReturnCode::H_PAGE_REGISTERED) {
        fail!("{opcode} failed with {code}");
    }
    Ok(reply(code, outputs))
}

fn port(call: &mut Call<'_>) -> Outcome<Value> {
    let (adapter, empty) = (call.get("adapter").adapter(), [0; size_of::<PortBlock>()]);
    Ok((adapter.call_with_block(Opcode::H_QUERY_PORT, &[call.or("number", 1)], &empty)?).into())
}

fn find_qp(call: &mut Call<'_>) -> Outcome<Value> {
    let (adapter, number) = (call.get("adapter").adapter(), call.get("number").number());
    let all = call.world.adapter_status(&adapter)?.queue_pairs;
    match all.iter().find(|qp| u64::from(qp.number) == number) {
        Some(qp) => Ok(Value::Page(adapter.page(qp.page))),
        None => fail!("the adapter has no queue pair {number}; status() lists them"),
    }
}

/// The `size` of an access, which must hold `value`.
pub(super) fn size_for(call: &Call<'_>, value: u64) -> Outcome<usize> {
    match call.or("size", 8) as usize {
        0 => fail!("`size` is from 1 to 8 bytes"),
        size if value > most_in(size) => fail!("{value:#x} does not fit in {size} bytes"),
        size => Ok(size),
    }
}

fn load(call: &mut Call<'_>) -> Outcome<Value> {
    let (page, offset) = (call.get("registers").page(), call.get("offset").number());
    Ok(page.load(offset, size_for(call, 0)?)?.into())
}

fn store(call: &mut Call<'_>) -> Outcome<Value> {
    let (page, offset) = (call.get("registers").page(), call.get("offset").number());
    let value = call.get("value").number();
    Ok(page.store(offset, size_for(call, value)?, value)?.into())
}
