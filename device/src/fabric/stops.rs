//! Stopping an adapter so that it can be saved, and who holds which LIDs and GUIDs.
//!
//! A stopped adapter is paused, and nothing for it is lost: connections to it get no turns and their
//! timers do not fire, and other unicast packets wait on the link.
//!
//! A restored adapter has the identity that was saved, so several may have the same. The switch
//! names the one that holds it. The others are *displaced*: they are stopped, and can start only by taking
//! the identity back.

use super::manager;
use super::state::Fabric;
use super::switch::Stop;
use crate::error::Error;
use crate::hca::{Hca, Identity};
use crate::offer::MAX_ADAPTERS;

impl Fabric {
    pub(super) fn hca(&self, index: usize) -> &Hca {
        self.adapter(index).expect("the adapter is attached")
    }

    pub(super) fn holder(&self, identity: &Identity) -> Option<usize> {
        (self.switch.holders.route(identity.lids[0])).map(|port| port.adapter)
    }

    /// Another adapter that has these LIDs.
    fn twin(&self, index: usize, lids: [u16; 2]) -> Option<usize> {
        (self.switch.adapters.iter())
            .find(|hca| hca.monitor.index != index && hca.identity().lids == lids)
            .map(|hca| hca.monitor.index)
    }

    /// The identity that goes with an index, or else the lowest that no other adapter has.
    pub(super) fn free_identity(&self, index: usize) -> Identity {
        let candidates = [index].into_iter().chain(0..MAX_ADAPTERS);
        (candidates.map(manager::identity))
            .find(|identity| self.twin(index, identity.lids).is_none())
            .expect("there are as many identities as adapters")
    }

    pub(crate) fn set_paused(&mut self, index: usize, paused: bool) {
        match self.switch.stops.get_mut(&index) {
            Some(stop) => stop.is_paused = paused,
            None => self.with(index, |hca, _| hca.set_paused(paused)),
        }
    }

    pub(crate) fn stop(&mut self, index: usize) {
        if !self.switch.stops.contains_key(&index) {
            let stop = Stop {
                is_paused: self.hca(index).is_paused(),
                is_saved: false,
            };
            self.set_paused(index, true);
            self.switch.stops.insert(index, stop);
        }
    }

    pub(crate) fn start(&mut self, index: usize) -> Result<(), Error> {
        let identity = self.hca(index).identity();
        self.check_claim(index, &identity)?;
        self.claim(index);
        if let Some(stop) = self.switch.stops.remove(&index) {
            self.with(index, |hca, _| hca.restart_connections(|_| true));
            self.set_paused(index, stop.is_paused);
            self.release_peers(self.hca(index).lids());
        }
        Ok(())
    }

    /// Frees every resource of an adapter, and ends a stop.
    pub(crate) fn reset(&mut self, index: usize) {
        let (identity, offer) = (self.hca(index).identity(), self.offer);
        let (lids, stop) = (self.hca(index).lids(), self.switch.stops.remove(&index));
        // It has been displaced, or is the target of a migration that has failed.
        if stop.is_some_and(|stop| stop.is_saved) && self.twin(index, identity.lids).is_some() {
            self.give_up_identity(index);
            self.rename(index);
        }
        self.with(index, |hca, _| hca.reset_with(offer));
        if let Some(stop) = stop {
            self.set_paused(index, stop.is_paused);
            self.release_peers(lids);
        }
    }

    /// Whether the adapter may hold an identity.
    pub(super) fn check_claim(&self, index: usize, identity: &Identity) -> Result<(), Error> {
        match self.holder(identity).filter(|&holder| holder != index) {
            Some(holder) if !self.is_saved(holder) && !self.hca(holder).is_unused() => {
                Err(Error::IdentityInUse(holder))
            }
            Some(_) | None => Ok(()),
        }
    }

    /// Lets an adapter hold the identity that it has, once [`Self::check_claim`] has allowed it.
    pub(super) fn claim(&mut self, index: usize) {
        let identity = self.hca(index).identity();
        let holder = self.holder(&identity).filter(|&holder| holder != index);
        self.plug(index);
        if let Some(unused) = holder.filter(|&holder| !self.is_saved(holder)) {
            self.rename(unused);
        }
    }

    /// Passes the identity that an adapter holds to one that it has displaced, or else frees it.
    pub(super) fn give_up_identity(&mut self, index: usize) {
        let identity = self.hca(index).identity();
        if self.holder(&identity) != Some(index) {
            return;
        }
        let twin = self.twin(index, identity.lids);
        self.switch.unplug(index, twin);
        self.link.take_replies(&mut self.switch);
        if twin.is_none() {
            (identity.lids.iter()).for_each(|&lid| self.switch.administrator.port_left(lid));
        }
    }

    fn is_saved(&self, index: usize) -> bool {
        (self.switch.stops.get(&index)).is_some_and(|stop| stop.is_saved)
    }

    /// Gives a free identity to an adapter that holds none.
    fn rename(&mut self, index: usize) {
        let identity = self.free_identity(index);
        self.with(index, |hca, _| hca.rename(identity));
        self.plug(index);
    }

    /// Lets go of what has waited for these LIDs. If they are still stopped, it will wait again.
    pub(super) fn release_peers(&mut self, lids: [u16; 2]) {
        self.with_each(|hca, _| hca.restart_connections(|lid| lids.contains(&lid)));
        self.link.release_waiting(&mut self.switch, lids);
    }
}
