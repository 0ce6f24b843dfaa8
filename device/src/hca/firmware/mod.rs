//! The hypercalls. Each checks everything before it changes anything.

mod allocate;
mod call;
mod free;
mod management;
mod pages;
mod ports;
mod query;
mod queue_pairs;
mod regions;
mod resize;

use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::{Opcode, ResourceType, ReturnCode};

use super::adapter::Hca;
use super::arguments::{name_inputs, name_outputs};
use crate::fault::Faults;
use crate::interface::Reply;
use crate::mistake::SWAP_BYTES;
use crate::trace::{Named, Subject, Traced};
pub(super) use allocate::sges_of;
use call::{ADAPTER, Args, Outcome, Refusal, bare, ensure, find, refusal, success};

impl Hca {
    pub(crate) fn hypercall(
        &mut self,
        opcode: Opcode,
        args: [u64; 9],
        faults: &mut Faults,
    ) -> Reply {
        self.monitor.counters.hypercalls += 1;
        self.memory.refresh();
        let subject = subject_of(self, opcode, Args(args));
        let outcome = match faults.on_hypercall(self.monitor.index, opcode) {
            Some(code) => Ok(bare(code)),
            None if self.monitor.halted => Ok(bare(ReturnCode::H_HARDWARE)),
            None => dispatch(self, opcode, Args(args)),
        };
        let reply = (outcome.as_ref()).map_or_else(|refusal| bare(refusal.code), |&reply| reply);
        let Reply { code, outputs } = reply;
        let has_succeeded = matches!(code, ReturnCode::H_SUCCESS | ReturnCode::H_PAGE_REGISTERED);
        self.monitor.trace(subject, || Traced::Hypercall {
            opcode,
            args,
            code,
            outputs,
            named_args: name_inputs(opcode, &args, &self.memory),
            named_outputs: match has_succeeded {
                true => name_outputs(opcode, &args, &outputs),
                false => Named::default(),
            },
        });
        if has_succeeded && self.monitor.audit.is_some() {
            self.check_hypercall(opcode, &args);
        }
        if let Err(Refusal { mut mistake, .. }) = outcome {
            mistake.place = opcode.name().unwrap_or("r3").into();
            self.monitor.report(subject, *mistake);
        }
        reply
    }
}

/// The queue pair that a call names.
fn subject_of(hca: &Hca, opcode: Opcode, args: Args) -> Subject {
    let is_in_r6 = matches!(
        opcode,
        Opcode::H_REGISTER_RPAGES | Opcode::H_DISABLE_AND_GETC
    );
    let handle = args.r(if is_in_r6 { 6 } else { 5 }).into();
    Subject {
        qp: hca.qps.holds(handle).then_some(handle.number),
        work_request: None,
    }
}

fn dispatch(hca: &mut Hca, opcode: Opcode, args: Args) -> Outcome {
    let is_managing = hca.setup.features.contains(Features::SUBNET_MANAGEMENT);
    let call = match opcode {
        // The interrupt controller is the VMM's.
        Opcode::H_EOI => return success([]),
        // Each event raises its interrupt at once, so none is ever in flight or held back.
        Opcode::H_QUERY_INT_STATE => |_: &mut Hca, _| success([]),
        Opcode::H_RESET_EVENTS => {
            |hca: &mut Hca, args: Args| find(hca, args.r(5), ResourceType::EQ).and(success([]))
        }
        Opcode::H_ALLOC_RESOURCE => allocate::allocate,
        Opcode::H_FREE_RESOURCE => free::free,
        Opcode::H_REGISTER_RPAGES => pages::register_pages,
        Opcode::H_QUERY_HCA => query::query_hca,
        Opcode::H_QUERY_PORT => query::query_port,
        Opcode::H_ERROR_DATA => query::error_data,
        Opcode::H_MODIFY_PORT => ports::modify_port,
        Opcode::H_DEFINE_AQP1 => ports::define_alias,
        Opcode::H_ATTACH_MCQP => ports::attach_multicast,
        Opcode::H_DETACH_MCQP => ports::detach_multicast,
        Opcode::H_MODIFY_QP => queue_pairs::modify_qp,
        Opcode::H_QUERY_QP => queue_pairs::query_qp,
        Opcode::H_DISABLE_AND_GETC => queue_pairs::disable_and_get_position,
        Opcode::H_REGISTER_SMR => regions::share_region,
        Opcode::H_REREGISTER_PMR => regions::reregister_region,
        Opcode::H_QUERY_MR => regions::query_region,
        Opcode::H_QUERY_MW => regions::query_window,
        Opcode::H_RESIZE_CQ if hca.setup.features.contains(Features::RESIZE_CQ) => {
            resize::resize_cq
        }
        Opcode::H_DEFINE_AQP0 if is_managing => management::define_qp0,
        Opcode::H_PROCESS_MAD if is_managing => management::process_mad,
        _ => return Err(unknown_call(opcode)),
    };
    let (given, handle) = (args.r(4), hca.identity.handle);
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
    call(hca, args)
}

fn unknown_call(opcode: Opcode) -> Refusal {
    let (rule, cure) = if opcode == Opcode::H_RESIZE_CQ {
        (
            "resizing has not been accepted",
            "set its bit in features_on",
        )
    } else if matches!(opcode, Opcode::H_DEFINE_AQP0 | Opcode::H_PROCESS_MAD) {
        (
            "subnet management has not been accepted",
            "set its bit in features_on",
        )
    } else if opcode.name().is_some() {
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
