//! Rings, decoded.

use std::ops::Range;

use ehca_mmio::completion::Cqe;
use ehca_mmio::decode::{Packed, Structure};
use ehca_mmio::work::{
    AddressVector, Bind, FastRegister, Header, Operation, Remote, SGE_OFFSET, Sge, UD_SGE_OFFSET,
    WorkFlags,
};
use ehca_mmio::{Layout, WORDS};
use ehca_qp::Transport;

use super::adapter::Hca;
use super::arguments::add_members;
use super::history::{copy_entry, header_of, is_blank};
use super::ring::Ring;
use crate::dump::{RingDump, RingEntry, RingKind};
use crate::memory::Unreachable;
use crate::trace::Named;

/// The most slots in one dump, and the most scatter entries and bytes of inline data shown of each.
const MAX_SLOTS: u64 = 4096;
const MAX_SGES: usize = 8;
const MAX_INLINE: usize = 32;

fn add_set_members(named: &mut Named, layout: &Layout, entry: &[u8]) {
    add_members(
        named,
        Structure(layout, &entry[layout.base..]),
        |_, value| value != 0,
    );
}

/// `transport` is given for a send.
fn decode_work(entry: &[u8], transport: Option<Transport>) -> String {
    let (mut named, header) = (Named::default(), header_of(entry));
    add_set_members(&mut named, &Header::LAYOUT, entry);
    let (body, list) = match (transport, Operation(header.optype)) {
        (Some(Transport::Ud), _) => (Some(AddressVector::LAYOUT), Some(UD_SGE_OFFSET)),
        (None, _) | (_, Operation::SEND) => (None, Some(SGE_OFFSET)),
        (_, Operation::BIND_MW | Operation::BIND_TYPE_2) => (Some(Bind::LAYOUT), None),
        (_, Operation::FAST_REGISTER) => (Some(FastRegister::LAYOUT), None),
        _ => (Some(Remote::LAYOUT), Some(SGE_OFFSET)),
    };
    (body.iter()).for_each(|layout| add_set_members(&mut named, layout, entry));
    let data = list.map_or(&[][..], |offset| &entry[offset..]);
    if header.wr_flag & WorkFlags::INLINE.bits() != 0 {
        let length = (header.resync_psn_sqp.get() as usize).min(data.len().min(MAX_INLINE));
        let data = data[..length].escape_ascii();
        named.add("inline", format_args!("\"{data}\""));
    } else {
        let sges = data.chunks_exact(size_of::<Sge>());
        for (index, sge) in (0..MAX_SGES.min(header.nr_of_data_seg.into())).zip(sges) {
            let mut members = Named::default();
            add_members(&mut members, Structure(&Sge::LAYOUT, sge), |_, _| true);
            named.add(format_args!("sge[{index}]"), format_args!("({members})"));
        }
    }
    named.to_string()
}

impl Hca {
    /// A ring, with the entries in it that have been handed over and not handed back.
    pub(super) fn ring(&self, kind: RingKind, number: u32) -> Option<(&Ring, Range<u64>)> {
        Some(match kind {
            RingKind::Send => {
                let qp = self.qps.get(number)?;
                let posted = qp.transport.posted_sends();
                let ring = qp.queues.send.as_ref()?;
                (ring, posted - qp.transport.outstanding_sends()..posted)
            }
            RingKind::Receive => {
                let queue = self.qps.get(number)?.queues.receive.as_ref()?;
                (&queue.ring, queue.taken..queue.posted)
            }
            RingKind::Completion => {
                let cq = self.completions.queues.get(number)?;
                let unread = cq.peek_unread(&self.memory).into();
                (&cq.ring, cq.produced.saturating_sub(unread)..cq.produced)
            }
            RingKind::Event => {
                let eq = self.events.queues.get(number)?;
                (&eq.ring, eq.produced..eq.produced)
            }
        })
    }

    /// Gives nothing for an entry that is all zeros.
    fn decode(
        &self,
        (kind, number, ring): (RingKind, u32, &Ring),
        entry: u64,
    ) -> Result<Option<String>, Unreachable> {
        let bytes = match kind {
            RingKind::Send | RingKind::Receive => copy_entry(ring, entry, &self.memory)?,
            RingKind::Completion | RingKind::Event => {
                let mut bytes = vec![0; ring.entry_size() as usize];
                self.memory
                    .peek(ring.address(entry), &mut bytes)
                    .map(|()| bytes)?
            }
        };
        Ok((!is_blank(&bytes)).then(|| match kind {
            RingKind::Send => {
                decode_work(&bytes, Some(self.qps[number].transport.config().transport))
            }
            RingKind::Receive => decode_work(&bytes, None),
            RingKind::Completion => {
                let (mut named, members) = (Named::default(), Structure(&Cqe::LAYOUT, &bytes));
                add_members(&mut named, members, |name, it| it != 0 || name == "status");
                named.to_string()
            }
            RingKind::Event => {
                let is_notification = self.events.queues[number].is_notification_queue;
                let owner = if is_notification { "neqe" } else { "eqe" };
                let word = WORDS.iter().find(|word| word.name == owner);
                let entry = Packed {
                    owner,
                    fields: word.map_or(&[], |word| word.fields),
                    value: bytes.first_chunk().map_or(0, |&it| u64::from_be_bytes(it)),
                };
                entry.to_string()
            }
        }))
    }

    pub(crate) fn dump(&self, kind: RingKind, number: u32) -> Result<RingDump, String> {
        let name = kind.name(number);
        let Some((ring, live)) = self.ring(kind, number) else {
            return Err(format!(
                "{name} does not exist; the status lists the queues"
            ));
        };
        if ring.missing_pages() > 0 {
            return Err(format!("{name} is half-registered"));
        }
        let (slots, mut notes) = (u64::from(ring.slots()), Vec::new());
        let mut first = 0;
        if slots > MAX_SLOTS {
            first = live.start.saturating_sub(MAX_SLOTS / 4);
            let slot = ring.slot(first);
            notes.push(format!("Only the {MAX_SLOTS} slots from {slot} are shown"));
        }
        let (outstanding, finished) = match kind {
            RingKind::Send | RingKind::Receive => ("outstanding", "done"),
            RingKind::Completion => ("unread", "done"),
            RingKind::Event => ("written", "written"),
        };
        let (mut entries, mut unreadable) = (Vec::new(), Vec::new());
        for slot in (first..first + slots.min(MAX_SLOTS)).map(|entry| ring.slot(entry)) {
            let is_live = (slot + slots - ring.slot(live.start)) % slots < live.end - live.start;
            let contents = match self.decode((kind, number, ring), slot) {
                Ok(Some(contents)) => contents,
                Ok(None) if is_live => "all zeros".into(),
                Ok(None) => continue,
                Err(failure) => {
                    unreadable.push(failure);
                    continue;
                }
            };
            let state = match slot < live.end {
                _ if is_live => outstanding,
                true => finished,
                false => "unannounced",
            };
            entries.push(RingEntry {
                slot: slot as u32,
                address: ring.address(slot),
                state: state.into(),
                contents,
            });
        }
        if let Some(failure) = unreadable.first() {
            let count = unreadable.len();
            notes.push(format!("{count} slots cannot be read: {failure}"));
        }
        Ok(RingDump {
            name,
            slots: ring.slots(),
            entry_size: ring.entry_size(),
            next: ring.slot(live.end) as u32,
            entries,
            notes,
        })
    }
}
