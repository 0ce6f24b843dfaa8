//! The subnet's deterministic core. Each line here uses only those below it:
//!
//! | Files | Job |
//! |---|---|
//! | `saved`, `stops` | Saving and restoring; stopped adapters, and who holds which identity |
//! | `step`, `diagnosis` | Turns, timers and polling; the status, and why work is not moving |
//! | `state` | The parts together, and the inputs other than a step |
//! | `link` | What lies around the switch: faults, held packets and the capture |
//! | `switch` | From a destination LID to an adapter, a multicast group or the administrator |
//! | `adapters`, `manager` | The adapters; their identities and the forwarding table |
//! | `scheduler` | Which adapter goes next |

mod adapters;
mod diagnosis;
mod link;
mod manager;
mod saved;
mod scheduler;
mod state;
mod step;
mod stops;
mod switch;

pub(crate) use saved::Offers;
pub(crate) use state::Fabric;
pub use step::Step;
