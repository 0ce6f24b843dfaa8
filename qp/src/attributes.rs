//! H_MODIFY_QP and H_QUERY_QP: state transitions, and the control block.

use ehca_mmio::completion::Status;
use ehca_mmio::control::{MigrationState, Mtu, QpBlock, QpMask, QpState};
use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::QpKind;
use ehca_mmio::qpedmm::qpedx_phh::{FLOW_LABEL, HOP_LIMIT, TRAFFIC_CLASS};
use ehca_mmio::query::ErrorCause;
use zerocopy::big_endian::{U32, U64};

use crate::{Config, Host, PKEYS, Psn, QueuePair, Transport};

/// Why a modification was refused. Nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadAttribute {
    /// No transition leads from the first state to the second.
    Transition(QpState, u32),
    /// The transition needs these attributes.
    Missing(QpMask),
    /// The transition cannot change these attributes.
    Forbidden(QpMask),
    /// This attribute is out of range.
    Value(QpMask, u32),
}

macro_rules! mask {
    ($($name:ident)|*) => { QpMask::empty()$(.union(QpMask::$name))* };
}

const ANY_TIME: QpMask = mask!(QP_STATE | QP_ENABLE);
/// What may change in every transition between INIT and SQE.
const WHILE_LIVE: QpMask =
    mask!(QKEY | RDMA_ATOMIC_CTRL | MIN_RNR_NAK_TIMER_FIELD | DISABLE_ETE_CREDIT_CHECK);
const PLACE: QpMask = mask!(PRIM_PHYS_PORT | PRIM_P_KEY_IDX);
const PEER: QpMask = mask!(RECEIVE_PSN | DEST_QP_NR | PATH_MTU);
const VECTOR: QpMask = mask!(
    SERVICE_LEVEL
        | SEND_GRH_FLAG
        | MAX_STATIC_RATE
        | DLID
        | SOURCE_PATH_BITS
        | TRAFFIC_CLASS
        | HOP_LIMIT
        | SOURCE_GID_IDX
        | FLOW_LABEL
        | DEST_GID
);
const LIMITS: QpMask = mask!(
    RETRY_COUNT | TIMEOUT | RNR_RETRY_COUNT | RDMA_ATOMIC_OUTST_DEST_QP | RDMA_NR_ATOMIC_RESP_RES
);
const ALTERNATE: QpMask = mask!(
    PATH_MIGRATION_STATE
        | ALT_PHYS_PORT
        | ALT_P_KEY_IDX
        | SERVICE_LEVEL_AL
        | SEND_GRH_FLAG_AL
        | RETRY_COUNT_AL
        | TIMEOUT_AL
        | MAX_STATIC_RATE_AL
        | DLID_AL
        | RNR_RETRY_COUNT_AL
        | SOURCE_PATH_BITS_AL
        | TRAFFIC_CLASS_AL
        | HOP_LIMIT_AL
        | SOURCE_GID_IDX_AL
        | FLOW_LABEL_AL
        | DEST_GID_AL
);

/// The attributes that a transition may change, if there is such a transition.
fn permitted(from: QpState, to: QpState) -> Option<QpMask> {
    use QpState as S;
    let extra = match (from, to) {
        (_, S::RESET | S::ERR) => return Some(ANY_TIME),
        (S::RESET | S::INIT, S::INIT) => PLACE,
        (S::INIT, S::RTR) => QpMask::PRIM_P_KEY_IDX | PEER | VECTOR | LIMITS | ALTERNATE,
        (S::RTR, S::RTS) => QpMask::SEND_PSN | LIMITS | ALTERNATE,
        (S::RTS | S::SQD, S::RTS) => ALTERNATE,
        (S::SQD, S::SQD) => PLACE | VECTOR | LIMITS | ALTERNATE,
        (S::RTS, S::SQD) | (S::SQE, S::RTS) => QpMask::empty(),
        _ => return None,
    };
    Some(ANY_TIME | WHILE_LIVE | extra)
}

