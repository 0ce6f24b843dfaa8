//! Sending datagrams, many to a call where the kernel can cut them apart.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use ehca_qp::Grh;
use ehca_qp::wire::roce::Envelope;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, getsockopt, sendmsg, sockopt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::network::{Wire, address_of};

/// How long a full socket may hold the subnet up. It is not waited for again until it has taken something.
const PATIENCE: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 5_000_000,
};
/// What a hop limit of 0 is sent as, since IP has no such packet.
const DEFAULT_HOP_LIMIT: u8 = 64;

pub(crate) struct Sender {
    socket: Arc<OwnedFd>,
    locate: Box<dyn Fn(IpAddr) -> SocketAddr + Send>,
    can_segment: bool,
    /// The last failure. It is logged once.
    failure: Option<Errno>,
}

impl Sender {
    pub(super) fn new(
        socket: Arc<OwnedFd>,
        locate: impl Fn(IpAddr) -> SocketAddr + Send + 'static,
    ) -> Self {
        Self {
            can_segment: getsockopt(&socket, sockopt::UdpGsoSegment).is_ok(),
            socket,
            locate: Box::new(locate),
            failure: None,
        }
    }

    fn call(&mut self, route: &Grh, size: usize, bytes: &[u8]) -> nix::Result<()> {
        let destination = address_of(route.destination_gid);
        let hop_limit = Some(route.hop_limit).filter(|&limit| limit > 0);
        let hop_limit = i32::from(hop_limit.unwrap_or(DEFAULT_HOP_LIMIT));
        let (class, segment) = (i32::from(route.traffic_class), size as u16);
        let segments = ControlMessage::UdpGsoSegments(&segment);
        let messages = match destination {
            IpAddr::V4(_) => [
                ControlMessage::Ipv4Tos(&route.traffic_class),
                ControlMessage::Ipv4Ttl(&hop_limit),
                segments,
            ],
            IpAddr::V6(_) => [
                ControlMessage::Ipv6TClass(&class),
                ControlMessage::Ipv6HopLimit(&hop_limit),
                segments,
            ],
        };
        let messages = &messages[..2 + usize::from(bytes.len() > size)];
        let to = SockaddrStorage::from((self.locate)(destination));
        let (socket, bytes) = (self.socket.as_raw_fd(), [IoSlice::new(bytes)]);
        let send = || sendmsg(socket, &bytes, messages, MsgFlags::empty(), Some(&to)).map(drop);
        let mut outcome = send();
        if outcome == Err(Errno::EAGAIN) && self.failure != Some(Errno::EAGAIN) {
            _ = poll(
                &mut [PollFd::new(&self.socket, PollFlags::OUT)],
                Some(&PATIENCE),
            );
            outcome = send();
        }
        if let Some(error) = outcome.err().filter(|&error| self.failure != Some(error)) {
            log::info!("cannot send to {destination}: {}", error.desc());
        }
        self.failure = outcome.err();
        outcome
    }
}

impl Wire for Sender {
    fn send(&mut self, route: &Grh, size: usize, datagrams: &mut [u8]) -> bool {
        if self.can_segment || datagrams.len() == size {
            match self.call(route, size, datagrams) {
                // This route cannot segment, as under IPsec or on an older kernel's tunnel.
                Err(Errno::EIO | Errno::EINVAL) if datagrams.len() > size => {}
                outcome => return outcome.is_ok(),
            }
        }
        let has_left = datagrams.chunks_mut(size).all(|datagram| {
            Envelope::of(route).seal(datagram);
            self.call(route, size, datagram).is_ok()
        });
        self.can_segment &= !has_left;
        has_left
    }
}
