//! The arguments and outputs of hypercalls, by name.

use ehca_mmio::control::{QpBlock, QpMask};
use ehca_mmio::decode::{Number, Structure};
use ehca_mmio::hypercall::{GetcFunction, Opcode, ResourceType, alloc_controls};
use ehca_mmio::{Constants, Field, WORDS};

use super::table::Handle;
use crate::memory::Memory;
use crate::trace::Named;

/// How a register is shown.
#[derive(Clone, Copy)]
enum Form {
    Count(&'static str),
    Hex(&'static str),
    Resource(&'static str),
    Set(&'static str, Constants),
    /// The fields of the packed word with this name that are not 0.
    Word(&'static str),
    /// The same, each with a prefix.
    Prefixed(&'static str, &'static str),
    Unused,
}

use Form::{Count, Hex, Prefixed, Resource, Set, Unused, Word};

const BLOCK: Form = Hex("block");
const QP: Form = Resource("qp");
const ADDRESS: Form = Hex("address");
const ACCESS: Form = Word("region_controls");
const CONTROLS: Form = Word("alloc_controls");

/// The arguments from r5, and the outputs from r4.
type Signature = (&'static [Form], &'static [Form]);

#[rustfmt::skip]
fn allocation(kind: ResourceType) -> Option<Signature> {
    const HANDLE: Form = Resource("handle");
    Some(match kind {
        ResourceType::EQ => (
            &[CONTROLS, Count("entries")],
            &[HANDLE, Unused, Unused, Count("entries"), Count("pages"), Count("interrupt")],
        ),
        ResourceType::CQ => (
            &[CONTROLS, Resource("eq"), Count("token"), Count("entries")],
            &[HANDLE, Unused, Unused, Count("entries"), Count("pages"), Hex("registers")],
        ),
        ResourceType::QP => (
            &[CONTROLS, Resource("send_cq"), Resource("recv_cq"), Resource("eq"), Word("alloc_qp_owner"),
              Word("alloc_qp_sizes"), Unused, Word("alloc_qp_srq")],
            &[HANDLE, Unused, Prefixed("wqes_", "alloc_qp_wqes"), Prefixed("sges_", "alloc_qp_sges"),
              Prefixed("pages_", "alloc_qp_pages"), Unused, Hex("registers")],
        ),
        ResourceType::MR => (
            &[CONTROLS, ADDRESS, Count("length"), ACCESS, Count("pd"), Hex("dma_address")],
            &[HANDLE, Unused, Hex("lkey"), Hex("rkey")],
        ),
        ResourceType::MW => (&[CONTROLS, Count("pd")], &[HANDLE, Unused, Unused, Hex("rkey")]),
        _ => return None,
    })
}

#[rustfmt::skip]
fn signature(opcode: Opcode, r5: u64) -> Option<Signature> {
    const HANDLE: Form = Resource("handle");
    const REGION: Form = Resource("region");
    Some(match opcode {
        Opcode::H_ALLOC_RESOURCE => allocation(ResourceType(alloc_controls::RESOURCE_TYPE.get(r5) as u8))?,
        Opcode::H_FREE_RESOURCE => (&[HANDLE, Count("force")], &[]),
        Opcode::H_REGISTER_RPAGES => (&[Word("rpages_controls"), HANDLE, ADDRESS, Count("count")], &[]),
        Opcode::H_QUERY_HCA => (&[BLOCK], &[]),
        Opcode::H_QUERY_PORT => (&[Count("port"), BLOCK], &[]),
        Opcode::H_MODIFY_PORT => (&[Count("port"), Word("modify_port")], &[]),
        Opcode::H_MODIFY_QP => (&[QP, Set("mask", QpMask::CONSTANTS), BLOCK], &[]),
        Opcode::H_QUERY_QP => (&[QP, BLOCK], &[]),
        Opcode::H_ERROR_DATA => (&[HANDLE, BLOCK], &[]),
        Opcode::H_DEFINE_AQP1 => (&[QP, Count("port")], &[Count("pma_qp"), Count("bma_qp")]),
        Opcode::H_ATTACH_MCQP | Opcode::H_DETACH_MCQP => {
            (&[QP, Hex("mlid"), Hex("interface_id"), Hex("subnet_prefix")], &[])
        }
        Opcode::H_DISABLE_AND_GETC => {
            const ARGUMENTS: &[Form] = &[Set("function", GetcFunction::CONSTANTS), QP];
            match GetcFunction(r5) {
                GetcFunction::GET_RQ_COUNT => (ARGUMENTS, &[Count("receives")]),
                _ => (ARGUMENTS, &[Hex("send_entry"), Hex("receive_entry")]),
            }
        }
        Opcode::H_REGISTER_SMR => {
            (&[REGION, ADDRESS, ACCESS, Count("pd")], &[HANDLE, Unused, Hex("lkey"), Hex("rkey")])
        }
        Opcode::H_REREGISTER_PMR => (
            &[REGION, ADDRESS, Count("length"), ACCESS, Hex("page_list")],
            &[Unused, ADDRESS, Hex("lkey"), Hex("rkey")],
        ),
        Opcode::H_QUERY_MR => {
            (&[REGION], &[Count("length"), ADDRESS, Unused, Unused, ACCESS, Word("region_keys")])
        }
        Opcode::H_QUERY_MW => (&[Resource("window")], &[Unused, Unused, Unused, Hex("rkey"), Count("pd")]),
        Opcode::H_RESET_EVENTS => (&[Resource("eq"), Hex("mask")], &[]),
        Opcode::H_QUERY_INT_STATE => (&[Count("interrupt")], &[]),
        Opcode::H_DEFINE_AQP0 => (&[QP, Count("port")], &[]),
        Opcode::H_PROCESS_MAD => (&[Count("port"), BLOCK], &[Count("verdict")]),
        Opcode::H_RESIZE_CQ => (&[Resource("cq"), Resource("donor")], &[Count("unread")]),
        _ => return None,
    })
}

fn add(named: &mut Named, form: Form, value: u64) {
    match form {
        Count(name) => named.add(name, Number(value, &[])),
        Hex(name) => named.add(name, format_args!("{value:#x}")),
        Resource(name) => match Handle::from(value) {
            handle if handle.kind.name().is_some() => named.add(name, handle),
            _ => add(named, Hex(name), value),
        },
        Set(name, set) => named.add(name, Number(value, set.values)),
        Word(name) => add(named, Prefixed("", name), value),
        Prefixed(prefix, name) => {
            // An RC queue pair's service type is 0.
            let is_qp = name == "alloc_controls"
                && alloc_controls::RESOURCE_TYPE.get(value) == u64::from(ResourceType::QP.0);
            let is_shown = |field: &&Field| {
                field.is_set(value) || (is_qp && **field == alloc_controls::SERVICE_TYPE)
            };
            let words = WORDS.iter().filter(|word| word.name == name);
            for field in (words.flat_map(|word| word.fields)).filter(is_shown) {
                let number = Number::of(name, field.name, field.get(value));
                named.add(prefix.to_owned() + &field.name.to_lowercase(), number);
            }
        }
        Unused => {}
    }
}

/// Names the registers that have a form. A call that has no forms shows those that are not 0.
fn name(forms: Option<&[Form]>, skipped: usize, values: &[u64; 9]) -> Named {
    let mut named = Named::default();
    match forms {
        Some(forms) => (forms.iter().zip(&values[skipped..]))
            .for_each(|(&form, &value)| add(&mut named, form, value)),
        None => ((4..).zip(values).filter(|&(_, &value)| value != 0)).for_each(|(index, value)| {
            named.add(format_args!("r{index}"), format_args!("{value:#x}"))
        }),
    }
    named
}

/// The members of a structure for which `is_wanted` holds, given their names and values.
pub(super) fn add_members(
    named: &mut Named,
    structure: Structure,
    is_wanted: impl Fn(&str, u64) -> bool,
) {
    for element in (structure.elements()).filter(|it| is_wanted(it.name, it.value.0)) {
        named.add(element.label(), element.value);
    }
}

/// A call's arguments. The adapter handle is left out.
fn name_arguments(opcode: Opcode, args: &[u64; 9]) -> Named {
    name(signature(opcode, args[1]).map(|it| it.0), 1, args)
}

/// The same, with the members that H_MODIFY_QP's mask names.
pub(super) fn name_inputs(opcode: Opcode, args: &[u64; 9], memory: &Memory) -> Named {
    let (mut named, mut block) = (name_arguments(opcode, args), [0; size_of::<QpBlock>()]);
    if opcode == Opcode::H_MODIFY_QP && memory.peek(args[3], &mut block).is_ok() {
        let mask = QpMask::from_bits_retain(args[2]);
        let is_masked = |member: &str, _| {
            (mask.iter_names()).any(|(name, _)| name.eq_ignore_ascii_case(member))
        };
        add_members(&mut named, Structure(&QpBlock::LAYOUT, &block), is_masked);
    }
    named
}

/// The outputs of a call that has succeeded.
pub(super) fn name_outputs(opcode: Opcode, args: &[u64; 9], outputs: &[u64; 9]) -> Named {
    name(signature(opcode, args[1]).map(|it| it.1), 0, outputs)
}
