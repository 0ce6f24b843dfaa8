//! Runs checked code.

use std::io::Write;
use std::time::Duration;

use ehca_mmio::Field;

use crate::adapter::Page;
use crate::code::{Action, Node, Step, Term};
use crate::error::{Checked, Failure, Outcome, Problem, fail};
use crate::functions::{Call, Reach};
use crate::limits::MAX_STEPS;
use crate::memory::View;
use crate::show;
use crate::syntax::{Binary, Comparison};
use crate::types::Type;
use crate::value::Value;
use crate::world::World;

pub(crate) struct Machine<'a> {
    pub(crate) world: &'a mut World,
    pub(crate) variables: &'a mut Vec<Value>,
    pub(crate) out: &'a mut dyn Write,
    /// The only test to run. `None` runs them all.
    pub(crate) chosen_test: Option<&'a str>,
    pub(crate) steps: u64,
    /// How many times an `expect` or a `wait` has held.
    pub(crate) expectations: u64,
    /// Whether a function or a condition has failed, which the adapters may be able to explain.
    pub(crate) wants_notes: bool,
}

/// Where a number is kept.
enum Place {
    Variable(usize),
    Register(Page, u64),
    Memory(View),
    Field(Box<Place>, Field),
    /// Nowhere: it was computed.
    Temporary(u64),
}

