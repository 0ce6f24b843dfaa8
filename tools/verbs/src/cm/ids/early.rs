//! Requests for a port of this machine on which nothing listens yet.
//!
//! Some programs, such as perftest, tell their client to connect just before they listen. They rely on the time
//! that a real network takes, and here the client may simply be scheduled first. So such a request waits a
//! moment for a listener before it is sent.

use std::time::Duration;

use super::identifier::{Id, State};
use super::manager::Manager;
use crate::cm::connections::Terms;
use crate::cm::event::Parameters;
use crate::cm::host::{Host, Result};

const MAX_WAIT: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(super) struct EarlyRequest {
    own: Parameters,
    deadline: Duration,
}

impl EarlyRequest {
    pub(super) fn terms(&self) -> Terms {
        Terms::requested(&self.own)
    }
}

impl Id {
    pub(super) fn lacks_listener(&self, host: &mut impl Host) -> bool {
        self.destination_is_local && self.find_listener(host).is_none()
    }
}

impl Manager {
    pub(super) fn await_listener(
        &mut self,
        host: &mut impl Host,
        number: u32,
        own: Parameters,
    ) -> Result<()> {
        let id = self.ids.get(number)?;
        let deadline = host.now() + MAX_WAIT;
        (id.state, id.early_request) = (State::Connecting, Some(EarlyRequest { own, deadline }));
        self.listener_polls.set(number, host.now() + POLL_INTERVAL);
        Ok(())
    }

    /// Sends the requests whose listener has come, or whose time is up.
    pub(super) fn poll_for_listeners(&mut self, host: &mut impl Host) {
        let now = host.now();
        while let Some(number) = self.listener_polls.take_due(now) {
            let Ok(id) = self.ids.get(number) else {
                continue;
            };
            let has_time = id
                .early_request
                .as_ref()
                .is_some_and(|it| now < it.deadline);
            if has_time && id.lacks_listener(host) {
                self.listener_polls.set(number, now + POLL_INTERVAL);
            } else if let Some(request) = id.early_request.take() {
                // `connect` has checked all that could fail.
                _ = self.send_request(host, number, &request.own);
            }
        }
    }
}
