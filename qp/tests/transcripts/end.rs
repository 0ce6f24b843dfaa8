//! One queue pair on a host with a flat memory, and its packets and completions as lines of text.

use std::collections::VecDeque;

use ehca_mmio::completion::{Cqe, Status};
use ehca_mmio::control::{QpBlock, QpMask, QpState};
use ehca_mmio::event::EventCode;
use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::{QpKind, Rights, SignalType};
use ehca_mmio::work::{self, Bind, Operation, Remote, SGE_OFFSET, WorkFlags};
use ehca_qp::*;
use zerocopy::IntoBytes;

/// The one key that grants anything: all of the memory, whose addresses are its own.
pub(crate) const KEY: u32 = 0x100;
pub(crate) const MTU: u32 = 256;
const ENTRY_SIZE: u64 = 128;
const SEND_RING: u64 = 0x8000;
const RECEIVE_RING: u64 = 0xc000;
const BAD_KEY: Denied = Denied("the key is unknown");

pub(crate) struct Flat {
    pub(crate) memory: Vec<u8>,
    /// So many atomics will lose their race.
    pub(crate) contended: u32,
    now: Nanos,
    port: Port,
    receives: VecDeque<u64>,
    lines: Vec<String>,
}

impl Flat {
    fn put(&mut self, address: u64, bytes: &[u8]) {
        self.memory[address as usize..][..bytes.len()].copy_from_slice(bytes);
    }
}

/// The address of `offset` in a list of one entry.
fn locate(list: &[Sge], offset: u32) -> Result<u64, Denied> {
    (list[0].key == KEY)
        .then_some(list[0].address + u64::from(offset))
        .ok_or(BAD_KEY)
}

impl Host for Flat {
    /// With none, the sender's memory has failed.
    type Source<'a> = Option<&'a [u8]>;
    type Error = Denied;

    fn now(&self) -> Nanos {
        self.now
    }

    fn port(&self, number: u8) -> Option<&Port> {
        (number == 1).then_some(&self.port)
    }

    fn batch_limit(&self, _: &Header) -> usize {
        usize::MAX
    }

    fn has_failed(&self) -> bool {
        false
    }

    fn send_address(&self, entry: u64) -> u64 {
        SEND_RING + entry * ENTRY_SIZE
    }

    fn send_slot(&self, entry: u64) -> u16 {
        entry as u16
    }

    fn take_receive(&mut self) -> Option<u64> {
        self.receives.pop_front()
    }

    fn read_entry(&self, address: u64, into: &mut [u8; ENTRY_PIECE]) -> Result<(), Denied> {
        into.copy_from_slice(&self.memory[address as usize..][..ENTRY_PIECE]);
        Ok(())
    }

    fn gather(
        &self,
        list: &[Sge],
        _: Access,
        offset: u32,
        length: u32,
        _: &mut Vec<Span>,
    ) -> Result<Payload, Denied> {
        locate(list, offset).map(|address| Payload::run(address, length))
    }

    fn report(&mut self, error: Denied) -> Denied {
        self.lines.push(format!("report: {}", error.0));
        error
    }

    fn check(&mut self, range: Sge, _: Access) -> Result<(), Denied> {
        locate(&[range], 0).map(drop)
    }

    fn place(
        &mut self,
        source: Option<&[u8]>,
        payload: &Payload,
        list: &[Sge],
        _: Access,
        offset: u32,
    ) -> Result<(), PlaceError> {
        let address = locate(list, offset).map_err(PlaceError::Denied)?;
        let bytes = &source.ok_or(PlaceError::Source)?[payload.start as usize..];
        self.put(address, &bytes[..payload.length as usize]);
        Ok(())
    }

    fn write(&mut self, bytes: &[u8], list: &[Sge], _: Access) -> Result<(), Denied> {
        locate(list, 0).map(|address| self.put(address, bytes))
    }

    fn update(
        &mut self,
        target: Sge,
        update: &dyn Fn([u8; 8]) -> [u8; 8],
    ) -> Result<[u8; 8], UpdateError> {
        let address = locate(&[target], 0).map_err(UpdateError::Denied)?;
        if self.contended > 0 {
            self.contended -= 1;
            return Err(UpdateError::Contended);
        }
        let old = *self.memory[address as usize..].first_chunk().unwrap();
        self.put(address, &update(old));
        Ok(old)
    }

