//! PortInfo, and how a subnet manager may change it.
//!
//! A port keeps one as its settings. The members that are not the manager's to set are filled in when it is read.

use ehca_mmio::query::PortState;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::smp::{Refusal, Smp};

pub(crate) const DEFAULT_PREFIX: u64 = 0xfe80 << 48;
pub(crate) const LAST_UNICAST_LID: u16 = 0xbfff;
pub(crate) const MULTICAST_LIDS: std::ops::RangeInclusive<u16> = 0xc000..=0xfffe;

/// Bits of the capability mask.
pub(crate) mod capability {
    pub(crate) const IS_MANAGER: u32 = 1 << 1;
    pub(crate) const TRAPS: u32 = 1 << 3;
    pub(crate) const SYSTEM_IMAGE_GUID: u32 = 1 << 11;
    pub(crate) const CAPABILITY_NOTICE: u32 = 1 << 22;
    pub(crate) const CLIENT_REREGISTRATION: u32 = 1 << 25;
}

/// Physical states.
const POLLING: u8 = 2;
const DISABLED: u8 = 3;
const LINK_UP: u8 = 5;

const WIDTH_4X: u8 = 2;
const SPEED_DDR: u8 = 2;
const MTU_4096: u8 = 5;
/// One data lane.
const LANE_0: u8 = 1;
const CLIENT_REREGISTER: u8 = 0x80;

/// Where a name has two parts, the first is in the high bits.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct PortInfo {
    pub key: U64,
    pub prefix: U64,
    pub lid: U16,
    pub manager_lid: U16,
    pub capabilities: U32,
    diagnostic: U16,
    key_lease: U16,
    pub local_port: u8,
    widths_enabled: u8,
    widths_supported: u8,
    width: u8,
    speeds_supported_and_state: u8,
    physical_state_and_default: u8,
    protection_and_lmc: u8,
    speed_and_speeds_enabled: u8,
    neighbour_mtu_and_manager_level: u8,
    lanes_and_init_type: u8,
    high_limit: u8,
    arbitration_capacities: [u8; 2],
    init_reply_and_mtu: u8,
    stall_count_and_lifetime: u8,
    lanes_in_use_and_enforcement: u8,
    key_violations: U16,
    pub pkey_violations: U16,
    pub qkey_violations: U16,
    guids: u8,
    reregister_and_timeout: u8,
    response_time: u8,
    error_thresholds: u8,
    unsupported: [u8; 10],
}

/// What a manager has told a link to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LinkCommand {
    Stay,
    /// Go down, and come up in INIT.
    Retrain,
    Disable,
}

impl Default for PortInfo {
    /// A port in INIT, which no manager has seen.
    fn default() -> Self {
        Self {
            prefix: DEFAULT_PREFIX.into(),
            widths_enabled: 3,
            widths_supported: 3,
            width: WIDTH_4X,
            speeds_supported_and_state: 3 << 4 | PortState::INIT.0 as u8,
            physical_state_and_default: LINK_UP << 4 | POLLING,
            speed_and_speeds_enabled: SPEED_DDR << 4 | 3,
            neighbour_mtu_and_manager_level: MTU_4096 << 4,
            lanes_and_init_type: LANE_0 << 4,
            init_reply_and_mtu: MTU_4096,
            lanes_in_use_and_enforcement: LANE_0 << 4,
            guids: 1,
            reregister_and_timeout: 18,
            response_time: 16,
            ..Self::new_zeroed()
        }
    }
}

impl PortInfo {
    pub(crate) fn state(&self) -> PortState {
        PortState((self.speeds_supported_and_state & 0xf).into())
    }

    pub(crate) fn set_state(&mut self, state: PortState) {
        self.speeds_supported_and_state = self.speeds_supported_and_state & 0xf0 | state.0 as u8;
    }

    pub(crate) fn is_disabled(&self) -> bool {
        self.physical_state_and_default >> 4 == DISABLED
    }

    pub(crate) fn set_disabled(&mut self, is_disabled: bool) {
        self.physical_state_and_default =
            if is_disabled { DISABLED } else { LINK_UP } << 4 | POLLING;
    }

