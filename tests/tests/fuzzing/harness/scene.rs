//! Two connected guests, and what may happen to them between the inputs under test.

use std::time::Duration;

use ehca_device::{Action, Bar, Fault, Subnet};
use ehca_mmio::bar0::features_on;
use ehca_mmio::control::{QpBlock, QpMask, QpState};
use ehca_mmio::cqtemm::{cqx_feca, cqx_n1};
use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::{Opcode, QpKind, ServiceType};
use ehca_mmio::qpedmm;
use zerocopy::IntoBytes;

use super::guest::{Guest, QKEY};
use super::input::Input;

/// The index of the connected queue pair among a guest's queues.
pub(super) const CONNECTED: usize = 3;
/// That of the shared receive queue, which it may use.
const SHARED: usize = 2;
pub(super) const MULTICAST_LID: u16 = 0xc000;
pub(super) const MULTICAST_GID: [u8; 16] = [0xff; 16];

pub(super) struct Scene {
    pub subnet: Subnet,
    pub guests: [Guest; 2],
    pub gids: [[[u8; 16]; 2]; 2],
    pub service: ServiceType,
    /// The index of the queue that takes the connected queue pair's receives.
    pub receives: usize,
    /// What both ends are given on their way to RTS.
    pub attributes: QpBlock,
}

impl Scene {
    pub(super) fn new(subnet: Subnet, input: &mut Input) -> Self {
        Self::with_privilege(subnet, [false; 2], input)
    }

    /// A guest with privilege can rightly write its own guarded pages.
    pub(super) fn with_privilege(subnet: Subnet, privileges: [bool; 2], input: &mut Input) -> Self {
        use ServiceType as S;
        let service = input.pick(&[S::RC, S::RC, S::UC, S::UD]);
        let (kind, receives) = match input.below(4) {
            3 => (QpKind::SRQ_BASE, SHARED),
            _ => (QpKind::NORMAL, CONNECTED),
        };
        let guests = privileges.map(|is_privileged| {
            let bits = u16::from_le_bytes([input.byte(), input.byte()]);
            let mut guest = Guest::new(&subnet, Features::from_bits_truncate(bits.into()));
            guest.is_privileged = is_privileged;
            let srq = guest.add_queue(service, QpKind::SRQ, 0).number;
            let qp = guest.add_queue(service, kind, srq).handle;
            if service == S::UD {
                let args = [qp, MULTICAST_LID.into(), u64::MAX, u64::MAX];
                guest.call(Opcode::H_ATTACH_MCQP, &args);
            }
            guest
        });
        let is_deep = guests.iter().all(|guest| {
            guest.adapter.load(Bar::Control, features_on::OFFSET) & Features::DEEP_READS.bits() != 0
        });
        let mut scene = Self {
            subnet,
            gids: [0, 1].map(|side| [1, 2].map(|port| guests[side].gid(port))),
            guests,
            service,
            receives,
            attributes: attributes(if is_deep { 16 } else { 4 }, input),
        };
        for side in 0..2 {
            (0..=CONNECTED).for_each(|queue| scene.start(side, queue));
            assert!(scene.guests[side].adapter.mistakes().is_empty());
        }
        scene
    }

    /// Takes a queue from any state as far as it can go towards RTS.
    fn start(&mut self, side: usize, queue: usize) {
        let states = [QpState::RESET, QpState::INIT, QpState::RTR, QpState::RTS];
        for state in &states[..states.len() - usize::from(queue == SHARED)] {
            let (mask, block) = self.transition(side, *state);
            self.guests[side].modify(queue, mask, &block);
        }
    }

    /// The usual mask and block for the move to `state`.
    fn transition(&self, side: usize, state: QpState) -> (u64, QpBlock) {
        use QpMask as M;
        let (peer, mut block) = (&self.guests[1 - side], self.attributes);
        block.qp_state.set(state.0.into());
        block.dest_qp_nr.set(peer.queues[CONNECTED].number as u32);
        [block.dlid, block.dlid_al] = [1, 2].map(|port| u32::from(peer.lid(port)).into());
        [block.dest_gid, block.dest_gid_al] = zerocopy::transmute!(self.gids[1 - side]);
        let masks: &[_] = match state {
            QpState::INIT => &[
                M::PRIM_PHYS_PORT | M::QP_ENABLE | M::QKEY,
                M::RDMA_ATOMIC_CTRL | M::MIN_RNR_NAK_TIMER_FIELD,
            ],
            QpState::RTR => &[
                M::RECEIVE_PSN | M::DEST_QP_NR | M::PATH_MTU | M::RDMA_NR_ATOMIC_RESP_RES,
                M::DLID | M::SEND_GRH_FLAG | M::DEST_GID,
                M::ALT_PHYS_PORT | M::DLID_AL | M::DEST_GID_AL | M::PATH_MIGRATION_STATE,
            ],
            QpState::RTS => &[
                M::SEND_PSN | M::RDMA_ATOMIC_OUTST_DEST_QP,
                M::TIMEOUT | M::TIMEOUT_AL | M::RETRY_COUNT | M::RNR_RETRY_COUNT,
            ],
            _ => &[],
        };
        let mask = masks.iter().fold(M::QP_STATE, |all, &more| all | more);
        (mask.bits(), block)
    }