    fn bind(&mut self, _: &Bind) -> Result<(), Denied> {
        self.lines.push("bind".into());
        Ok(())
    }

    fn change_key(&mut self, _: KeyRequest) -> Result<(), Denied> {
        Err(Denied("it has no keys"))
    }

    fn invalidate_for_peer(&mut self, _: u32) -> Result<(), Denied> {
        Err(Denied("it has no keys"))
    }

    fn started(&mut self, _: u64, _: Operation, _: u32) {}

    fn malformed(&mut self, rule: &'static str) {
        self.lines.push(format!("malformed: {rule}"));
    }

    fn complete(&mut self, completion: Cqe) {
        let (id, status) = (completion.work_request_id, Status(completion.status.get()));
        self.lines.push(format!("complete {id} {status}"));
    }

    fn raise(&mut self, event: EventCode) {
        self.lines.push(format!("event {event}"));
    }
}

/// A packet or burst as a line: its first PSN, and what it is.
fn describe(header: &Header, burst: &Burst) -> String {
    let packet = Packet::new(header, burst);
    let mut line = format!("{} {:?}", packet.psn.get(), packet.kind);
    let parts = [
        (packet.count() > 1).then(|| format!(" x{}", packet.count())),
        (packet.length > 0).then(|| format!(" {}B", packet.length)),
        (packet.dma_length > 0).then(|| format!(" {}@{}", packet.dma_length, packet.address)),
        (packet.syndrome != Syndrome::Ack).then(|| format!(" {:?}", packet.syndrome)),
        (packet.kind == Kind::AtomicAcknowledge).then(|| format!(" ={}", packet.operand)),
    ];
    line.extend(parts.into_iter().flatten());
    line
}

/// A connected queue pair in RTS. Both of its PSNs start at 0, and it has two retries.
pub(crate) struct End {
    pub(crate) qp: QueuePair,
    pub(crate) host: Flat,
    batch: Batch,
}

impl End {
    pub(crate) fn new(transport: Transport) -> Self {
        let qp = QueuePair::new(Config {
            number: 8,
            transport,
            kind: QpKind::NORMAL,
            is_privileged: false,
            signalling: SignalType::EVERY,
            send_sges: 4,
            receive_sges: 4,
            features: Features::FLUSH_COMPLETIONS | Features::QP_ACCESS_FLAGS,
            max_reads: 4,
            send_window: 4,
        });
        let (lid, gid, pkeys) = (2, [0; 16], [0xffff; PKEYS]);
        let host = Flat {
            memory: vec![0; 1 << 16],
            contended: 0,
            now: 0,
            port: Port { lid, gid, pkeys },
            receives: VecDeque::new(),
            lines: Vec::new(),
        };
        let batch = Batch::default();
        let mut end = Self { qp, host, batch };
        end.connect();
        end
    }

    fn connect(&mut self) {
        use QpMask as M;
        let rights = Rights::REMOTE_WRITE | Rights::REMOTE_ATOMIC;
        let mut block = QpBlock {
            qp_enable: 1.into(),
            prim_phys_port: 1.into(),
            dlid: 4.into(),
            dest_qp_nr: 9.into(),
            path_mtu: 1.into(),
            timeout: 10.into(),
            retry_count: 2.into(),
            rnr_retry_count: 7.into(),
            min_rnr_nak_timer_field: 12.into(),
            rdma_atomic_ctrl: rights.bits().into(),
            rdma_atomic_outst_dest_qp: 2.into(),
            rdma_nr_atomic_resp_res: 2.into(),
            ..QpBlock::default()
        };
        let peer = M::RECEIVE_PSN | M::DEST_QP_NR | M::PATH_MTU | M::DLID;
        let responder =
            M::RDMA_NR_ATOMIC_RESP_RES | M::MIN_RNR_NAK_TIMER_FIELD | M::RDMA_ATOMIC_CTRL;
        let requester =
            M::TIMEOUT | M::RETRY_COUNT | M::RNR_RETRY_COUNT | M::RDMA_ATOMIC_OUTST_DEST_QP;
        for (state, mask) in [
            (QpState::INIT, M::QP_ENABLE | M::PRIM_PHYS_PORT),
            (QpState::RTR, peer | responder),
            (QpState::RTS, M::SEND_PSN | requester),
        ] {
            block.qp_state.set(state.0.into());
            (self.qp.modify(mask | M::QP_STATE, &block, &mut self.host)).unwrap();
        }
    }

