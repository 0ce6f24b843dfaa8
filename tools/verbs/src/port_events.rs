//! Port events. The adapter says only that a port has changed, and verbs says what has changed, so this
//! compares the port's settings with the last ones seen.

use ehca_driver::mmio::event::{CLIENT_REREGISTER, Notification, neqe};
use ehca_driver::{Context, Event, Result};

use crate::abi::*;

/// What a subnet manager can change, by the event that reports each.
type Settings = [(u32, Vec<u8>); 4];

/// What each port had when it was last looked at.
pub(crate) struct KnownPorts(Vec<Settings>);

fn read(driver: &Context, port: u8) -> Result<Settings> {
    let block = driver.query_port(port)?;
    let pkeys = block.pkey_entries.iter().flat_map(|pkey| pkey.to_bytes());
    Ok([
        (IBV_EVENT_LID_CHANGE, block.lid.to_bytes().into()),
        (IBV_EVENT_PKEY_CHANGE, pkeys.collect()),
        (
            IBV_EVENT_SM_CHANGE,
            [block.sm_lid.to_bytes(), block.sm_sl.to_bytes()].concat(),
        ),
        (IBV_EVENT_GID_CHANGE, block.gid_prefix.to_bytes().into()),
    ])
}

impl KnownPorts {
    pub(crate) fn new(driver: &Context) -> Result<Self> {
        (1..=driver.ports())
            .map(|port| read(driver, port))
            .collect::<Result<_>>()
            .map(Self)
    }

    /// For an event about a port's settings, the port and the `IBV_EVENT`s to raise.
    pub(crate) fn translate(&mut self, driver: &Context, event: Event) -> Option<(u8, Vec<u32>)> {
        match event {
            Event::PortChanged { port } => {
                let known = self.0.get_mut(usize::from(port).checked_sub(1)?)?;
                let old = std::mem::replace(known, read(driver, port).ok()?);
                let changed = old.iter().zip(&*known).filter(|(old, new)| old != new);
                let events: Vec<_> = changed.map(|(old, _)| old.0).collect();
                // Nothing differs if the event was injected, or the change was undone. Report the
                // two likely causes.
                let either = || vec![IBV_EVENT_LID_CHANGE, IBV_EVENT_PKEY_CHANGE];
                Some((port, if events.is_empty() { either() } else { events }))
            }
            Event::Other { entry } => {
                let cause = (
                    Notification(neqe::CODE.get(entry) as u8),
                    neqe::DETAIL.get(entry) as u8,
                );
                (cause == (Notification::UTILITY_EVENT, CLIENT_REREGISTER)).then(|| {
                    (
                        neqe::PORT.get(entry) as u8,
                        vec![IBV_EVENT_CLIENT_REREGISTER],
                    )
                })
            }
            _ => None,
        }
    }
}
