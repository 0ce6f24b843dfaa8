//! A subnet in this process, whose trace a session follows.

use std::collections::HashMap;
use std::io::Write;

use ehca_driver::Subnet;
use ehca_driver::device::{Kind, Packet, Syndrome, Trace, Traced};

use crate::error::{Outcome, fail};

/// An adapter, a queue pair, and a kind of packet or any.
type Sender = (usize, u32, Option<std::mem::Discriminant<Kind>>);

/// Of each sender, the latest packet and how many there have been.
#[derive(Clone, Default)]
pub struct PacketsSeen(HashMap<Sender, (Packet, u64)>);

pub(crate) struct OwnSubnet {
    pub(crate) subnet: Subnet,
    /// Whether the adapters work only while the script waits.
    pub(crate) is_frozen: bool,
    pub(crate) is_strict: bool,
    pub(crate) prints_trace: bool,
    /// How many RNR NAKs this wait has seen since the last completion, event or change of state.
    pub(crate) rnr_retries: u64,
    trace: Trace,
    pub(crate) sent: PacketsSeen,
}

impl OwnSubnet {
    pub(crate) fn new(subnet: &Subnet) -> Self {
        Self {
            subnet: subnet.clone(),
            is_frozen: false,
            is_strict: false,
            prints_trace: false,
            rnr_retries: 0,
            trace: subnet.trace(),
            sent: PacketsSeen::default(),
        }
    }

    /// Takes in what has happened. In strict mode a mistake is a failure.
    pub(crate) fn follow(&mut self, out: &mut dyn Write) -> Outcome<()> {
        let mut first_mistake = None;
        for event in self.trace.take() {
            if self.prints_trace {
                writeln!(out, "{event}")?;
            }
            match (event.what, event.qp) {
                (Traced::Sent { packet }, Some(qp)) => {
                    self.rnr_retries += u64::from(matches!(packet.syndrome, Syndrome::Rnr(_)));
                    for kind in [None, Some(std::mem::discriminant(&packet.kind))] {
                        let sent = self.sent.0.entry((event.adapter, qp, kind)).or_default();
                        *sent = (packet, sent.1 + u64::from(packet.count()));
                    }
                }
                (Traced::Mistake { mistake }, _) => {
                    first_mistake.get_or_insert((event.adapter, mistake));
                }
                (Traced::Completion { .. } | Traced::Event { .. } | Traced::State { .. }, _) => {
                    self.rnr_retries = 0;
                }
                _ => {}
            }
        }
        match first_mistake {
            Some((adapter, mistake)) if self.is_strict => {
                fail!("driver mistake on hca{adapter}: {mistake}")
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn sent(
        &self,
        adapter: usize,
        qp: u32,
        kind: Option<Kind>,
    ) -> Option<(Packet, u64)> {
        let kind = kind.as_ref().map(std::mem::discriminant);
        self.sent.0.get(&(adapter, qp, kind)).copied()
    }
}
