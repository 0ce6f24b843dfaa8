//! Fault rules.

use std::time::Duration;

use ehca_device::{Action, Fault, Subnet};

use crate::packets::KINDS;
use crate::{SimAdapter, remember};

#[repr(C)]
pub struct SimFault<'a> {
    action: u32,
    kind: u32,
    adapter: Option<&'a SimAdapter>,
    qp: u32,
    rate: f64,
    seed: u64,
    nth: u64,
    limit: u64,
    delay_ns: u64,
    opcode: u64,
    code: i64,
}

/// In C a member that is left out is 0, and means "any".
fn given<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

impl SimFault<'_> {
    fn to_rule(&self) -> Result<Fault, &'static str> {
        let mut rule = Fault::new(match self.action {
            1 => Action::Drop,
            2 => Action::Delay(Duration::from_nanos(self.delay_ns)),
            3 => Action::Duplicate,
            4 => Action::Reorder,
            5 => Action::Corrupt,
            6 => Action::FailHypercall {
                opcode: given(self.opcode),
                code: self.code,
            },
            7 => Action::LoseInterrupt,
            _ => return Err("a fault's action is one of enum ehca_sim_action"),
        });
        if let Some(kind) = given(self.kind) {
            let kind = KINDS.get(kind as usize - 1);
            rule.kind = Some(*kind.ok_or("a fault's kind is 0 or one of enum ehca_sim_kind")?);
        }
        rule.adapter = self.adapter.map(|sim| sim.adapter.index());
        (rule.qp, rule.rate, rule.seed) = (given(self.qp), given(self.rate), self.seed);
        (rule.nth, rule.limit) = (given(self.nth), given(self.limit));
        Ok(rule)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_inject(subnet: &Subnet, fault: &SimFault<'_>) -> i64 {
    let id = remember(fault.to_rule()).and_then(|rule| remember(subnet.inject(rule)));
    id.map_or(-1, |id| id.number().cast_signed())
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_fired(subnet: &Subnet, fault: i64) -> u64 {
    let mut rules = subnet.status().faults.into_iter();
    let rule = rules.find(|rule| rule.id.number().cast_signed() == fault);
    rule.map_or(0, |rule| rule.fired)
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_clear_faults(subnet: &Subnet) {
    subnet.clear_faults();
}
