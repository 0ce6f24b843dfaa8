//! A session's own subnet at one moment.

use std::collections::HashSet;
use std::rc::Rc;

use ehca_driver::device::FaultId;

use super::World;
use super::own::PacketsSeen;
use crate::adapter::Adapter;
use crate::error::{Outcome, fail};
use crate::memory::{Store, View};
use crate::value::Value;

pub(crate) struct Snapshot {
    subnet: ehca_driver::Snapshot,
    /// How many adapters and kept values there were. Those lists grow only at their ends.
    adapters: usize,
    kept: usize,
    memory_used: u64,
    faults: Vec<FaultId>,
    sent: PacketsSeen,
    /// What `memory()` gave, which no driver knows of.
    memory: Vec<(View, Vec<u8>)>,
    /// Each puts back what the script itself knows of a queue.
    queues: Vec<Box<dyn Fn()>>,
}

impl Snapshot {
    pub(crate) fn size(&self) -> usize {
        let memory = self.memory.iter().map(|(view, _)| view.length);
        self.subnet.size() + memory.sum::<usize>()
    }
}

impl World {
    pub(crate) fn save(&mut self) -> Outcome<Snapshot> {
        let (mut memory, mut queues) = (Vec::new(), Vec::<Box<dyn Fn()>>::new());
        for value in self.kept.iter().cloned() {
            match value {
                Value::Memory(view) if matches!(*view.store, Store::Dma(_)) => {
                    memory.push((view.clone(), view.read()?));
                }
                Value::Cq(cq) => {
                    let peeked = cq.peeked.get();
                    queues.push(Box::new(move || cq.peeked.set(peeked)));
                }
                Value::Qp(qp) => {
                    let (peer, adapter) = (qp.peer.get(), qp.peer_adapter.borrow().clone());
                    queues.push(Box::new(move || {
                        qp.peer.set(peer);
                        qp.peer_adapter.replace(adapter.clone());
                    }));
                }
                _ => {}
            }
        }
        // A restore tells newer memory from older by its chunk, so the two must not share one.
        self.adapters
            .iter()
            .for_each(|adapter| adapter.start_new_chunk());
        let (subnet, sent) = (self.own().subnet.clone(), self.own().sent.clone());
        let contexts = self.adapters.iter().filter_map(|it| it.context.get());
        Ok(Snapshot {
            subnet: ehca_driver::Snapshot::new(&subnet, contexts)?,
            adapters: self.adapters.len(),
            kept: self.kept.len(),
            memory_used: self.memory_used,
            faults: subnet.status().faults.iter().map(|it| it.id).collect(),
            sent,
            memory,
            queues,
        })
    }

    pub(crate) fn restore(&mut self, snapshot: &Snapshot, variables: &mut [Value]) -> Outcome<()> {
        if self.own().subnet.is_recording() {
            fail!("nothing can be restored while the subnet is being recorded");
        }
        snapshot.queues.iter().for_each(|restore| restore());
        self.drop_newer(snapshot, variables);
        snapshot.subnet.restore()?;
        for (view, contents) in &snapshot.memory {
            view.write(contents)?;
        }
        self.memory_used = snapshot.memory_used;
        self.own().sent = snapshot.sent.clone();
        Ok(())
    }

    fn drop_newer(&mut self, snapshot: &Snapshot, variables: &mut [Value]) {
        // The drivers must not tidy up: the script may have broken anything, and the restore undoes it all.
        for adapter in &self.adapters {
            adapter.close();
            adapter.start_new_chunk();
        }
        let (adapters, kept) = (
            self.adapters.split_off(snapshot.adapters),
            self.kept.split_off(snapshot.kept),
        );
        let indices: Vec<_> = adapters.iter().flat_map(|it| it.index()).collect();
        let objects: HashSet<_> = kept.iter().filter_map(identity).collect();
        for variable in variables {
            let is_newer = match &*variable {
                Value::Fault(id) => !snapshot.faults.contains(id),
                Value::Snapshot(it) => it.adapters > snapshot.adapters || it.kept > snapshot.kept,
                value => {
                    identity(value).is_some_and(|object| objects.contains(&object))
                        || owner(value).is_some_and(|it| indices.contains(&it))
                }
            };
            if is_newer {
                *variable = Value::Gone;
            }
        }
        self.taken.retain(|index, _| !indices.contains(index));
        drop((kept, adapters));
        self.adapters.iter().for_each(|adapter| adapter.reopen());
    }
}

/// An address that is unique to a queue, a buffer or a chunk of memory.
fn identity(value: &Value) -> Option<*const ()> {
    match value {
        Value::Memory(view) => Some(Rc::as_ptr(&view.store).cast()),
        Value::Qp(qp) => Some(Rc::as_ptr(qp).cast()),
        Value::Cq(cq) => Some(Rc::as_ptr(cq).cast()),
        _ => None,
    }
}

/// The index of the adapter that a value is, or looks into.
fn owner(value: &Value) -> Option<usize> {
    let adapter: &Adapter = match value {
        Value::Adapter(adapter) => adapter,
        Value::Page(page) => &page.adapter,
        Value::Memory(view) => match &*view.store {
            Store::Guest(adapter, _) => adapter,
            _ => return None,
        },
        _ => return None,
    };
    adapter.index().ok()
}
