//! MMIO: which register an access reaches, and what loading or storing it does.

use ehca_mmio::bar0::{self, MAGIC};
use ehca_mmio::cqtemm::{self, cqx_aer, cqx_c, cqx_ep, cqx_eq, cqx_fec, cqx_feca, cqx_n0, cqx_n1};
use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::Opcode;
use ehca_mmio::qptemm::{self, qpx_pd, qpx_rqa, qpx_rqc, qpx_sqa};
use ehca_mmio::query::ErrorCause;
use ehca_mmio::{Access, PAGE_SIZE, Register, qpedmm};

use super::adapter::Hca;
use super::completions::Level;
use super::{doorbells, quirks};
use crate::fault::Faults;
use crate::interface::Bar;
use crate::mistake::{Mistake, SWAP_BYTES};
use crate::offer::Offer;
use crate::trace::{Subject, Traced};

/// The most upper halves that wait at once: more than a guest has CPUs.
const MAX_HALVES: usize = 1024;

const UPPER_ALONE: &str =
    "it is half-written: a 32-bit store to its upper half was never followed by the lower";
const STORE_WHOLE: &str =
    "store all 64 bits, as writeq() does, or the upper half and then the lower";

/// Whose registers an offset is among.
#[derive(Clone, Copy)]
enum Owner {
    Function,
    Qp(u32),
    Cq(u32),
    Nobody,
}

/// One 64-bit word of a BAR.
#[derive(Clone, Copy)]
struct Word {
    bar: Bar,
    offset: u64,
    owner: Owner,
}

impl Word {
    #[inline]
    fn within_page(self) -> u64 {
        self.offset % PAGE_SIZE
    }

    #[inline]
    fn register(self) -> Option<&'static Register> {
        let offset = self.within_page();
        match self.owner {
            Owner::Function => bar0::BLOCK.at(offset),
            Owner::Qp(_) => qptemm::BLOCK
                .at(offset)
                .or_else(|| qpedmm::BLOCK.at(offset)),
            Owner::Cq(_) => cqtemm::BLOCK.at(offset),
            Owner::Nobody => None,
        }
    }

    fn subject(self) -> Subject {
        match self.owner {
            Owner::Qp(number) => Subject::new(number, None),
            _ => Subject::default(),
        }
    }

    fn name(self) -> String {
        let bar = if self.bar == Bar::Control {
            "BAR0"
        } else {
            "BAR2"
        };
        (self.register()).map_or_else(
            || format!("{bar} offset {:#x}", self.offset),
            |it| it.name.into(),
        )
    }

    #[cold]
    fn mistake(self, rule: impl std::fmt::Display, cure: &str) -> Mistake {
        let resource = match self.owner {
            Owner::Qp(number) => format!("QP {number}"),
            Owner::Cq(number) => format!("CQ {number}"),
            Owner::Function | Owner::Nobody => "the adapter".into(),
        };
        Mistake::new(self.name(), resource, rule, cure)
    }
}

/// The name of an offset, whether or not a queue has that page now.
pub(crate) fn place_name(bar: Bar, offset: u64) -> String {
    const CQ_PAGES: u64 = Offer::CURRENT.cq_pages();
    let page = offset / PAGE_SIZE;
    let owner = match bar {
        Bar::Control if page == 0 => Owner::Function,
        Bar::Pages if page < CQ_PAGES => Owner::Qp(page as u32),
        Bar::Pages if page / CQ_PAGES == 1 => Owner::Cq((page - CQ_PAGES) as u32),
        _ => Owner::Nobody,
    };
    let word = Word { bar, offset, owner };
    match owner {
        Owner::Qp(number) => format!("{} of QP {number}", word.name()),
        Owner::Cq(number) => format!("{} of CQ {number}", word.name()),
        Owner::Function | Owner::Nobody => word.name(),
    }
}

/// The index in the mailbox of an offset from r4 to r3.
#[inline]
fn mailbox_index(offset: u64) -> usize {
    (offset - bar0::r4::OFFSET) as usize / 8
}

