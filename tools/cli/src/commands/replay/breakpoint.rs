//! What `continue` runs to.

use std::ops::RangeInclusive;

use anyhow::{Context, anyhow, bail};
use ehca_device::mmio::BLOCKS;
use ehca_device::mmio::hypercall::Opcode;
use ehca_device::{Played, TraceEvent, Traced};

use crate::arguments::number;

pub(super) const KINDS: [&str; 5] = ["mistake", "register", "hypercall", "request", "memory"];

pub(super) enum Breakpoint {
    Mistake,
    Register(&'static str),
    Hypercall(Opcode),
    Request(u64),
    /// Of one adapter, or of any.
    Memory(Option<usize>, RangeInclusive<u64>),
}

pub(super) fn parse_number(word: &str) -> anyhow::Result<u64> {
    number(word).map_err(|_| anyhow!("{word:?} is not a number"))
}

impl Breakpoint {
    /// Reads the words after `continue`, which are in lower case.
    pub(super) fn parse(words: &[&str]) -> anyhow::Result<Self> {
        Ok(match *words {
            [] | ["mistake"] => Self::Mistake,
            ["register", name] => {
                let mut registers = BLOCKS.iter().flat_map(|block| block.registers);
                let register = registers.find(|register| register.name == name);
                let unknown = || format!("there is no register {name:?}; `ehca regs` lists them");
                Self::Register(register.with_context(unknown)?.name)
            }
            ["hypercall", name] => {
                let mut opcodes = Opcode::CONSTANTS.values.iter();
                let opcode = opcodes.find(|(known, _)| known.eq_ignore_ascii_case(name));
                let unknown = || format!("there is no hypercall {name:?}; `help names` lists them");
                Self::Hypercall(Opcode(opcode.with_context(unknown)?.1 as u64))
            }
            ["request", id] => Self::Request(parse_number(id)?),
            ["memory", adapter, ref range @ ..]
                if let Some(index) = adapter.strip_prefix("hca") =>
            {
                let index =
                    (index.parse().ok()).with_context(|| format!("{adapter:?} is no adapter"))?;
                Self::Memory(Some(index), parse_range(range)?)
            }
            ["memory", ref range @ ..] => Self::Memory(None, parse_range(range)?),
            _ => bail!("that is no breakpoint; `help continue` lists them"),
        })
    }

    pub(super) fn is_hit(&self, played: &Played, traced: &[TraceEvent]) -> bool {
        let shows = |event: &TraceEvent| match (self, &event.what) {
            (Self::Mistake, Traced::Mistake { .. }) => true,
            // A shadow doorbell is rung with no store.
            (Self::Register(name), Traced::Doorbell { register, .. }) => name == register,
            (Self::Hypercall(wanted), Traced::Hypercall { opcode, .. }) => wanted == opcode,
            (Self::Request(id), _) => event.work_request == Some(*id),
            _ => false,
        };
        traced.iter().any(shows)
            || match self {
                Self::Register(name) => played.touches_register(name),
                Self::Memory(adapter, addresses) => played.touches_memory(*adapter, addresses),
                _ => false,
            }
    }
}

fn parse_range(words: &[&str]) -> anyhow::Result<RangeInclusive<u64>> {
    let (address, length) = match *words {
        [address] => (parse_number(address)?, 1),
        [address, length] => (parse_number(address)?, parse_number(length)?),
        _ => bail!("give an address, and a length if it is more than one byte"),
    };
    let last = length
        .checked_sub(1)
        .and_then(|more| address.checked_add(more));
    Ok(address..=last.context("the range is empty, or passes the last address")?)
}