/// Checks each masked attribute that has a range.
fn check_values(
    mask: QpMask,
    b: &QpBlock,
    config: &Config,
    host: &impl Host,
) -> Result<(), BadAttribute> {
    use QpMask as M;
    let slots = config.max_reads;
    // An Ethernet port has its address as both of its GIDs, and no packet can do without a GRH.
    let is_ethernet = config.features.contains(Features::ROCE);
    let (last_gid, grh_flags) = (is_ethernet.into(), is_ethernet.into()..=u32::MAX);
    let last_pkey = PKEYS as u32 - 1;
    let ports = (1..=u8::MAX)
        .take_while(|&number| host.port(number).is_some())
        .count() as u32;
    let ranges = [
        (M::PRIM_PHYS_PORT, b.prim_phys_port, 1..=ports),
        (M::ALT_PHYS_PORT, b.alt_phys_port, 1..=ports),
        (M::PRIM_P_KEY_IDX, b.prim_p_key_idx, 0..=last_pkey),
        (M::ALT_P_KEY_IDX, b.alt_p_key_idx, 0..=last_pkey),
        (
            M::RDMA_NR_ATOMIC_RESP_RES,
            b.rdma_nr_atomic_resp_res,
            0..=slots,
        ),
        (
            M::RDMA_ATOMIC_OUTST_DEST_QP,
            b.rdma_atomic_outst_dest_qp,
            0..=slots,
        ),
        (M::PATH_MIGRATION_STATE, b.path_migration_state, 1..=3),
        (M::DEST_QP_NR, b.dest_qp_nr, 0..=0xff_ffff),
        (
            M::MIN_RNR_NAK_TIMER_FIELD,
            b.min_rnr_nak_timer_field,
            0..=31,
        ),
        (M::PATH_MTU, b.path_mtu, 1..=5),
        (M::SERVICE_LEVEL, b.service_level, 0..=15),
        (M::SERVICE_LEVEL_AL, b.service_level_al, 0..=15),
        (M::RETRY_COUNT, b.retry_count, 0..=7),
        (M::RETRY_COUNT_AL, b.retry_count_al, 0..=7),
        (M::RNR_RETRY_COUNT, b.rnr_retry_count, 0..=7),
        (M::RNR_RETRY_COUNT_AL, b.rnr_retry_count_al, 0..=7),
        (M::TIMEOUT, b.timeout, 0..=31),
        (M::TIMEOUT_AL, b.timeout_al, 0..=31),
        (M::MAX_STATIC_RATE, b.max_static_rate, 0..=255),
        (M::MAX_STATIC_RATE_AL, b.max_static_rate_al, 0..=255),
        (M::DLID, b.dlid, 0..=0xffff),
        (M::DLID_AL, b.dlid_al, 0..=0xffff),
        (M::SOURCE_PATH_BITS, b.source_path_bits, 0..=127),
        (M::SOURCE_PATH_BITS_AL, b.source_path_bits_al, 0..=127),
        (M::TRAFFIC_CLASS, b.traffic_class, 0..=255),
        (M::TRAFFIC_CLASS_AL, b.traffic_class_al, 0..=255),
        (M::HOP_LIMIT, b.hop_limit, 0..=255),
        (M::HOP_LIMIT_AL, b.hop_limit_al, 0..=255),
        (M::FLOW_LABEL, b.flow_label, 0..=0xf_ffff),
        (M::FLOW_LABEL_AL, b.flow_label_al, 0..=0xf_ffff),
        (M::SOURCE_GID_IDX, b.source_gid_idx, 0..=last_gid),
        (M::SOURCE_GID_IDX_AL, b.source_gid_idx_al, 0..=last_gid),
        (M::SEND_GRH_FLAG, b.send_grh_flag, grh_flags.clone()),
        (M::SEND_GRH_FLAG_AL, b.send_grh_flag_al, grh_flags),
    ];
    let bad = ranges
        .into_iter()
        .find(|(bit, value, range)| mask.contains(*bit) && !range.contains(&value.get()));
    bad.map_or(Ok(()), |(bit, value, _)| {
        Err(BadAttribute::Value(bit, value.get()))
    })
}

