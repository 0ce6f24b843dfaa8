//! Provoking failures, and letting time pass.

use std::time::Duration;

use ehca_driver::device::{Action, Fault, FaultId};
use ehca_mmio::event::Notification;
use ehca_mmio::hypercall::{Opcode, ReturnCode};

use super::declare::real;
use super::observe::{PACKET_KIND, PACKET_KINDS};
use super::{Call, Function, Reach};
use crate::error::{Outcome, fail};
use crate::types::{NUMBER, Type, named, one_of};
use crate::value::Value;
use crate::world::Fabric;

choices! {
    ACTION = "action", ACTIONS: Action {
        DROP => Action::Drop,
        DELAY => Action::Delay(Duration::ZERO),
        DUPLICATE => Action::Duplicate,
        REORDER => Action::Reorder,
        CORRUPT => Action::Corrupt,
        FAIL_HYPERCALL => Action::FailHypercall { opcode: None, code: 0 },
        LOSE_INTERRUPT => Action::LoseInterrupt,
    }
}

pub(super) fn functions() -> Vec<Function> {
    vec![
        Function::new("fault", fault)
            .about("Adds a fault rule, which hits everything unless narrowed. For a packet, `adapter` and `qp` are its sender. DELAY takes `delay`; FAIL_HYPERCALL takes `opcode` and `code`, by default H_HARDWARE.")
            .takes("action", one_of(ACTION))
            .choice()
            .option("rate", Type::Fraction)
            .option("seed", NUMBER)
            .option("nth", NUMBER)
            .option("limit", NUMBER)
            .option("adapter", Type::Adapter)
            .option("qp", Type::QpPage)
            .option("kind", one_of(PACKET_KIND))
            .choice()
            .option("delay", Type::Time)
            .option("opcode", named(Opcode::CONSTANTS))
            .option("code", named(ReturnCode::CONSTANTS))
            .gives(Type::Fault)
            .reach(Reach::Subnet),
        Function::new("notify", notify)
            .about("Puts an entry in an adapter's notification queue, and changes nothing else. The port is 1 unless given, and `detail` is bits 16 to 23.")
            .takes("adapter", Type::Adapter)
            .takes("code", named(Notification::CONSTANTS))
            .most(0x3f_u8)
            .option("port", NUMBER)
            .most(2_u8)
            .option("detail", NUMBER)
            .most(u8::MAX)
            .reach(Reach::Subnet),
        Function::new("fired", fired)
            .about("How often a rule has fired.")
            .takes("fault", Type::Fault)
            .gives(NUMBER)
            .reach(Reach::Subnet),
        Function::new("clear_faults", clear_faults)
            .about("Ends all faults, and brings every link up.")
            .reach(Reach::Subnet),
        Function::new("link", link)
            .about("Takes a port's link down with `up=0`, or brings it up.")
            .takes("adapter", Type::Adapter)
            .takes("port", NUMBER)
            .most(2_u8)
            .takes("up", NUMBER)
            .reach(Reach::Subnet),
        Function::new("advance", advance)
            .about("Lets time pass, with each timer firing at its own moment.")
            .takes("time", Type::Time),
        Function::new("now", |call| Ok((call.world.now().as_nanos() as u64).into()))
            .about("The time since the start.")
            .gives(Type::Time),
    ]
}

fn fault(call: &mut Call<'_>) -> Outcome<Value> {
    let (delay, opcode, code) = (
        call.time("delay"),
        call.number("opcode"),
        call.number("code"),
    );
    let action = match (ACTIONS[call.get("action").number() as usize], delay) {
        (Action::FailHypercall { .. }, None) => Action::FailHypercall {
            opcode,
            code: code.map_or(ReturnCode::H_HARDWARE.0, u64::cast_signed),
        },
        _ if opcode.or(code).is_some() => fail!("only FAIL_HYPERCALL takes `opcode` and `code`"),
        (Action::Delay(_), Some(time)) => Action::Delay(time),
        (Action::Delay(_), None) | (_, Some(_)) => {
            fail!("DELAY needs `delay`, and no other takes it")
        }
        (action, None) => action,
    };
    let mut fault = Fault::new(action).seed(call.or("seed", 0));
    fault.rate = call.each("rate").next().map(|(rate, ty)| real(rate, ty));
    (fault.nth, fault.limit) = (call.number("nth"), call.number("limit"));
    fault.kind = call.chosen("kind", PACKET_KINDS);
    fault.adapter = (call
        .given("adapter")
        .map(|adapter| adapter.adapter().index()))
    .transpose()?;
    if let Some(page) = call.given("qp").map(Value::page) {
        let index = page.adapter.index()?;
        if *fault.adapter.get_or_insert(index) != index {
            fail!("the queue pair is on another adapter");
        }
        fault.qp = Some(call.world.qp_status(&page)?.number);
    }
    inject(call, fault).map(Value::Fault)
}

fn notify(call: &mut Call<'_>) -> Outcome<Value> {
    let mut fault = Fault::new(Action::Notify {
        code: call.get("code").number() as u8,
        port: call.or("port", 1) as u8,
        detail: call.or("detail", 0) as u8,
    });
    fault.adapter = Some(call.get("adapter").adapter().index()?);
    inject(call, fault).map(|_| Value::Nothing)
}

fn inject(call: &mut Call<'_>, fault: Fault) -> Outcome<FaultId> {
    Ok(match &call.world.fabric {
        Fabric::Server(_, server) => server.borrow_mut().inject(fault)?,
        _ => call.world.own().subnet.inject(fault)?,
    })
}

fn fired(call: &mut Call<'_>) -> Outcome<Value> {
    let id = call.get("fault").fault();
    match call
        .world
        .status()?
        .faults
        .iter()
        .find(|fault| fault.id == id)
    {
        Some(fault) => Ok(fault.fired.into()),
        None => fail!("the fault has been cleared"),
    }
}

fn clear_faults(call: &mut Call<'_>) -> Outcome<Value> {
    match &call.world.fabric {
        Fabric::Server(_, server) => server.borrow_mut().clear_faults()?,
        _ => call.world.own().subnet.clear_faults(),
    }
    Ok(Value::Nothing)
}

fn link(call: &mut Call<'_>) -> Outcome<Value> {
    let adapter = call.get("adapter").adapter().index()?;
    let (port, up) = (call.get("port").number() as u8, call.is_on("up"));
    match &call.world.fabric {
        Fabric::Server(_, server) => server.borrow_mut().set_link(adapter, port, up)?,
        _ => call.world.own().subnet.set_link(adapter, port, up)?,
    }
    Ok(Value::Nothing)
}

fn advance(call: &mut Call<'_>) -> Outcome<Value> {
    let time = Duration::from_nanos(call.get("time").number());
    call.world.until(time, call.out, || Ok(None::<()>))?;
    Ok(Value::Nothing)
}
