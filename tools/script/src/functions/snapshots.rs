//! Saving a script's subnet with its memory, and going back to it.

use std::collections::HashMap;
use std::rc::Rc;

use super::{Call, Function, Reach};
use crate::error::{Outcome, fail};
use crate::limits::MAX_SNAPSHOTS;
use crate::types::Type;
use crate::value::Value;

pub(super) fn functions() -> Vec<Function> {
    vec![
        Function::new("save", save)
            .about("A snapshot of the subnet: its adapters, the script's memory and queues, the faults and the time.")
            .gives(Type::Snapshot)
            .reach(Reach::Packets),
        Function::new("restore", restore)
            .about("Goes back to a snapshot, as often as needed. Adapters, queues, memory and faults that were made since are gone. Variables and reports of mistakes stay.")
            .takes("snapshot", Type::Snapshot)
            .reach(Reach::Packets),
    ]
}

fn save(call: &mut Call<'_>) -> Outcome<Value> {
    let snapshot = call.world.save()?;
    let held = call.variables.iter().filter_map(|value| match value {
        Value::Snapshot(held) => Some((Rc::as_ptr(held), held.size())),
        _ => None,
    });
    let held: usize = held.collect::<HashMap<_, _>>().values().sum();
    if held + snapshot.size() > MAX_SNAPSHOTS {
        let (most, used) = (MAX_SNAPSHOTS >> 20, held >> 20);
        fail!("a script has {most} MiB for snapshots, and its variables hold {used}");
    }
    Ok(Rc::new(snapshot).into())
}

fn restore(call: &mut Call<'_>) -> Outcome<Value> {
    let snapshot = call.get("snapshot").snapshot();
    Ok(call.world.restore(&snapshot, call.variables)?.into())
}