    /// Makes this the reading of a port that has no link.
    pub(crate) fn show_down(&mut self) {
        self.set_state(PortState::DOWN);
        if !self.is_disabled() {
            self.physical_state_and_default = POLLING << 4 | POLLING;
        }
    }

    pub(crate) fn manager_level(&self) -> u8 {
        self.neighbour_mtu_and_manager_level & 0xf
    }

    pub(crate) fn subnet_timeout(&self) -> u8 {
        self.reregister_and_timeout & 0x1f
    }

    pub(crate) fn asks_to_reregister(&self) -> bool {
        self.reregister_and_timeout & CLIENT_REREGISTER != 0
    }

    /// Whether a manager can have left these settings.
    pub(crate) fn is_sound(&self) -> bool {
        self.lid.get().max(self.manager_lid.get()) <= LAST_UNICAST_LID
            && matches!(
                self.state(),
                PortState::INIT | PortState::ARMED | PortState::ACTIVE
            )
    }

    /// Checks a request's M_Key, and counts a violation.
    pub(crate) fn admits(&mut self, request: &Smp) -> bool {
        let is_open = !request.is_set() && self.protection_and_lmc >> 6 < 2;
        let is_admitted = is_open || self.key == 0 || self.key == request.key;
        if !is_admitted {
            self.key_violations
                .set(self.key_violations.get().saturating_add(1));
        }
        is_admitted
    }

    /// What the sender of a request may see.
    pub(crate) fn shown_to(mut self, request: &Smp) -> Self {
        if self.protection_and_lmc >> 6 != 0 && self.key != request.key {
            self.key.set(0);
        }
        self
    }

    /// Takes the members that belong to a port with an address: an adapter's, or a switch's port 0.
    pub(crate) fn set_address(&mut self, asked: &Self) -> Result<(), Refusal> {
        let has_lmc = asked.protection_and_lmc & 7 != 0;
        if has_lmc || asked.lid.get().max(asked.manager_lid.get()) > LAST_UNICAST_LID {
            return Err(Refusal::BadValue);
        }
        (self.key, self.key_lease, self.prefix) = (asked.key, asked.key_lease, asked.prefix);
        (self.lid, self.manager_lid) = (asked.lid, asked.manager_lid);
        self.protection_and_lmc = asked.protection_and_lmc & 0xc0;
        self.neighbour_mtu_and_manager_level =
            self.neighbour_mtu_and_manager_level & 0xf0 | asked.manager_level();
        self.reregister_and_timeout = asked.subnet_timeout();
        if asked.key_violations == 0 {
            self.key_violations.set(0);
        }
        Ok(())
    }

    /// Takes the members that belong to a port with a link. A state or physical state of 0 leaves it as it is.
    pub(crate) fn set_link(&mut self, asked: &Self, is_up: bool) -> Result<LinkCommand, Refusal> {
        let from = if is_up { self.state() } else { PortState::DOWN };
        let command = match (asked.physical_state_and_default >> 4, from, asked.state()) {
            (DISABLED, ..) => LinkCommand::Disable,
            (POLLING, ..) => LinkCommand::Retrain,
            (0, _, PortState(0)) | (0, PortState::DOWN, PortState::DOWN) => LinkCommand::Stay,
            (0, _, PortState::DOWN) => LinkCommand::Retrain,
            (0, PortState::INIT, to @ PortState::ARMED)
            | (0, PortState::ARMED, to @ PortState::ACTIVE) => {
                self.set_state(to);
                LinkCommand::Stay
            }
            _ => return Err(Refusal::BadValue),
        };
        if command != LinkCommand::Stay {
            self.set_disabled(command == LinkCommand::Disable);
        }
        // These are kept for the manager to read back. No link is slow or faulty enough for them to matter.
        if let mtu @ 1..=MTU_4096 = asked.neighbour_mtu_and_manager_level >> 4 {
            self.neighbour_mtu_and_manager_level = mtu << 4 | self.manager_level();
        }
        self.high_limit = asked.high_limit;
        self.stall_count_and_lifetime = asked.stall_count_and_lifetime;
        self.error_thresholds = asked.error_thresholds;
        Ok(command)
    }
}
