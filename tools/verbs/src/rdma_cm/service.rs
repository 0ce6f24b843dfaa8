//! The process's connection manager, and the thread that drives it and the `umad` nodes.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use ehca_driver::{Cq, Event};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};

use super::channels::Channels;
use super::link::Link;
use crate::adapter::Adapter;
use crate::cm::{Host, Manager};
use crate::error::{Error, Result};
use crate::lock;
use crate::signals::spawn_without_signals;
use crate::umad::Nodes;

/// Holds an adapter's [`Service`], which starts when the program first opens a node.
#[derive(Default)]
pub(crate) struct ServiceSlot {
    service: Mutex<Option<Box<Service>>>,
    /// An eventfd that wakes the thread.
    alarm: OnceLock<OwnedFd>,
    /// The completion queues whose events are for the thread.
    watched: Mutex<Vec<u32>>,
}

pub(crate) struct Service {
    pub(super) manager: Manager,
    pub(crate) link: Link,
    pub(crate) channels: Channels,
    pub(crate) umad: Option<Nodes>,
    /// When the thread will wake by itself.
    asleep_until: Option<Duration>,
}

impl ServiceSlot {
    /// How many datagrams a port can take in a burst, such as a listener's requests.
    pub(crate) const QP1_RECEIVES: u32 = 511;

    /// Wakes the thread if the event is for one of its completion queues.
    pub(crate) fn notice(&self, event: Event) {
        if matches!(event, Event::Completion { cq } if lock(&self.watched).contains(&cq)) {
            self.wake();
        }
    }

    pub(crate) fn wake(&self) {
        if let Some(alarm) = self.alarm.get() {
            _ = rustix::io::write(alarm, &1_u64.to_ne_bytes());
        }
    }

    pub(crate) fn watch(&self, cq: &Cq) {
        lock(&self.watched).push(cq.id());
        self.wake();
    }
}

/// Runs `action` on the adapter's service, and then delivers the events that it has caused.
pub(crate) fn with<T>(
    adapter: &'static Adapter,
    action: impl FnOnce(&mut Service) -> Result<T>,
) -> Result<T> {
    let mut slot = lock(&adapter.cm.service);
    let service = match &mut *slot {
        Some(service) => service,
        empty => empty.insert(start(adapter)?),
    };
    let outcome = action(service);
    service.deliver_events();
    let deadline = service.next_deadline();
    if deadline.is_some_and(|due| service.asleep_until.is_none_or(|until| due < until)) {
        service.asleep_until = deadline;
        adapter.cm.wake();
    }
    outcome
}

fn ipoib_address() -> Result<Option<IpAddr>> {
    let text = std::env::var(ehca_sysfs::IPOIB_VARIABLE).ok();
    let address = text.map(|text| text.parse()).transpose();
    address.map_err(|_| Error::new(libc::ENODEV, "EHCA_IPOIB is not an IP address"))
}

/// Receives are posted on the QP1s last: that cannot be undone, so a failure after it could not be retried.
fn start(adapter: &'static Adapter) -> Result<Box<Service>> {
    adapter.require_alive()?;
    let manager = Manager::new(ipoib_address()?);
    let closings = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?;
    let channels = Channels::new(closings.try_clone()?);
    let alarm =
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(io::Error::from)?;
    let alarm = adapter.cm.alarm.get_or_init(|| alarm);
    for port in 1..=adapter.driver.ports() {
        adapter.cm.watch(adapter.driver.qp1(port)?.send_cq());
    }
    spawn_without_signals(move || run(adapter, alarm, &closings))?;
    let link = Link::new(adapter)?;
    Ok(Box::new(Service {
        manager,
        link,
        channels,
        umad: None,
        asleep_until: None,
    }))
}

/// Ends if the service has failed to start, or when the adapter is lost.
fn run(adapter: &'static Adapter, alarm: &OwnedFd, closings: &OwnedFd) {
    loop {
        _ = rustix::io::read(alarm, &mut [0; 8]);
        let timeout = {
            let mut slot = lock(&adapter.cm.service);
            let Some(service) = &mut *slot else {
                return;
            };
            if let Err(error) = adapter.require_alive().and_then(|()| service.take_turn()) {
                error.report("RDMA CM");
                service.umad.iter().for_each(Nodes::end);
                return service.channels.end();
            }
            service
                .asleep_until
                .map(|due| due.saturating_sub(service.link.now()))
        };
        let timeout = timeout.and_then(|it| Timespec::try_from(it).ok());
        _ = poll(
            &mut [
                PollFd::new(alarm, PollFlags::IN),
                PollFd::new(closings, PollFlags::IN),
            ],
            timeout.as_ref(),
        );
    }
}

impl Service {
    /// Datagrams come before timers, so that a process which was stopped does not time out needlessly.
    fn take_turn(&mut self) -> Result<()> {
        self.close_channels();
        let (now, umad) = (self.link.now(), &mut self.umad);
        let divert = |port, incoming: &_| {
            umad.as_mut()
                .is_some_and(|it| it.offer(now, port, incoming))
        };
        self.link.feed(&mut self.manager, divert)?;
        umad.iter_mut()
            .try_for_each(|it| it.take_turn(&mut self.link))?;
        self.manager.expire(&mut self.link);
        self.deliver_events();
        self.asleep_until = self.next_deadline();
        Ok(())
    }

    fn next_deadline(&self) -> Option<Duration> {
        let of_umad = self.umad.as_ref().and_then(Nodes::next_deadline);
        self.manager
            .next_deadline()
            .into_iter()
            .chain(of_umad)
            .min()
    }

    /// Destroys the ids of the channels that the program has closed.
    pub(super) fn close_channels(&mut self) {
        for id in self.channels.take_closed() {
            self.manager.destroy(&mut self.link, id);
        }
    }

    fn deliver_events(&mut self) {
        while let Some((id, event)) = self.manager.next_event() {
            log::debug!("RDMA CM id {id}: {:?}, status {}", event.kind, event.status);
            self.channels.deliver(id, &event);
        }
    }
}