impl Hca {
    /// The word that holds the byte at `offset`.
    #[inline(always)]
    fn word(&self, bar: Bar, offset: u64) -> Word {
        let (offset, page) = (offset & !7, offset / PAGE_SIZE);
        let owner = match bar {
            Bar::Control if bar0::BLOCK.at(offset).is_some() => Owner::Function,
            Bar::Pages if page >> 32 != 0 => Owner::Nobody,
            Bar::Pages
                if let Some(number) = self.number_of_page(page as u32)
                    && self.qps.get(number).is_some() =>
            {
                Owner::Qp(number)
            }
            Bar::Pages
                if let Some(number) = page.checked_sub(self.offer.cq_pages())
                    && self.completions.queues.get(number as u32).is_some() =>
            {
                Owner::Cq(number as u32)
            }
            _ => Owner::Nobody,
        };
        Word { bar, offset, owner }
    }

    #[cold]
    fn refuse_access(&mut self, word: Word, rule: impl std::fmt::Display, cure: &str) {
        self.monitor
            .report(word.subject(), word.mistake(rule, cure));
    }

    #[cold]
    fn refuse_size(&mut self, bar: Bar, offset: u64, length: usize) {
        let rule = format_args!("wrong access size or alignment: {length} bytes at {offset:#x}");
        let cure = "access whole 64-bit registers, or aligned 32-bit halves";
        self.refuse_access(self.word(bar, offset), rule, cure);
    }

    #[cold]
    fn refuse_place(&mut self, word: Word) {
        match word.bar {
            Bar::Control => {
                self.refuse_access(word, "there is no register there", "see `ehca regs bar0`")
            }
            Bar::Pages => {
                let cure = "use the page that H_ALLOC_RESOURCE returned, less page_base, and only until it is freed";
                self.refuse_access(word, "no queue has that register page", cure);
            }
        }
    }

    #[cold]
    fn count_access(&mut self, bar: Bar, offset: u64, length: usize) {
        for index in 0..length.div_ceil(8) as u64 {
            let register = self.word(bar, offset.saturating_add(8 * index)).register();
            if let (Some(audit), Some(register)) = (&mut self.monitor.audit, register) {
                audit.report.count_register(register.name);
            }
        }
    }

    /// A mistake for each upper half that waits for its lower one.
    pub(super) fn unfinished_stores(&self) -> Vec<Mistake> {
        let words = (self.setup.halves.keys()).map(|&(bar, offset)| self.word(bar, offset));
        words
            .map(|word| word.mistake(UPPER_ALONE, STORE_WHOLE))
            .collect()
    }

    fn check_half(&mut self, word: Word, rule: &str) {
        if self.monitor.audit.is_some() {
            (self.monitor).remark(word.subject(), word.mistake(rule, STORE_WHOLE));
        }
    }

    #[inline]
    pub(crate) fn mmio_read(&mut self, bar: Bar, offset: u64, data: &mut [u8]) {
        if self.monitor.is_tracing() {
            self.count_access(bar, offset, data.len());
        }
        match (data.len(), offset % 8) {
            (length @ 8.., 0) if length % 8 == 0 => {
                for (index, bytes) in (0..).zip(data.as_chunks_mut().0) {
                    *bytes = self
                        .load(self.word(bar, offset.saturating_add(8 * index)))
                        .to_be_bytes();
                }
            }
            (4, half @ (0 | 4)) => {
                let bytes = self.load(self.word(bar, offset)).to_be_bytes();
                data.copy_from_slice(&bytes[half as usize..][..4]);
            }
            (length, _) => {
                data.fill(0xff);
                self.refuse_size(bar, offset, length);
            }
        }
    }

    #[inline]
    pub(crate) fn mmio_write(&mut self, bar: Bar, offset: u64, data: &[u8], faults: &mut Faults) {
        if self.monitor.is_tracing() {
            self.count_access(bar, offset, data.len());
        }
        match (data, offset % 8) {
            (&[a, b, c, d], 0 | 4) => {
                self.store_half(bar, offset, u32::from_be_bytes([a, b, c, d]), faults)
            }
            ([_, ..], 0) if data.len().is_multiple_of(8) => {
                for (index, &bytes) in (0..).zip(data.as_chunks().0) {
                    let word = self.word(bar, offset.saturating_add(8 * index));
                    self.store(word, u64::from_be_bytes(bytes), faults);
                }
            }
            _ => self.refuse_size(bar, offset, data.len()),
        }
    }

