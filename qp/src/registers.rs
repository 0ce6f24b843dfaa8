//! Loads from and stores to the transport's part of a queue pair's register page.

use ehca_mmio::control::QpState;
use ehca_mmio::qpedmm::{self, HipzQpedmm, qpedx_hcr};
use ehca_mmio::qptemm::*;
use ehca_mmio::{Field, Register};
use zerocopy::IntoBytes;

use crate::{Host, Port, QueuePair};

impl QueuePair {
    /// The register at `offset` of the page, or 0 if the transport has none there.
    #[inline]
    pub fn load(&self, offset: u64, ports: &[Port]) -> u64 {
        let within = (offset as usize).wrapping_sub(HipzQpedmm::LAYOUT.base);
        match self
            .registers
            .as_bytes()
            .get(within..)
            .and_then(<[u8]>::first_chunk)
        {
            Some(bytes) => u64::from_be_bytes(*bytes),
            None => self.load_view(offset, ports),
        }
    }

    /// The `hipz_qptemm` registers, which are views of other state.
    fn load_view(&self, offset: u64, ports: &[Port]) -> u64 {
        let (path, alternate) = (&self.primary, self.alternate());
        let port = ports.get(usize::from(path.port).wrapping_sub(1));
        match offset {
            qpx_c::OFFSET => {
                let switch = if self.enabled {
                    qpx_c::ENABLED
                } else {
                    qpx_c::DISABLED
                };
                switch.mask() | qpx_c::STATE.put(self.state.0.into())
            }
            qpx_aer::OFFSET => qpx_aer::CAUSE.put(self.cause.0.into()),
            qpx_sqc::OFFSET => qpx_sqc::COUNT.put(self.outstanding_sends()),
            qpx_pmstate::OFFSET => qpx_pmstate::STATE.put(self.migration().0.into()),
            qpx_pkey::OFFSET => {
                let pkey = port.and_then(|port| port.pkeys.get(usize::from(path.pkey_index)));
                qpx_pkey::PKEY.put(pkey.map_or(0, |&pkey| pkey.into()))
            }
            qpx_qkey::OFFSET => qpx_qkey::QKEY.put(self.qkey.into()),
            qpx_dqp::OFFSET => qpx_dqp::NUMBER.put(self.destination_qp.into()),
            qpx_dlidp::OFFSET => {
                qpx_dlidp::GRH.put(path.has_grh.into()) | qpx_dlidp::DLID.put(path.dlid.into())
            }
            qpx_portp::OFFSET => qpx_portp::PORT.put(path.port.into()),
            qpx_slidp::OFFSET => qpx_slidp::SLID.put(port.map_or(0, |port| port.lid.into())),
            qpx_slidpp::OFFSET => qpx_slidpp::PATH_BITS.put(path.path_bits.into()),
            qpx_dlida::OFFSET => {
                qpx_dlida::GRH.put(alternate.has_grh.into())
                    | qpx_dlida::DLID.put(alternate.dlid.into())
            }
            qpx_porta::OFFSET => qpx_porta::PORT.put(alternate.port.into()),
            qpx_slvl::OFFSET => qpx_slvl::SERVICE_LEVEL.put(path.service_level.into()),
            qpx_ipd::OFFSET => qpx_ipd::STATIC_RATE.put(path.static_rate.into()),
            qpx_mtu::OFFSET => qpx_mtu::MTU.put(self.mtu_code().into()),
            qpx_lato::OFFSET => qpx_lato::TIMEOUT.put(path.timeout.into()),
            qpx_rlimit::OFFSET => qpx_rlimit::RETRY_COUNT.put(path.retry_count.into()),
            qpx_rnrlimit::OFFSET => qpx_rnrlimit::RNR_RETRY_COUNT.put(path.rnr_retry_count.into()),
            qpx_nspsn::OFFSET => qpx_nspsn::PSN.put(self.requester.next_psn.get().into()),
            qpx_rnrresp::OFFSET => qpx_rnrresp::TIMER.put(self.responder.rnr_timer.into()),
            qpx_nrr::OFFSET => qpx_nrr::DEPTH.put(self.responder.depth.into()),
            qpx_nrpsn::OFFSET => qpx_nrpsn::PSN.put(self.responder.expected.get().into()),
            _ => 0,
        }
    }

    /// Stores to `register`, which is one of [`qpedmm::BLOCK`].
    pub fn store(&mut self, register: &Register, value: u64, host: &mut impl Host) {
        if self.state == QpState::RESET {
            return;
        }
        if register.offset == qpedx_hcr::OFFSET {
            self.set_control(qpedx_hcr::HOLD_READS, qpedx_hcr::HOLD_READS.get(value));
            if qpedx_hcr::MIGRATE.is_set(value) && self.state != QpState::ERR {
                self.migrate(host);
            }
        } else {
            let within = register.offset as usize - qpedmm::BLOCK.layout.base;
            let bytes = (value & register.defined_bits()).to_be_bytes();
            self.registers.as_mut_bytes()[within..][..8].copy_from_slice(&bytes);
            self.follow_path();
        }
    }

    /// Changes one field of `qpedx_hcr`.
    pub(crate) fn set_control(&mut self, field: Field, value: u64) {
        let control = &mut self.registers.qpedx_hcr;
        control.set(field.with(control.get(), value));
    }
}
