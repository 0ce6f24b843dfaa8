//! A driver of a few lines, which unlike a real one does not mind what is done behind its back.

use std::sync::Arc;

use ehca_device::{Adapter, Bar, Memory, Reply, Subnet};
use ehca_mmio::bar0::{adapter_handle, features_on};
use ehca_mmio::control::{QpBlock, QpMask, QpState};
use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use zerocopy::IntoBytes;

pub(super) const PAGE: u64 = 4096;
pub(super) const PAGES: u64 = 64;
/// Page 0 holds control blocks. The region with every right comes next.
pub(super) const DATA: u64 = PAGE;
pub(super) const DATA_SIZE: u64 = 8 * PAGE;
/// A page that may only be read, and then one that no key names. Rings follow.
const GUARDED: u64 = DATA + DATA_SIZE;
const GUARD: [u8; 2 * PAGE as usize] = [0x5a; _];
pub(super) const ENTRY_SIZE: usize = 256;
pub(super) const SLOTS: u64 = PAGE / ENTRY_SIZE as u64;
pub(super) const QKEY: u32 = 0x8001_0000;
pub(super) const PD: u64 = 1;

/// A queue pair or shared receive queue. Its pairs are for sends and for receives.
#[derive(Clone, Copy, Default)]
pub(super) struct Queue {
    pub handle: u64,
    pub number: u64,
    pub page: u64,
    pub rings: [u64; 2],
    pub posted: [u64; 2],
    pub shadow: Option<u64>,
}

pub(super) struct Guest {
    pub adapter: Adapter,
    memory: Arc<GuestMemoryMmap>,
    last_page: u64,
    has_shadows: bool,
    /// Of all that was ever allocated, oldest first.
    pub handles: Vec<u64>,
    pub cq_page: u64,
    /// Its queue pairs may register any memory, the guarded pages included.
    pub is_privileged: bool,
    /// Of the data, the read-only page and a window; then, with the extension, of a fast region and a
    /// type 2 window.
    pub keys: [u32; 5],
    /// The QP1 of each port, and then the others.
    pub queues: Vec<Queue>,
}

impl Guest {
    /// An adapter with both ports active.
    pub(super) fn new(subnet: &Subnet, features: Features) -> Self {
        let range = (GuestAddress(0), (PAGES * PAGE) as usize);
        let memory = Arc::new(GuestMemoryMmap::from_ranges(&[range]).unwrap());
        let space = Memory::from_address_space(Arc::clone(&memory));
        let mut guest = Self {
            adapter: subnet.attach(space, |_: u16| {}).unwrap(),
            memory,
            last_page: GUARDED + PAGE,
            has_shadows: features.contains(Features::SHADOW_DOORBELLS),
            handles: Vec::new(),
            cq_page: 0,
            is_privileged: false,
            keys: [0; 5],
            queues: Vec::new(),
        };
        guest.write(DATA, &[0xd0; DATA_SIZE as usize]);
        guest.write(GUARDED, &GUARD);
        (guest.adapter).store(Bar::Control, features_on::OFFSET, features.bits());
        let [eq, ..] = guest.allocate(&[1 << 56 | 3, 16]);
        guest.add_page(eq, QueueType::PRIMARY);
        let [cq, _, _, _, _, cq_page, ..] = guest.allocate(&[2, eq, 0, 63]);
        guest.add_page(cq, QueueType::PRIMARY);
        guest.cq_page = cq_page;
        let mut key_with_extension =
            |args: &[u64]| match features.contains(Features::FAST_REGISTRATION) {
                true => guest.allocate(args)[3] as u32,
                false => 0,
            };
        let fast = key_with_extension(&[5, 0, 4, u64::from(PageSize::FAST.0) << 56, PD]);
        let type_2 = key_with_extension(&[alloc_controls::TYPE_2_WINDOW.mask() | 6, PD]);
        guest.keys = [
            guest.add_region(DATA, DATA_SIZE, Rights::all()),
            guest.add_region(GUARDED, PAGE, Rights::REMOTE_READ | Rights::BIND),
            guest.allocate(&[6, PD])[3] as u32,
            fast,
            type_2,
        ];
        for port in 1..=2 {
            let qp1 = guest.add_queue(ServiceType::UD, QpKind::NORMAL, 0);
            guest.succeed(Opcode::H_DEFINE_AQP1, &[qp1.handle, port]);
        }
        guest
    }

    /// What lies outside the memory is lost.
    pub(super) fn write(&self, address: u64, bytes: &[u8]) {
        _ = self.memory.write_slice(bytes, GuestAddress(address));
    }

    pub(super) fn read<const N: usize>(&self, address: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.adapter.read_memory(address, &mut bytes).unwrap();
        bytes
    }

    pub(super) fn lid(&self, port: u8) -> u16 {
        2 * self.adapter.index() as u16 + 1 + u16::from(port)
    }