    /// One thing that a driver or the network might do.
    pub(super) fn act(&mut self, input: &mut Input) {
        let side = input.below(2) as usize;
        let guest = &self.guests[side];
        let page = guest.queues[CONNECTED].page;
        match input.below(32) {
            0..9 => self.post_send(side, input),
            9..15 => self.post_receive(side, input),
            15..22 => drop(self.subnet.step(self.subnet.now())),
            22..24 => {
                let time = Duration::from_micros(1 << input.below(20));
                self.subnet.step(self.subnet.now() + time);
            }
            24 => {
                let store = |offset, value| {
                    guest
                        .adapter
                        .store(Bar::Pages, guest.cq_page + offset, value)
                };
                store(cqx_feca::OFFSET, input.below(8));
                store(cqx_n1::OFFSET, u64::MAX);
            }
            25 => {
                let register = input.pick(qpedmm::BLOCK.registers).offset;
                (guest.adapter).store(Bar::Pages, page + register, input.number());
            }
            26 => {
                use qpedmm::qpedx_hcr::{HOLD_READS, MIGRATE, OFFSET};
                let value = input.pick(&[0, HOLD_READS.mask(), MIGRATE.mask()]);
                guest.adapter.store(Bar::Pages, page + OFFSET, value);
            }
            27..29 => self.change_state(side, input),
            29 => (0..2).for_each(|side| self.start(side, CONNECTED)),
            30 => {
                use Action::*;
                let delay = Delay(Duration::from_micros(100));
                let (code, port, detail) = (0x31, 1, 0x80);
                let notify = Notify { code, port, detail };
                let action = input.pick(&[Drop, Duplicate, Reorder, Corrupt, delay, notify]);
                _ = self
                    .subnet
                    .inject(Fault::new(action).nth(1 + input.below(8)));
            }
            _ => drop((self.subnet).set_link(side, input.pick(&[1, 2]), input.flag())),
        }
    }

    fn change_state(&mut self, side: usize, input: &mut Input) {
        use QpState as S;
        let state = input.pick(&[S::RTS, S::SQD, S::RTS, S::ERR, S::RESET, S::INIT, S::RTR]);
        let (usual, mut block) = self.transition(side, state);
        let another = QpMask::QP_STATE.bits() | 1 << input.below(64);
        let mask = input.pick(&[QpMask::QP_STATE.bits(), usual, another]);
        input.scramble(&mut block.as_mut_bytes()[..0x110]);
        let queue = input.near(CONNECTED as u64) as usize % (CONNECTED + 1);
        self.guests[side].modify(queue, input.near(mask), &block);
    }

    /// Checks that the work comes to an end, and gives the number of bytes that arrived.
    pub(super) fn finish(&self) -> u64 {
        let is_idle = |_| !self.subnet.step(self.subnet.now()).busy;
        assert!((0..2000).any(is_idle), "{}", self.subnet.status());
        let status = self.subnet.status();
        assert!(!status.to_string().is_empty());
        let adapters = status.adapters.iter();
        adapters.map(|status| status.counters.bytes_received).sum()
    }
}

fn attributes(deepest: u32, input: &mut Input) -> QpBlock {
    let psn = input.pick(&[0, 0xff_fffd]).into();
    let (timeout, depth) = (input.pick(&[5, 0, 10]), input.pick(&[deepest, 1, 2]));
    QpBlock {
        qp_enable: 1.into(),
        qkey: QKEY.into(),
        prim_phys_port: 1.into(),
        alt_phys_port: 2.into(),
        send_psn: psn,
        receive_psn: psn,
        timeout: timeout.into(),
        timeout_al: timeout.into(),
        rdma_nr_atomic_resp_res: depth.into(),
        rdma_atomic_outst_dest_qp: depth.into(),
        rdma_atomic_ctrl: u32::MAX.into(),
        min_rnr_nak_timer_field: 1.into(),
        path_mtu: input.pick(&[1, 3, 5]).into(),
        retry_count: input.pick(&[7, 0, 2]).into(),
        rnr_retry_count: input.pick(&[7, 1]).into(),
        send_grh_flag: input.pick(&[0, 1]).into(),
        path_migration_state: input.pick(&[1, 2]).into(),
        ..QpBlock::default()
    }
}
