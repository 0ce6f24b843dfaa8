//! Saving and restoring the receive that a responder is filling. Its slot may have been used again.

use super::list::ScatterList;
use super::receive::{NoReceive, Receive};
use crate::saved::format::{self, ReceiveFault};
use crate::saved::{Inconsistency, check};
use crate::{MAX_MESSAGE, Sge};

impl From<Sge> for format::Sge {
    fn from(sge: Sge) -> Self {
        (sge.address, sge.key, sge.length)
    }
}

impl From<format::Sge> for Sge {
    fn from((address, key, length): format::Sge) -> Self {
        Self {
            address,
            key,
            length,
        }
    }
}

impl Receive {
    pub(crate) fn save(&self) -> (Option<format::Receive>, Option<ReceiveFault>) {
        let Self {
            id,
            ref list,
            capacity,
            held,
            fault,
            max_sges: _,
        } = *self;
        let receive = held.then(|| format::Receive {
            id: id.get(),
            list: list.as_slice().iter().map(|&sge| sge.into()).collect(),
            capacity,
        });
        let fault = fault.map(|fault| match fault {
            NoReceive::Empty => ReceiveFault::Empty,
            NoReceive::Unreadable => ReceiveFault::Unreadable,
            NoReceive::Malformed => ReceiveFault::Malformed,
        });
        (receive, fault)
    }

    pub(crate) fn restore(
        max_sges: usize,
        held: Option<&format::Receive>,
        fault: Option<ReceiveFault>,
    ) -> Result<Self, Inconsistency> {
        let mut receive = Self::new(max_sges);
        receive.fault = fault.map(|fault| match fault {
            ReceiveFault::Empty => NoReceive::Empty,
            ReceiveFault::Unreadable => NoReceive::Unreadable,
            ReceiveFault::Malformed => NoReceive::Malformed,
        });
        if let Some(held) = held {
            check(
                held.list.len() <= max_sges && held.capacity <= MAX_MESSAGE,
                "a receive is larger than its queue allows",
            )?;
            (receive.id, receive.capacity, receive.held) = (held.id.into(), held.capacity, true);
            let ScatterList { only: _, several } = &mut receive.list;
            several.extend(held.list.iter().map(|&sge| Sge::from(sge)));
        }
        Ok(receive)
    }
}