fn word(value: impl Into<u32>) -> U32 {
    U32::new(value.into())
}

impl QueuePair {
    /// Applies the masked members of `block`, all or none.
    pub fn modify(
        &mut self,
        mask: QpMask,
        block: &QpBlock,
        host: &mut impl Host,
    ) -> Result<(), BadAttribute> {
        let from = self.state;
        let to = self.check_transition(mask, block)?;
        check_values(mask, block, &self.config, host)?;
        if to == QpState::RESET {
            *self = Self {
                alias_port: self.alias_port,
                is_qp0: self.is_qp0,
                ..Self::new(self.config)
            };
            return Ok(());
        }
        self.apply(mask, block, host);
        if from == QpState::RESET {
            self.set_migration(MigrationState::MIGRATED);
        }
        if mask.contains(QpMask::PATH_MIGRATION_STATE) {
            let wanted = MigrationState(block.path_migration_state.get() as u8);
            if wanted != MigrationState::MIGRATED || !self.migrate(host) {
                self.set_migration(wanted);
            }
        }
        if to == QpState::ERR && from != to {
            self.enter_error(ErrorCause::NONE, Status::RECEIVE_FLUSHED, host);
        }
        self.state = to;
        match (from, to) {
            (QpState::RTS, QpState::SQD) => self.begin_drain(host),
            (QpState::SQE, QpState::RTS) => self.recover_send_queue(host),
            _ => {}
        }
        Ok(())
    }

    /// The state that the call leads to.
    fn check_transition(&self, mask: QpMask, block: &QpBlock) -> Result<QpState, BadAttribute> {
        let from = self.state;
        if (mask - QpMask::QP_ENABLE).is_empty() {
            return Ok(from);
        }
        let wanted = if mask.contains(QpMask::QP_STATE) {
            block.qp_state.get()
        } else {
            from.0.into()
        };
        let illegal = BadAttribute::Transition(from, wanted);
        let to = QpState(wanted.try_into().map_err(|_| illegal)?);
        let is_srq = self.config.kind == QpKind::SRQ;
        let permitted = permitted(from, to)
            .filter(|_| !is_srq || to != QpState::RTS)
            .ok_or(illegal)?;
        let required = match (from, to) {
            _ if is_srq => QpMask::empty(),
            (QpState::RESET, QpState::INIT) if self.alias_port.is_none() => QpMask::PRIM_PHYS_PORT,
            (QpState::INIT, QpState::RTR) if self.config.transport != Transport::Ud => {
                match self.has(Features::ROCE) {
                    true => PEER | mask!(SEND_GRH_FLAG | SOURCE_GID_IDX | DEST_GID),
                    false => PEER | QpMask::DLID,
                }
            }
            (QpState::RTR, QpState::RTS) => QpMask::SEND_PSN,
            _ => QpMask::empty(),
        };
        if !permitted.contains(mask) {
            Err(BadAttribute::Forbidden(mask - permitted))
        } else if !mask.contains(required) {
            Err(BadAttribute::Missing(required - mask))
        } else {
            Ok(to)
        }
    }

