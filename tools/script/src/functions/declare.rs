//! How a function is declared, and what it is given when called.

use std::fmt::{self, Display, Formatter};
use std::io::Write;
use std::time::Duration;

use crate::error::Outcome;
use crate::limits::{DEFAULT_WAIT, MAX_WAIT};
use crate::types::Type;
use crate::value::Value;
use crate::world::World;

/// A [`Shape`](crate::types::Shape), and the function that fills it in.
macro_rules! record {
    ($shape:ident = $title:literal, fn $make:ident($($input:ident: $input_type:ty),*) {
        $($member:ident: $ty:expr => $value:expr,)*
    }) => {
        pub(super) const $shape: $crate::types::Type = $crate::types::Type::Record(&$crate::types::Shape {
            name: $title,
            members: &[$((stringify!($member), $ty)),*],
        });

        fn $make($($input: $input_type),*) -> $crate::value::Value {
            $crate::value::Value::Record([$($value.into()),*].into())
        }
    };
}

/// A [`Set`](crate::names::Set) whose values are places in a list.
macro_rules! choices {
    ($set:ident = $title:literal, $list:ident: $type:ty { $($name:ident => $value:expr,)* }) => {
        pub(super) const $list: &[$type] = &[$($value),*];
        pub(super) const $set: $crate::names::Set = {
            #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
            enum Place { $($name),* }
            let values = &[$((stringify!($name), Place::$name as i128)),*];
            $crate::names::Set { name: $title, values }
        };
    };
}

/// How much of the emulator a session can see. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    Adapter,
    Subnet,
    Packets,
}

impl Reach {
    /// Why a session with this reach has no more.
    pub(crate) fn limit(self) -> &'static str {
        match self {
            Self::Adapter => "with --pci, a script sees only what a guest can",
            _ => {
                "with --dir, the server has the subnet: `ehca trace` follows its packets, and a script cannot save it"
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Given {
    Always,
    /// By place or by name, or not at all.
    Optionally,
    ByName,
    /// Any number of times, by place.
    Many,
}

pub(crate) struct Parameter {
    pub(crate) name: &'static str,
    pub(crate) ty: Type,
    pub(crate) given: Given,
    /// The largest number or time that it takes.
    pub(crate) most: u64,
}

type Run = fn(&mut Call<'_>) -> Outcome<Value>;

pub(crate) struct Function {
    pub(crate) name: &'static str,
    pub(crate) about: &'static str,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) gives: Type,
    pub(crate) reach: Reach,
    pub(crate) run: Run,
}

impl Function {
    pub(super) fn new(name: &'static str, run: Run) -> Self {
        Self {
            name,
            about: "",
            parameters: Vec::new(),
            gives: Type::Nothing,
            reach: Reach::Adapter,
            run,
        }
    }

    pub(super) fn about(self, about: &'static str) -> Self {
        Self { about, ..self }
    }

    pub(super) fn gives(self, gives: Type) -> Self {
        Self { gives, ..self }
    }

    pub(super) fn reach(self, reach: Reach) -> Self {
        Self { reach, ..self }
    }

    fn parameter(mut self, name: &'static str, ty: Type, given: Given) -> Self {
        let most = match ty {
            Type::Time => MAX_WAIT.as_nanos() as u64,
            _ => u64::MAX,
        };
        self.parameters.push(Parameter {
            name,
            ty,
            given,
            most,
        });
        self
    }

    pub(super) fn takes(self, name: &'static str, ty: Type) -> Self {
        self.parameter(name, ty, Given::Always)
    }

    pub(super) fn may_take(self, name: &'static str, ty: Type) -> Self {
        self.parameter(name, ty, Given::Optionally)
    }

    pub(super) fn option(self, name: &'static str, ty: Type) -> Self {
        self.parameter(name, ty, Given::ByName)
    }

    pub(super) fn many(self, name: &'static str, ty: Type) -> Self {
        self.parameter(name, ty, Given::Many)
    }

    /// Bounds the last parameter, so that a cast of its value loses nothing.
    pub(super) fn most(mut self, most: impl Into<u64>) -> Self {
        self.parameters.last_mut().expect("it follows one").most = most.into();
        self
    }

    /// Bounds the last parameter, which is one of a list of choices.
    pub(super) fn choice(self) -> Self {
        let set = self.parameters.last().and_then(|last| last.ty.set());
        let count = set.expect("it follows a set").values.len();
        self.most(count as u64 - 1)
    }
}

/// The signature. `modify` has too many options to list.
impl Display for Function {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let spell = |parameter: &Parameter| match parameter.given {
            Given::Always => parameter.name.to_string(),
            Given::Optionally => format!("[{}]", parameter.name),
            Given::ByName => format!("{}=", parameter.name),
            Given::Many => format!("{}...", parameter.name),
        };
        let mut parts: Vec<_> = self.parameters.iter().map(spell).collect();
        if parts.len() > 16 {
            parts.splice(1.., ["MEMBER=".into(), "...".into()]);
        }
        write!(f, "{}({})", self.name, parts.join(", "))
    }
}

pub(crate) struct Call<'a> {
    pub(super) world: &'a mut World,
    pub(super) variables: &'a mut [Value],
    pub(super) out: &'a mut dyn Write,
    pub(super) arguments: Vec<(&'static str, Value, Type)>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(
        world: &'a mut World,
        variables: &'a mut [Value],
        out: &'a mut dyn Write,
        arguments: Vec<(&'static str, Value, Type)>,
    ) -> Self {
        Self {
            world,
            variables,
            out,
            arguments,
        }
    }

    pub(super) fn each(&self, name: &str) -> impl Iterator<Item = (&Value, Type)> {
        let named = self
            .arguments
            .iter()
            .filter(move |argument| argument.0 == name);
        named.map(|(_, value, ty)| (value, *ty))
    }

    pub(super) fn given(&self, name: &str) -> Option<&Value> {
        self.each(name).next().map(|(value, _)| value)
    }

    /// An argument that is always given.
    pub(super) fn get(&self, name: &str) -> &Value {
        self.given(name).expect("the checker has found it")
    }

    pub(super) fn number(&self, name: &str) -> Option<u64> {
        self.given(name).map(Value::number)
    }

    pub(super) fn or(&self, name: &str, default: u64) -> u64 {
        self.number(name).unwrap_or(default)
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        self.or(name, 0) != 0
    }

    pub(super) fn chosen<T: Copy>(&self, name: &str, choices: &[T]) -> Option<T> {
        self.number(name).map(|place| choices[place as usize])
    }

    pub(super) fn time(&self, name: &str) -> Option<Duration> {
        self.number(name).map(Duration::from_nanos)
    }

    pub(super) fn patience(&self) -> Duration {
        self.time("within").unwrap_or(DEFAULT_WAIT)
    }
}

/// A fraction, or a whole number with a sign.
pub(super) fn real(value: &Value, ty: Type) -> f64 {
    match ty {
        Type::Fraction => f64::from_bits(value.number()),
        _ => value.number().cast_signed() as f64,
    }
}
