//! Saving and restoring an adapter.
//!
//! Restoring builds a new adapter, and refuses any state from which a later call could panic or never end.
//! Counts that follow from other state, such as a queue's users, are worked out again. `parts` has the
//! tables and rings, of which `queues`, `queue_pairs` and `keys` are made.

mod adapter;
mod keys;
mod parts;
mod queue_pairs;
mod queues;
