//! The event queue and the notification queue.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use ehca_mmio::Field;
use ehca_mmio::bar0::MSIX_VECTORS;
use ehca_mmio::cqtemm::cqx_ep;
use ehca_mmio::event::{EventCode, Notification, eqe, neqe};
use ehca_mmio::hypercall::{Opcode, QueueType, ResourceType, alloc_controls};
use rustix::event::{EventfdFlags, eventfd};

use crate::dma::{PAGE, RawDma};
use crate::error::require;
use crate::firmware::{Firmware, Resource};
use crate::page::CQ_BLOCKS;
use crate::{Error, Result, lock};

/// Something that the adapter reports outside a completion queue.
///
/// `cq` is a [`Cq::id`](crate::Cq::id), and `qp` and `srq` are numbers. Events of an object that
/// has been dropped are discarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the members are described above")]
pub enum Event {
    /// An armed completion queue got an entry.
    Completion { cq: u32 },
    /// A completion queue overran or could not be written.
    CqError { cq: u32 },
    /// The alternate path became the primary.
    PathMigrated { qp: u32 },
    /// The first packet arrived in the RTR state.
    CommunicationEstablished { qp: u32 },
    /// The send queue has drained in the SQD state.
    SendQueueDrained { qp: u32 },
    /// A queue pair or shared receive queue failed. [`Qp::error_cause`](crate::Qp::error_cause) says why.
    QpError { qp: u32 },
    /// A queue pair on a shared receive queue entered the error state without a fault to report.
    LastWqeReached { qp: u32 },
    /// Fewer receives are left than the armed limit.
    SrqLimitReached { srq: u32 },
    /// A port came up.
    PortActive { port: u8 },
    /// A port went down.
    PortDown { port: u8 },
    /// A port's LID or P_Keys changed.
    PortChanged { port: u8 },
    /// The raw entry of an event that this driver does not know.
    Other { entry: u64 },
}

/// What a token stands for.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Cq { page: u64 },
    Qp { number: u32 },
}

struct Ring {
    resource: Resource,
    memory: RawDma,
    taken: usize,
}

impl Ring {
    fn new(firmware: &Arc<Firmware>, kind: Field, entries: u32) -> Result<Self> {
        let controls = kind.put(1) | u64::from(ResourceType::EQ.0);
        let (resource, outputs) =
            firmware.create(Opcode::H_ALLOC_RESOURCE, &[controls, entries.into()])?;
        Ok(Self {
            memory: resource.supply(QueueType::PRIMARY, outputs.r(8) as usize * PAGE)?,
            resource,
            taken: 0,
        })
    }

    fn peek(&self) -> Option<u64> {
        let slots = self.memory.size() / 8;
        let slot = self.memory.atomic64(self.taken % slots * 8);
        let entry = u64::from_be(slot.load(Ordering::Acquire));
        (eqe::VALID.is_set(entry) == (self.taken / slots).is_multiple_of(2)).then_some(entry)
    }

    fn take(&mut self) -> Option<u64> {
        self.peek().inspect(|_| self.taken += 1)
    }
}

struct State {
    /// By completion vector. The first is made at the start, and the others at their first use.
    events: Vec<Option<Ring>>,
    /// The size of each event queue.
    entries: u32,
    notifications: Ring,
    sources: HashMap<u32, Source>,
    last_token: u32,
}

pub(crate) struct Events {
    state: Mutex<State>,
    interrupt: Option<OwnedFd>,
    /// The first event queue's handle.
    pub(crate) handle: u64,
}

/// How far the driver had read each ring, and the last token.
pub(crate) struct EventMarks {
    taken: Vec<usize>,
    last_token: u32,
}

impl Events {
    pub(crate) fn new(firmware: &Arc<Firmware>, entries: u32, vectors: u8) -> Result<Self> {
        require(
            (1..MSIX_VECTORS).contains(&vectors.into()),
            "there are 1 to 15 completion vectors",
        )?;
        let fd =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(io::Error::from)?;
        // Vectors go to event queues lowest first, and the notification queue takes one.
        let interrupt = match firmware
            .link
            .route_interrupts(u16::from(vectors) + 1, fd.as_fd())
        {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => None,
            routed => Some(routed.map(|()| fd)?),
        };
        let events = Ring::new(firmware, alloc_controls::INTERRUPT, entries)?;
        let handle = events.resource.handle;
        let mut events = vec![Some(events)];
        events.resize_with(vectors.into(), || None);
        Ok(Self {
            handle,
            state: Mutex::new(State {
                events,
                entries,
                notifications: Ring::new(firmware, alloc_controls::NOTIFICATION_QUEUE, 512)?,
                sources: HashMap::new(),
                last_token: 0,
            }),
            interrupt,
        })
    }

