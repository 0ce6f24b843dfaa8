//! One function of a byte string for each thing that we parse. `tests/fuzz` drives the same ones.
//!
//! A harness panics on a finding. Otherwise it returns a count of what was accepted, which shows that
//! its input gets past the first checks.

mod datagrams;
mod guest;
mod hypercalls;
mod input;
mod machine_code;
mod messages;
mod packets;
#[path = "../../../../device/tests/vfio_user/raw.rs"]
mod raw;
mod recordings;
mod roce;
mod scene;
mod scripts;
mod snapshots;
mod subnet_management;
mod work;

pub use datagrams::datagrams;
pub use hypercalls::hypercalls;
pub use machine_code::machine_code;
pub use messages::messages;
pub use packets::packets;
pub use recordings::recordings;
pub use roce::roce;
pub use scripts::scripts;
pub use snapshots::snapshots;
pub use subnet_management::subnet_management;
pub use work::entries;
