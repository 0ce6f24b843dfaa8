//! The subnet's deterministic core. Each line here uses only those below it:
//!
//! | Files | Job |
//! |---|---|
//! | `saved`, `saved_topology`, `stops` | Saving and restoring; stopped adapters, and who holds which identity |
//! | `step`, `arrivals`, `diagnosis` | Turns, timers and polling; datagrams from the network; the status and the conformance report |
//! | `state` | The parts together, and the inputs other than a step |
//! | `peers` | Why work stalls or fails, from both ends of a connection |
//! | `link` | What lies around the switch: faults, held packets and the capture |
//! | `switch` | The switches at work: from a destination to an adapter, a multicast group, an agent or the administrator |
//! | `adapters`, `manager`, `topology`, `ethernet` | The adapters; their identities and LIDs; the switches' state and cables; the IP address |
//! | `scheduler` | Which adapter goes next |

mod adapters;
mod arrivals;
mod diagnosis;
mod ethernet;
mod link;
mod manager;
mod peers;
mod saved;
mod saved_topology;
mod scheduler;
mod state;
mod step;
mod stops;
mod switch;
mod topology;

pub(crate) use saved::Offers;
pub(crate) use state::Fabric;
pub use step::Step;