    /// The handle of a completion vector's event queue, which is made at its first use.
    pub(crate) fn queue_of(&self, firmware: &Arc<Firmware>, vector: u8) -> Result<u64> {
        let State {
            events, entries, ..
        } = &mut *lock(&self.state);
        let ring = match events.get_mut(usize::from(vector)) {
            Some(Some(ring)) => ring,
            Some(unused) => {
                unused.insert(Ring::new(firmware, alloc_controls::INTERRUPT, *entries)?)
            }
            None => return Err(Error::Invalid("there is no such completion vector")),
        };
        Ok(ring.resource.handle)
    }

    /// A restore needs newer resources to be dropped first, and a caller cannot drop an event queue. So
    /// this makes those of all vectors before it saves.
    pub(crate) fn save(&self, firmware: &Arc<Firmware>) -> Result<EventMarks> {
        let vectors = lock(&self.state).events.len() as u8;
        (0..vectors).try_for_each(|vector| self.queue_of(firmware, vector).map(drop))?;
        let mut state = lock(&self.state);
        Ok(EventMarks {
            taken: state.rings().map(|ring| ring.taken).collect(),
            last_token: state.last_token,
        })
    }

    pub(crate) fn restore(&self, marks: &EventMarks) {
        let mut state = lock(&self.state);
        state.last_token = marks.last_token;
        (state.rings().zip(&marks.taken)).for_each(|(ring, &taken)| ring.taken = taken);
        if let Some(fd) = &self.interrupt
            && state.rings().any(|ring| ring.peek().is_some())
        {
            // It fails only when the count is full, and then it is readable already.
            let _ = rustix::io::write(fd, &1_u64.to_ne_bytes());
        }
    }

    pub(crate) fn interrupt(&self) -> Option<BorrowedFd<'_>> {
        self.interrupt.as_ref().map(AsFd::as_fd)
    }

    /// A token that is not in use, and has not been for a long time.
    pub(crate) fn new_token(&self) -> u32 {
        let mut state = lock(&self.state);
        loop {
            state.last_token = (state.last_token + 1) % (1 << 25);
            if !state.sources.contains_key(&state.last_token) {
                return state.last_token;
            }
        }
    }

    pub(crate) fn listen(&self, token: u32, source: Source) {
        lock(&self.state).sources.insert(token, source);
    }

    /// Once this returns, no event touches the source's register page.
    pub(crate) fn forget(&self, token: u32) {
        lock(&self.state).sources.remove(&token);
    }

    pub(crate) fn next(&self) -> Result<Option<Event>> {
        let mut state = lock(&self.state);
        if let Some(event) = state.next()? {
            return Ok(Some(event));
        }
        // Clear the interrupt, then look again: an entry after that look raises it anew.
        match &self.interrupt {
            Some(fd) if rustix::io::read(fd, &mut [0; 8]).is_ok() => state.next(),
            _ => Ok(None),
        }
    }
}

impl State {
    fn rings(&mut self) -> impl Iterator<Item = &mut Ring> {
        (self.events.iter_mut().flatten()).chain([&mut self.notifications])
    }

    fn next(&mut self) -> Result<Option<Event>> {
        if let Some(entry) = self.notifications.take() {
            if self.notifications.peek().is_none() {
                let Resource {
                    firmware, handle, ..
                } = &self.notifications.resource;
                firmware.call(Opcode::H_RESET_EVENTS, &[*handle, u64::MAX])?;
            }
            return Ok(Some(port_event(entry)));
        }
        while let Some(entry) = self.events.iter_mut().flatten().find_map(Ring::take) {
            let token = eqe::TOKEN.get(entry) as u32;
            return Ok(Some(match self.sources.get(&token) {
                None => continue,
                Some(&Source::Qp { number }) => qp_event(entry, number),
                Some(&Source::Cq { page }) if eqe::COMPLETION.is_set(entry) => {
                    let page = self.notifications.resource.firmware.page(page, CQ_BLOCKS);
                    page.store(cqx_ep::OFFSET, 0)?;
                    Event::Completion { cq: token }
                }
                Some(Source::Cq { .. }) => Event::CqError { cq: token },
            }));
        }
        Ok(None)
    }
}

fn port_event(entry: u64) -> Event {
    let port = neqe::PORT.get(entry) as u8;
    match Notification(neqe::CODE.get(entry) as u8) {
        Notification::PORT_AVAILABILITY if neqe::FLAG.is_set(entry) => Event::PortActive { port },
        Notification::PORT_AVAILABILITY => Event::PortDown { port },
        Notification::PORT_CONFIGURATION => Event::PortChanged { port },
        _ => Event::Other { entry },
    }
}

fn qp_event(entry: u64, qp: u32) -> Event {
    match EventCode(eqe::CODE.get(entry) as u8) {
        EventCode::PATH_MIGRATED => Event::PathMigrated { qp },
        EventCode::COMMUNICATION_ESTABLISHED => Event::CommunicationEstablished { qp },
        EventCode::SQ_DRAINED => Event::SendQueueDrained { qp },
        EventCode::QP_ERROR => Event::QpError { qp },
        EventCode::LAST_WQE_REACHED => Event::LastWqeReached { qp },
        EventCode::SRQ_LIMIT_REACHED => Event::SrqLimitReached { srq: qp },
        _ => Event::Other { entry },
    }
}
