//! An open adapter.

use std::collections::btree_map::{BTreeMap, Entry};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ehca_device::{Adapter, Bar, Subnet, Transport};
use ehca_mmio::bar0::{features, features_on};
use ehca_mmio::hypercall::{Opcode, ReturnCode};
use ehca_mmio::query::{HcaBlock, PortBlock};

use crate::dma::RawDma;
use crate::error::require;
use crate::event::Events;
use crate::firmware::Firmware;
use crate::type_2_window::Lingering;
use crate::work_queue::ProgressTable;
use crate::{
    Address, Clock, Connection, Cq, Dma, Error, Event, Features, Gid, Link, LocalLink, Path, Pd,
    QP1_QKEY, Qp, QpOptions, Result, SocketLink, lock, wait,
};

/// How to open an adapter.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    features: Features,
    activate_ports: bool,
    qp1_receives: u32,
    event_entries: u32,
    completion_vectors: u8,
    timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        let mut features = Features::all();
        features.set(
            Features::LITTLE_ENDIAN_ATOMICS,
            cfg!(target_endian = "little"),
        );
        Self {
            features,
            activate_ports: true,
            qp1_receives: 63,
            event_entries: 8192,
            completion_vectors: 1,
            timeout: Duration::from_secs(60),
        }
    }
}

impl Options {
    setters! {
        /// The extensions to use where they are on offer. The default is all, with atomics in the
        /// CPU's byte order; `Features::empty()` is the stock eHCA.
        features: Features,
        /// Whether to give each port the QP1 that activates it. Default true.
        activate_ports: bool,
        /// How many receives each QP1 holds. Default 63.
        qp1_receives: u32,
        /// How many events can wait unread before some are lost. Default 8192.
        event_entries: u32,
        /// How many event queues [`Context::create_cq_on_vector`] can choose from, up to 15. Default 1.
        completion_vectors: u8,
        /// How long [`Cq::wait`] waits. Default 60 s.
        timeout: Duration,
    }
}

/// An open adapter. Clones share it, and it closes when the last object made from it is dropped.
#[derive(Clone)]
pub struct Context {
    // Empty in the clones that the QP1s themselves hold, which avoids a reference cycle.
    qp1s: Arc<[Qp]>,
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub(crate) events: Events,
    pub(crate) firmware: Arc<Firmware>,
    pub(crate) progress: ProgressTable,
    pub(crate) limits: HcaBlock,
    pub(crate) timeout: Duration,
    /// It exists only while the adapter has a type 2 window.
    pub(crate) lingering: Mutex<Weak<Lingering>>,
    /// The page lists of fast regions that have been dropped.
    pub(crate) spare_page_lists: Mutex<Vec<RawDma>>,
    features: Features,
    last_pd: AtomicU32,
    /// A cache for `create_address`, by port and index. It is cleared when a port changes or comes up.
    source_gids: Mutex<BTreeMap<(u8, u8), Gid>>,
    /// The DMA address of the process's address 0, once the process is exposed.
    process_base: Mutex<Option<u64>>,
}

impl Context {
    /// Adds an adapter to a subnet in this process, on [virtual time](Clock::Virtual).
    pub fn attach(subnet: &Subnet) -> Result<Self> {
        Self::open(LocalLink::new(subnet, Clock::Virtual)?, Options::default())
    }

    /// Opens the adapter behind a vfio-user socket.
    pub fn connect(socket: impl AsRef<std::path::Path>) -> Result<Self> {
        Self::open(SocketLink::connect(socket)?, Options::default())
    }

    /// Opens the adapter at the end of any link.
    pub fn open(link: impl Link, options: Options) -> Result<Self> {
        Self::open_shared(Arc::new(link), options)
    }

