//! RDMA CM's identifiers, which programs use as they would sockets.

mod binding;
mod connecting;
mod early;
mod ethernet;
mod identifier;
mod manager;
mod multicast;
mod resolving;

pub(crate) use binding::Setting;
pub(crate) use connecting::QpAttributes;
pub(crate) use identifier::Id;
pub(crate) use manager::Manager;
