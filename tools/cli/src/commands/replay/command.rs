//! The words that move a replay, told apart from statements of the poke language.

use anyhow::bail;
use ehca_script::Session;

use super::breakpoint::{Breakpoint, KINDS, parse_number};

pub(super) const HELP: &str = "\
Moving through the recording
  next [N]                                  runs N events, or one
  back [N]                                  goes back N events, or one
  continue [mistake]                        runs to the next driver mistake
  continue register NAME                    ... to a load, a store or a doorbell of that register
  continue hypercall NAME                   ... to that hypercall
  continue request ID                       ... to what next happens to that work request
  continue memory [hcaN] ADDRESS [LENGTH]   ... to a DMA that reads or writes there
Each first undoes whatever you have changed. If you have a variable called next, write `next 1`.";

pub(super) enum Command {
    Next(u64),
    Back(u64),
    Continue(Breakpoint),
    Help,
}

impl Command {
    /// Gives `None` for a statement. Its words are in lower case.
    pub(super) fn parse(words: &[&str], session: &Session) -> Option<anyhow::Result<Self>> {
        let (&verb, rest) = words.split_first()?;
        // No statement has a number or a name straight after a variable.
        let is_argument = |word: &&str| KINDS.contains(word) || parse_number(word).is_ok();
        let count = || match *rest {
            [] => Ok(1),
            [count] => parse_number(count),
            _ => bail!("`{verb}` takes a number of events, or nothing"),
        };
        Some(match (verb, rest) {
            ("help" | "?", ["next" | "back" | "continue"]) => Ok(Self::Help),
            _ if session.has_variable(verb) && !rest.first().is_some_and(is_argument) => {
                return None;
            }
            ("next", _) => count().map(Self::Next),
            ("back", _) => count().map(Self::Back),
            ("continue", _) => Breakpoint::parse(rest).map(Self::Continue),
            _ => return None,
        })
    }
}