    /// The same, for a caller that goes on using the link.
    pub fn open_shared(link: Arc<dyn Link>, options: Options) -> Result<Self> {
        let firmware = Firmware::new(Arc::clone(&link))?;
        let offered = Features::from_bits_truncate(link.load(Bar::Control, features::OFFSET)?);
        let features = options.features & offered;
        link.store(Bar::Control, features_on::OFFSET, features.bits())?;
        firmware.features.get_or_init(|| features);
        let mut context = Self {
            qp1s: Arc::default(),
            shared: Arc::new(Shared {
                limits: firmware.query(Opcode::H_QUERY_HCA, &[])?,
                events: Events::new(&firmware, options.event_entries, options.completion_vectors)?,
                firmware,
                progress: ProgressTable::new(),
                timeout: options.timeout,
                lingering: Mutex::default(),
                spare_page_lists: Mutex::default(),
                features,
                last_pd: AtomicU32::new(0),
                source_gids: Mutex::default(),
                process_base: Mutex::default(),
            }),
        };
        if options.activate_ports {
            let qp1s =
                (1..=context.ports()).map(|port| context.activate(port, options.qp1_receives));
            context.qp1s = qp1s.collect::<Result<_>>()?;
            // The caller has no use for the news that the ports came up.
            while context.next_event()?.is_some() {}
        }
        Ok(context)
    }

    fn activate(&self, port: u8, receives: u32) -> Result<Qp> {
        let cq = self.create_cq(receives.saturating_add(65))?;
        let options = QpOptions::default().transport(Transport::Ud);
        let options = options.send_depth(63).receive_depth(receives);
        let qp = self.create_pd().create_qp(&cq, &cq, &options)?;
        (self.firmware()).call(Opcode::H_DEFINE_AQP1, &[qp.handle(), port.into()])?;
        qp.start_datagrams(&Connection::default().port(port).qkey(QP1_QKEY))?;
        Ok(qp)
    }

    /// Makes a protection domain.
    pub fn create_pd(&self) -> Pd {
        let number = self.shared.last_pd.fetch_add(1, Ordering::Relaxed);
        Pd::new(self.clone(), number.wrapping_add(1))
    }

    /// Makes a completion queue of at least `entries`.
    pub fn create_cq(&self, entries: u32) -> Result<Cq> {
        Cq::new(self, entries, 0)
    }

    /// Makes a completion queue whose events go to one of the [`Options::completion_vectors`]. Each has its own event
    /// queue and interrupt. [`Self::next_event`] reads them all.
    pub fn create_cq_on_vector(&self, entries: u32, vector: u8) -> Result<Cq> {
        Cq::new(self, entries, vector)
    }

    /// Makes the address of datagrams that leave by `port`. The port's GID is looked up once, and again
    /// after [`Self::next_event`] has reported that a port changed or came up.
    pub fn create_address(&self, port: u8, path: &Path) -> Result<Address> {
        let index = path.grh.map_or(0, |route| route.source_index);
        let is_wide = self.has(Features::WIDE_FLOW_LABELS);
        let source = match lock(&self.shared.source_gids).entry((port, index)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(place) => *place.insert(self.gid(port, index)?),
        };
        Address::new(path, source, is_wide)
    }

    /// The extensions in use.
    pub fn features(&self) -> Features {
        self.shared.features
    }

    /// The number of ports. The first is 1.
    pub fn ports(&self) -> u8 {
        self.shared.limits.num_ports.get() as u8
    }

    /// The adapter's limits and its counts of live resources.
    pub fn query_adapter(&self) -> Result<HcaBlock> {
        self.firmware().query(Opcode::H_QUERY_HCA, &[])
    }

    /// A port's state, addresses, P_Keys and violation counters.
    pub fn query_port(&self, port: u8) -> Result<PortBlock> {
        require((1..=self.ports()).contains(&port), "there is no such port")?;
        self.firmware().query(Opcode::H_QUERY_PORT, &[port.into()])
    }

