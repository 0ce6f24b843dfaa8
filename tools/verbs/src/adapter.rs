//! The process's one adapter, and the thread that passes on its events.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, Ordering};
use std::sync::{Arc, Mutex};

use ehca_driver::mmio::query::HcaBlock;
use ehca_driver::{Features, Options, SocketLink};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::port_events::KnownPorts;
use crate::shield::shielded;
use crate::signals::spawn_without_signals;
use crate::{joining, lock, logger, umad};

/// Null, or an adapter that is never freed. A lock would not do: `fork` could copy it while held.
static CURRENT: AtomicPtr<Adapter> = AtomicPtr::new(std::ptr::null_mut());

/// In a forked child. The rings are still shared with the parent, so nothing may touch them.
const INHERITED: u8 = 0;
const ALIVE: u8 = 1;
const LOST: u8 = 2;

pub(crate) struct Adapter {
    pub(crate) driver: ehca_driver::Context,
    pub(crate) limits: HcaBlock,
    pub(crate) contexts: Mutex<Vec<Arc<Context>>>,
    pub(crate) cm: crate::rdma_cm::ServiceSlot,
    link: Arc<SocketLink>,
    process: u32,
    state: &'static AtomicU8,
}

impl Adapter {
    /// Joins the subnet on first use. The process keeps its adapter, and so its LIDs, until it ends.
    pub(crate) fn get() -> Result<&'static Self> {
        shielded(Self::get_or_join)
    }

    fn get_or_join() -> Result<&'static Self> {
        prepare_process();
        release_inherited();
        if let Some(adapter) = current() {
            return Ok(adapter);
        }
        let (adapter, ports) = Self::connect().map_err(Error::or_no_device)?;
        let new = Box::into_raw(Box::new(adapter));
        let null = std::ptr::null_mut();
        if (CURRENT.compare_exchange(null, new, Ordering::AcqRel, Ordering::Acquire)).is_err() {
            // SAFETY: another thread was first, so nothing else has this pointer.
            drop(unsafe { Box::from_raw(new) });
            return Self::get();
        }
        // SAFETY: it is published, and so never freed.
        let adapter = unsafe { &*new };
        spawn_without_signals(|| adapter.lose(&adapter.pass_on_events(ports)))
            .map_err(|_| Error::over_limit(libc::EAGAIN, "threads or memory", 'u'))
            .inspect_err(|error| adapter.lose(error))?;
        Ok(adapter)
    }

    fn connect() -> Result<(Self, KnownPorts)> {
        let link = Arc::new(SocketLink::from(joining::connect()?));
        let options = Options::default().qp1_receives(crate::rdma_cm::ServiceSlot::QP1_RECEIVES);
        let driver = ehca_driver::Context::open_shared(link.clone(), options)?;
        if driver.features().contains(Features::SUBNET_MANAGEMENT) {
            umad::await_manager(&driver)?;
            // The program has no use for the news that the ports came up.
            while driver.next_event()?.is_some() {}
        }
        let ports = KnownPorts::new(&driver)?;
        let adapter = Self {
            limits: driver.query_adapter()?,
            driver,
            contexts: Mutex::default(),
            cm: Default::default(),
            link,
            process: std::process::id(),
            state: new_state()?,
        };
        Ok((adapter, ports))
    }

    pub(crate) fn client(&self) -> &ehca_driver::device::vfio_user::Client {
        self.link.client()
    }

    /// Whether this process is a child of the one that joined. Either test can miss that: an emulator
    /// of system calls may ignore `MADV_WIPEONFORK`, and a child in a new PID namespace may have its
    /// parent's PID.
    fn is_inherited(&self) -> bool {
        self.state.load(Ordering::Relaxed) == INHERITED || self.process != std::process::id()
    }

    /// Whether this process may use the adapter's objects, if only to free them.
    #[inline]
    pub(crate) fn require_own(&self) -> Result<()> {
        let rule = "the object belongs to the parent process: open the device again after fork";
        match self.state.load(Ordering::Relaxed) {
            INHERITED => Err(Error::new(libc::EACCES, rule)),
            _ => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn require_alive(&self) -> Result<()> {
        match self.state.load(Ordering::Relaxed) {
            ALIVE => Ok(()),
            LOST => Err(Error::subnet_gone()),
            _ => self.require_own(),
        }
    }

    /// Returns only when the adapter can no longer be reached.
    fn pass_on_events(&self, mut ports: KnownPorts) -> ehca_driver::Error {
        let Some(interrupt) = self.driver.event_fd() else {
            return ehca_driver::Error::Invalid("the server offers no interrupts");
        };
        loop {
            match self.driver.next_event() {
                Ok(Some(event)) => {
                    self.cm.notice(event);
                    let changes = ports.translate(&self.driver, event);
                    for context in lock(&self.contexts).iter() {
                        match &changes {
                            Some((port, kinds)) => kinds
                                .iter()
                                .for_each(|&kind| context.raise(kind, (*port).into())),
                            None => context.dispatch(event),
                        }
                    }
                }
                Ok(None) => {
                    let hang_up = PollFd::new(&self.link, PollFlags::RDHUP);
                    let mut watched = [hang_up, PollFd::new(&interrupt, PollFlags::IN)];
                    if poll(&mut watched, None).is_ok() && !watched[0].revents().is_empty() {
                        return ehca_driver::Error::Invalid("the server has closed the connection");
                    }
                }
                Err(error) => return error,
            }
        }
    }

    fn lose(&self, why: &impl std::fmt::Display) {
        log::error!("the adapter is lost: {why}");
        let contexts = lock(&self.contexts);
        self.state.store(LOST, Ordering::Relaxed);
        contexts.iter().for_each(|context| context.fail());
        self.cm.wake();
    }
}

pub(crate) fn current() -> Option<&'static Adapter> {
    // SAFETY: see `CURRENT`.
    unsafe { CURRENT.load(Ordering::Acquire).as_ref() }
}

