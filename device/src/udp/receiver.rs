//! Receiving datagrams, many to a call where the kernel has joined them.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use ehca_qp::Nanos;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg};

use super::interface::ip_of;
use crate::network::Arrival;

/// After a datagram, each step looks for more for this long.
const ALERT_TIME: Nanos = 2_000_000;
/// Otherwise a subnet that is busy with itself looks only this often, since a look is a system call.
const LOOK_INTERVAL: Nanos = 25_000;

pub(crate) struct Receiver {
    socket: Arc<OwnedFd>,
    bytes: Vec<u8>,
    control: Vec<u8>,
    alert_until: Nanos,
    next_look: Nanos,
}

impl Receiver {
    pub(super) fn new(socket: Arc<OwnedFd>) -> Self {
        Self {
            socket,
            bytes: vec![0; 1 << 16],
            control: nix::cmsg_space!(i32, i32, i32),
            alert_until: 0,
            next_look: 0,
        }
    }

    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Makes the next call of [`Self::next`] read the socket, however lately it has been read.
    pub(crate) fn look_at_once(&mut self) {
        self.next_look = 0;
    }

    /// The next datagrams, if it is time to look and there are any.
    pub(crate) fn next(&mut self, now: Nanos) -> Option<(Arrival, &[u8])> {
        if now >= self.alert_until && now < self.next_look {
            return None;
        }
        self.next_look = now + LOOK_INTERVAL;
        let (socket, control) = (self.socket.as_raw_fd(), Some(&mut self.control[..]));
        let mut room = [IoSliceMut::new(&mut self.bytes)];
        let message = recvmsg::<SockaddrStorage>(socket, &mut room, control, MsgFlags::empty());
        let message = message.ok()?;
        let ((source, port), length) = (ip_of(&message.address?)?, message.bytes);
        let mut arrival = Arrival {
            source,
            port,
            traffic_class: 0,
            hop_limit: 0,
            size: length,
        };
        for detail in message.cmsgs().into_iter().flatten() {
            match detail {
                ControlMessageOwned::UdpGroSegments(size) => arrival.size = size as usize,
                ControlMessageOwned::Ipv4Tos(class) => arrival.traffic_class = class,
                ControlMessageOwned::Ipv6TClass(class) => arrival.traffic_class = class as u8,
                ControlMessageOwned::Ipv4Ttl(hops) | ControlMessageOwned::Ipv6HopLimit(hops) => {
                    arrival.hop_limit = hops as u8;
                }
                _ => {}
            }
        }
        self.alert_until = now + ALERT_TIME;
        Some((arrival, &self.bytes[..length]))
    }
}
