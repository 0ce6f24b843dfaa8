//! From text to a tree. Names are folded to lower case, and nothing is looked up yet.

mod lexer;
mod parser;

pub(crate) use lexer::lines;
pub use parser::is_unfinished;
pub(crate) use parser::{KEYWORDS, UNRESERVED_KEYWORDS, parse};

#[derive(Debug)]
pub(crate) struct Statement {
    pub(crate) line: usize,
    pub(crate) action: Action,
}

#[derive(Debug)]
pub(crate) enum Action {
    Let(String, Expression),
    Assign(Expression, Expression),
    Expect(Expression),
    /// A condition, and how long it may take.
    Wait(Expression, Option<Expression>),
    /// A count, the counter's name, and the body.
    Repeat(Expression, Option<String>, Vec<Statement>),
    Evaluate(Expression),
    /// A name and a body.
    Test(String, Vec<Statement>),
    /// A path. It is replaced by the file's statements before anything is checked.
    Include(String),
}

#[derive(Debug)]
pub(crate) struct Expression {
    pub(crate) line: usize,
    pub(crate) form: Form,
    depth: usize,
}

#[derive(Debug)]
pub(crate) enum Form {
    Literal(Literal),
    Name(String),
    /// `set::name`.
    Constant(String, String),
    Call(String, Vec<Argument>),
    Member(Box<Expression>, String),
    Index(Box<Expression>, Box<Expression>),
    Slice(Box<Expression>, [Option<Box<Expression>>; 2]),
    Unary(Unary, Box<Expression>),
    Binary(Binary, Box<Expression>, Box<Expression>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Literal {
    Number(u64),
    Fraction(f64),
    Nanoseconds(u64),
    Text(String),
}

#[derive(Debug)]
pub(crate) struct Argument {
    pub(crate) name: Option<String>,
    pub(crate) value: Expression,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unary {
    Negate,
    Invert,
    Not,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Binary {
    Or,
    And,
    Compare(Comparison),
    Arithmetic(Arithmetic),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Comparison {
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
    Contains,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    Or,
    Xor,
    And,
    ShiftLeft,
    ShiftRight,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Arithmetic {
    /// The result modulo 2^64, or `None` for a division by zero.
    pub(crate) fn apply(self, left: u64, right: u64) -> Option<u64> {
        let shift = right.min(64) as u32;
        Some(match self {
            Self::Or => left | right,
            Self::Xor => left ^ right,
            Self::And => left & right,
            Self::ShiftLeft => left.unbounded_shl(shift),
            Self::ShiftRight => left.unbounded_shr(shift),
            Self::Add => left.wrapping_add(right),
            Self::Subtract => left.wrapping_sub(right),
            Self::Multiply => left.wrapping_mul(right),
            Self::Divide => left.checked_div(right)?,
            Self::Remainder => left.checked_rem(right)?,
        })
    }
}

impl Unary {
    pub(crate) fn apply(self, value: u64) -> u64 {
        match self {
            Self::Negate => value.wrapping_neg(),
            Self::Invert => !value,
            Self::Not => (value == 0).into(),
        }
    }
}
