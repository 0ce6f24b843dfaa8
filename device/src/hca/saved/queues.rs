//! Event queues and completion queues.

use ehca_mmio::bar0::MSIX_VECTORS;
use ehca_mmio::completion::Cqe;
use ehca_mmio::event::{Eqe, Notification, neqe};
use ehca_mmio::extension::CqShadow;
use ehca_mmio::query::ErrorCause;

use super::parts::{Restored, restore_shadow};
use crate::hca::completions::{Completions, Cq, Level};
use crate::hca::events::{Affiliation, Eq, Events};
use crate::hca::ring::Ring;
use crate::offer::Offer;
use crate::saved::{MAX_TOTAL, adapter as format, check};

impl Eq {
    fn save(&self) -> format::Eq {
        let Self {
            ref ring,
            vector,
            is_notification_queue,
            users: _,
            produced,
            // Only traces use it.
            subject: _,
            ref withheld,
        } = *self;
        format::Eq {
            ring: ring.save(),
            vector,
            is_notification_queue,
            produced,
            withheld: withheld.iter().map(|&(_, entry)| entry).collect(),
        }
    }

    fn restore(saved: &format::Eq, offer: &Offer) -> Restored<Self> {
        const ENTRY: usize = size_of::<Eqe>();
        check(
            saved.vector < MSIX_VECTORS && saved.produced < MAX_TOTAL,
            "an event queue has a value out of range",
        )?;
        let ring = Ring::restore(&saved.ring, offer.eq_entries, ENTRY..=ENTRY)?;
        let name = |entry| Notification(neqe::CODE.get(entry) as u8).name();
        let withheld = (saved.withheld.iter()).map(|&it| (name(it).unwrap_or_default(), it));
        Ok(Self {
            produced: saved.produced,
            withheld: withheld.collect(),
            ..Self::new(ring, saved.vector, saved.is_notification_queue)
        })
    }
}

impl Events {
    pub(super) fn save(&self) -> format::Table<format::Eq, 64> {
        let Self {
            queues,
            // Each call and each step ends by raising them.
            raised: _,
        } = self;
        queues.save(Eq::save)
    }

    pub(super) fn restore<const N: usize>(
        &mut self,
        saved: &format::Table<format::Eq, N>,
        offer: &Offer,
    ) -> Restored<()> {
        self.queues.restore(saved, |_, eq| Eq::restore(eq, offer))
    }

    /// Counts another user of an event queue.
    pub(super) fn affiliate(&mut self, eq: u32, number: u32, token: u32) -> Restored<Affiliation> {
        let is_usable = |eq: &&mut Eq| !eq.is_notification_queue && eq.ring.missing_pages() == 0;
        let queue = self.queues.get_mut(eq).filter(is_usable);
        queue.ok_or("a queue has no usable event queue")?.users += 1;
        Ok(Affiliation { eq, number, token })
    }
}

impl Cq {
    fn save(&self) -> format::Cq {
        let Self {
            ref ring,
            affiliation:
                Affiliation {
                    eq,
                    number: _,
                    token,
                },
            users: _,
            cause,
            shadow,
            armed,
            pending,
            // Only traces use it.
            subject: _,
            announced,
            ref failed_users,
            produced,
            consumed,
            total_offset,
            owed,
            armings,
            // Each call and each step ends by announcing them.
            fresh: _,
        } = *self;
        format::Cq {
            ring: ring.save(),
            eq,
            token,
            cause: cause.0,
            shadow,
            armed: armed.map(|level| match level {
                Level::Any => format::Level::Any,
                Level::Solicited => format::Level::Solicited,
            }),
            pending,
            failed_users: failed_users.iter().copied().collect(),
            produced,
            consumed,
            total_offset,
            owed,
            armings: u64::from_be_bytes(armings),
            unannounced: (produced as u32).wrapping_sub(announced),
        }
    }

    fn restore(saved: &format::Cq, affiliation: Affiliation, offer: &Offer) -> Restored<Self> {
        const ENTRY: usize = size_of::<Cqe>();
        let ring = Ring::restore(&saved.ring, offer.cq_entries, ENTRY..=ENTRY)?;
        check(
            saved.produced < MAX_TOTAL
                && (saved.produced as u32).wrapping_sub(saved.consumed) <= ring.slots(),
            "a completion queue holds more entries than it can",
        )?;
        Ok(Self {
            cause: ErrorCause(saved.cause),
            shadow: restore_shadow(saved.shadow, size_of::<CqShadow>())?,
            armed: saved.armed.map(|level| match level {
                format::Level::Any => Level::Any,
                format::Level::Solicited => Level::Solicited,
            }),
            pending: saved.pending,
            failed_users: saved.failed_users.iter().copied().collect(),
            produced: saved.produced,
            announced: (saved.produced as u32).wrapping_sub(saved.unannounced),
            consumed: saved.consumed,
            total_offset: saved.total_offset,
            owed: saved.owed,
            armings: saved.armings.to_be_bytes(),
            ..Self::new(ring, affiliation)
        })
    }
}

impl Completions {
    pub(super) fn save<const N: usize>(&self) -> format::Table<format::Cq, N> {
        let Self {
            queues,
            unannounced: _,
        } = self;
        queues.save(Cq::save)
    }

    pub(super) fn restore<const N: usize>(
        &mut self,
        saved: &format::Table<format::Cq, N>,
        events: &mut Events,
        offer: &Offer,
    ) -> Restored<()> {
        self.queues.restore(saved, |number, cq| {
            Cq::restore(cq, events.affiliate(cq.eq, number, cq.token)?, offer)
        })
    }

    /// Counts another work queue that completes to a queue.
    pub(super) fn add_user(&mut self, number: u32) -> Restored<()> {
        let cq = (self.queues.get_mut(number)).filter(|cq| cq.ring.missing_pages() == 0);
        cq.ok_or("a queue pair has no usable completion queue")?
            .users += 1;
        Ok(())
    }
}
