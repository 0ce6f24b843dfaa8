//! Tables that are longer than a datagram, on their way by the reliable multi-packet protocol (RMPP).
//!
//! There is no timer. After a loss the requester repeats its request, which starts the transfer again, and its
//! first acknowledgement then says how much it has.

use std::collections::VecDeque;

use super::mad::{DATA_SIZE, Mad};

/// Beyond these the oldest transfer is forgotten. The paths between all ports of a full subnet take 17 MB.
const MAX_TRANSFERS: usize = 1024;
pub(super) const MAX_BYTES: usize = 64 << 20;
const MAX_FOR_A_PORT: usize = 16;
/// The most segments that one acknowledgement releases. Linux asks for 64.
const LARGEST_WINDOW: u32 = 1024;

pub(super) struct Transfer {
    /// The requester's LID.
    pub(super) lid: u16,
    /// The headers of each segment.
    pub(super) reply: Mad,
    pub(super) records: Vec<u8>,
    /// The last segment that has been sent.
    pub(super) sent: u32,
}

impl Transfer {
    fn segments(&self) -> u32 {
        self.records.len().div_ceil(DATA_SIZE).max(1) as u32
    }

    fn send_up_to(&mut self, last: u32) -> Vec<Mad> {
        let (first, last) = (self.sent.saturating_add(1), last.min(self.segments()));
        self.sent = self.sent.max(last);
        (first..=last)
            .map(|number| self.reply.segment_of(&self.records, number))
            .collect()
    }

    fn is_for(&self, lid: u16, datagram: &Mad) -> bool {
        (self.lid, self.reply.transaction) == (lid, datagram.transaction)
    }
}

/// The oldest is first.
#[derive(Default)]
pub(super) struct Transfers(pub(super) VecDeque<Transfer>);

impl Transfers {
    /// Gives the first segment.
    pub(super) fn start(&mut self, lid: u16, reply: Mad, records: Vec<u8>) -> Vec<Mad> {
        let mut transfer = Transfer {
            lid,
            reply,
            records,
            sent: 0,
        };
        let first = transfer.send_up_to(1);
        self.0.retain(|other| !other.is_for(lid, &reply));
        if transfer.segments() > 1 {
            self.0.push_back(transfer);
            self.trim(lid);
        }
        first
    }

    fn trim(&mut self, lid: u16) {
        let own = (0..self.0.len()).filter(|&index| self.0[index].lid == lid);
        if let Some(oldest) = own.rev().nth(MAX_FOR_A_PORT) {
            self.0.remove(oldest);
        }
        while self.0.len() > MAX_TRANSFERS || self.bytes() > MAX_BYTES {
            self.0.pop_front();
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.iter().map(|transfer| transfer.records.len()).sum()
    }

    /// Takes an acknowledgement, a stop or an abort, and gives the segments that it releases.
    pub(super) fn follow(&mut self, lid: u16, control: &Mad) -> Vec<Mad> {
        let Some(index) = self.0.iter().position(|it| it.is_for(lid, control)) else {
            return Vec::new();
        };
        let transfer = &mut self.0[index];
        match control.acknowledgement() {
            Some((received, window)) if received < transfer.segments() => {
                transfer.sent = transfer.sent.max(received);
                transfer.send_up_to(window.min(received + LARGEST_WINDOW))
            }
            Some(_) | None => {
                self.0.remove(index);
                Vec::new()
            }
        }
    }
}
