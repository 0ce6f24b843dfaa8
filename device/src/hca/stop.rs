//! What a subnet asks of an adapter while it, or one of its peers, is stopped or changes its identity.

use ehca_mmio::control::QpState;
use ehca_qp::Transport;

use super::adapter::Hca;
use super::ports::Identity;
use crate::offer::Offer;
use crate::time::NEVER;

impl Hca {
    pub(crate) fn identity(&self) -> Identity {
        self.identity
    }

    pub(crate) fn offer(&self) -> Offer {
        self.offer
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.paused
    }

    /// Takes other LIDs and GUIDs, while it is unused or about to be reset. It keeps its handle, which a VMM
    /// may know.
    pub(crate) fn rename(&mut self, identity: Identity) {
        self.identity = Identity {
            handle: self.identity.handle,
            ..identity
        };
        // It is on other cables now.
        for agent in &mut self.ports.agents {
            agent.settings = agent.settings.and(Some(Default::default()));
            (agent.totals, agent.zeros) = Default::default();
        }
        self.address_ports();
    }

    /// Resets it, with what its next driver is to be offered.
    pub(crate) fn reset_with(&mut self, offer: Offer) {
        self.offer = offer;
        self.reset();
    }

    /// The LID at the other end, if the queue pair is a connection that can send.
    pub(crate) fn peer_lid(&self, number: u32) -> Option<u16> {
        let transport = &self.qps.get(number)?.transport;
        let is_connected = transport.config().transport != Transport::Ud
            && matches!(
                transport.state(),
                QpState::RTR | QpState::RTS | QpState::SQD
            );
        is_connected.then(|| transport.peer().0)
    }

    /// The queue pair of the earliest timer.
    pub(crate) fn next_timer_owner(&self) -> Option<u32> {
        self.schedule.timers.heap.peek().map(|entry| entry.0.1)
    }

    /// Ends a turn that has not been used. [`Self::restart_connections`] gives another.
    pub(crate) fn suspend_turn(&mut self, number: u32) {
        self.qps[number].is_ready = false;
    }

    /// Takes the earliest timer, and does not fire it. [`Self::restart_connections`] sets it again.
    pub(crate) fn suspend_timer(&mut self) {
        if let Some((due, number)) = self.schedule.timers.pop()
            && let Some(qp) = self.qps.get_mut(number).filter(|qp| qp.timer == due)
        {
            qp.timer = NEVER;
        }
    }

    /// Lets the connections to these LIDs go on, as if no time had been lost.
    pub(crate) fn restart_connections(&mut self, is_chosen: impl Fn(u16) -> bool) {
        let numbers = self.qps.iter().map(|(number, _)| number);
        let chosen = numbers.filter(|&number| self.peer_lid(number).is_some_and(&is_chosen));
        for number in chosen.collect::<Vec<_>>() {
            self.with_transport(number, |transport, host| transport.restart_wait(host));
        }
    }
}
