//! The UDP socket by which a subnet speaks RoCE. It needs no privilege.

mod interface;
mod receiver;
mod sender;
mod setup;

pub(crate) use receiver::Receiver;
pub(crate) use setup::open;
