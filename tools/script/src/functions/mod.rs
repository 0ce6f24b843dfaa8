//! The functions of the language. Each is declared once, for the checker, the help and completion.

#[macro_use]
mod declare;

mod adapters;
mod faults;
mod memory;
mod observe;
mod payload;
mod queues;
mod snapshots;
mod work;

use std::sync::LazyLock;

pub(crate) use declare::{Call, Function, Given, Reach};
pub(crate) use queues::{Cq, Qp};

use crate::error::Outcome;
use crate::names::Set;
use crate::types::{NUMBER, Type};
use crate::value::Value;

/// The constants that are the language's own.
pub(crate) const SETS: &[Set] = &[
    faults::ACTION,
    observe::PACKET_KIND,
    observe::RING,
    observe::SYNDROME,
    payload::BACKEND,
    payload::ELEMENT,
    payload::REDUCTION,
    work::EVENT_KIND,
];

/// The functions, under their headings.
pub(crate) fn groups() -> &'static [(&'static str, Vec<Function>)] {
    static GROUPS: LazyLock<Vec<(&str, Vec<Function>)>> = LazyLock::new(|| {
        vec![
            ("Adapters, hypercalls and registers", adapters::functions()),
            ("Memory", memory::functions()),
            ("Queues", queues::functions()),
            ("Work", work::functions()),
            ("Reductions", payload::functions()),
            ("Faults and time", faults::functions()),
            ("Snapshots", snapshots::functions()),
            ("Looking", observe::functions()),
        ]
    });
    &GROUPS
}

pub(crate) fn all() -> impl Iterator<Item = &'static Function> {
    groups().iter().flat_map(|(_, functions)| functions)
}

pub(crate) fn find(name: &str) -> Option<&'static Function> {
    all().find(|function| function.name == name)
}

/// Something after a dot that is neither a register nor a member.
pub(crate) struct Property {
    owner: Type,
    pub(crate) name: &'static str,
    pub(crate) ty: Type,
    pub(crate) get: fn(&Value) -> Outcome<Value>,
}

macro_rules! properties {
    ($($owner:ident.$name:ident: $ty:expr => |$of:ident| $get:expr;)*) => {
        &[$(Property {
            owner: Type::$owner,
            name: stringify!($name),
            ty: $ty,
            get: |$of| Ok($get.into()),
        }),*]
    };
}

const PROPERTIES: &[Property] = properties! {
    Adapter.index: NUMBER => |of| of.adapter().index()? as u64;
    Memory.address: NUMBER => |of| of.memory().address()?;
    Memory.size: NUMBER => |of| of.memory().length as u64;
    Memory.lkey: NUMBER => |of| of.memory().buffer()?.lkey();
    Memory.rkey: NUMBER => |of| of.memory().buffer()?.rkey();
    Memory.handle: NUMBER => |of| of.memory().buffer()?.handle();
    Qp.number: NUMBER => |of| of.qp().queue.number();
    Qp.handle: NUMBER => |of| of.qp().queue.handle();
    Qp.cq: Type::Cq => |of| Value::Cq(of.cq());
    Cq.handle: NUMBER => |of| of.cq().queue.handle();
    Cq.id: NUMBER => |of| of.cq().queue.id();
};

pub(crate) fn properties(of: Type) -> impl Iterator<Item = &'static Property> {
    PROPERTIES
        .iter()
        .filter(move |property| match property.owner {
            Type::Cq => of.is(Type::Cq),
            owner => owner.accepts(of),
        })
}