    /// A port's LID.
    pub fn lid(&self, port: u8) -> Result<u16> {
        Ok(self.query_port(port)?.lid.get() as u16)
    }

    /// One of a port's GIDs.
    pub fn gid(&self, port: u8, index: u8) -> Result<Gid> {
        let block = self.query_port(port)?;
        let guid = (block.guid_entries.get(usize::from(index)))
            .filter(|_| u32::from(index) < block.gid_tbl_len.get())
            .ok_or(Error::Invalid("there is no such GID"))?;
        Ok(zerocopy::transmute!([block.gid_prefix, *guid]))
    }

    /// A port's QP1, ready to carry management datagrams with [`QP1_QKEY`]. It starts with no
    /// receives. Take buffers from its [`Qp::pd`], and completions from its [`Qp::send_cq`].
    pub fn qp1(&self, port: u8) -> Result<&Qp> {
        (self.qp1s.get(usize::from(port).wrapping_sub(1)))
            .ok_or(Error::Invalid("the driver has no QP1 on that port"))
    }

    /// The next event, if one is waiting.
    pub fn next_event(&self) -> Result<Option<Event>> {
        let event = self.shared.events.next()?;
        if let Some(Event::PortChanged { .. } | Event::PortActive { .. }) = event {
            lock(&self.shared.source_gids).clear();
        }
        Ok(event)
    }

    /// The next event, or `None` after `timeout`.
    pub fn wait_event(&self, timeout: Duration) -> Result<Option<Event>> {
        let interrupt = self.shared.events.interrupt();
        wait::until(self.link(), timeout, interrupt, || self.next_event())
    }

    /// A descriptor that becomes readable when an event may be waiting, if the link has interrupts.
    /// Once it is readable, call [`next_event`](Self::next_event) until that gives `None`.
    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.shared.events.interrupt()
    }

    /// Lets the adapter work until `ready` gives something, or gives `None` after `timeout`.
    pub fn wait_until<T>(
        &self,
        timeout: Duration,
        ready: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        wait::until(self.link(), timeout, None, ready)
    }

    /// Makes any hypercall, with r4 to r12 as given. A refusal is a return code, not an error.
    ///
    /// It can point the adapter at any of the link's DMA memory. It reaches ordinary memory only after an
    /// `unsafe` call has exposed that, such as [`Pd::register`].
    pub fn hypercall(&self, opcode: Opcode, args: [u64; 9]) -> Result<(ReturnCode, [u64; 9])> {
        self.firmware().raw(opcode, args)
    }

    /// The adapter's handle: r4 of a hypercall.
    pub fn handle(&self) -> u64 {
        self.firmware().handle
    }

    /// Zeroed, unregistered DMA memory, aligned to its size or to 4096 bytes, whichever is less.
    pub fn allocate_dma(&self, length: usize) -> Result<Dma> {
        self.firmware().allocate(length).map(Dma)
    }

    /// The link to the adapter.
    pub fn link(&self) -> &dyn Link {
        &*self.firmware().link
    }

    /// The adapter, if it is in this process.
    pub fn adapter(&self) -> Option<&Adapter> {
        self.link().adapter()
    }

    pub(crate) fn firmware(&self) -> &Arc<Firmware> {
        &self.shared.firmware
    }

    pub(crate) fn has(&self, feature: Features) -> bool {
        self.shared.features.contains(feature)
    }

    pub(crate) fn require_same(&self, other: &Self) -> Result<()> {
        let same = Arc::ptr_eq(&self.shared, &other.shared);
        require(same, "the objects belong to different adapters")
    }

    /// # Safety
    /// As for [`Link::expose_process`].
    pub(crate) unsafe fn process_base(&self) -> Result<u64> {
        let mut base = lock(&self.shared.process_base);
        match *base {
            Some(base) => Ok(base),
            // SAFETY: the caller promises it.
            None => Ok(*base.insert(unsafe { self.link().expose_process() }?)),
        }
    }
}