    fn write_entry(&mut self, address: u64, header: work::Header, local: Sge) {
        let header = work::Header {
            nr_of_data_seg: 1,
            ..header
        };
        let sge = work::Sge {
            vaddr: local.address.into(),
            lkey: local.key.into(),
            length: local.length.into(),
        };
        self.host.put(address, header.as_bytes());
        self.host.put(address + SGE_OFFSET as u64, sge.as_bytes());
    }

    /// Posts a request, whose id is its number. Its remote address is 0.
    pub(crate) fn post(&mut self, operation: Operation, flags: WorkFlags, local: Sge) {
        let number = self.qp.posted_sends();
        let header = work::Header {
            work_request_id: number.into(),
            optype: operation.0,
            wr_flag: flags.bits(),
            ..work::Header::default()
        };
        let remote = Remote {
            rkey: KEY.into(),
            ..Remote::default()
        };
        let address = self.host.send_address(number);
        self.write_entry(address, header, local);
        (self.host).put(address + Remote::LAYOUT.base as u64, remote.as_bytes());
        self.qp.post_sends(1);
    }

    pub(crate) fn post_receive(&mut self, id: u64, buffer: Sge) {
        let header = work::Header {
            work_request_id: id.into(),
            ..work::Header::default()
        };
        self.write_entry(RECEIVE_RING + id * ENTRY_SIZE, header, buffer);
        self.host.receives.push_back(RECEIVE_RING + id * ENTRY_SIZE);
    }

    /// One call of `transmit`, whose batch is left unfinished.
    pub(crate) fn transmit_once(&mut self) {
        let limit = Limit {
            packets: u32::MAX,
            bursts: usize::MAX,
        };
        if self.qp.transmit(&mut self.batch, limit, &mut self.host) == Progress::Batch {
            let bursts = self.batch.bursts.iter();
            let lines: Vec<_> = bursts
                .map(|burst| describe(&self.batch.header, burst))
                .collect();
            self.host.lines.push(format!("send [{}]", lines.join(", ")));
        }
    }

    pub(crate) fn fail_burst(&mut self, index: usize) {
        self.qp.unreadable(&self.batch, index, &mut self.host);
    }

    /// Does all of its work, and gives everything that has happened since the last call.
    pub(crate) fn output(&mut self) -> Vec<String> {
        while self.qp.has_work() {
            self.transmit_once();
            self.qp.sent(&mut self.host);
        }
        std::mem::take(&mut self.host.lines)
    }

    /// Gives it a batch from its peer, in which each byte of payload is 0xee.
    pub(crate) fn receive(&mut self, mut bursts: &[Burst]) {
        let header = Header {
            slid: 4,
            dlid: 2,
            service: match self.qp.config().transport == Transport::Rc {
                true => Service::Rc,
                false => Service::Uc,
            },
            migrated: true,
            pkey: 0xffff,
            destination_qp: 8,
            ..Header::default()
        };
        while !bursts.is_empty() {
            let source = Some(&[0xee; 4096][..]);
            let received = self
                .qp
                .receive((&header, bursts), source, 1, &mut self.host);
            if let Some(Discard::Other(reason)) = received.discard {
                let psn = bursts[received.bursts - 1].psn.get();
                self.host.lines.push(format!("drop {psn}: {reason}"));
            }
            bursts = &bursts[received.bursts..];
        }
    }

    /// Moves the time to its deadline, and says how far that was.
    pub(crate) fn wait(&mut self) -> Nanos {
        let deadline = self.qp.deadline().expect("a timer is running");
        let before = std::mem::replace(&mut self.host.now, deadline);
        self.qp.expire(&mut self.host);
        deadline - before
    }
}

pub(crate) fn range(length: u32) -> Sge {
    Sge {
        address: 0,
        key: KEY,
        length,
    }
}

/// A whole message with `length` bytes of payload.
pub(crate) fn message(psn: u32, body: Body, length: u32) -> Burst {
    let mut burst = Burst::only(Psn::new(psn), body);
    (burst.packets, burst.mtu) = (length.div_ceil(MTU).max(1), MTU);
    burst.payload.length = length;
    burst
}
