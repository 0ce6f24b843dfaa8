//! Changing and reading a queue pair's attributes.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use ehca_driver::{MigrationState, Modify, Mtu, QpState};

use super::{Drain, Qp, transitions, values};
use crate::abi::*;
use crate::error::{Result, errno, require};
use crate::lock;
use crate::memory::{access_flags, rights};

/// Both are indexed by verbs' numbers.
#[rustfmt::skip]
const STATES: [QpState; 7] = [
    QpState::RESET, QpState::INIT, QpState::RTR, QpState::RTS, QpState::SQD, QpState::SQE, QpState::ERR,
];
const MIGRATION_STATES: [MigrationState; 3] = [
    MigrationState::MIGRATED,
    MigrationState::REARM,
    MigrationState::ARMED,
];

/// Programs pass 32 random bits as a PSN, and adapters ignore the top ones.
const PSN_MASK: u32 = 0xff_ffff;

fn verbs_state(state: QpState) -> u32 {
    (STATES.iter().position(|&known| known == state)).map_or(IBV_QPS_ERR, |index| index as u32)
}

/// The driver's form of a change whose values have been checked.
fn change(attr: &ibv_qp_attr, mask: u32, port: u8, state: QpState) -> Modify {
    let mut change = Modify::to(state);
    macro_rules! set {
        ($($bit:ident => $method:ident($($value:expr),*),)*) => {
            $(if mask & $bit != 0 { change = change.$method($($value),*); })*
        };
    }
    set! {
        IBV_QP_ACCESS_FLAGS => access(rights(attr.qp_access_flags)),
        IBV_QP_PKEY_INDEX => pkey_index(attr.pkey_index),
        IBV_QP_PORT => port(port),
        IBV_QP_QKEY => qkey(attr.qkey),
        IBV_QP_AV => path(&attr.ah_attr.path()),
        IBV_QP_PATH_MTU => mtu(Mtu(attr.path_mtu as u8)),
        IBV_QP_TIMEOUT => timeout(attr.timeout),
        IBV_QP_RETRY_CNT => retry_count(attr.retry_cnt),
        IBV_QP_RNR_RETRY => rnr_retry_count(attr.rnr_retry),
        IBV_QP_MIN_RNR_TIMER => rnr_timer(attr.min_rnr_timer),
        IBV_QP_RQ_PSN => receive_psn(attr.rq_psn & PSN_MASK),
        IBV_QP_SQ_PSN => send_psn(attr.sq_psn & PSN_MASK),
        IBV_QP_MAX_QP_RD_ATOMIC => initiator_depth(attr.max_rd_atomic),
        IBV_QP_MAX_DEST_RD_ATOMIC => responder_depth(attr.max_dest_rd_atomic),
        IBV_QP_DEST_QPN => peer(attr.dest_qp_num),
        IBV_QP_ALT_PATH => alternate(
            &attr.alt_ah_attr.path(), attr.alt_port_num, attr.alt_pkey_index, attr.alt_timeout
        ),
        IBV_QP_PATH_MIG_STATE => migration(MIGRATION_STATES[attr.path_mig_state as usize]),
    }
    change
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: &Qp, attr: &ibv_qp_attr, mask: u32) -> c_int {
    errno("ibv_modify_qp", || {
        qp.require_usable()?;
        let mut drain = lock(&qp.drain);
        let mut setup = lock(&qp.setup);
        let last = setup.state;
        let is_next = mask & IBV_QP_STATE != 0 && attr.qp_state == last + 1;
        // A step towards RTS assumes the state that was last set, which saves a query. Only an error
        // can have changed it, and the adapter then refuses the step, which is tried again below.
        let guess = (last, setup.port);
        let guessed = (is_next && last < IBV_QPS_RTS).then(|| modify(qp, attr, mask, guess));
        let (from, to) = match guessed {
            Some(Ok(states)) => states,
            refusal => {
                let now = qp.driver.query()?;
                let real = (verbs_state(now.state), now.port);
                (refusal.filter(|_| real == guess))
                    .unwrap_or_else(|| modify(qp, attr, mask, real))?
            }
        };
        setup.state = to;
        if mask & IBV_QP_PORT != 0 {
            setup.port = attr.port_num;
        }
        if from != to {
            *drain = Drain {
                under_way: to == IBV_QPS_SQD,
                to_be_reported: mask & IBV_QP_EN_SQD_ASYNC_NOTIFY != 0
                    && attr.en_sqd_async_notify != 0,
            };
        }
        // SAFETY: `drain` keeps out the other writer.
        unsafe { (*qp.public()).known.qp_base.state = to };
        Ok(())
    })
}