/// An adapter's state, on a page that the kernel zeroes in a child. It therefore reads `INHERITED`
/// even in a fork handler that runs before ours, and after a raw `clone`.
fn new_state() -> std::io::Result<&'static AtomicU8> {
    let (size, rights) = (
        rustix::param::page_size(),
        ProtFlags::READ | ProtFlags::WRITE,
    );
    // SAFETY: the page is new, and is never unmapped.
    let state = unsafe {
        let page = mmap_anonymous(std::ptr::null_mut(), size, rights, MapFlags::PRIVATE)?;
        _ = madvise(page, size, Advice::LinuxWipeOnFork);
        AtomicU8::from_ptr(page.cast())
    };
    state.store(ALIVE, Ordering::Relaxed);
    Ok(state)
}

fn prepare_process() {
    static IS_PREPARED: AtomicBool = AtomicBool::new(false);
    if !IS_PREPARED.swap(true, Ordering::Relaxed) {
        logger::start();
        // SAFETY: the handler is async-signal-safe, and a preloaded library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(release_inherited)) };
    }
}

/// Lets go of a parent's adapter. A forked child gets one of its own if it opens the device.
extern "C" fn release_inherited() {
    let Some(adapter) = current().filter(|adapter| adapter.is_inherited()) else {
        return;
    };
    let (old, null) = (std::ptr::from_ref(adapter).cast_mut(), std::ptr::null_mut());
    if (CURRENT.compare_exchange(old, null, Ordering::AcqRel, Ordering::Acquire)).is_ok() {
        adapter.state.store(INHERITED, Ordering::Relaxed);
        crate::device::advance_after_fork();
        // SAFETY: an inherited adapter is neither used nor dropped. The child's copy of the socket
        // would keep the parent's adapter on the subnet after the parent's end.
        unsafe { rustix::io::close(adapter.link.as_fd().as_raw_fd()) };
    }
}