    fn apply(&mut self, mask: QpMask, b: &QpBlock, host: &impl Host) {
        use QpMask as M;
        let (mut primary, mut alternate) = (self.primary, self.alternate());
        // Every value has been checked, so the casts lose nothing.
        macro_rules! take {
            ($($bit:ident: $member:ident => $target:expr,)*) => {
                $(if mask.contains(M::$bit) { $target = b.$member.get() as _; })*
            };
        }
        take! {
            QKEY: qkey => self.qkey,
            DEST_QP_NR: dest_qp_nr => self.destination_qp,
            RDMA_ATOMIC_CTRL: rdma_atomic_ctrl => self.responder.access,
            RDMA_NR_ATOMIC_RESP_RES: rdma_nr_atomic_resp_res => self.responder.depth,
            RDMA_ATOMIC_OUTST_DEST_QP: rdma_atomic_outst_dest_qp => self.requester.depth,
            MIN_RNR_NAK_TIMER_FIELD: min_rnr_nak_timer_field => self.responder.rnr_timer,
            PRIM_PHYS_PORT: prim_phys_port => primary.port,
            PRIM_P_KEY_IDX: prim_p_key_idx => primary.pkey_index,
            SERVICE_LEVEL: service_level => primary.service_level,
            TIMEOUT: timeout => primary.timeout,
            MAX_STATIC_RATE: max_static_rate => primary.static_rate,
            DLID: dlid => primary.dlid,
            SOURCE_PATH_BITS: source_path_bits => primary.path_bits,
            RETRY_COUNT: retry_count => primary.retry_count,
            RETRY_COUNT: retry_count => alternate.retry_count,
            RNR_RETRY_COUNT: rnr_retry_count => primary.rnr_retry_count,
            RNR_RETRY_COUNT: rnr_retry_count => alternate.rnr_retry_count,
            ALT_PHYS_PORT: alt_phys_port => alternate.port,
            ALT_P_KEY_IDX: alt_p_key_idx => alternate.pkey_index,
            SERVICE_LEVEL_AL: service_level_al => alternate.service_level,
            TIMEOUT_AL: timeout_al => alternate.timeout,
            MAX_STATIC_RATE_AL: max_static_rate_al => alternate.static_rate,
            DLID_AL: dlid_al => alternate.dlid,
            SOURCE_PATH_BITS_AL: source_path_bits_al => alternate.path_bits,
            RETRY_COUNT_AL: retry_count_al => alternate.retry_count,
            RNR_RETRY_COUNT_AL: rnr_retry_count_al => alternate.rnr_retry_count,
        }
        let given = |bit, member: U32| mask.contains(bit).then_some(member.get());
        let switch = |bit, member, old: bool| given(bit, member).map_or(old, |value| value != 0);
        self.enabled = switch(M::QP_ENABLE, b.qp_enable, self.enabled);
        primary.has_grh = switch(M::SEND_GRH_FLAG, b.send_grh_flag, primary.has_grh);
        alternate.has_grh = switch(M::SEND_GRH_FLAG_AL, b.send_grh_flag_al, alternate.has_grh);
        primary.port = self.alias_port.unwrap_or(primary.port);
        primary.dlid = self.usable_lid(primary.dlid);
        self.primary = primary;
        self.set_alternate(alternate);
        if let Some(psn) = given(M::SEND_PSN, b.send_psn) {
            self.requester.start_at(Psn::new(psn));
        }
        if let Some(psn) = given(M::RECEIVE_PSN, b.receive_psn) {
            self.responder.expected = Psn::new(psn);
        }
        if let Some(bytes) = given(M::PATH_MTU, b.path_mtu).and_then(|code| Mtu(code as u8).bytes())
        {
            self.mtu = bytes;
        }
        self.apply_grhs(mask, b, host);
        self.follow_path();
    }

    fn apply_grhs(&mut self, mask: QpMask, b: &QpBlock, host: &impl Host) {
        use QpMask as M;
        let ports = [self.primary.port, self.alternate().port];
        let r = &mut self.registers;
        let fields = [
            (
                M::TRAFFIC_CLASS,
                M::TRAFFIC_CLASS_AL,
                TRAFFIC_CLASS,
                b.traffic_class,
                b.traffic_class_al,
            ),
            (
                M::FLOW_LABEL,
                M::FLOW_LABEL_AL,
                FLOW_LABEL,
                b.flow_label,
                b.flow_label_al,
            ),
            (
                M::HOP_LIMIT,
                M::HOP_LIMIT_AL,
                HOP_LIMIT,
                b.hop_limit,
                b.hop_limit_al,
            ),
        ];
        for (bit, alternate_bit, field, value, alternate_value) in fields {
            for (bit, register, value) in [
                (bit, &mut r.qpedx_phh, value),
                (alternate_bit, &mut r.qpedx_aph, alternate_value),
            ] {
                if mask.contains(bit) {
                    register.set(field.with(register.get(), value.get().into()));
                }
            }
        }
        let [source, alternate_source]: [[U64; 2]; 2] = ports
            .map(|port| zerocopy::transmute!(host.port(port).map_or([0; 16], |port| port.gid)));
        let gids = [
            (
                M::SOURCE_GID_IDX,
                &mut r.qpedx_ppsgp,
                &mut r.qpedx_ppsgu,
                source,
            ),
            (
                M::SOURCE_GID_IDX_AL,
                &mut r.qpedx_apsgp,
                &mut r.qpedx_apsgu,
                alternate_source,
            ),
            (
                M::DEST_GID,
                &mut r.qpedx_ppdgp,
                &mut r.qpedx_ppdgu,
                b.dest_gid,
            ),
            (
                M::DEST_GID_AL,
                &mut r.qpedx_apdgp,
                &mut r.qpedx_apdgu,
                b.dest_gid_al,
            ),
        ];
        for (bit, prefix, guid, gid) in gids {
            if mask.contains(bit) {
                [*prefix, *guid] = gid;
            }
        }
    }

