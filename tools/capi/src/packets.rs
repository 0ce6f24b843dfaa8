//! Watching, capturing and injecting packets.

use std::collections::VecDeque;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fs::File;
use std::io::BufWriter;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::slice;

use ehca_device::{Kind, Subnet, Syndrome, Trace, TraceEvent, Traced};

use crate::code;

/// `enum ehca_sim_kind`, which counts from 1.
pub(crate) const KINDS: [Kind; 8] = [
    Kind::Send,
    Kind::Write,
    Kind::ReadRequest,
    Kind::ReadResponse,
    Kind::Acknowledge,
    Kind::AtomicAcknowledge,
    Kind::CompareSwap,
    Kind::FetchAdd,
];

#[repr(C)]
pub struct SimPacket {
    time_ns: u64,
    address: u64,
    kind: u32,
    source_qp: u32,
    destination_qp: u32,
    psn: u32,
    length: u32,
    rkey: u32,
    dma_length: u32,
    flow_label: u32,
    slid: u16,
    dlid: u16,
    pkey: u16,
    service_level: u8,
    syndrome: u8,
    hop_limit: u8,
    traffic_class: u8,
    has_grh: bool,
    first: bool,
    last: bool,
}

impl SimPacket {
    fn of(event: TraceEvent) -> Option<Self> {
        let Traced::Sent { packet } = event.what else {
            return None;
        };
        let (grh, kind) = (packet.grh, KINDS.iter().position(|&it| it == packet.kind));
        Some(Self {
            time_ns: event.time.as_nanos() as u64,
            address: packet.address,
            kind: kind.map_or(0, |index| index as u32 + 1),
            source_qp: event.qp.unwrap_or(packet.source_qp),
            destination_qp: packet.destination_qp,
            psn: packet.psn.get(),
            length: packet.length,
            rkey: packet.rkey,
            dma_length: packet.dma_length,
            flow_label: grh.map_or(0, |grh| grh.flow_label),
            slid: packet.slid,
            dlid: packet.dlid,
            pkey: packet.pkey,
            service_level: packet.service_level,
            syndrome: match packet.syndrome {
                Syndrome::Ack => 0,
                Syndrome::Rnr(_) => 1,
                Syndrome::SequenceError => 2,
                Syndrome::InvalidRequest => 3,
                Syndrome::AccessError => 4,
                _ => 5,
            },
            hop_limit: grh.map_or(0, |grh| grh.hop_limit),
            traffic_class: grh.map_or(0, |grh| grh.traffic_class),
            has_grh: grh.is_some(),
            first: packet.first,
            last: packet.last,
        })
    }
}

pub struct SimWatcher {
    trace: Trace,
    waiting: VecDeque<SimPacket>,
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_watcher_new(subnet: &Subnet) -> Box<SimWatcher> {
    let (trace, waiting) = (subnet.trace(), VecDeque::new());
    Box::new(SimWatcher { trace, waiting })
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_watcher_free(_watcher: Option<Box<SimWatcher>>) {}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_next_packet(
    watcher: &mut SimWatcher,
    packet: &mut MaybeUninit<SimPacket>,
) -> c_int {
    if watcher.waiting.is_empty() {
        let events = watcher.trace.take().into_iter();
        watcher.waiting.extend(events.filter_map(SimPacket::of));
    }
    if watcher.trace.lost() > 0 {
        return code(Err("the watcher has lost packets: read it more often"));
    }
    (watcher.waiting.pop_front()).map_or(0, |next| {
        packet.write(next);
        1
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ehca_sim_inject_packet(subnet: &Subnet, bytes: *const u8, size: usize) {
    // SAFETY: the caller gives `size` bytes.
    subnet.inject_packet(unsafe { slice::from_raw_parts(bytes, size) });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ehca_sim_capture(subnet: &Subnet, path: *const c_char) -> c_int {
    // SAFETY: the caller gives a C string.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes());
    let file = File::create(path).map_err(|error| format!("cannot write {path:?}: {error}"));
    code(file.map(|file| subnet.capture(BufWriter::new(file))))
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_end_capture(subnet: &Subnet) -> c_int {
    code(subnet.end_capture())
}
