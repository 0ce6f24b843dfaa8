//! An adapter's parts together, its ports and its BAR0.

use std::mem::{replace, take};

use ehca_mmio::extension::Features;
use ehca_mmio::query::PortCapabilities;
use ehca_qp::Port;

use super::parts::Restored;
use crate::agent::counters::Counts;
use crate::agent::port_info::PortInfo;
use crate::hca::adapter::{Hca, Setup};
use crate::hca::monitor::Monitor;
use crate::hca::ports::{Agent, Identity, Link, Ports};
use crate::hca::queue_pairs::Qp;
use crate::hca::quirks;
use crate::interface::Bar;
use crate::memory::Memory;
use crate::offer::Offer;
use crate::saved::{Clock, MAX_TOTAL, adapter as format, check, management};
use crate::status::Counters;

/// Converts both ways between two structures that have the same members.
macro_rules! alike {
    ($live:ident { $($member:ident),* }) => {
        impl From<$live> for format::$live {
            fn from($live { $($member),* }: $live) -> Self {
                Self { $($member),* }
            }
        }

        impl From<&format::$live> for $live {
            fn from(&format::$live { $($member),* }: &format::$live) -> Self {
                Self { $($member),* }
            }
        }
    };
}

alike! { Identity { handle, node_guid, port_guids, lids, manager_lid } }

macro_rules! counters {
    ($($member:ident),*) => {
        alike! { Counters { $($member),* } }

        fn can_go_on(counters: &Counters) -> bool {
            $(counters.$member < MAX_TOTAL)&&*
        }
    };
}

counters! {
    hypercalls, doorbells, packets_sent, packets_received, packets_dropped, bytes_sent, bytes_received,
    completions, interrupts, mistakes
}

impl Setup {
    fn save(&self) -> format::Setup {
        let Self {
            features,
            page_base,
            ist_base,
            quirks,
            mailbox,
            ref halves,
        } = *self;
        let save_half = |(&(bar, offset), &half)| (bar == Bar::Pages, offset, half);
        format::Setup {
            features: features.bits(),
            page_base,
            ist_base,
            quirks,
            mailbox,
            halves: halves.iter().map(save_half).collect(),
        }
    }

    fn restore(saved: &format::Setup, offer: &Offer) -> Restored<Self> {
        check(
            saved.features & !offer.features.bits() == 0 && saved.quirks & !quirks::ALL == 0,
            "its driver has accepted something that was not offered",
        )?;
        let bar = |is_pages| if is_pages { Bar::Pages } else { Bar::Control };
        let restore_half = |&(is_pages, offset, half)| ((bar(is_pages), offset), half);
        Ok(Self {
            features: Features::from_bits_truncate(saved.features),
            page_base: saved.page_base,
            ist_base: saved.ist_base,
            quirks: saved.quirks,
            mailbox: saved.mailbox,
            halves: saved.halves.iter().map(restore_half).collect(),
        })
    }
}

fn save_port(address: Port, link: Link, agent: &Agent) -> format::Port {
    let Port {
        // These follow from the identity and the settings.
        lid: _,
        gid: _,
        pkeys,
    } = address;
    let Link {
        down,
        // The queue pair says so.
        qp1: _,
        qp0: _,
        // The settings do.
        unready: _,
        capabilities,
        pkey_violations,
        qkey_violations,
    } = link;
    let Agent {
        settings,
        totals,
        zeros,
    } = agent;
    format::Port {
        agent: management::Agent {
            settings: settings.as_ref().map(PortInfo::save),
            totals: totals.save(),
            zeros: zeros.save(),
        },
        pkeys,
        down,
        capabilities: capabilities.bits(),
        pkey_violations,
        qkey_violations,
    }
}

impl Hca {
    /// All of its state but its offer, its memory and its mistakes.
    pub(crate) fn save(&self) -> format::Hca {
        let Self {
            memory: _,
            monitor,
            identity,
            offer: _,
            paused,
            setup,
            ports,
            qps,
            completions,
            events,
            keys,
            schedule,
            promised_pages: _,
            spans: _,
        } = self;
        let Monitor {
            halted,
            counters,
            // These belong to the place where the adapter runs.
            index: _,
            now: _,
            strict: _,
            mistakes: _,
            tracer: _,
            audit: _,
            is_followed: _,
            arriving: _,
            histories: _,
            // Configuration space has it.
            lacks_mastering: _,
        } = *monitor;
        let Ports {
            addresses,
            agents,
            // The subnet says.
            expects_manager: _,
            links,
            groups,
            // The subnet takes them after each call.
            have_left: _,
            news: _,
            // Only an adapter that has not taken this up is saved.
            roce: _,
        } = ports;
        let save_group = |(&(gid, lid), members): (_, &Vec<u32>)| format::Attachment {
            gid,
            lid,
            queue_pairs: members.iter().copied().collect(),
        };
        let mut page_lists = Vec::new();
        format::Hca {
            identity: (*identity).into(),
            paused: *paused,
            halted,
            counters: counters.into(),
            setup: setup.save(),
            ports: [0, 1].map(|index| save_port(addresses[index], links[index], &agents[index])),
            groups: groups.iter().map(save_group).collect(),
            event_queues: events.save(),
            completion_queues: completions.save(),
            queue_pairs: qps.save(|qp| Qp::save(qp)),
            regions: keys.save_regions(&mut page_lists),
            page_lists: page_lists.into_iter().collect(),
            windows: keys.save_windows(),
            schedule: schedule.save(),
        }
    }

