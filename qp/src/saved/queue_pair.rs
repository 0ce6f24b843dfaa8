//! Saving and restoring a whole transport.

use ehca_mmio::control::QpState;
use ehca_mmio::hypercall::QpKind;
use ehca_mmio::query::ErrorCause;
use zerocopy::IntoBytes;

use super::format::{self, Service, TransportState};
use super::{Inconsistency, check};
use crate::path::Path;
use crate::{Config, MAX_MTU, Nanos, QueuePair, Transport};

impl From<Transport> for Service {
    fn from(transport: Transport) -> Self {
        match transport {
            Transport::Rc => Self::Rc,
            Transport::Uc => Self::Uc,
            Transport::Ud => Self::Ud,
        }
    }
}

impl From<Service> for Transport {
    fn from(service: Service) -> Self {
        match service {
            Service::Rc => Self::Rc,
            Service::Uc => Self::Uc,
            Service::Ud => Self::Ud,
        }
    }
}

/// Copies each member to a structure that has the same ones.
macro_rules! copy_path {
    ($value:expr, $from:path => $to:path) => {
        copy_path!($value, $from => $to: dlid, pkey_index, service_level, has_grh, path_bits, port,
            static_rate, timeout, retry_count, rnr_retry_count)
    };
    ($value:expr, $from:path => $to:path: $($member:ident),*) => {{
        let $from { $($member),* } = $value;
        $to { $($member),* }
    }};
}

impl QueuePair {
    /// All of its state but its [`Config`].
    pub fn save(&self) -> TransportState {
        let Self {
            config: _,
            alias_port,
            is_qp0,
            state,
            enabled,
            cause,
            primary,
            destination_qp,
            qkey,
            mtu,
            requester_next,
            ref requester,
            ref responder,
            ref registers,
        } = *self;
        let words = (registers.as_bytes().as_chunks().0.iter()).map(|&it| u64::from_be_bytes(it));
        TransportState {
            alias_port,
            is_qp0,
            state: state.0,
            enabled,
            cause: cause.0,
            primary: copy_path!(primary, Path => format::Path),
            destination_qp,
            qkey,
            mtu,
            requester_next,
            requester: requester.save(),
            responder: responder.save(),
            registers: ((0..).step_by(8).zip(words).filter(|&(_, word)| word != 0)).collect(),
        }
    }

    /// The transport that was saved, with each time passed through `rebase`.
    ///
    /// It refuses any state from which a later call could panic or never end. The caller checks the counts
    /// of entries against its rings.
    pub fn restore(
        config: Config,
        saved: &TransportState,
        rebase: &dyn Fn(Nanos) -> Nanos,
    ) -> Result<Self, Inconsistency> {
        let mut qp = Self {
            alias_port: saved.alias_port,
            is_qp0: saved.is_qp0,
            state: QpState(saved.state),
            enabled: saved.enabled,
            cause: ErrorCause(saved.cause),
            primary: copy_path!(saved.primary, format::Path => Path),
            destination_qp: saved.destination_qp,
            qkey: saved.qkey,
            mtu: saved.mtu,
            requester_next: saved.requester_next,
            ..Self::new(config)
        };
        for &(offset, word) in &*saved.registers {
            let words = qp.registers.as_mut_bytes().as_chunks_mut().0;
            let register = (words.get_mut(usize::from(offset / 8))).filter(|_| offset % 8 == 0);
            *register.ok_or("a queue pair has no such register")? = word.to_be_bytes();
        }
        qp.check_attributes()?;
        qp.restore_requester(&saved.requester, rebase)?;
        qp.restore_responder(&saved.responder)?;
        Ok(qp)
    }

    /// Whether it takes packets.
    pub(crate) fn is_live(&self) -> bool {
        !matches!(self.state, QpState::RESET | QpState::INIT | QpState::ERR)
    }

    fn check_attributes(&self) -> Result<(), Inconsistency> {
        let (path, transport) = (&self.primary, self.config.transport);
        let is_shared_queue = self.config.kind == QpKind::SRQ;
        let is_possible = match self.state {
            QpState::RESET | QpState::INIT | QpState::RTR | QpState::ERR => true,
            QpState::RTS | QpState::SQD => !is_shared_queue,
            QpState::SQE => !is_shared_queue && transport != Transport::Rc,
            _ => false,
        };
        check(
            is_possible,
            "a queue pair is in a state that it cannot have",
        )?;
        let has_mtu = self.mtu.is_power_of_two() && (256..=MAX_MTU).contains(&self.mtu);
        let needs_mtu = self.is_live() && !is_shared_queue && transport != Transport::Ud;
        check(
            has_mtu || (self.mtu == 0 && !needs_mtu),
            "a queue pair has no valid MTU",
        )?;
        check(
            path.service_level <= 15
                && path.path_bits <= 127
                && path.timeout <= 31
                && path.retry_count.max(path.rnr_retry_count) <= 7
                && self.destination_qp <= 0xff_ffff,
            "a queue pair's path has a value out of range",
        )
    }
}
