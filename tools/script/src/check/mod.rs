//! Resolves names and checks types, so that a faulty script is refused before any of it runs.

mod call;
mod expression;
mod member;

use std::collections::HashMap;

pub(crate) use member::member_names;

use crate::code::{Action, Bound, Node, Step, Term};
use crate::error::{Checked, refuse};
use crate::functions::Reach;
use crate::limits::{DEFAULT_WAIT, MAX_STEPS, MAX_TESTS, MAX_WAIT};
use crate::syntax::{self, Expression, Form, Statement};
use crate::types::{NUMBER, Type};

#[derive(Clone, Copy)]
struct Variable {
    slot: usize,
    ty: Type,
}

/// The variables that are known. It outlives a script, so that a shell's lines build on each other.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    variables: HashMap<String, Variable>,
    /// Each declaration, with the variable that it hid. Its place here is its slot.
    declared: Vec<(String, Option<Variable>)>,
}

impl Scope {
    fn declare(&mut self, name: &str, ty: Type) -> usize {
        let slot = self.declared.len();
        let hidden = self.variables.insert(name.into(), Variable { slot, ty });
        self.declared.push((name.into(), hidden));
        slot
    }

    pub(crate) fn slots(&self) -> usize {
        self.declared.len()
    }

    /// Forgets every variable but those of the first `slots` slots.
    pub(crate) fn truncate(&mut self, slots: usize) {
        for (name, hidden) in self.declared.drain(slots..).rev() {
            match hidden {
                Some(variable) => self.variables.insert(name, variable),
                None => self.variables.remove(&name),
            };
        }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        let names = self.declared.iter().map(|(name, _)| name.as_str());
        names.filter(|name| self.variables.contains_key(*name))
    }
}

pub(crate) struct Checker<'a> {
    pub(crate) scope: &'a mut Scope,
    pub(crate) reach: Reach,
    /// Whether a bare value is shown, as in a shell.
    pub(crate) shows_values: bool,
    /// The names of the tests so far, in order.
    pub(crate) tests: Vec<String>,
}