/// Changes a queue pair that is in state `from` and on `own_port`. Gives its states before and after.
fn modify(
    qp: &Qp,
    attr: &ibv_qp_attr,
    mask: u32,
    (from, own_port): (u32, u8),
) -> Result<(u32, u32)> {
    let limits = &qp.context.adapter.limits;
    let (mask, port) = values::check_as_uverbs(attr, mask, own_port, limits)?;
    let has = |bit| mask & bit != 0;
    let to = if has(IBV_QP_STATE) {
        attr.qp_state
    } else {
        from
    };
    transitions::check(qp.driver.transport(), from, to, mask)?;
    let as_assumed = !has(IBV_QP_CUR_STATE) || attr.cur_qp_state == from;
    require(as_assumed, "cur_qp_state is not the current state")?;
    values::check_ranges(attr, mask, limits)?;
    (qp.driver).modify(&change(attr, mask, port, STATES[to as usize]))?;
    Ok((from, to))
}

/// It fills everything, whatever the mask.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp<'a>(
    qp: &'a Qp,
    attr: &mut MaybeUninit<ibv_qp_attr>,
    _mask: u32,
    init: &mut MaybeUninit<ibv_qp_init_attr<'a>>,
) -> c_int {
    errno("ibv_query_qp", || {
        qp.require_usable()?;
        let drain = lock(&qp.drain);
        let now = qp.driver.query()?;
        let state = verbs_state(now.state);
        let migration = MIGRATION_STATES.iter().position(|&it| it == now.migration);
        attr.write(ibv_qp_attr {
            qp_state: state,
            cur_qp_state: state,
            path_mtu: now.mtu.0.into(),
            path_mig_state: migration.unwrap_or(0) as u32,
            qkey: now.qkey,
            rq_psn: now.receive_psn,
            sq_psn: now.send_psn,
            dest_qp_num: now.peer,
            qp_access_flags: access_flags(now.access),
            cap: qp.capacity,
            ah_attr: ibv_ah_attr::new(&now.path, now.port),
            alt_ah_attr: ibv_ah_attr::new(&now.alternate, now.alternate_port),
            pkey_index: now.pkey_index,
            alt_pkey_index: now.alternate_pkey_index,
            sq_draining: (drain.under_way && state == IBV_QPS_SQD).into(),
            max_rd_atomic: now.initiator_depth,
            max_dest_rd_atomic: now.responder_depth,
            min_rnr_timer: now.rnr_timer,
            port_num: now.port,
            timeout: now.timeout,
            retry_cnt: now.retry_count,
            rnr_retry: now.rnr_retry_count,
            alt_port_num: now.alternate_port,
            alt_timeout: now.alternate_timeout,
            ..Default::default()
        });
        // SAFETY: `drain` keeps out the other writer of the state, and the rest is only read.
        let (qp_context, qp_type) = unsafe {
            let public = &raw mut (*qp.public()).known.qp_base;
            (*public).state = state;
            ((*public).qp_context, (*public).qp_type)
        };
        init.write(ibv_qp_init_attr {
            qp_context,
            send_cq: Some(&qp.send_cq),
            recv_cq: Some(&qp.receive_cq),
            srq: qp.srq.as_deref(),
            cap: qp.capacity,
            qp_type,
            sq_sig_all: qp.signal_all.into(),
        });
        Ok(())
    })
}
