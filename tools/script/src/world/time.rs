//! Letting adapters work: on virtual time if they are our own, and otherwise on real time.

use std::io::Write;
use std::time::Duration;

use super::{Fabric, World};
use crate::error::{Outcome, fail};

/// Far more than any transfer within the memory limit takes.
const MAX_STEPS: u32 = 1 << 22;
/// A send may wait for a receive for ever, trying again every few microseconds, which would make a long
/// wait slow. So after this many tries, each step moves time by at least 1/`STRIDE` of the wait so far.
const PATIENT_RETRIES: u64 = 20_000;
const STRIDE: u32 = 256;
const NAP: Duration = Duration::from_millis(1);

/// One wait, in progress.
pub(crate) struct Wait {
    /// Kept here because a subnet's own clock stops after some centuries.
    now: Duration,
    start: Duration,
    deadline: Duration,
    timer: Option<Duration>,
    has_begun: bool,
}

impl World {
    pub(crate) fn now(&self) -> Duration {
        match &self.fabric {
            Fabric::Own(own) => own.subnet.now(),
            _ => self.started.elapsed(),
        }
    }

    /// Lets the adapters finish what a statement started, with no time passing.
    pub(crate) fn settle(&mut self, out: &mut dyn Write) -> Outcome<()> {
        match &mut self.fabric {
            Fabric::Own(own) if own.is_frozen => own.follow(out),
            Fabric::Own(_) => self.work_at(self.now(), out).map(drop),
            _ => Ok(()),
        }
    }

    /// Steps until nothing is left to do at `now`, and gives the time of the next timer.
    fn work_at(&mut self, now: Duration, out: &mut dyn Write) -> Outcome<Option<Duration>> {
        for _ in 0..MAX_STEPS {
            let own = self.own();
            let step = own.subnet.step(now);
            own.follow(out)?;
            if !step.busy {
                return Ok(step.timer);
            }
            self.check_interrupt()?;
        }
        fail!("the adapters are still busy after {MAX_STEPS} steps")
    }

    pub(crate) fn begin_wait(&self, limit: Duration) -> Wait {
        let now = self.now();
        Wait {
            now,
            start: now,
            deadline: now + limit,
            timer: Some(now),
            has_begun: false,
        }
    }

    /// Goes on to the next moment at which something may have changed, unless the time is up.
    pub(crate) fn tick(&mut self, wait: &mut Wait, out: &mut dyn Write) -> Outcome<bool> {
        self.check_interrupt()?;
        if let (false, Fabric::Own(own)) = (wait.has_begun, &mut self.fabric) {
            own.rnr_retries = 0;
        }
        if std::mem::replace(&mut wait.has_begun, true) && wait.now >= wait.deadline {
            return Ok(false);
        }
        if let Fabric::Own(own) = &self.fabric {
            let stride = match own.rnr_retries {
                ..PATIENT_RETRIES => Duration::ZERO,
                _ => (wait.now - wait.start) / STRIDE,
            };
            let next = wait.timer.filter(|_| self.now() >= wait.now);
            wait.now = (next.unwrap_or(wait.deadline).max(wait.now + stride)).min(wait.deadline);
            wait.timer = self.work_at(wait.now, out)?;
        } else {
            std::thread::sleep(NAP.min(wait.deadline - wait.now));
            wait.now = self.now();
        }
        Ok(true)
    }

    /// What `ready` gives, or `None` after `limit`.
    pub(crate) fn until<T>(
        &mut self,
        limit: Duration,
        out: &mut dyn Write,
        mut ready: impl FnMut() -> Outcome<Option<T>>,
    ) -> Outcome<Option<T>> {
        let mut wait = self.begin_wait(limit);
        loop {
            let found = ready()?;
            if found.is_some() || !self.tick(&mut wait, out)? {
                self.has_timed_out = found.is_none();
                return Ok(found);
            }
        }
    }
}