    pub(super) fn gid(&self, port: u8) -> [u8; 16] {
        self.succeed(Opcode::H_QUERY_PORT, &[port.into(), 0]);
        let block: ehca_mmio::query::PortBlock = zerocopy::transmute!(self.read::<PORT_BLOCK>(0));
        zerocopy::transmute!([block.gid_prefix, block.guid_entries[0]])
    }

    pub(super) fn assert_guards_are_whole(&self) {
        assert!(self.read(GUARDED) == GUARD, "a write needed no key");
    }

    /// r4 to r12 of a call whose arguments start at r5.
    pub(super) fn registers(&self, args: &[u64]) -> [u64; 9] {
        let mut registers = [0; 9];
        registers[0] = self.adapter.load(Bar::Control, adapter_handle::OFFSET);
        registers[1..=args.len()].copy_from_slice(args);
        registers
    }

    pub(super) fn call(&self, opcode: Opcode, args: &[u64]) -> Reply {
        self.adapter.hypercall(opcode, self.registers(args))
    }

    fn succeed(&self, opcode: Opcode, args: &[u64]) -> [u64; 9] {
        let reply = self.call(opcode, args);
        assert!(reply.code.0 >= 0, "{:?}", self.adapter.mistakes());
        reply.outputs
    }

    fn allocate(&mut self, args: &[u64]) -> [u64; 9] {
        let outputs = self.succeed(Opcode::H_ALLOC_RESOURCE, args);
        self.handles.push(outputs[0]);
        outputs
    }

    fn add_page(&mut self, handle: u64, queue: QueueType) -> u64 {
        self.last_page += PAGE;
        let args = [queue.0.into(), handle, self.last_page, 1];
        self.succeed(Opcode::H_REGISTER_RPAGES, &args);
        self.last_page
    }

    /// Its pages go in backwards, so that no two are one run.
    fn add_region(&mut self, start: u64, size: u64, rights: Rights) -> u32 {
        let access = u64::from(rights.bits()) << 32;
        let [handle, _, _, key, ..] = self.allocate(&[5, DATA, size, access, PD]);
        for page in (0..size / PAGE).rev() {
            let args = [0, handle, start + page * PAGE, 1];
            self.succeed(Opcode::H_REGISTER_RPAGES, &args);
        }
        key as u32
    }

    pub(super) fn add_queue(&mut self, service: ServiceType, kind: QpKind, srq: u64) -> Queue {
        let (eq, cq) = (self.handles[0], self.handles[1]);
        let controls =
            qp_controls(service, kind) | alloc_controls::PRIVILEGED.put(self.is_privileged.into());
        let [handle, number, _, _, _, _, page, ..] =
            self.allocate(&[controls, cq, cq, eq, PD, QP_SIZES, 0, srq]);
        let mut add = |is_wanted: bool, queue| is_wanted.then(|| self.add_page(handle, queue));
        let rings = [
            add(kind != QpKind::SRQ, QueueType::PRIMARY),
            add(kind != QpKind::SRQ_BASE, QueueType::RECEIVE),
        ];
        let queue = Queue {
            handle,
            number,
            page,
            rings: rings.map(Option::unwrap_or_default),
            posted: [0; 2],
            shadow: (self.has_shadows).then(|| self.add_page(handle, QueueType::SHADOW)),
        };
        self.queues.push(queue);
        queue
    }

    /// Says whether the change was accepted.
    pub(super) fn modify(&mut self, queue: usize, mask: u64, block: &QpBlock) -> bool {
        self.write(0, block.as_bytes());
        let args = [self.queues[queue].handle, mask, 0];
        let is_accepted = self.call(Opcode::H_MODIFY_QP, &args).code.0 == 0;
        let is_reset =
            mask & QpMask::QP_STATE.bits() != 0 && block.qp_state == u32::from(QpState::RESET.0);
        if is_accepted && is_reset {
            self.queues[queue].posted = [0; 2];
            if let Some(shadow) = self.queues[queue].shadow {
                self.write(shadow, &[0; 128]);
            }
        }
        is_accepted
    }
}

const PORT_BLOCK: usize = size_of::<ehca_mmio::query::PortBlock>();

/// Rings of one page, with entries of [`ENTRY_SIZE`] bytes.
pub(super) const QP_SIZES: u64 = alloc_qp_sizes::SEND_WQES.put(SLOTS)
    | alloc_qp_sizes::RECV_WQES.put(SLOTS)
    | alloc_qp_sizes::SEND_SGES.put(12)
    | alloc_qp_sizes::RECV_SGES.put(12);

pub(super) fn qp_controls(service: ServiceType, kind: QpKind) -> u64 {
    alloc_controls::KIND.put(kind.0.into())
        | alloc_controls::SERVICE_TYPE.put(service.0.into())
        | alloc_controls::SIGNAL_TYPE.put(SignalType::BY_WQE.0.into())
        | u64::from(ResourceType::QP.0)
}
