//! The receive entry that a responder is filling.

use ehca_mmio::work::{Header, SGE_OFFSET};
use zerocopy::big_endian::U64;

use super::list::{Head, ScatterList};
use crate::{Host, MAX_MESSAGE};

/// Why no usable receive is held.
#[derive(Clone, Copy, Debug)]
pub(crate) enum NoReceive {
    Empty,
    /// One was taken, and its ring could not be read.
    Unreadable,
    /// One is held, and must complete in error.
    Malformed,
}

#[derive(Clone, Debug)]
pub(crate) struct Receive {
    pub(crate) id: U64,
    pub(crate) list: ScatterList,
    pub(crate) capacity: u32,
    /// It has been taken from its queue, and not completed.
    pub(crate) held: bool,
    /// What is wrong with the entry last taken. It ends the queue pair, so it is never cleared.
    pub(super) fault: Option<NoReceive>,
    pub(super) max_sges: usize,
}

impl Receive {
    pub(crate) fn new(max_sges: usize) -> Self {
        Self {
            id: U64::ZERO,
            list: ScatterList::with_capacity(max_sges),
            capacity: 0,
            held: false,
            fault: None,
            max_sges,
        }
    }

    /// Takes the next receive, unless one is held.
    #[inline(always)]
    pub(crate) fn hold(&mut self, host: &mut impl Host) -> Result<(), NoReceive> {
        if let Some(fault) = self.fault {
            return Err(fault);
        }
        if !self.held {
            let address = host.take_receive().ok_or(NoReceive::Empty)?;
            (self.read(address, host)).inspect_err(|&fault| self.fault = Some(fault))?;
        }
        Ok(())
    }

    /// Copies the entry at `address`, and holds it if its id at least could be read.
    #[inline(always)]
    pub(crate) fn read(&mut self, address: u64, host: &mut impl Host) -> Result<(), NoReceive> {
        let mut head = Head::new();
        if let Err(error) = head.read(address, host) {
            host.report(error);
            return Err(NoReceive::Unreadable);
        }
        let header: &Header = head.at(0);
        (self.id, self.held) = (header.work_request_id, true);
        let count = usize::from(header.nr_of_data_seg);
        if count > self.max_sges {
            host.malformed("a receive's nr_of_data_seg must fit in the entry");
            return Err(NoReceive::Malformed);
        }
        match self.list.read((&head, address), SGE_OFFSET, count, host) {
            Ok(total) => self.capacity = total.min(MAX_MESSAGE.into()) as u32,
            Err(error) => {
                host.report(error);
                return Err(NoReceive::Malformed);
            }
        }
        Ok(())
    }
}
