//! What is done to an adapter from outside its guest: reset, pause, and changes to its ports.

use std::mem::{replace, take};

use ehca_mmio::control::QpState;
use ehca_mmio::event::Notification;
use ehca_qp::{Nanos, PKEYS};

use super::adapter::Hca;
use super::{doorbells, quirks};
use crate::admin::PortInfo;
use crate::time::NEVER;

impl Hca {
    /// Tells it the time of the call that follows.
    #[inline]
    pub(crate) fn set_time(&mut self, now: Nanos) {
        self.monitor.now = now;
    }

    /// Tells it the number of the input that follows. The subnet counts those of all its adapters.
    #[inline]
    pub(crate) fn set_input(&mut self, input: u64) {
        self.schedule.input = input;
    }

    /// Frees every resource. Its memory, its reports, a pause and what the subnet has given it stay.
    pub(crate) fn reset(&mut self) {
        self.check_before_reset();
        let new = Self::new(
            self.monitor.index,
            self.identity,
            self.offer,
            take(&mut self.memory),
        );
        let old = replace(self, new);
        (self.paused, self.monitor, self.ports) = (old.paused, old.monitor, old.ports);
        self.monitor.halted = false;
        self.ports.reset();
        self.address_ports();
        self.forget_resources();
        self.memory.refresh();
    }

    pub(crate) fn set_paused(&mut self, paused: bool) {
        let was_paused = replace(&mut self.paused, paused);
        // Have the next poll look at each shadow in full, which ends the watch if the adapter is paused.
        (self.schedule.watched.iter_mut()).for_each(|watched| watched.idle_since = NEVER);
        if was_paused && !paused {
            self.memory.refresh();
            self.guest().release_notifications();
            let numbers: Vec<_> = self.qps.iter().map(|(number, _)| number).collect();
            numbers
                .into_iter()
                .for_each(|number| self.reschedule(number));
        }
    }

    /// Schedules again what a queue pair was to do when it was let go during a pause.
    fn reschedule(&mut self, number: u32) {
        self.with_transport(number, |_, _| {});
        let qp = &mut self.qps[number];
        if qp.timer == NEVER && take(&mut qp.wakes_on_timer) {
            quirks::plan_wake(self, number);
        }
        if self.qps[number].state() != QpState::RESET {
            doorbells::watch_sends(self, number);
        }
    }

    pub(crate) fn set_link(&mut self, port: u8, up: bool) {
        self.change_link(port, |link| link.down = !up);
    }

    pub(crate) fn set_pkeys(&mut self, port: u8, pkeys: [u16; PKEYS]) {
        let old = replace(
            &mut self.ports.addresses[usize::from(port - 1)].pkeys,
            pkeys,
        );
        // An external manager sets them before it makes the port active.
        let index = usize::from(port - 1);
        let is_awaited =
            self.ports.links[index].qp1.is_some() && self.ports.agents[index].settings.is_some();
        if old != pkeys && (self.is_active(port) || is_awaited) {
            self.notify_port(Notification::PORT_CONFIGURATION, port, 0);
        }
    }

    pub(crate) fn has_notification_queue(&self) -> bool {
        self.events.notification_queue().is_some()
    }

    pub(crate) fn active_ports(&self) -> impl Iterator<Item = PortInfo> {
        let ports = (1..).zip(self.ports.addresses);
        (ports.filter(|&(number, _)| self.is_active(number) && !self.is_ethernet())).map(
            |(_, port)| PortInfo {
                lid: port.lid,
                gid: port.gid,
                pkeys: port.pkeys,
            },
        )
    }

    /// The LIDs of the ports that have stopped being active since the last call.
    #[inline]
    pub(crate) fn take_departed_ports(&mut self) -> [Option<u16>; 2] {
        let have_left = take(&mut self.ports.have_left);
        [0, 1].map(|index| have_left[index].then(|| self.ports.addresses[index].lid))
    }
}