    fn store_half(&mut self, bar: Bar, offset: u64, half: u32, faults: &mut Faults) {
        let word = self.word(bar, offset);
        let (halves, key) = (&mut self.setup.halves, (bar, word.offset));
        if matches!(word.owner, Owner::Nobody) {
            self.refuse_place(word);
        } else if offset == word.offset {
            if halves.len() == MAX_HALVES {
                halves.pop_first();
            }
            if halves.insert(key, half).is_some() {
                self.check_half(word, UPPER_ALONE);
            }
        } else {
            // What a load of r3 gives is a return code, and no part of the next opcode.
            let is_call = key == (Bar::Control, bar0::r3::OFFSET);
            let upper = halves.remove(&key);
            if upper.is_none() {
                self.check_half(
                    word,
                    "it is half-written: a 32-bit store to its lower half came alone",
                );
            }
            let upper = match upper {
                Some(upper) => u64::from(upper) << 32,
                None if is_call => 0,
                None => self.load(word) & !0xffff_ffff,
            };
            self.store(word, upper | u64::from(half), faults);
        }
    }

    #[inline]
    fn load(&mut self, word: Word) -> u64 {
        match (word.owner, word.within_page()) {
            (Owner::Function, bar0::magic::OFFSET) => MAGIC,
            (Owner::Function, bar0::features::OFFSET) => self.offered_features().bits(),
            (Owner::Function, bar0::features_on::OFFSET) => self.setup.features.bits(),
            (Owner::Function, bar0::adapter_handle::OFFSET) => self.identity.handle,
            (Owner::Function, bar0::page_base::OFFSET) => self.setup.page_base,
            (Owner::Function, bar0::ist_base::OFFSET) => self.setup.ist_base,
            (Owner::Function, bar0::quirks::OFFSET) => self.setup.quirks,
            (Owner::Function, offset) => self.setup.mailbox[mailbox_index(offset)],
            (Owner::Qp(number), qpx_pd::OFFSET) => self.qps[number].queues.pd.into(),
            (Owner::Qp(number), qpx_rqc::OFFSET) => doorbells::count_receives(self, number),
            (Owner::Qp(number), offset) => self.qps[number]
                .transport
                .load(offset, &self.ports.addresses),
            (Owner::Cq(number), offset) => self.load_cq(number, offset),
            (Owner::Nobody, _) => {
                self.refuse_place(word);
                u64::MAX
            }
        }
    }

    fn load_cq(&mut self, number: u32, offset: u64) -> u64 {
        if offset == cqx_fec::OFFSET {
            doorbells::read_consumed_total(self, number);
        }
        let cq = &self.completions.queues[number];
        match offset {
            cqx_c::OFFSET => cqx_c::ENABLED
                .put((cq.ring.missing_pages() == 0 && cq.cause == ErrorCause::NONE).into()),
            cqx_aer::OFFSET => cqx_aer::CAUSE.put(cq.cause.0.into()),
            cqx_fec::OFFSET => cqx_fec::COUNT.put(cq.free().into()),
            cqx_ep::OFFSET => cqx_ep::PENDING.put(cq.pending.into()),
            cqx_eq::OFFSET => {
                cqx_eq::EQ.put(cq.affiliation.eq.into())
                    | cqx_eq::TOKEN.put(cq.affiliation.token.into())
            }
            cqx_n0::OFFSET => cqx_n0::ARM.put((cq.armed == Some(Level::Solicited)).into()),
            cqx_n1::OFFSET => cqx_n1::ARM.put((cq.armed == Some(Level::Any)).into()),
            _ => 0,
        }
    }

    #[inline]
    fn store(&mut self, word: Word, value: u64, faults: &mut Faults) {
        // The doorbells come first, since they are on the data path.
        match (word.owner, word.within_page()) {
            (Owner::Qp(number), qpx_sqa::OFFSET) if value <= qpx_sqa::COUNT.mask() => {
                doorbells::ring_sends(self, number, value)
            }
            (Owner::Qp(number), qpx_rqa::OFFSET) if value <= qpx_rqa::COUNT.mask() => {
                doorbells::ring_receives(self, number, value)
            }
            (Owner::Function, bar0::r3::OFFSET) => {
                let [args @ .., _] = self.setup.mailbox;
                let reply = self.hypercall(Opcode(value), args, faults);
                let [outputs @ .., code] = &mut self.setup.mailbox;
                (*outputs, *code) = (reply.outputs, reply.code.0.cast_unsigned());
            }
            (Owner::Function, offset @ bar0::r4::OFFSET..) => {
                self.setup.mailbox[mailbox_index(offset)] = value
            }
            (Owner::Nobody, _) => self.refuse_place(word),
            _ => {
                if let Some(register) = self.check_store(word, value) {
                    self.monitor.trace(word.subject(), || Traced::Store {
                        register: register.name,
                        value,
                    });
                    self.store_checked(word, register, value);
                }
            }
        }
    }

