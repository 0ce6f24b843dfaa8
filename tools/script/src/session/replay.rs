//! A session on a subnet that a replay moves, forwards and back. Public only for `ehca replay`.

use std::io;

use ehca_driver::Subnet;

use super::Session;
use crate::world::{Fabric, PacketsSeen};

#[doc(hidden)]
impl Session {
    /// The same as [`new`](Self::new), but the adapters work only while a script waits, so that
    /// looking at them changes nothing.
    pub fn frozen(subnet: &Subnet) -> Self {
        let mut session = Self::new(subnet);
        session.world.own().is_frozen = true;
        session
    }

    /// Takes note of the packets that were sent while something else stepped the subnet. Up to
    /// 65,536 events wait for this, or for the next statement.
    pub fn catch_up(&mut self) {
        if let Fabric::Own(own) = &mut self.world.fabric {
            // No statement is running, so a driver mistake has nothing to fail.
            _ = own.follow(&mut io::sink());
        }
    }

    /// What [`catch_up`](Self::catch_up) has noted so far.
    pub fn packets_seen(&mut self) -> PacketsSeen {
        self.world.own().sent.clone()
    }

    /// Call this when the subnet has gone back to the moment at which `seen` was taken.
    pub fn rewind(&mut self, seen: &PacketsSeen) {
        self.catch_up();
        self.world.own().sent = seen.clone();
        self.world.forget_taken_mistakes();
    }

    /// Whether a `let` has made a variable of this name.
    pub fn has_variable(&self, name: &str) -> bool {
        self.scope.names().any(|known| known == name)
    }

    /// Drops the variables, and with them every adapter that only this session holds.
    pub fn forget_variables(&mut self) {
        self.world.drop_adapters();
        self.scope.truncate(0);
        self.variables.clear();
    }
}
