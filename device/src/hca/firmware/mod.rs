//! The hypercalls. Each checks everything before it changes anything.

mod allocate;
mod free;
mod pages;
mod ports;
mod query;
mod queue_pairs;
mod regions;

use std::fmt::Display;

use ehca_mmio::PAGE_SIZE;
use ehca_mmio::hypercall::{Opcode, ResourceType, ReturnCode};
use zerocopy::{Immutable, IntoBytes};

use super::Hca;
use super::table::Handle;
use crate::fabric::Bus;
use crate::memory::Unreachable;
use crate::mistake::SWAP_BYTES;
use crate::trace::Subject;
use crate::{Mistake, Reply, Traced};

/// r4 to r12.
#[derive(Clone, Copy)]
struct Args([u64; 9]);

impl Args {
    fn r(&self, register: usize) -> u64 {
        self.0[register - 4]
    }
}

/// H_SUCCESS, with values for these registers.
fn success<const N: usize>(values: [(usize, u64); N]) -> Outcome {
    let mut outputs = [0; 9];
    for (register, value) in values {
        outputs[register - 4] = value;
    }
    Ok(Reply {
        code: ReturnCode::H_SUCCESS,
        outputs,
    })
}

fn bare(code: ReturnCode) -> Reply {
    Reply {
        code,
        outputs: [0; 9],
    }
}

/// A call that failed by the driver's fault. One that fails otherwise is a [`bare`] reply.
struct Refusal {
    code: ReturnCode,
    /// Its place is filled in last.
    mistake: Box<Mistake>,
}

type Outcome<T = Reply> = Result<T, Refusal>;

fn refusal(code: ReturnCode, resource: impl Display, rule: impl Display, cure: &str) -> Refusal {
    Refusal {
        code,
        mistake: Mistake::new("", resource, rule, cure).into(),
    }
}

/// Refuses the call unless a condition holds. The rule is a format string.
macro_rules! ensure {
    ($holds:expr, $code:ident, $resource:expr, $rule:literal, $cure:expr) => {
        let holds: bool = $holds;
        if !holds {
            let code = ehca_mmio::hypercall::ReturnCode::$code;
            return Err($crate::hca::firmware::refusal(
                code,
                $resource,
                format_args!($rule),
                $cure,
            ));
        }
    };
}
use ensure;

const ADAPTER: &str = "the adapter";
const REGISTER_ALL: &str = "call H_REGISTER_RPAGES until it returns H_SUCCESS";

impl Display for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.kind, self.number)
    }
}

impl Hca {
    pub(crate) fn hypercall(&mut self, bus: &mut Bus, opcode: Opcode, args: [u64; 9]) -> Reply {
        self.counters.hypercalls += 1;
        bus.memories[self.index].refresh();
        let subject = self.subject_of(opcode, Args(args));
        let outcome = match bus.faults.on_hypercall(self.index, opcode) {
            Some(code) => Ok(bare(code)),
            None if self.halted => Ok(bare(ReturnCode::H_HARDWARE)),
            None => self.dispatch(bus, opcode, Args(args)),
        };
        let reply = outcome
            .as_ref()
            .map_or_else(|refusal| bare(refusal.code), |&reply| reply);
        let Reply { code, outputs } = reply;
        self.trace(bus, subject, || Traced::Hypercall {
            opcode,
            args,
            code,
            outputs,
        });
        if let Err(Refusal { mut mistake, .. }) = outcome {
            mistake.place = opcode.name().unwrap_or("r3").into();
            self.report(bus, subject, *mistake);
        }
        reply
    }

    /// The queue pair that a call names.
    fn subject_of(&self, opcode: Opcode, args: Args) -> Subject {
        let is_in_r6 = matches!(
            opcode,
            Opcode::H_REGISTER_RPAGES | Opcode::H_DISABLE_AND_GETC
        );
        let handle = args.r(if is_in_r6 { 6 } else { 5 }).into();
        Subject {
            qp: self.qps.holds(handle).then_some(handle.number),
            work_request: None,
        }
    }