impl Checker<'_> {
    pub(crate) fn block(&mut self, statements: &[Statement]) -> Checked<Vec<Step>> {
        let step = |Statement { line, action }: &Statement| {
            let action = self.action(action, *line)?;
            Ok(Step {
                line: *line,
                action,
            })
        };
        statements.iter().map(step).collect()
    }

    fn action(&mut self, action: &syntax::Action, line: usize) -> Checked<Action> {
        Ok(match action {
            syntax::Action::Let(name, value) => {
                let value = self.wanted(value, Type::Any, "`let`")?;
                let (node, ty) = (Node::Variable(self.scope.declare(name, value.ty)), value.ty);
                Action::Store(Term { node, ty }, value)
            }
            syntax::Action::Assign(place, value) => self.assign(place, value)?,
            syntax::Action::Expect(condition) => Action::Expect(self.condition(condition)?),
            syntax::Action::Wait(condition, limit) => {
                let most = MAX_WAIT.as_nanos() as u64;
                let limit = match limit {
                    Some(limit) => self.at_most(limit, Type::Time, "a wait", most)?,
                    None => Term::number(DEFAULT_WAIT.as_nanos() as u64, Type::Time),
                };
                Action::Wait(self.condition(condition)?, limit)
            }
            syntax::Action::Repeat(count, counter, body) => {
                let count = self.at_most(count, NUMBER, "a loop's count", MAX_STEPS)?;
                let outside = self.scope.slots();
                let counter = (counter.as_ref()).map(|name| self.scope.declare(name, NUMBER));
                let body = self.block(body)?;
                self.scope.truncate(outside);
                Action::Repeat(count, counter, body)
            }
            syntax::Action::Test(name, body) => self.test(name, body, line)?,
            syntax::Action::Include(_) => unreachable!("the file's statements have replaced it"),
            syntax::Action::Evaluate(expression) => {
                let term = self.command(expression)?;
                let acts = match &term.node {
                    Node::Call(..) => true,
                    Node::Fill(_, stores) => !stores.is_empty(),
                    _ => false,
                };
                match term.ty {
                    Type::Nothing => Action::Evaluate(term),
                    _ if self.shows_values => Action::Show(term),
                    _ if acts => Action::Evaluate(term),
                    _ => refuse!(
                        line,
                        "this does nothing with its value: use `expect` or print()"
                    ),
                }
            }
        })
    }

    fn test(&mut self, name: &str, body: &[Statement], line: usize) -> Checked<Action> {
        let is_test = |it: &&Statement| matches!(it.action, syntax::Action::Test(..));
        if let Some(inner) = body.iter().find(is_test) {
            refuse!(
                inner.line,
                "a test cannot be inside another: is an `end` missing?"
            );
        }
        if name.trim().is_empty() || self.tests.iter().any(|earlier| earlier == name) {
            refuse!(line, "each test needs a name of its own");
        }
        if self.tests.len() == MAX_TESTS {
            refuse!(line, "a script has at most {MAX_TESTS} tests");
        }
        self.tests.push(name.into());
        let outside = self.scope.slots();
        let body = self.block(body)?;
        self.scope.truncate(outside);
        Ok(Action::Test(name.into(), body))
    }

    /// A function's name alone on a line calls it.
    fn command(&self, expression: &Expression) -> Checked<Term> {
        match &expression.form {
            Form::Name(name)
                if !self.scope.variables.contains_key(name)
                    && crate::functions::find(name).is_some() =>
            {
                self.call(name, &[], expression.line)
            }
            _ => self.term(expression, None),
        }
    }

    fn condition(&self, condition: &Expression) -> Checked<Term> {
        self.wanted(condition, NUMBER, "a condition")
    }

    fn assign(&self, target: &Expression, value: &Expression) -> Checked<Action> {
        if let Form::Name(name) = &target.form
            && !self.scope.variables.contains_key(name)
        {
            let nearest = crate::names::suggest(name, self.scope.names());
            refuse!(
                target.line,
                "`{name}` is no variable, and `let` makes one{nearest}"
            );
        }
        let place = self.term(target, None)?;
        let value = match &place.node {
            Node::Variable(_) => {
                let term = self.term(value, place.ty.set())?;
                if !place.ty.is(term.ty) {
                    let (held, given) = (place.ty, term.ty);
                    refuse!(
                        value.line,
                        "the variable holds {held}, not {given}; `let` makes a new one"
                    );
                }
                term
            }
            Node::Register(..) => self.wanted(value, place.ty, "a register")?,
            Node::Field(word, field) if is_place(word) => {
                let name = field.name.to_ascii_lowercase();
                self.at_most(value, place.ty, &name, field.get(u64::MAX))?
            }
            Node::Element(.., size) => {
                let name = format!("a number of {} bits", 8 * size);
                self.at_most(value, place.ty, &name, most_in(*size))?
            }
            Node::Slice(..) => self.wanted(value, Type::Memory, "a store to memory")?,
            _ => refuse!(
                target.line,
                "only a variable, a register, a field, a structure's member or a part of memory can be stored to"
            ),
        };
        Ok(Action::Store(place, value))
    }

    /// A value of a type that `user` takes.
    fn wanted(&self, expression: &Expression, ty: Type, user: &str) -> Checked<Term> {
        let term = self.term(expression, ty.set())?;
        if !ty.accepts(term.ty) {
            let cure = match (ty, term.ty) {
                (Type::Number(_), Type::Memory) => ": take its .address, or read it with number()",
                (Type::Memory, Type::Number(_)) => ": bytes() turns a number into bytes",
                (Type::Time, Type::Number(_)) => ": write 5ms or the like",
                _ => "",
            };
            refuse!(expression.line, "{user} needs {ty}, not {}{cure}", term.ty);
        }
        Ok(term)
    }

    /// The same with a bound, which is checked now if it can be.
    fn at_most(&self, expression: &Expression, ty: Type, name: &str, most: u64) -> Checked<Term> {
        let term = self.wanted(expression, ty, name)?;
        let (name, ty) = (name.into(), term.ty);
        let bound = Bound { name, most };
        match term.constant().map(|value| bound.check(value, ty)) {
            _ if most == u64::MAX => Ok(term),
            Some(Ok(())) => Ok(term),
            Some(Err(message)) => refuse!(expression.line, "{message}"),
            None => {
                let node = Node::Bounded(term.into(), bound);
                Ok(Term { node, ty })
            }
        }
    }
}

fn is_place(term: &Term) -> bool {
    matches!(
        term.node,
        Node::Variable(_) | Node::Register(..) | Node::Element(..)
    )
}

/// The largest number of `size` bytes.
pub(crate) fn most_in(size: usize) -> u64 {
    u64::MAX >> (64 - 8 * size)
}
