//! One adapter: what IBM's hardware and firmware are together.
//!
//! An [`Hca`] owns all of its state, and knows nothing of other adapters. Each line here uses only
//! those below it:
//!
//! | Files | Job |
//! |---|---|
//! | `saved`, `stop` | Saving and restoring, and what a stop needs |
//! | `registers`, `firmware` | What the driver calls: MMIO and hypercalls |
//! | `traffic`, `operate`, `agents`, `inspect`, `prefetch` | What the subnet calls |
//! | `checks`, `causes` | Conformance mode; why a driver may be waiting in vain |
//! | `dump`, `arguments` | Rings and hypercalls, decoded |
//! | `doorbells`, `quirks`, `ethernet` | How posted work is noticed; allowances for IBM's driver; the RoCE extension |
//! | `adapter` | The parts together, and the one way to call a queue pair's transport |
//! | `host` | The parts, as that transport sees them |
//! | `key_changes` | What work requests do to keys |
//! | `queue_pairs`, `work_queues`, `completions`, `keys`, `ports`, `events`, `schedule` | The parts, which can be borrowed apart |
//! | `monitor`, `audit`, `history`, `ring`, `table`, `random_numbers` | What the parts are made of |

mod adapter;
mod agents;
mod arguments;
mod audit;
mod causes;
mod checks;
mod completions;
mod doorbells;
mod dump;
mod ethernet;
mod events;
mod firmware;
mod history;
mod host;
mod inspect;
mod key_changes;
mod keys;
mod monitor;
mod operate;
mod ports;
mod prefetch;
mod queue_pairs;
mod quirks;
mod random_numbers;
mod registers;
mod ring;
mod saved;
mod schedule;
mod stop;
mod table;
mod traffic;
mod work_queues;

pub(crate) use adapter::Hca;
pub(crate) use agents::Verdict;
pub(crate) use causes::is_refused;
pub(crate) use history::PeerQuestion;
pub(crate) use monitor::Monitor;
pub(crate) use ports::{Identity, News, RoceOffer};
pub(crate) use registers::place_name;
pub(crate) use schedule::{MAX_WATCHED, Outlook};
pub(crate) use traffic::{Delivery, Unreadable};