    fn dispatch(&mut self, bus: &mut Bus, opcode: Opcode, args: Args) -> Outcome {
        let call = match opcode {
            // The interrupt controller is the VMM's.
            Opcode::H_EOI => return success([]),
            // Each event raises its interrupt at once, so none is ever in flight or held back.
            Opcode::H_QUERY_INT_STATE => |_: &mut Self, _: &mut Bus, _| success([]),
            Opcode::H_RESET_EVENTS => |hca: &mut Self, _: &mut Bus, args: Args| {
                hca.find(args.r(5), ResourceType::EQ).and(success([]))
            },
            Opcode::H_ALLOC_RESOURCE => Self::allocate,
            Opcode::H_FREE_RESOURCE => Self::free,
            Opcode::H_REGISTER_RPAGES => Self::register_pages,
            Opcode::H_QUERY_HCA => Self::query_hca,
            Opcode::H_QUERY_PORT => Self::query_port,
            Opcode::H_ERROR_DATA => Self::error_data,
            Opcode::H_MODIFY_PORT => Self::modify_port,
            Opcode::H_DEFINE_AQP1 => Self::define_alias,
            Opcode::H_ATTACH_MCQP => Self::attach_multicast,
            Opcode::H_DETACH_MCQP => Self::detach_multicast,
            Opcode::H_MODIFY_QP => Self::modify_qp,
            Opcode::H_QUERY_QP => Self::query_qp,
            Opcode::H_DISABLE_AND_GETC => Self::disable_and_get_position,
            Opcode::H_REGISTER_SMR => Self::share_region,
            Opcode::H_REREGISTER_PMR => Self::reregister_region,
            Opcode::H_QUERY_MR => Self::query_region,
            Opcode::H_QUERY_MW => Self::query_window,
            _ => return Err(unknown_call(opcode)),
        };
        let (given, handle) = (args.r(4), self.handle());
        ensure!(
            given == handle || given.swap_bytes() != handle,
            H_ADAPTER_PARM,
            ADAPTER,
            "the adapter handle in r4 looks little-endian",
            SWAP_BYTES
        );
        let cure = "pass what the adapter_handle register holds; each call overwrites r4";
        ensure!(
            given == handle,
            H_ADAPTER_PARM,
            ADAPTER,
            "r4 is {given:#x}, not the adapter handle",
            cure
        );
        call(self, bus, args)
    }

    fn holds(&self, handle: Handle) -> bool {
        self.qps.holds(handle)
            || self.cqs.holds(handle)
            || self.eqs.holds(handle)
            || self.regions.holds(handle)
            || self.windows.holds(handle)
    }

    /// Checks a handle of any type.
    fn find_any(&self, given: u64) -> Outcome<Handle> {
        let (handle, name) = (Handle::from(given), format_args!("handle {given:#x}"));
        if self.holds(handle) {
            return Ok(handle);
        }
        ensure!(
            !self.holds(given.swap_bytes().into()),
            H_RH_PARM,
            name,
            "the handle looks little-endian",
            SWAP_BYTES
        );
        let is_stale = self.qps.once_held(handle)
            || self.cqs.once_held(handle)
            || self.eqs.once_held(handle)
            || self.regions.once_held(handle)
            || self.windows.once_held(handle);
        let cure = "forget a handle once H_FREE_RESOURCE has succeeded";
        ensure!(
            !is_stale,
            H_RH_PARM,
            handle,
            "the handle is stale: its resource has been freed",
            cure
        );
        let cure = "pass r4 of H_ALLOC_RESOURCE, not a queue's number or a key";
        Err(refusal(
            ReturnCode::H_RH_PARM,
            name,
            "no resource has this handle",
            cure,
        ))
    }

    fn find(&self, given: u64, kind: ResourceType) -> Outcome<Handle> {
        let handle = self.find_any(given)?;
        ensure!(
            handle.kind == kind,
            H_RH_PARM,
            handle,
            "the handle is of the wrong type: the call needs a {kind}",
            "check the order of the arguments"
        );
        Ok(handle)
    }

    fn can_promise(&self, pages: u64) -> bool {
        pages <= u64::from(self.offer.pages) - self.promised_pages
    }

    /// Running out is no mistake of the driver's, but the user should hear of it.
    fn exhausted(&self, what: &str) -> Outcome {
        log::info!("adapter {}: it has reached its limit of {what}", self.index);
        Ok(bare(ReturnCode::H_NOT_ENOUGH_RESOURCES))
    }

    fn read_block(&self, bus: &Bus, address: u64, into: &mut [u8]) -> Outcome<()> {
        check_block(address)?;
        (bus.memories[self.index].read(address, into))
            .map_err(|failure| unreachable(ADAPTER, failure))
    }

    fn write_block(
        &self,
        bus: &Bus,
        address: u64,
        block: &(impl IntoBytes + Immutable),
    ) -> Outcome {
        check_block(address)?;
        let (memory, bytes) = (&bus.memories[self.index], block.as_bytes());
        let written = memory
            .probe(address, bytes.len())
            .and_then(|()| memory.write(address, bytes));
        written.map_err(|failure| unreachable(ADAPTER, failure))?;
        success([])
    }
}

fn unknown_call(opcode: Opcode) -> Refusal {
    let (rule, cure) = if opcode.name().is_some() {
        (
            "IBM's driver never makes this call, and its arguments are unknown",
            "do without it",
        )
    } else if Opcode(opcode.0.swap_bytes()).name().is_some() {
        ("the opcode looks little-endian", SWAP_BYTES)
    } else {
        (
            "there is no such hypercall",
            "store an opcode to r3, after its arguments",
        )
    };
    refusal(
        ReturnCode::H_FUNCTION,
        format_args!("opcode {:#x}", opcode.0),
        rule,
        cure,
    )
}

fn check_block(address: u64) -> Outcome<()> {
    let cure = "give each control block and page list a 4 KiB page of its own";
    ensure!(
        address.is_multiple_of(PAGE_SIZE),
        H_PARAMETER,
        ADAPTER,
        "the block at {address:#x} is not aligned to 4 KiB",
        cure
    );
    Ok(())
}

fn unreachable(resource: impl Display, failure: Unreachable) -> Refusal {
    refusal(
        ReturnCode::H_PARAMETER,
        resource,
        failure,
        failure.why.cure(),
    )
}
