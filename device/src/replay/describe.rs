//! Events in words.

use std::fmt;

use ehca_mmio::bar0;
use ehca_mmio::hypercall::Opcode;

use crate::Bar;
use crate::hca::place_name;
use crate::record::Input;
use crate::trace::Registers;

/// The bytes of an access, as registers in hexadecimal.
pub(super) struct Words<'a>(pub(super) &'a [u8]);

impl Words<'_> {
    fn values(&self) -> Vec<u64> {
        let value = |bytes: &[u8]| {
            bytes
                .iter()
                .fold(0, |value, &byte| value << 8 | u64::from(byte))
        };
        self.0.chunks(8).take(16).map(value).collect()
    }
}

impl fmt::Display for Words<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words: Vec<_> = self
            .values()
            .iter()
            .map(|word| format!("{word:#x}"))
            .collect();
        f.write_str(&words.join(" "))
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Attach => write!(f, "an adapter joins"),
            Self::Detach { adapter } => write!(f, "adapter {adapter} leaves"),
            Self::Reset { adapter } => write!(f, "adapter {adapter} is reset"),
            Self::Pause {
                adapter,
                paused: true,
            } => write!(f, "adapter {adapter} pauses"),
            Self::Pause { adapter, .. } => write!(f, "adapter {adapter} resumes"),
            Self::Stop { adapter, stopped } => {
                let verb = if *stopped { "stops" } else { "starts" };
                write!(f, "adapter {adapter} {verb}")
            }
            Self::Load {
                adapter,
                bar,
                offset,
                ..
            } => write!(
                f,
                "adapter {adapter}: load from {}",
                place_name(*bar, *offset)
            ),
            Self::Store {
                adapter,
                bar,
                offset,
                data,
            } => {
                let ends_at_r3 = *bar == Bar::Control
                    && offset.wrapping_add(data.len() as u64) == bar0::r3::OFFSET + 8;
                match data.split_last_chunk().filter(|_| ends_at_r3) {
                    Some((args, &opcode)) => write!(
                        f,
                        "adapter {adapter}: {}{}",
                        Opcode(u64::from_be_bytes(opcode)),
                        Registers(&Words(args).values())
                    ),
                    None => write!(
                        f,
                        "adapter {adapter}: store {} to {}",
                        Words(data),
                        place_name(*bar, *offset)
                    ),
                }
            }
            Self::Hypercall {
                adapter,
                opcode,
                args,
                ..
            } => write!(
                f,
                "adapter {adapter}: {}{}",
                Opcode(*opcode),
                Registers(args)
            ),
            Self::Step { .. } => write!(f, "a step"),
            Self::Inject(fault) => write!(f, "fault: {fault}"),
            Self::ClearFaults => write!(f, "faults are cleared"),
            Self::Link { adapter, port, up } => write!(
                f,
                "adapter {adapter}: port {port} goes {}",
                if *up { "up" } else { "down" }
            ),
            Self::Pkeys { adapter, port, .. } => {
                write!(f, "adapter {adapter}: port {port} gets new P_Keys")
            }
            Self::Packet(bytes) => write!(f, "a packet of {} bytes is injected", bytes.len()),
            Self::Network(network) => write!(f, "the subnet gets the address {}", network.address),
            Self::OfferRoce { adapter, offered } => {
                let verb = if *offered { "offers" } else { "does not offer" };
                write!(f, "adapter {adapter} {verb} RoCE")
            }
            Self::Datagrams(arrival, bytes) => {
                write!(f, "{} bytes arrive from {}", bytes.len(), arrival.source)
            }
            Self::ExternalManager => f.write_str("the subnet is left to an external manager"),
            Self::Strict(strict) => {
                write!(f, "strict mode is {}", if *strict { "on" } else { "off" })
            }
        }
    }
}
