//! What a request asks for, and the ports that the answer is drawn from.

use zerocopy::FromBytes;

use super::mad::Mad;

/// What the administrator knows of an active port.
pub(crate) struct PortInfo {
    pub lid: u16,
    pub gid: [u8; 16],
    pub pkeys: [u16; 16],
}

pub(super) const FULL_MEMBER: u16 = 0x8000;

impl PortInfo {
    /// The P_Keys of the slots in use.
    pub(super) fn valid_pkeys(&self) -> impl Iterator<Item = u16> {
        self.pkeys.into_iter().filter(|key| key & !FULL_MEMBER != 0)
    }

    pub(super) fn is_in_partition(&self, pkey: u16) -> bool {
        self.valid_pkeys().any(|own| same_partition(own, pkey))
    }
}

pub(super) fn same_partition(a: u16, b: u16) -> bool {
    (a ^ b) & !FULL_MEMBER == 0
}

/// A record, and the component mask that says which of its members count.
pub(super) struct Query<R> {
    pub(super) record: R,
    pub(super) mask: u64,
}

impl<R: FromBytes> Query<R> {
    pub(super) fn of(request: &Mad) -> Self {
        let (record, _) = R::read_from_prefix(&request.data).expect("a record fits a datagram");
        let mask = request.component_mask.get();
        Self { record, mask }
    }

    pub(super) fn has(&self, components: u64) -> bool {
        self.mask & components == components
    }

    /// The member, if the mask has its component.
    pub(super) fn given<T>(&self, component: u64, member: T) -> Option<T> {
        self.has(component).then_some(member)
    }

    /// Whether the member is left open or equals `value`.
    pub(super) fn allows<T: PartialEq>(&self, component: u64, member: T, value: T) -> bool {
        !self.has(component) || member == value
    }
}