    /// An adapter with no memory, which [`Self::take_over`] puts in the place of one that has some.
    pub(crate) fn restore(saved: &format::Hca, offer: Offer, clock: Clock) -> Restored<Self> {
        let mut hca = Self::new(0, (&saved.identity).into(), offer, Memory::new());
        (hca.paused, hca.monitor.halted) = (saved.paused, saved.halted);
        hca.monitor.counters = (&saved.counters).into();
        check(
            can_go_on(&hca.monitor.counters),
            "a counter is out of range",
        )?;
        hca.setup = Setup::restore(&saved.setup, &offer)?;
        hca.restore_ports(saved)?;
        hca.events.restore(&saved.event_queues, &offer)?;
        (hca.completions).restore(&saved.completion_queues, &mut hca.events, &offer)?;
        hca.restore_queue_pairs(saved, clock)?;
        hca.restore_groups(saved)?;
        hca.keys.restore(saved)?;
        hca.restore_schedule(&saved.schedule, clock)?;
        hca.promised_pages = hca.count_promised_pages(saved);
        check(
            hca.promised_pages <= offer.pages.into(),
            "it has more pages than its driver was offered",
        )?;
        Ok(hca)
    }

    /// Becomes a restored adapter. Its memory, its mistakes and its place in the subnet stay.
    pub(crate) fn take_over(&mut self, restored: Self) {
        let mut old = replace(self, restored);
        self.monitor = Monitor {
            halted: self.monitor.halted,
            counters: self.monitor.counters,
            ..take(&mut old.monitor)
        };
        self.memory = old.memory;
        self.memory.refresh();
        self.forget_resources();
    }

    fn restore_ports(&mut self, saved: &format::Hca) -> Restored<()> {
        for (index, port) in saved.ports.iter().enumerate() {
            check(
                port.pkey_violations.max(port.qkey_violations) <= 0xffff,
                "a port's counter is out of range",
            )?;
            self.ports.addresses[index].pkeys = port.pkeys;
            self.ports.links[index] = Link {
                down: port.down,
                qp1: None,
                qp0: None,
                unready: None,
                capabilities: PortCapabilities::from_bits_truncate(port.capabilities),
                pkey_violations: port.pkey_violations,
                qkey_violations: port.qkey_violations,
            };
            self.ports.agents[index] = Agent {
                settings: port
                    .agent
                    .settings
                    .as_ref()
                    .map(PortInfo::restore)
                    .transpose()?,
                totals: Counts::restore(&port.agent.totals),
                zeros: Counts::restore(&port.agent.zeros),
            };
        }
        self.address_ports();
        let [first, second] = self.ports.agents.map(|agent| agent.settings.is_some());
        check(first == second, "its ports have different managers")
    }

    fn restore_groups(&mut self, saved: &format::Hca) -> Restored<()> {
        for group in &*saved.groups {
            let members = &*group.queue_pairs;
            check(
                self.ports.groups.len() < self.offer.multicast_groups as usize
                    && members.len() <= self.offer.group_members as usize
                    && members.iter().all(|&number| self.qps.get(number).is_some()),
                "a multicast group has members that it cannot have",
            )?;
            (self.ports.groups).insert((group.gid, group.lid), members.to_vec());
        }
        Ok(())
    }

    fn count_promised_pages(&self, saved: &format::Hca) -> u64 {
        let rings = (self.events.queues.iter().map(|(_, eq)| &eq.ring))
            .chain(self.completions.queues.iter().map(|(_, cq)| &cq.ring))
            .chain(self.qps.iter().flat_map(|(_, qp)| qp.queues.rings()));
        (rings.map(|ring| ring.page_count().into()))
            .chain(saved.page_lists.iter().map(|list| list.promised))
            .fold(0, u64::saturating_add)
    }
}
