//! Unix sockets, as the vfio-user server and the control socket both use them.

pub(crate) mod listener;
pub(crate) mod outbox;
