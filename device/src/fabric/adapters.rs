//! The adapters of a subnet. Each call of one starts with the time, and ends by telling the scheduler.

use ehca_qp::Nanos;

use super::scheduler::{AT_REST, Scheduler};
use crate::fault::Faults;
use crate::hca::Hca;
use crate::interface::InterruptSink;
use crate::memory::Memory;
use crate::offer::MAX_ADAPTERS;

const ATTACHED: &str = "the adapter is attached";

/// A queue pair of the subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct QpId {
    pub(super) adapter: usize,
    pub(super) number: u32,
}

pub(crate) struct Node {
    hca: Hca,
    sink: Box<dyn InterruptSink>,
}

#[derive(Default)]
pub(super) struct Adapters {
    nodes: Vec<Option<Box<Node>>>,
    pub(super) scheduler: Scheduler,
    pub(super) now: Nanos,
}

impl Adapters {
    pub(super) fn never_had_any(&self) -> bool {
        self.nodes.is_empty()
    }

    pub(super) fn free_index(&self) -> Option<usize> {
        (0..MAX_ADAPTERS).find(|&index| self.get(index).is_none())
    }

    /// The indices that have ever been in use.
    pub(super) fn indices(&self) -> std::ops::Range<usize> {
        0..self.nodes.len()
    }

    pub(super) fn insert(&mut self, index: usize, hca: Hca, sink: Box<dyn InterruptSink>) {
        if index == self.nodes.len() {
            self.nodes.push(None);
        }
        self.scheduler.make_room_for(index);
        self.nodes[index] = Some(Box::new(Node { hca, sink }));
    }

    pub(super) fn remove(&mut self, index: usize) -> Option<Box<Node>> {
        self.scheduler.update(index, AT_REST);
        self.nodes[index].take()
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&Hca> {
        Some(&self.nodes.get(index)?.as_ref()?.hca)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Hca> {
        self.nodes.iter().flatten().map(|node| &node.hca)
    }

    /// An adapter that is attached, for a call that leaves its outlook as it is or is followed by
    /// [`Self::reschedule`].
    #[inline]
    pub(super) fn enter(&mut self, index: usize) -> &mut Hca {
        let hca = &mut self.nodes[index].as_mut().expect(ATTACHED).hca;
        hca.set_time(self.now);
        hca
    }

    #[inline]
    pub(super) fn reschedule(&mut self, index: usize) {
        self.call(index, |_| {});
    }

    /// Calls an adapter that is attached.
    #[inline]
    pub(super) fn call<T>(&mut self, index: usize, call: impl FnOnce(&mut Hca) -> T) -> T {
        let hca = self.enter(index);
        let outcome = call(hca);
        let outlook = hca.outlook();
        self.scheduler.update(index, outlook);
        outcome
    }

    /// The same, with the memory of `sender` if that is another adapter.
    #[inline]
    pub(super) fn call_beside<T>(
        &mut self,
        index: usize,
        sender: Option<usize>,
        call: impl FnOnce(&mut Hca, Option<&Memory>) -> T,
    ) -> T {
        let (node, memory) = match sender.filter(|&sender| sender != index) {
            Some(sender) => {
                let [node, sender] = self
                    .nodes
                    .get_disjoint_mut([index, sender])
                    .expect(ATTACHED);
                (node, Some(&sender.as_ref().expect(ATTACHED).hca.memory))
            }
            None => (&mut self.nodes[index], None),
        };
        let hca = &mut node.as_mut().expect(ATTACHED).hca;
        hca.set_time(self.now);
        let outcome = call(hca, memory);
        self.scheduler.update(index, hca.outlook());
        outcome
    }

    /// Raises the interrupts that are owed.
    #[inline]
    pub(super) fn notify(&mut self, faults: &mut Faults) {
        while let Some(index) = self.scheduler.next_to_notify() {
            self.notify_one(index, faults);
        }
    }

    /// Most calls owe no interrupt, so this stays out of their way.
    #[inline(never)]
    fn notify_one(&mut self, index: usize, faults: &mut Faults) {
        if let Some(node) = &mut self.nodes[index] {
            node.hca.notify(faults, &mut *node.sink);
            self.scheduler.update(index, node.hca.outlook());
        }
    }
}
