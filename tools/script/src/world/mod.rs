//! Where a session's adapters come from, and what it knows of their subnet.

mod own;
mod snapshot;
mod time;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use ehca_driver::device::{AdapterStatus, Mistake, QpStatus, Status, control, vfio_user};
use ehca_driver::{Bar, Clock, Dma, Link, LocalLink, SocketLink};
use ehca_mmio::hypercall::{Opcode, ReturnCode};
use ehca_mmio::query::PortBlock;
use ehca_mmio::{PAGE_SIZE, bar0};

pub(crate) use own::OwnSubnet;
pub use own::PacketsSeen;
pub(crate) use snapshot::Snapshot;

use crate::adapter::{Access, Adapter, Page};
use crate::closable_link::ClosableLink;
use crate::error::{Failure, Outcome, fail};
use crate::functions::Reach;
use crate::limits::{MAX_ADAPTERS, MAX_MEMORY};
use crate::pci::PciLink;
use crate::value::Value;

/// The most mistakes that a failure lists.
const MAX_MISTAKES: usize = 5;

pub(crate) enum Fabric {
    Own(OwnSubnet),
    Server(PathBuf, Rc<RefCell<control::Client>>),
    /// The functions' folders in sysfs.
    Pci(Vec<PathBuf>),
}

pub(crate) struct World {
    pub(crate) fabric: Fabric,
    pub(crate) interrupted: Arc<AtomicBool>,
    /// The latest wait or `advance()` ran to its limit, so a failure's notes say why nothing came.
    pub(crate) has_timed_out: bool,
    started: Instant,
    adapters: Vec<Rc<Adapter>>,
    /// Whatever an adapter may still use, though no variable names it.
    kept: Vec<Value>,
    memory_used: u64,
    /// For each adapter, the mistakes that `mistake()` has given.
    taken: HashMap<usize, Vec<Mistake>>,
}

impl World {
    pub(crate) fn new(fabric: Fabric) -> Self {
        Self {
            fabric,
            interrupted: Arc::default(),
            has_timed_out: false,
            started: Instant::now(),
            adapters: Vec::new(),
            kept: Vec::new(),
            memory_used: 0,
            taken: HashMap::new(),
        }
    }

    pub(crate) fn reach(&self) -> Reach {
        match self.fabric {
            Fabric::Own(_) => Reach::Packets,
            Fabric::Server(..) => Reach::Subnet,
            Fabric::Pci(_) => Reach::Adapter,
        }
    }

    pub(crate) fn own(&mut self) -> &mut OwnSubnet {
        match &mut self.fabric {
            Fabric::Own(own) => own,
            _ => unreachable!("the checker knows what is within reach"),
        }
    }

    /// Lets go of the adapters that scripts have made, and of their memory.
    pub(crate) fn drop_adapters(&mut self) {
        self.adapters.clear();
        self.kept.clear();
        self.memory_used = 0;
    }

    /// Has `mistake()` give every mistake again.
    pub(crate) fn forget_taken_mistakes(&mut self) {
        self.taken.clear();
    }

    pub(crate) fn new_adapter(&mut self) -> Outcome<Rc<Adapter>> {
        if self.adapters.len() == MAX_ADAPTERS {
            fail!("a script makes at most {MAX_ADAPTERS} adapters");
        }
        let (access, link) = match &self.fabric {
            Fabric::Own(own) => {
                let link = LocalLink::new(&own.subnet, Clock::Virtual)?;
                let adapter = link.adapter().expect("it is in this process").clone();
                (Access::Local(adapter), ClosableLink::new(link))
            }
            Fabric::Server(directory, server) => {
                let link = SocketLink::connect(vfio_user::any_socket(directory))?;
                let lid = first_lid(&link)?;
                let status = server.borrow_mut().status()?;
                let is_it = |adapter: &&AdapterStatus| adapter.ports.iter().any(|p| p.lid == lid);
                let Some(adapter) = status.adapters.iter().find(is_it) else {
                    fail!("the server does not list the adapter that it gave");
                };
                (
                    Access::Served(Rc::clone(server), adapter.index),
                    ClosableLink::new(link),
                )
            }
            Fabric::Pci(functions) => {
                let Some(function) = functions.get(self.adapters.len()) else {
                    let count = functions.len();
                    fail!("every adapter() takes a PCI function, and all {count} are taken");
                };
                let link = PciLink::open(function)?;
                (Access::Pci(link.clone()), ClosableLink::new(link))
            }
        };
        let adapter = Adapter::new(access, Some(link));
        self.adapters.push(Rc::clone(&adapter));
        Ok(adapter)
    }

