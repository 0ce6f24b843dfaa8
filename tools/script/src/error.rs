//! Why a script was refused, or stopped.

use std::fmt::{self, Display, Formatter};

/// The most characters of a script's line or word that a message repeats.
const QUOTED: usize = 160;

/// When a script went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The script was refused, and none of it ran.
    Invalid,
    /// An expectation or a call failed while it ran.
    Failed,
}

/// What went wrong, and where. It displays as a report of several lines.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Error {
    /// Whether any of the script ran.
    pub kind: ErrorKind,
    /// The name that the script was given.
    pub file: String,
    /// The line, from 1.
    pub line: usize,
    /// The text of that line.
    pub text: String,
    /// What went wrong. Further lines give the values, and what the adapters have to say.
    pub message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, file: &str, source: &str, problem: Problem) -> Self {
        let text = crate::syntax::lines(source).nth(problem.line - 1);
        Self {
            kind,
            file: file.into(),
            line: problem.line,
            text: printable(&text.unwrap_or_default().trim().replace('\t', " ")),
            message: problem.message,
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut lines = self.message.lines();
        let first = lines.next().unwrap_or_default();
        write!(f, "{}:{}: {first}", self.file, self.line)?;
        if !self.text.is_empty() {
            write!(f, "\n  | {}", self.text)?;
        }
        lines.try_for_each(|line| write!(f, "\n  {line}"))
    }
}

impl std::error::Error for Error {}

/// A script's own text, made short and harmless to a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::new();
    for (count, character) in text.chars().enumerate() {
        match character {
            _ if count == QUOTED => return shown + "...",
            _ if character.is_control() => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    shown
}

/// A message about a line.
#[derive(Debug)]
pub(crate) struct Problem {
    pub(crate) line: usize,
    pub(crate) message: String,
}

impl Problem {
    /// Renumbers it for a file that follows so many lines of others.
    pub(crate) fn after(self, lines: usize) -> Self {
        Self {
            line: self.line + lines,
            ..self
        }
    }
}

/// Why a running statement stopped. The interpreter adds the line.
#[derive(Debug)]
pub(crate) struct Failure(pub(crate) String);

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

pub(crate) type Checked<T> = Result<T, Problem>;
pub(crate) type Outcome<T> = Result<T, Failure>;

/// Returns a [`Problem`].
macro_rules! refuse {
    ($line:expr, $($message:tt)*) => {
        return Err($crate::error::Problem { line: $line, message: format!($($message)*) })
    };
}

/// Returns a [`Failure`].
macro_rules! fail {
    ($($message:tt)*) => {
        return Err($crate::error::Failure(format!($($message)*)))
    };
}

pub(crate) use {fail, refuse};
