//! Reports of what a driver did wrong, where real hardware would be silent.

use std::collections::VecDeque;
use std::fmt::{self, Display};

use ehca_qp::Nanos;
use serde::{Deserialize, Serialize};

const KEPT: usize = 64;
const LOGGED_A_SECOND: u32 = 10;

pub(crate) const SWAP_BYTES: &str = "swap the bytes: registers and structures are big-endian";

/// Something that a driver did against the rules. The words are for people, and may change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mistake {
    /// The register or hypercall, or the kind of queue entry.
    pub place: String,
    /// What it was done to.
    pub resource: String,
    /// The rule that it broke.
    pub rule: String,
    /// The likely cure.
    pub cure: String,
    /// How often it has happened.
    pub count: u64,
}

impl Mistake {
    #[cold]
    pub(crate) fn new(
        place: impl Display,
        resource: impl Display,
        rule: impl Display,
        cure: impl Display,
    ) -> Self {
        Self {
            place: place.to_string(),
            resource: resource.to_string(),
            rule: rule.to_string(),
            cure: cure.to_string(),
            count: 1,
        }
    }

    pub(crate) fn is_like(&self, other: &Self) -> bool {
        (&self.place, &self.resource, &self.rule) == (&other.place, &other.resource, &other.rule)
    }
}

impl Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (place, resource, rule, cure) = (&self.place, &self.resource, &self.rule, &self.cure);
        write!(f, "{place}, {resource}: {rule}. Cure: {cure}")?;
        match self.count {
            1 => Ok(()),
            count => write!(f, " ({count} times)"),
        }
    }
}

/// One adapter's latest mistakes.
#[derive(Clone, Default)]
pub(crate) struct Mistakes {
    kept: VecDeque<Mistake>,
    second: u64,
    logged_this_second: u32,
}

impl Mistakes {
    pub(crate) fn add(&mut self, adapter: usize, now: Nanos, mistake: Mistake) {
        if let Some(old) = self.kept.iter_mut().find(|old| old.is_like(&mistake)) {
            old.count += 1;
            return;
        }
        let second = now / 1_000_000_000;
        if second != self.second {
            (self.second, self.logged_this_second) = (second, 0);
        }
        if self.logged_this_second < LOGGED_A_SECOND {
            self.logged_this_second += 1;
            log::warn!("adapter {adapter}: driver mistake: {mistake}");
        }
        if self.kept.len() == KEPT {
            self.kept.pop_front();
        }
        self.kept.push_back(mistake);
    }

    pub(crate) fn to_vec(&self) -> Vec<Mistake> {
        self.kept.iter().cloned().collect()
    }

    pub(crate) fn take(&mut self) -> Vec<Mistake> {
        std::mem::take(&mut self.kept).into()
    }
}
