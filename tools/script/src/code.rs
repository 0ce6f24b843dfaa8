//! A checked script: every name is resolved and every value has a type.

use ehca_mmio::{Field, Register};

use crate::functions::{Function, Property};
use crate::syntax::{Binary, Unary};
use crate::types::Type;
use crate::value::Value;

pub(crate) struct Step {
    pub(crate) line: usize,
    pub(crate) action: Action,
}

pub(crate) enum Action {
    Store(Term, Term),
    Expect(Term),
    Wait(Term, Term),
    /// A count, the counter's slot, and the body.
    Repeat(Term, Option<usize>, Vec<Step>),
    /// A name and a body.
    Test(String, Vec<Step>),
    Evaluate(Term),
    Show(Term),
}

pub(crate) struct Term {
    pub(crate) node: Node,
    pub(crate) ty: Type,
}

pub(crate) enum Node {
    Constant(Value),
    Variable(usize),
    /// `hcaN`.
    Live(usize),
    Unary(Unary, Box<Term>),
    Binary(Binary, Box<Term>, Box<Term>),
    /// A number that must not exceed its bound.
    Bounded(Box<Term>, Bound),
    Register(Box<Term>, &'static Register),
    Field(Box<Term>, Field),
    /// The big-endian integer at an index of some memory, with elements of this size.
    Element(Box<Term>, Box<Term>, usize),
    Slice(Box<Term>, [Option<Box<Term>>; 2]),
    /// A member of a record.
    Item(Box<Term>, usize),
    Property(Box<Term>, &'static Property),
    /// A word with some fields replaced.
    Pack(Box<Term>, Vec<(Field, Term)>),
    /// Memory, after stores of numbers at these offsets and sizes.
    Fill(Box<Term>, Vec<(usize, usize, Term)>),
    /// Each argument has the name of its parameter.
    Call(&'static Function, Vec<(&'static str, Term)>),
}

/// The most that something can hold.
pub(crate) struct Bound {
    pub(crate) name: String,
    pub(crate) most: u64,
}

impl Bound {
    pub(crate) fn check(&self, value: u64, ty: Type) -> Result<(), String> {
        if value <= self.most {
            return Ok(());
        }
        let [most, value] = [self.most, value].map(|value| crate::show::quantity(value, ty));
        Err(format!("{} is at most {most}, not {value}", self.name))
    }
}

impl Term {
    pub(crate) fn number(value: u64, ty: Type) -> Self {
        let node = Node::Constant(Value::Number(value));
        Self { node, ty }
    }

    pub(crate) fn constant(&self) -> Option<u64> {
        match self.node {
            Node::Constant(Value::Number(value)) => Some(value),
            _ => None,
        }
    }
}