    /// The register, if it can take the value.
    fn check_store(&mut self, word: Word, value: u64) -> Option<&'static Register> {
        let Some(register) = word
            .register()
            .filter(|register| register.access != Access::Unused)
        else {
            let cure = "check the offset against `ehca regs`";
            self.refuse_access(word, "a store to a reserved register does nothing", cure);
            return None;
        };
        let defined = match word.owner {
            Owner::Function if register.offset == bar0::features_on::OFFSET => {
                // A driver that stores every bit that it knows must also work on InfiniBand.
                (self.offer.features | Features::ROCE).bits()
            }
            _ => register.defined_bits(),
        };
        // Path registers are left out, since a test may well store nothing but reserved bits there.
        let is_path = matches!(word.owner, Owner::Qp(_)) && register.access == Access::ReadWrite;
        let (rule, cure) = if register.access == Access::ReadOnly {
            (
                "a store to a read-only register does nothing",
                "change a queue pair with H_MODIFY_QP, and check the offset against `ehca regs`",
            )
        } else if value & !defined == 0 || is_path {
            return Some(register);
        } else if value.swap_bytes() & !defined == 0 {
            ("the value looks little-endian", SWAP_BYTES)
        } else {
            (
                "the value has bits that the register does not",
                "see its fields in `ehca regs`; bit 0 is the most significant",
            )
        };
        self.refuse_access(word, format_args!("{rule} ({value:#x})"), cure);
        None
    }

    fn accept_features(&mut self, word: Word, wanted: Features) {
        let features = wanted & self.offered_features();
        let changes_link_layer = features.contains(Features::ROCE) != self.is_ethernet();
        if changes_link_layer && !self.is_unused() {
            let rule = "ROCE cannot change while the adapter has resources";
            return self.refuse_access(
                word,
                rule,
                "store features_on first of all, or reset the adapter",
            );
        }
        self.setup.features = features;
        if changes_link_layer {
            self.follow_link_layer();
        }
    }

    fn store_checked(&mut self, word: Word, register: &Register, value: u64) {
        match (word.owner, register.offset) {
            (Owner::Function, bar0::features_on::OFFSET) => {
                self.accept_features(word, Features::from_bits_truncate(value))
            }
            (Owner::Function, bar0::page_base::OFFSET) => self.setup.page_base = value,
            (Owner::Function, bar0::quirks::OFFSET) => self.setup.quirks = value & quirks::ALL,
            (Owner::Function, _) => self.setup.ist_base = value,
            (Owner::Qp(number), _) => self.with_transport(number, |transport, host| {
                transport.store(register, value, host)
            }),
            (Owner::Cq(number), _) if self.completions.queues[number].ring.missing_pages() > 0 => {
                let cure = "call H_REGISTER_RPAGES until it returns H_SUCCESS";
                self.refuse_access(word, "its ring is half-registered", cure);
            }
            (Owner::Cq(number), cqx_feca::OFFSET)
                if self.completions.queues[number].shadow.is_some() =>
            {
                doorbells::read_consumed_total(self, number);
            }
            (Owner::Cq(number), cqx_feca::OFFSET) => {
                let (cq, mut guest) = self.cq(number);
                cq.consume(register.name, value as u32, &mut guest);
                quirks::wake_failed_users(self, number);
            }
            (Owner::Cq(number), cqx_ep::OFFSET) => {
                let (cq, mut guest) = self.cq(number);
                cq.set_event_pending(value != 0, &mut guest);
            }
            // 32-bit libehca can store a stray 0 before it arms.
            (Owner::Cq(number), cqx_n0::OFFSET) if value != 0 => {
                self.completions.queues[number].arm(Level::Solicited)
            }
            (Owner::Cq(number), cqx_n1::OFFSET) if value != 0 => {
                self.completions.queues[number].arm(Level::Any)
            }
            _ => {}
        }
    }
}