    pub(crate) fn mtu_code(&self) -> u32 {
        self.mtu.checked_ilog2().map_or(0, |log| log - 7)
    }

    /// The attributes that the transport holds. The sizes of the rings are left 0.
    pub fn query(&self) -> QpBlock {
        let (primary, alternate, r) = (&self.primary, self.alternate(), &self.registers);
        let grh = |field: ehca_mmio::Field, register: U64| word(field.get(register.get()) as u32);
        QpBlock {
            qp_number: word(self.config.number),
            qp_state: word(self.state.0),
            qp_enable: word(self.enabled),
            qkey: word(self.qkey),
            send_psn: word(self.requester.next_psn.get()),
            receive_psn: word(self.responder.expected.get()),
            dest_qp_nr: word(self.destination_qp),
            path_mtu: word(self.mtu_code()),
            rdma_atomic_ctrl: word(self.responder.access),
            rdma_nr_atomic_resp_res: word(self.responder.depth),
            rdma_atomic_outst_dest_qp: word(self.requester.depth),
            min_rnr_nak_timer_field: word(self.responder.rnr_timer),
            path_migration_state: word(self.migration().0),
            prim_phys_port: word(primary.port),
            prim_p_key_idx: word(primary.pkey_index),
            service_level: word(primary.service_level),
            send_grh_flag: word(primary.has_grh),
            retry_count: word(primary.retry_count),
            rnr_retry_count: word(primary.rnr_retry_count),
            timeout: word(primary.timeout),
            max_static_rate: word(primary.static_rate),
            dlid: word(primary.dlid),
            source_path_bits: word(primary.path_bits),
            traffic_class: grh(TRAFFIC_CLASS, r.qpedx_phh),
            flow_label: grh(FLOW_LABEL, r.qpedx_phh),
            hop_limit: grh(HOP_LIMIT, r.qpedx_phh),
            source_gid_idx: word(self.has(Features::ROCE) && primary.has_grh),
            source_gid_idx_al: word(self.has(Features::ROCE) && alternate.has_grh),
            dest_gid: [r.qpedx_ppdgp, r.qpedx_ppdgu],
            alt_phys_port: word(alternate.port),
            alt_p_key_idx: word(alternate.pkey_index),
            service_level_al: word(alternate.service_level),
            send_grh_flag_al: word(alternate.has_grh),
            retry_count_al: word(alternate.retry_count),
            rnr_retry_count_al: word(alternate.rnr_retry_count),
            timeout_al: word(alternate.timeout),
            max_static_rate_al: word(alternate.static_rate),
            dlid_al: word(alternate.dlid),
            source_path_bits_al: word(alternate.path_bits),
            traffic_class_al: grh(TRAFFIC_CLASS, r.qpedx_aph),
            flow_label_al: grh(FLOW_LABEL, r.qpedx_aph),
            hop_limit_al: grh(HOP_LIMIT, r.qpedx_aph),
            dest_gid_al: [r.qpedx_apdgp, r.qpedx_apdgu],
            ..QpBlock::default()
        }
    }
}
