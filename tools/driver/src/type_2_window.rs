//! Type 2 memory windows.

use std::sync::{Arc, Mutex};

use ehca_mmio::hypercall::{Opcode, ResourceType, alloc_controls};
use ehca_mmio::work::{Bind, BindRights};

use crate::error::require;
use crate::firmware::Resource;
use crate::region::Registration;
use crate::window::bind_rights;
use crate::{Features, Pd, Region, Remote, Result, Rights, lock};

/// Regions that were dropped with a window bound, and so cannot be freed yet. An adapter's type 2 windows
/// own the list together, so it goes with the last of them.
pub(crate) type Lingering = Mutex<Vec<Arc<Registration>>>;

/// A window that serves only the peer of the queue pair that bound it, and that this peer can invalidate.
///
/// Binding it makes no hypercall, and does not wait for earlier requests. A region stays registered
/// while a window is bound to it, even after it is dropped.
pub struct Type2Window {
    resource: Resource,
    first_key: u32,
    _lingering: Arc<Lingering>,
    pd: Pd,
}

/// What a [`Type2Window`] is to grant. [`Work::bind_type_2`](crate::Work::bind_type_2) puts it in effect.
#[derive(Clone)]
pub struct Grant {
    pub(crate) request: Bind,
    pub(crate) pd: Pd,
}

impl Type2Window {
    pub(crate) fn new(pd: &Pd) -> Result<Self> {
        let context = pd.context();
        require(
            context.has(Features::FAST_REGISTRATION),
            "the FAST_REGISTRATION extension is not in use",
        )?;
        let controls = alloc_controls::TYPE_2_WINDOW.put(1) | u64::from(ResourceType::MW.0);
        let args = [controls, pd.number().into()];
        let (resource, outputs) = (context.firmware()).create(Opcode::H_ALLOC_RESOURCE, &args)?;
        let mut shared = lock(&context.shared.lingering);
        let lingering = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&lingering);
        Ok(Self {
            resource,
            first_key: outputs.r(7) as u32,
            _lingering: lingering,
            pd: pd.clone(),
        })
    }

    /// The key that it had at first, which grants nothing. Later ones differ only in their low byte.
    #[doc(hidden)]
    pub fn first_key(&self) -> u32 {
        self.first_key
    }

    /// Describes `length` bytes of `region` from virtual address `address`, with the remote ones of
    /// `rights`, under the window's key that ends in `low_byte`.
    pub fn grant(
        &self,
        low_byte: u8,
        region: &Region,
        address: u64,
        length: u32,
        rights: Rights,
    ) -> Result<Grant> {
        self.pd.context().require_same(region.pd().context())?;
        let request = Bind {
            rkey: (self.first_key & !0xff | u32::from(low_byte)).into(),
            old_rkey: self.first_key.into(),
            virtual_address: address.into(),
            length: length.into(),
            lr_ctl: bind_rights(rights).bits(),
            lkey: region.lkey().into(),
            ..Bind::default()
        };
        let pd = self.pd.clone();
        Ok(Grant { request, pd })
    }

    /// Its handle, for raw hypercalls.
    pub fn handle(&self) -> u64 {
        self.resource.handle
    }
}

impl Grant {
    /// The same, with its first byte at address 0 for the peer.
    #[must_use]
    pub fn zero_based(mut self) -> Self {
        self.request.lr_ctl |= BindRights::ZERO_BASED.bits();
        self
    }

    /// Its R_Key.
    pub fn key(&self) -> u32 {
        self.request.rkey.get()
    }

    /// The byte at `offset`, for a peer's work request.
    pub fn remote(&self, offset: usize) -> Remote {
        let address = match self.request.lr_ctl & BindRights::ZERO_BASED.bits() {
            0 => self.request.virtual_address.get(),
            _ => 0,
        };
        let key = self.key();
        Remote { address, key }.at(offset)
    }
}

impl Region {
    /// Whether a type 2 window may be bound to it: the adapter has such windows, and some window is bound here.
    ///
    /// A peer can unbind a type 2 window, so this asks the adapter.
    #[doc(hidden)]
    pub fn may_have_type_2_windows(&self) -> bool {
        lock(&self.pd().context().shared.lingering).strong_count() > 0
            && self.registration.has_windows()
    }

    /// Keeps the registration for as long as a type 2 window may need it.
    pub(crate) fn linger(&self) {
        let lingering = lock(&self.pd().context().shared.lingering).upgrade();
        if let Some(lingering) = lingering.filter(|_| self.registration.has_windows()) {
            let mut regions = lock(&lingering);
            regions.retain(|region| region.has_windows());
            regions.push(Arc::clone(&self.registration));
        }
    }
}