    /// The adapter that is called `hcaN`.
    pub(crate) fn live_adapter(&self, index: usize) -> Outcome<Rc<Adapter>> {
        let is_it = |adapter: &&Rc<Adapter>| adapter.index().is_ok_and(|own| own == index);
        if let Some(adapter) = self.adapters.iter().find(is_it) {
            return Ok(Rc::clone(adapter));
        }
        let access = match &self.fabric {
            Fabric::Own(own) => own.subnet.adapter(index).map(Access::Local),
            Fabric::Server(_, server) => Some(Access::Served(Rc::clone(server), index)),
            Fabric::Pci(_) => None,
        };
        match access {
            Some(access) => Ok(Adapter::new(access, None)),
            None => fail!("there is no adapter {index}"),
        }
    }

    /// Counts memory against the limit, before it is allocated.
    pub(crate) fn charge(&mut self, bytes: u64) -> Outcome<()> {
        let total = self.memory_used + bytes.next_multiple_of(PAGE_SIZE).max(PAGE_SIZE);
        if total > MAX_MEMORY {
            let (most, used) = (MAX_MEMORY >> 20, self.memory_used >> 20);
            fail!("a script has {most} MiB for memory, buffers and queues, and has used {used}");
        }
        self.memory_used = total;
        Ok(())
    }

    pub(crate) fn keep(&mut self, value: Value) -> Value {
        self.kept.push(value.clone());
        value
    }

    pub(crate) fn check_interrupt(&self) -> Outcome<()> {
        match self.interrupted.swap(false, Ordering::Relaxed) {
            true => fail!("interrupted"),
            false => Ok(()),
        }
    }

    pub(crate) fn status(&self) -> Outcome<Status> {
        match &self.fabric {
            Fabric::Own(own) => Ok(own.subnet.status()),
            Fabric::Server(_, server) => Ok(server.borrow_mut().status()?),
            Fabric::Pci(_) => fail!("{}", Reach::Adapter.limit()),
        }
    }

    pub(crate) fn adapter_status(&self, adapter: &Adapter) -> Outcome<AdapterStatus> {
        let index = adapter.index()?;
        let found = (self.status()?.adapters.into_iter()).find(|status| status.index == index);
        found.ok_or_else(|| Failure(format!("there is no adapter {index}")))
    }

    pub(crate) fn qp_status(&self, page: &Page) -> Outcome<QpStatus> {
        let all = self.adapter_status(&page.adapter)?.queue_pairs;
        let found = all.into_iter().find(|status| status.page == page.offset);
        found.ok_or_else(|| Failure(format!("no queue pair has the page {:#x}", page.offset)))
    }

    /// The oldest mistake that is new, or has happened again, since it was last taken.
    pub(crate) fn take_mistake(&mut self, adapter: &Adapter) -> Outcome<Option<Mistake>> {
        let status = self.adapter_status(adapter)?;
        let taken = self.taken.entry(status.index).or_default();
        taken.retain(|old| status.mistakes.contains(old));
        let next = status.mistakes.into_iter().find(|new| !taken.contains(new));
        taken.extend(next.clone());
        Ok(next)
    }

    /// What the adapters can add to the message of a failure.
    pub(crate) fn notes(&self, message: &str) -> Vec<String> {
        let Ok(status) = self.status() else {
            return Vec::new();
        };
        let mut mistakes = Vec::new();
        for adapter in &status.adapters {
            let (index, taken) = (adapter.index, self.taken.get(&adapter.index));
            for mistake in &adapter.mistakes {
                let is_taken = taken.is_some_and(|taken| taken.contains(mistake));
                if !is_taken && !message.contains(&mistake.rule) {
                    mistakes.push(format!("hca{index} reported a mistake: {mistake}"));
                }
            }
        }
        mistakes.drain(..mistakes.len().saturating_sub(MAX_MISTAKES));
        [mistakes, status.notes(self.has_timed_out)].concat()
    }

    /// Fails for a finding of conformance mode. Some of those show only at the end of a script.
    pub(crate) fn check_end(&self) -> Outcome<()> {
        if let Fabric::Own(own) = &self.fabric
            && own.is_strict
            && let Some(finding) = own.subnet.conformance().findings.first()
        {
            fail!("driver mistake on {finding}");
        }
        Ok(())
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.adapters.iter().for_each(|adapter| adapter.close());
    }
}

/// The LID of port 1, which tells which of a server's adapters is at the end of a link.
fn first_lid(link: &dyn Link) -> Outcome<u16> {
    let block = Dma::new(link, PAGE_SIZE as usize)?;
    let handle = link.load(Bar::Control, bar0::adapter_handle::OFFSET)?;
    let args = [handle, 1, block.address(0), 0, 0, 0, 0, 0, 0];
    match link.hypercall(Opcode::H_QUERY_PORT, args)?.0 {
        ReturnCode::H_SUCCESS => Ok(block.get::<PortBlock>(0).lid.get() as u16),
        code => fail!("H_QUERY_PORT failed with {code}"),
    }
}
