//! The checkpoints from which a replay reaches any earlier event quickly.

use std::time::{Duration, Instant};

use anyhow::Context;
use ehca_device::{Checkpoint, Replay};
use ehca_script::{PacketsSeen, Session};

/// How long the replay runs between checkpoints, and so how long it takes to go back.
const INTERVAL: Duration = Duration::from_millis(100);
const MAX_MOMENTS: usize = 1024;
const MAX_BYTES: usize = 1 << 30;

pub(super) struct Moment {
    pub(super) replay: Checkpoint,
    pub(super) packets: PacketsSeen,
}

pub(super) struct History {
    /// In the order of their events. The first is the recording's start.
    moments: Vec<Moment>,
    due: Instant,
    /// How many adapters the recording had after the last event.
    adapters: usize,
}

impl History {
    pub(super) fn new() -> Self {
        Self {
            moments: Vec::new(),
            due: Instant::now(),
            adapters: 0,
        }
    }

    pub(super) fn note_if_due(
        &mut self,
        replay: &Replay,
        session: &mut Session,
    ) -> anyhow::Result<()> {
        // Take one as soon as an adapter joins. Rewinding to before that drops the user's variables.
        let earlier = std::mem::replace(&mut self.adapters, replay.adapter_count());
        match self.adapters > earlier || Instant::now() >= self.due {
            true => self.note(replay, session),
            false => Ok(()),
        }
    }

    pub(super) fn note(&mut self, replay: &Replay, session: &mut Session) -> anyhow::Result<()> {
        let started = Instant::now();
        if (self.moments.last()).is_none_or(|last| last.replay.events() < replay.events()) {
            self.moments.push(Moment {
                replay: replay.checkpoint().context("cannot take a checkpoint")?,
                packets: session.packets_seen(),
            });
            self.thin();
        }
        // A large subnet is slow to save, and must not spend all its time on that.
        self.due = Instant::now() + INTERVAL.max(4 * started.elapsed());
        Ok(())
    }

    /// The latest moment with at most so many events.
    pub(super) fn latest(&self, events: u64) -> &Moment {
        let found = self.moments.iter().rfind(|it| it.replay.events() <= events);
        found.expect("the start is always kept")
    }

    /// The replay has gone back, and makes the later checkpoints again on its way.
    pub(super) fn forget_after(&mut self, replay: &Replay) {
        (self.moments).retain(|it| it.replay.events() <= replay.events());
        self.adapters = replay.adapter_count();
        self.due = Instant::now() + INTERVAL;
    }

    fn thin(&mut self) {
        while self.moments.len() > MAX_MOMENTS
            || (self.moments.iter().map(|it| it.replay.size())).sum::<usize>() > MAX_BYTES
        {
            let events: Vec<_> = self.moments.iter().map(|it| it.replay.events()).collect();
            let Some(index) = best_to_drop(&events) else {
                return;
            };
            self.moments.remove(index);
        }
    }
}

/// Which checkpoint leaves the smallest gap for its age. People mostly go back a short way.
fn best_to_drop(events: &[u64]) -> Option<usize> {
    let now = *events.last()?;
    let loss = |index: usize| {
        (events[index + 1] - events[index - 1]) as f64 / (now - events[index - 1]) as f64
    };
    (1..events.len() - 1).min_by(|&a, &b| loss(a).total_cmp(&loss(b)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_the_start_and_gaps_that_grow_with_age() {
        let mut events = Vec::new();
        for event in 0..=10_000 {
            events.push(event);
            if events.len() > 64 {
                events.remove(best_to_drop(&events).unwrap());
            }
        }
        assert_eq!((events[0], events[63]), (0, 10_000));
        for pair in events.windows(2) {
            assert!(
                pair[1] - pair[0] <= 1 + (10_000 - pair[0]) / 4,
                "{events:?}"
            );
        }
        assert_eq!(best_to_drop(&[0, 5]), None);
    }
}
