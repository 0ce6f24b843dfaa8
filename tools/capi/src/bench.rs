//! Two connected queue pairs, set up by the Rust driver.

use std::error::Error;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;

use ehca_device::{Subnet, Transport};
use ehca_driver::{Bench, Remote, Sge, Side, Work};
use ehca_mmio::work::Operation;

use crate::{SimAdapter, code, remember};

type Outcome<T> = Result<T, Box<dyn Error>>;

#[repr(C)]
pub struct SimBench {
    subnet: Box<Subnet>,
    a: Box<SimSide>,
    b: Box<SimSide>,
}

/// C sees the members before `driver`.
#[repr(C)]
pub struct SimSide {
    adapter: Box<SimAdapter>,
    buffer: *mut u8,
    size: usize,
    address: u64,
    lkey: u32,
    rkey: u32,
    qp: u32,
    qp_page: u64,
    cq_page: u64,
    driver: Side,
    /// The start of the other side's buffer.
    peer: Remote,
}

#[repr(C)]
pub struct SimWork {
    operation: u32,
    length: u32,
    id: u64,
    offset: u64,
    remote_offset: u64,
    operand: u64,
    compare: u64,
}

#[repr(C)]
pub struct SimCompletion {
    id: u64,
    status: u32,
    operation: u32,
    length: u32,
}

impl SimSide {
    fn new(subnet: &Subnet, index: usize, driver: Side, peer: Remote) -> Outcome<Box<Self>> {
        let whole = driver.buffer.sge(..);
        Ok(Box::new(Self {
            adapter: Box::new(SimAdapter {
                adapter: subnet.adapter(index).ok_or("the bench has no adapter")?,
                interrupts: Arc::default(),
            }),
            buffer: (driver.buffer.as_ptr()).ok_or("the bench's buffer is in pieces")?,
            size: whole.length as usize,
            address: whole.address,
            lkey: whole.key,
            rkey: driver.buffer.remote(0).key,
            qp: driver.qp.number(),
            qp_page: driver.qp.page().offset(),
            cq_page: driver.cq.page().offset(),
            driver,
            peer,
        }))
    }

    /// Offsets and lengths are not checked, so that a test can provoke the adapter's own errors.
    fn post(&self, work: &SimWork) -> Outcome<()> {
        let local = Sge {
            address: self.address.wrapping_add(work.offset),
            length: work.length,
            key: self.lkey,
        };
        let remote = self.peer.at(work.remote_offset as usize);
        let request = match u8::try_from(work.operation).map(Operation) {
            Ok(Operation::RECV) => return Ok(self.driver.qp.post_receive(work.id, &[local])?),
            Ok(Operation::SEND) => self.driver.send(local),
            Ok(Operation::RDMA_WRITE) => Work::write(local, remote),
            Ok(Operation::RDMA_READ) => Work::read(local, remote),
            Ok(Operation::FETCH_ADD) => Work::fetch_add(local, remote, work.operand),
            Ok(Operation::COMP_SWAP) => {
                Work::compare_swap(local, remote, work.compare, work.operand)
            }
            _ => return Err(format!("a bench cannot post operation {:#x}", work.operation).into()),
        };
        Ok(self.driver.qp.post(request.id(work.id))?)
    }
}

fn new_bench(service_type: u32, grh: bool) -> Outcome<Box<SimBench>> {
    let transport = match service_type {
        0 => Transport::Rc,
        1 => Transport::Uc,
        3 => Transport::Ud,
        _ => return Err("a bench's service type is RC, UC or UD".into()),
    };
    let Bench { subnet, a, b, .. } = Bench::builder().transport(transport).grh(grh).build()?;
    let (of_a, of_b) = (a.buffer.remote(0), b.buffer.remote(0));
    Ok(Box::new(SimBench {
        a: SimSide::new(&subnet, 0, a, of_b)?,
        b: SimSide::new(&subnet, 1, b, of_a)?,
        subnet: Box::new(subnet),
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_bench_new(service_type: u32, grh: bool) -> Option<Box<SimBench>> {
    crate::start_log();
    remember(new_bench(service_type, grh))
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_bench_free(_bench: Option<Box<SimBench>>) {}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_post(side: &SimSide, work: &SimWork) -> c_int {
    code(side.post(work))
}

#[unsafe(no_mangle)]
pub extern "C" fn ehca_sim_wait(side: &SimSide, into: &mut MaybeUninit<SimCompletion>) -> c_int {
    code(side.driver.cq.wait().map(|completion| {
        into.write(SimCompletion {
            id: completion.id,
            status: completion.status.0,
            operation: completion.operation.0.into(),
            length: completion.length,
        });
    }))
}