impl Machine<'_> {
    pub(crate) fn block(&mut self, steps: &[Step]) -> Checked<()> {
        for Step { line, action } in steps {
            let at_line = |Failure(message)| Problem {
                line: *line,
                message,
            };
            if let Action::Repeat(count, counter, body) = action {
                let outside = self.variables.len();
                for turn in 0..self.number(count).map_err(at_line)? {
                    self.count_step().map_err(at_line)?;
                    self.variables.extend(counter.map(|_| Value::Number(turn)));
                    let outcome = self.block(body);
                    self.variables.truncate(outside);
                    outcome.map_err(|mut problem| {
                        problem.message += &format!("\nin turn {turn} of the loop");
                        problem
                    })?;
                }
            } else if let Action::Test(name, body) = action {
                if self.chosen_test.is_none_or(|chosen| chosen == name) {
                    let outside = self.variables.len();
                    let outcome = self.block(body);
                    self.variables.truncate(outside);
                    outcome?;
                }
            } else {
                let outcome = self.count_step().and_then(|()| self.act(action));
                self.wants_notes |=
                    outcome.is_err() && matches!(action, Action::Expect(_) | Action::Wait(..));
                // A mistake in strict mode is the cause of whatever else went wrong.
                (self.world.settle(self.out).and(outcome)).map_err(at_line)?;
            }
        }
        Ok(())
    }

    fn count_step(&mut self) -> Outcome<()> {
        self.steps += 1;
        if self.steps > MAX_STEPS {
            fail!("a script runs at most {MAX_STEPS} statements and turns of loops");
        }
        self.world.check_interrupt()
    }

    fn act(&mut self, action: &Action) -> Outcome<()> {
        match action {
            Action::Store(target, value) => {
                let value = self.value(value)?;
                match target.node {
                    Node::Variable(slot) if slot == self.variables.len() => {
                        self.variables.push(value)
                    }
                    Node::Variable(slot) => self.variables[slot] = value,
                    Node::Slice(..) => self.memory(target)?.write(&value.memory().read()?)?,
                    _ => {
                        let place = self.place(target)?;
                        self.store(&place, value.number())?;
                    }
                }
            }
            Action::Expect(condition) => match self.why_false(condition)? {
                Some(values) => fail!("the expectation failed\n{values}"),
                None => self.expectations += 1,
            },
            Action::Wait(condition, limit) => {
                let limit = self.number(limit)?;
                let mut wait = self.world.begin_wait(Duration::from_nanos(limit));
                while let Some(values) = self.why_false(condition)? {
                    if !self.world.tick(&mut wait, self.out)? {
                        self.world.has_timed_out = true;
                        fail!(
                            "still not so after {}\n{values}",
                            show::quantity(limit, Type::Time)
                        );
                    }
                }
                self.expectations += 1;
            }
            Action::Evaluate(term) => drop(self.value(term)?),
            Action::Show(term) => {
                let shown = show::value(&self.value(term)?, term.ty)?;
                writeln!(self.out, "{shown}")?;
            }
            Action::Repeat(..) | Action::Test(..) => unreachable!("`block` runs these"),
        }
        Ok(())
    }

    /// The values that make a condition false, if it is.
    fn why_false(&mut self, condition: &Term) -> Outcome<Option<String>> {
        Ok(match &condition.node {
            Node::Binary(Binary::And, left, right) => match self.why_false(left)? {
                None => self.why_false(right)?,
                values => values,
            },
            Node::Binary(Binary::Or, left, right) => match self.why_false(left)? {
                Some(first) => {
                    (self.why_false(right)?).map(|second| format!("{first}\nor\n{second}"))
                }
                None => None,
            },
            Node::Binary(Binary::Compare(comparison), left, right) => {
                let values = [&self.value(left)?, &self.value(right)?];
                match holds(*comparison, values)? {
                    true => None,
                    false => Some(show::sides(values, [left.ty, right.ty])?),
                }
            }
            _ => (self.number(condition)? == 0).then(|| "the condition is 0".into()),
        })
    }

    fn number(&mut self, term: &Term) -> Outcome<u64> {
        Ok(self.value(term)?.number())
    }

    fn memory(&mut self, term: &Term) -> Outcome<View> {
        Ok(self.value(term)?.memory())
    }

    fn place(&mut self, term: &Term) -> Outcome<Place> {
        Ok(match &term.node {
            Node::Variable(slot) => Place::Variable(*slot),
            Node::Register(owner, register) => {
                Place::Register(self.value(owner)?.page(), register.offset)
            }
            Node::Field(word, field) => Place::Field(self.place(word)?.into(), *field),
            Node::Element(of, index, size) => {
                Place::Memory(self.memory(of)?.element(self.number(index)?, *size)?)
            }
            _ => Place::Temporary(self.number(term)?),
        })
    }

    fn load(&self, place: &Place) -> Outcome<u64> {
        match place {
            Place::Variable(slot) => Ok(self.variables[*slot].number()),
            Place::Register(page, offset) => page.load(*offset, 8),
            Place::Memory(view) => view.number(),
            Place::Field(word, field) => Ok(field.get(self.load(word)?)),
            Place::Temporary(value) => Ok(*value),
        }
    }

    fn store(&mut self, place: &Place, value: u64) -> Outcome<()> {
        match place {
            Place::Variable(slot) => self.variables[*slot] = value.into(),
            Place::Register(page, offset) => page.store(*offset, 8, value)?,
            Place::Memory(view) => view.set_number(value)?,
            Place::Field(word, field) => self.store(word, field.with(self.load(word)?, value))?,
            Place::Temporary(_) => unreachable!("the checker refuses such a store"),
        }
        Ok(())
    }

    fn value(&mut self, term: &Term) -> Outcome<Value> {
        Ok(match &term.node {
            Node::Constant(value) => value.clone(),
            Node::Variable(slot) => match &self.variables[*slot] {
                Value::Gone => fail!("a variable here names something that restore() has removed"),
                value => value.clone(),
            },
            Node::Live(index) => self.world.live_adapter(*index)?.into(),
            Node::Unary(unary, operand) => unary.apply(self.number(operand)?).into(),
            Node::Binary(binary, left, right) => self.binary(*binary, left, right)?,
            Node::Bounded(inner, bound) => {
                let value = self.number(inner)?;
                bound.check(value, term.ty).map_err(Failure)?;
                value.into()
            }
            Node::Register(..) | Node::Field(..) | Node::Element(..) => {
                let place = self.place(term)?;
                self.load(&place)?.into()
            }
            Node::Slice(of, [start, end]) => {
                let view = self.memory(of)?;
                let start = start.as_ref().map_or(Ok(0), |start| self.number(start))?;
                let end = end
                    .as_ref()
                    .map_or(Ok(view.length as u64), |end| self.number(end))?;
                view.slice(start, end)?.into()
            }
            Node::Item(of, index) => self.value(of)?.record()[*index].clone(),
            Node::Property(of, property) => (property.get)(&self.value(of)?)?,
            Node::Pack(base, fields) => {
                let mut word = self.number(base)?;
                for (field, value) in fields {
                    word = field.with(word, self.number(value)?);
                }
                word.into()
            }
            Node::Fill(of, stores) => {
                let view = self.memory(of)?;
                for &(offset, size, ref value) in stores {
                    let member = view.slice(offset as u64, (offset + size) as u64)?;
                    member.set_number(self.number(value)?)?;
                }
                view.into()
            }
            Node::Call(function, terms) => {
                let evaluate = |(name, term): &(_, Term)| Ok((*name, self.value(term)?, term.ty));
                let arguments = terms.iter().map(evaluate).collect::<Outcome<_>>()?;
                let mut call = Call::new(self.world, self.variables, self.out, arguments);
                let outcome = (function.run)(&mut call);
                // Functions of `Reach::Subnet` give the adapters no work, so notes cannot explain their failure.
                outcome.inspect_err(|_| self.wants_notes = function.reach != Reach::Subnet)?
            }
        })
    }

    fn binary(&mut self, binary: Binary, left: &Term, right: &Term) -> Outcome<Value> {
        let first = self.value(left)?;
        Ok(match binary {
            Binary::Or => (first.number() != 0 || self.number(right)? != 0).into(),
            Binary::And => (first.number() != 0 && self.number(right)? != 0).into(),
            Binary::Compare(comparison) => holds(comparison, [&first, &self.value(right)?])?.into(),
            Binary::Arithmetic(arithmetic) => {
                match arithmetic.apply(first.number(), self.number(right)?) {
                    Some(value) => value.into(),
                    None => fail!("division by zero"),
                }
            }
        })
    }
}

fn holds(comparison: Comparison, [left, right]: [&Value; 2]) -> Outcome<bool> {
    let order = || -> Outcome<_> {
        Ok(match left {
            Value::Number(left) => left.cmp(&right.number()),
            _ => left.memory().read()?.cmp(&right.memory().read()?),
        })
    };
    let lower_case = |side: &Value| side.memory().text().map(|text| text.to_lowercase());
    Ok(match comparison {
        Comparison::Equal => order()?.is_eq(),
        Comparison::Unequal => order()?.is_ne(),
        Comparison::Less => order()?.is_lt(),
        Comparison::AtMost => order()?.is_le(),
        Comparison::Greater => order()?.is_gt(),
        Comparison::AtLeast => order()?.is_ge(),
        Comparison::Contains => lower_case(left)?.contains(&lower_case(right)?),
    })
}
