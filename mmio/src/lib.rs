//! What the bytes of an eHCA mean: register pages, queue entries, control blocks and hypercalls.
//!
//! This crate holds no state. Everything in memory and in registers is big-endian, and bits are
//! numbered IBM style: bit 0 is the most significant of 64.
//!
//! Each register, member and constant is declared once. A declaration gives a typed item for Rust
//! and a row in one of the tables below, from which MMIO dispatch, `ehca regs`, the reference and
//! the C header are made.
//!
//! ```
//! use ehca_mmio::qpedmm::qpedx_phh;
//!
//! assert_eq!(qpedx_phh::OFFSET, 0x400);
//! let value = qpedx_phh::TRAFFIC_CLASS.put(0x2a) | qpedx_phh::HOP_LIMIT.put(64);
//! assert_eq!(value, 0x02a0_0000_0000_0040);
//! ```
//!
//! Those fields work on plain numbers. Each register's `Value` type has the same ones as [`FieldOf`]s,
//! which the compiler keeps to that register.

#![no_std]
#![forbid(unsafe_code)]

#[macro_use]
mod declare;
mod describe;
mod typed;

pub mod bar0;
pub mod completion;
pub mod control;
pub mod cqtemm;
#[doc(hidden)]
pub mod decode;
pub mod event;
pub mod extension;
pub mod hypercall;
pub mod qpedmm;
pub mod qptemm;
pub mod query;
pub mod work;

pub use describe::{Access, Block, Constants, Field, Layout, Member, Origin, Register, Word};
pub use typed::{FieldOf, RegisterValue};

/// The size of a ring page, a register page and a control block.
pub const PAGE_SIZE: u64 = 4096;

/// Every block of registers.
pub const BLOCKS: &[Block] = &[bar0::BLOCK, qptemm::BLOCK, qpedmm::BLOCK, cqtemm::BLOCK];

/// Every structure that lives in guest memory.
pub const LAYOUTS: &[Layout] = &[
    query::HcaBlock::LAYOUT,
    query::PortBlock::LAYOUT,
    query::ErrorBlock::LAYOUT,
    control::QpBlock::LAYOUT,
    work::Header::LAYOUT,
    work::Remote::LAYOUT,
    work::AddressVector::LAYOUT,
    work::Bind::LAYOUT,
    work::FastRegister::LAYOUT,
    work::Sge::LAYOUT,
    completion::Cqe::LAYOUT,
    event::Eqe::LAYOUT,
    extension::QpShadow::LAYOUT,
    extension::CqShadow::LAYOUT,
];

/// Every packed word that is not a register: hypercall arguments, event entries and the like.
pub const WORDS: &[Word] = &[
    hypercall::alloc_controls::WORD,
    hypercall::alloc_qp_owner::WORD,
    hypercall::alloc_qp_sizes::WORD,
    hypercall::alloc_qp_srq::WORD,
    hypercall::alloc_qp_wqes::WORD,
    hypercall::alloc_qp_sges::WORD,
    hypercall::alloc_qp_pages::WORD,
    hypercall::region_controls::WORD,
    hypercall::region_keys::WORD,
    hypercall::rpages_controls::WORD,
    hypercall::modify_port::WORD,
    control::event_log::WORD,
    query::error_type::WORD,
    work::av_grh::WORD,
    event::eqe::WORD,
    event::neqe::WORD,
];

/// Every set of named values.
pub const CONSTANTS: &[Constants] = &[
    bar0::CONSTANTS,
    hypercall::Opcode::CONSTANTS,
    hypercall::ReturnCode::CONSTANTS,
    hypercall::ResourceType::CONSTANTS,
    hypercall::ServiceType::CONSTANTS,
    hypercall::QpKind::CONSTANTS,
    hypercall::SignalType::CONSTANTS,
    hypercall::SmallQueue::CONSTANTS,
    hypercall::QueueType::CONSTANTS,
    hypercall::GetcFunction::CONSTANTS,
    hypercall::MadVerdict::CONSTANTS,
    hypercall::PageSize::CONSTANTS,
    hypercall::Rights::CONSTANTS,
    query::Capabilities::CONSTANTS,
    query::PageSizes::CONSTANTS,
    query::PortState::CONSTANTS,
    query::PortCapabilities::CONSTANTS,
    query::ErrorCause::CONSTANTS,
    control::QpMask::CONSTANTS,
    control::QpState::CONSTANTS,
    control::MigrationState::CONSTANTS,
    control::Mtu::CONSTANTS,
    work::CONSTANTS,
    work::Operation::CONSTANTS,
    work::WorkFlags::CONSTANTS,
    work::WqeFlags::CONSTANTS,
    work::BindRights::CONSTANTS,
    completion::CONSTANTS,
    completion::CompletionFlags::CONSTANTS,
    completion::Status::CONSTANTS,
    event::EventCode::CONSTANTS,
    event::Notification::CONSTANTS,
    extension::Features::CONSTANTS,
    extension::CONSTANTS,
];
