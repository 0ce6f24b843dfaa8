//! The subnet's status, and the report of conformance mode.

use super::state::Fabric;
use crate::conformance::Conformance;
use crate::hca::Hca;
use crate::status::{FaultStatus, Status};

impl Fabric {
    pub(crate) fn conformance(&self) -> Conformance {
        let mut report = self.departed_report.clone().unwrap_or_default();
        (self.switch.adapters.iter()).for_each(|hca| hca.add_conformance(&mut report));
        report
    }

    pub(crate) fn status(&self) -> Status {
        let adapter = |hca: &Hca| hca.status(&|qp| self.switch.obstacle(hca, qp));
        let rule = |(id, fault, fired): (_, &crate::fault::Fault, _)| FaultStatus {
            id,
            fault: fault.clone(),
            fired,
        };
        Status {
            adapters: self.switch.adapters.iter().map(adapter).collect(),
            faults: self.link.faults.iter().map(rule).collect(),
            data_packets: self.switch.data_packets,
            roce: self.switch.ethernet.as_ref().map(|it| it.status()),
        }
    }
}
