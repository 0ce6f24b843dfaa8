//! The report of a run in conformance mode: what the drivers did wrong, and what they used.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use ehca_mmio::completion::Status;
use ehca_mmio::event::{EventCode, Notification};
use ehca_mmio::hypercall::{Opcode, ReturnCode};
use ehca_mmio::work::Operation;
use ehca_mmio::{Access, BLOCKS, Constants};
use serde::{Deserialize, Serialize};

use crate::mistake::Mistake;
use crate::trace::Traced;

const MAX_FINDINGS: usize = 256;
const COLUMNS: usize = 100;

/// The calls that IBM's headers name, and the adapter refuses.
const UNIMPLEMENTED: [Opcode; 7] = [
    Opcode::H_GET_TRACE_BUFFER,
    Opcode::H_RESIZE_MR,
    Opcode::H_CREATE_RPT,
    Opcode::H_REMOVE_RPT,
    Opcode::H_GET_HCA_INFO,
    Opcode::H_GET_PERF_COUNT,
    Opcode::H_MANAGE_TRACE,
];

type Counts = BTreeMap<String, u64>;

/// What [`Subnet::conformance`](crate::Subnet::conformance) gives. Each table says how often a name was
/// used, and leaves out those that never were.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Conformance {
    /// The first 256 different driver mistakes.
    pub findings: Vec<Finding>,
    /// Loads and stores. Entries that a shadow announced count as `sq_total` and `rq_total`.
    pub registers: BTreeMap<String, u64>,
    /// Hypercalls.
    pub hypercalls: BTreeMap<String, u64>,
    /// Sends that started, and receives that completed.
    pub operations: BTreeMap<String, u64>,
    /// Entries of event queues and notification queues.
    pub events: BTreeMap<String, u64>,
    /// The statuses of failed completions, and the return codes of failed hypercalls.
    pub errors: BTreeMap<String, u64>,
}

/// A mistake, and whose it was.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// The adapter's index.
    pub adapter: usize,
    /// What its driver did.
    pub mistake: Mistake,
}

fn add(counts: &mut Counts, name: Option<&str>, count: u64) {
    let Some(name) = name else { return };
    match counts.get_mut(name) {
        Some(total) => *total = total.saturating_add(count),
        None => drop(counts.insert(name.into(), count)),
    }
}

impl Conformance {
    /// Adds the report of another run, as of another test of one suite.
    pub fn merge(&mut self, other: &Self) {
        for finding in &other.findings {
            self.add_finding(finding.adapter, &finding.mistake);
        }
        for (ours, theirs) in [
            (&mut self.registers, &other.registers),
            (&mut self.hypercalls, &other.hypercalls),
            (&mut self.operations, &other.operations),
            (&mut self.events, &other.events),
            (&mut self.errors, &other.errors),
        ] {
            (theirs.iter()).for_each(|(name, &count)| add(ours, Some(name), count));
        }
    }

    pub(crate) fn add_finding(&mut self, adapter: usize, mistake: &Mistake) {
        let is_same = |old: &Finding| old.adapter == adapter && old.mistake.is_like(mistake);
        match self.findings.iter().position(is_same) {
            Some(place) => self.findings[place].mistake.count += mistake.count,
            None if self.findings.len() < MAX_FINDINGS => self.findings.push(Finding {
                adapter,
                mistake: mistake.clone(),
            }),
            None => {}
        }
    }

    pub(crate) fn count_register(&mut self, name: &str) {
        add(&mut self.registers, Some(name), 1);
    }

    pub(crate) fn count(&mut self, event: &Traced) {
        match *event {
            Traced::Hypercall { opcode, code, .. } => {
                add(&mut self.hypercalls, opcode.name(), 1);
                if !matches!(code, ReturnCode::H_SUCCESS | ReturnCode::H_PAGE_REGISTERED) {
                    add(&mut self.errors, code.name(), 1);
                }
            }
            Traced::Doorbell { register, .. } if register.ends_with("_total") => {
                self.count_register(register)
            }
            Traced::Fetched { operation, .. }
            | Traced::Completion {
                operation: operation @ (Operation::RECV | Operation::RECV_RDMA_WITH_IMM),
                status: Status::SUCCESS,
                ..
            } => add(&mut self.operations, operation.name(), 1),
            Traced::Completion { status, .. } if status != Status::SUCCESS => {
                add(&mut self.errors, status.name(), 1)
            }
            Traced::Event { name, .. } if !name.is_empty() => add(&mut self.events, Some(name), 1),
            _ => {}
        }
    }
}

fn names(set: Constants) -> impl Iterator<Item = &'static str> {
    set.values.iter().map(|&(name, _)| name)
}

/// Writes a list under a heading, on as many lines as it needs.
fn write_list(f: &mut Formatter<'_>, heading: &str, items: &[impl AsRef<str>]) -> fmt::Result {
    let mut line = format!("  {heading}:");
    for (index, item) in items.iter().map(AsRef::as_ref).enumerate() {
        if line.len() + item.len() + 2 > COLUMNS {
            writeln!(f, "{}", std::mem::replace(&mut line, "   ".into()))?;
        }
        line += &format!(" {item}{}", if index + 1 < items.len() { "," } else { "" });
    }
    match items {
        [] => Ok(()),
        _ => writeln!(f, "{line}"),
    }
}

fn write_table(
    f: &mut Formatter<'_>,
    title: &str,
    counts: &Counts,
    all: impl Iterator<Item = &'static str>,
) -> fmt::Result {
    let unused: Vec<_> = all.filter(|&name| !counts.contains_key(name)).collect();
    let used = counts.iter().map(|(name, count)| format!("{name} {count}"));
    let total = counts.len() + unused.len();
    writeln!(f, "{title}: {} of {total}", counts.len())?;
    write_list(f, "Used", &used.collect::<Vec<_>>())?;
    write_list(f, "Not used", &unused)
}

impl Display for Conformance {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let registers = (BLOCKS.iter().flat_map(|block| block.registers))
            .filter(|register| register.access != Access::Unused)
            .map(|register| register.name)
            .chain(["sq_total", "rq_total"]);
        let is_implemented = |name: &&str| UNIMPLEMENTED.iter().all(|it| it.name() != Some(name));
        let hypercalls = names(Opcode::CONSTANTS).filter(is_implemented);
        let events = (["COMPLETION"].into_iter())
            .chain(names(EventCode::CONSTANTS))
            .chain(names(Notification::CONSTANTS));
        let errors = names(Status::CONSTANTS).filter(|&name| name != "SUCCESS");
        write_table(f, "Registers", &self.registers, registers)?;
        write_table(f, "Hypercalls", &self.hypercalls, hypercalls)?;
        let operations = names(Operation::CONSTANTS);
        write_table(f, "Operations", &self.operations, operations)?;
        write_table(f, "Events", &self.events, events)?;
        write_table(f, "Error paths", &self.errors, errors)?;
        match self.findings.len() {
            0 => writeln!(f, "Conformance: no findings"),
            1 => writeln!(f, "Conformance: 1 finding"),
            count => writeln!(f, "Conformance: {count} findings"),
        }?;
        (self.findings.iter()).try_for_each(|finding| writeln!(f, "  {finding}"))
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "hca{}: {}", self.adapter, self.mistake)
    }
}
