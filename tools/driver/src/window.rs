//! Memory windows.

use std::sync::{Arc, Mutex};

use ehca_mmio::hypercall::{Opcode, ResourceType};
use ehca_mmio::work::{Bind, BindRights, Header};

use crate::dma::RawDma;
use crate::firmware::Resource;
use crate::region::Registration;
use crate::roster::{Rewind, Stateful, rewind};
use crate::work_queue::Outstanding;
use crate::{Operation, Pd, Region, Result, Rights, lock};

/// A key for part of a region, granted and revoked by [`Work::bind`](crate::Work::bind).
///
/// A region stays registered while a window is bound to it, even after it is dropped.
pub struct Window(Arc<Bindings>);

pub(crate) struct Bindings {
    resource: Resource,
    /// The binding in effect and those posted since, oldest first. Never empty.
    history: Mutex<Vec<Binding>>,
    pd: Pd,
}

#[derive(Clone)]
struct Binding {
    key: u32,
    _region: Option<Arc<Registration>>,
}

impl Bindings {
    /// Lets go of the regions of bindings that a later one has replaced, and gives the key in effect.
    pub(crate) fn forget_replaced(&self) -> Result<u32> {
        let Resource {
            firmware, handle, ..
        } = &self.resource;
        let mut history = lock(&self.history);
        let key = firmware.call(Opcode::H_QUERY_MW, &[*handle])?.r(7) as u32;
        if let Some(current) = history.iter().position(|binding| binding.key == key) {
            history.drain(..current);
        }
        Ok(key)
    }
}

impl Stateful for Bindings {
    fn save(self: Arc<Self>) -> Rewind {
        let history = lock(&self.history).clone();
        rewind(&self, move |window| {
            *lock(&window.history) = history.clone()
        })
    }
}

impl Window {
    pub(crate) fn new(pd: &Pd) -> Result<Self> {
        let args = [ResourceType::MW.0.into(), pd.number().into()];
        let (resource, outputs) =
            (pd.context().firmware()).create(Opcode::H_ALLOC_RESOURCE, &args)?;
        let unbound = Binding {
            key: outputs.r(7) as u32,
            _region: None,
        };
        let bindings = Arc::new(Bindings {
            resource,
            history: Mutex::new(vec![unbound]),
            pd: pd.clone(),
        });
        bindings.resource.set_owner(&bindings);
        Ok(Self(bindings))
    }

    /// The R_Key of the latest bind that was posted.
    pub fn key(&self) -> u32 {
        lock(&self.0.history).last().map_or(0, |last| last.key)
    }

    /// Its handle, for raw hypercalls.
    pub fn handle(&self) -> u64 {
        self.0.resource.handle
    }

    /// `outstanding` is the send queue's entries that have yet to be retired.
    pub(crate) fn prepare_bind(
        &self,
        outstanding: Outstanding<'_>,
        region: &Region,
        address: u64,
        length: u32,
        rights: Rights,
    ) -> Result<Bind> {
        self.0.pd.context().require_same(region.pd().context())?;
        // The latest bind may have failed, been flushed, or never been submitted. So the old key is
        // that of a bind still ahead in this queue, or else the adapter's.
        let (latest, in_effect) = (self.key(), self.0.forget_replaced()?);
        let mut keys = outstanding.newest_first().filter_map(bound_key);
        let old_key = (keys.find(|key| key >> 8 == latest >> 8)).unwrap_or(in_effect);
        let key = latest & !0xff | latest.wrapping_add(1) & 0xff;
        lock(&self.0.history).push(Binding {
            key,
            _region: (length > 0).then(|| Arc::clone(&region.registration)),
        });
        let this = Arc::downgrade(&self.0);
        let mut windows = lock(&region.windows);
        windows.retain(|window| window.strong_count() > 0 && !window.ptr_eq(&this));
        windows.push(this);

        Ok(Bind {
            rkey: key.into(),
            old_rkey: old_key.into(),
            virtual_address: address.into(),
            length: length.into(),
            lr_ctl: bind_rights(rights).bits(),
            lkey: region.lkey().into(),
            ..Bind::default()
        })
    }
}

/// The remote ones of `rights`, as a bind has them.
pub(crate) fn bind_rights(rights: Rights) -> BindRights {
    [
        (Rights::REMOTE_WRITE, BindRights::REMOTE_WRITE),
        (Rights::REMOTE_READ, BindRights::REMOTE_READ),
        (Rights::REMOTE_ATOMIC, BindRights::REMOTE_ATOMIC),
    ]
    .into_iter()
    .filter_map(|(right, bit)| rights.contains(right).then_some(bit))
    .collect()
}

/// The key that a send entry gives its window, if it is a bind.
fn bound_key((ring, offset): (&RawDma, usize)) -> Option<u32> {
    (ring.get::<Header>(offset).optype == Operation::BIND_MW.0)
        .then(|| ring.get::<Bind>(offset + Bind::LAYOUT.base).rkey.get())
}
