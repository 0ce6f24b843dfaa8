//! Saving and restoring one adapter with its place in the subnet, and the whole subnet.
//!
//! A restore checks everything before it changes anything.

use std::collections::{BTreeMap, BTreeSet};

use ehca_mmio::event::{CLIENT_REREGISTER, Notification};
use ehca_mmio::extension::Features;
use ehca_qp::{Packet, wire};

use super::adapters::QpId;
use super::link::{Link, Parcel};
use super::manager::{self, ForwardingTable};
use super::scheduler::{Entry, Scheduler};
use super::state::Fabric;
use super::switch::{Stop, Switch};
use super::topology::{Place, Topology};
use crate::admin::{Administrator, Memberships};
use crate::error::{Error, require};
use crate::fault::{FaultId, Faults, Rule};
use crate::hca::Hca;
use crate::offer::{MAX_ADAPTERS, Offer};
use crate::saved::{Clock, Inconsistency, MAX_TOTAL, adapter, check, subnet as format};
use crate::time::LATEST;

/// Converts offers to and from their stored names. Those belong to `record`, which this layer may not import.
pub(crate) trait Offers {
    fn save(offer: &Offer) -> format::Offer;
    fn restore(saved: &format::Offer) -> Result<Offer, Error>;
}

fn inconsistent(rule: Inconsistency) -> Error {
    Error::BadState(format!("is inconsistent: {rule}"))
}

fn other_manager() -> Error {
    Error::BadState(
        "is of a subnet with another kind of manager: give both the same --manager".into(),
    )
}

fn save_sender(sender: Option<QpId>) -> format::Sender {
    sender.map(|QpId { adapter, number }| (adapter, number))
}

fn restore_sender(sender: format::Sender) -> Option<QpId> {
    sender.map(|(adapter, number)| QpId { adapter, number })
}

impl Parcel {
    fn save(&self) -> format::Parcel {
        let Self {
            header,
            packet: [packet],
            bytes,
            sender,
            origin,
            // Only traces use it.
            work_request: _,
            is_new,
        } = self;
        let mut encoded = Vec::new();
        wire::encode(&Packet::new(header, packet), bytes, &mut encoded);
        format::Parcel {
            packet: encoded.into(),
            sender: save_sender(*sender),
            origin: origin.map(Place::save),
            is_new: *is_new,
        }
    }

    fn restore(saved: &format::Parcel) -> Result<Self, Inconsistency> {
        let (packet, payload) = wire::decode(&saved.packet).or(Err("a packet is malformed"))?;
        let (header, packet) = packet.parts();
        Ok(Self {
            header,
            packet: [packet],
            bytes: payload.to_vec(),
            sender: restore_sender(saved.sender),
            origin: saved.origin.map(Place::restore).transpose()?,
            work_request: None,
            is_new: saved.is_new,
        })
    }
}

impl Link {
    fn save(&self) -> format::Link {
        let Self {
            // The subnet saves them.
            faults: _,
            capture: _,
            held,
            last_serial,
            overtaken,
            waiting,
            wire: _,
        } = self;
        let save_held = |(&(due, serial), parcel): (_, &Parcel)| (due, serial, parcel.save());
        format::Link {
            held: held.iter().map(save_held).collect(),
            last_serial: *last_serial,
            overtaken: overtaken.map(|((due, serial), sender)| (due, serial, save_sender(sender))),
            waiting: waiting.iter().map(Parcel::save).collect(),
        }
    }

    fn restore(saved: &format::Subnet) -> Result<Self, Inconsistency> {
        let (faults, saved) = (restore_faults(saved)?, &saved.link);
        check(saved.last_serial < MAX_TOTAL, "a count is out of range")?;
        let restore_held = |(due, serial, parcel): &(_, _, _)| {
            Parcel::restore(parcel).map(|parcel| ((*due, *serial), parcel))
        };
        Ok(Self {
            faults,
            held: (saved.held.iter().map(restore_held)).collect::<Result<_, _>>()?,
            last_serial: saved.last_serial,
            overtaken: (saved.overtaken)
                .map(|(due, serial, sender)| ((due, serial), restore_sender(sender))),
            waiting: (saved.waiting.iter().map(Parcel::restore)).collect::<Result<_, _>>()?,
            ..Self::default()
        })
    }
}

fn save_rule(rule: &Rule) -> format::Rule {
    let Rule {
        id: FaultId(id),
        ref fault,
        matched,
        fired,
    } = *rule;
    format::Rule {
        id,
        fault: fault.clone(),
        matched,
        fired,
    }
}

fn restore_faults(saved: &format::Subnet) -> Result<Faults, Inconsistency> {
    const BAD_FAULT: Inconsistency = "a fault is not valid";
    check(saved.last_fault_id < MAX_TOTAL, BAD_FAULT)?;
    let mut faults = Faults::default();
    for rule in &*saved.rules {
        check(rule.matched.max(rule.fired) < MAX_TOTAL, BAD_FAULT)?;
        faults.add(rule.fault.clone()).or(Err(BAD_FAULT))?;
    }
    for (rule, saved) in faults.rules.iter_mut().zip(&*saved.rules) {
        (rule.id, rule.matched, rule.fired) = (FaultId(saved.id), saved.matched, saved.fired);
    }
    faults.last_id = saved.last_fault_id;
    Ok(faults)
}

/// The scheduler of these adapters, with the saved order of turns and the turns that the round still owes.
fn restore_scheduler(
    saved: &format::Subnet,
    adapters: &BTreeMap<usize, Hca>,
    indices: usize,
) -> Result<Scheduler, Inconsistency> {
    let mut scheduler = Scheduler::default();
    (0..indices).for_each(|index| scheduler.make_room_for(index));
    for (&index, hca) in adapters {
        scheduler.update(index, hca.outlook());
    }
    let sorted = |mut indices: Vec<usize>| {
        indices.sort_unstable();
        indices
    };
    let turns: Vec<_> = saved.turns.iter().map(|&(index, _)| index).collect();
    let may_owe = |&(index, owed): &(usize, usize)| {
        owed <= saved
            .round
            .map_or(0, |_| scheduler.entries[index].outlook.ready)
    };
    check(
        scheduler.turns == sorted(turns.clone())
            && scheduler.polled == sorted(saved.polled.to_vec())
            && saved.turns.iter().all(may_owe),
        "the schedule is not that of the adapters",
    )?;
    (scheduler.turns, scheduler.polled) = (turns.into(), saved.polled.to_vec());
    for &(index, owed) in &*saved.turns {
        scheduler.entries[index].owed = owed;
        scheduler.owed += owed;
    }
    Ok(scheduler)
}

/// Routes each identity to its one holder. Any other adapter that has it is stopped and saved.
fn restore_holders(members: &[format::Member]) -> Result<ForwardingTable, Inconsistency> {
    let (mut forwarding, mut held) = (ForwardingTable::default(), BTreeSet::new());
    for member in members.iter().filter(|member| !member.is_displaced) {
        check(
            held.insert(member.hca.identity.lids),
            "two adapters hold one identity",
        )?;
        forwarding.add(member.index, member.hca.identity.lids);
    }
    let is_sound = |member: &format::Member| match &member.stop {
        Some(stop) => member.hca.paused && (stop.is_saved || !member.is_displaced),
        None => !member.is_displaced,
    };
    check(
        (members.iter()).all(|it| is_sound(it) && held.contains(&it.hca.identity.lids)),
        "an adapter runs that must not",
    )?;
    Ok(forwarding)
}

impl Fabric {
    fn restore_hca(&self, saved: &adapter::Hca, offer: Offer, clock: Clock) -> Result<Hca, Error> {
        if offer.pages_size() != self.offer.pages_size() {
            return Err(Error::BadState("has a BAR2 of another size".into()));
        }
        let hca = Hca::restore(saved, offer, clock).map_err(inconsistent)?;
        if hca.has_external_manager() != self.has_external_manager() {
            return Err(other_manager());
        }
        let identity = hca.identity();
        let names =
            |it: crate::hca::Identity| (it.node_guid, it.port_guids, it.lids, it.manager_lid);
        let is_given = (0..MAX_ADAPTERS).any(|it| names(manager::identity(it)) == names(identity));
        check(is_given, "no subnet manager gives those LIDs and GUIDs").map_err(inconsistent)?;
        Ok(hca)
    }

    fn require_stopped(&self, index: usize) -> Result<(), Error> {
        let rule = "an adapter must be stopped before it is saved or restored";
        require(self.switch.stops.contains_key(&index), rule)
    }

    /// From now until it starts, a copy of the adapter may take its identity.
    pub(crate) fn mark_saved(&mut self, index: usize) {
        (self.switch.stops.entry(index)).and_modify(|stop| stop.is_saved = true);
    }

    pub(crate) fn save_adapter<O: Offers>(&self, index: usize) -> Result<format::Adapter, Error> {
        self.require_stopped(index)?;
        let hca = self.hca(index);
        require(
            !hca.is_ethernet(),
            "an adapter with a RoCE port cannot be saved",
        )?;
        let groups = (self.switch.administrator).save_memberships(hca.identity().lids);
        Ok(format::Adapter {
            now: self.now(),
            offer: O::save(&hca.offer()),
            hca: hca.save(),
            groups: groups.collect(),
        })
    }

    pub(crate) fn restore_adapter<O: Offers>(
        &mut self,
        index: usize,
        saved: &format::Adapter,
    ) -> Result<(), Error> {
        self.require_stopped(index)?;
        let clock = Clock {
            saved: saved.now,
            now: self.now(),
        };
        let restored = self.restore_hca(&saved.hca, O::restore(&saved.offer)?, clock)?;
        check(restored.is_paused(), "it was not stopped").map_err(inconsistent)?;
        let (identity, old_lids) = (restored.identity(), self.hca(index).identity().lids);
        let memberships =
            Memberships::restore(&saved.groups, identity.lids).map_err(inconsistent)?;
        self.check_claim(index, &identity)?;

        // Under an external manager, these are not the identity's.
        let former_lids = self.hca(index).lids();
        let known_lids = self.holder(&identity).map(|holder| self.hca(holder).lids());
        if old_lids != identity.lids {
            self.give_up_identity(index);
        }
        self.with(index, |hca, _| hca.take_over(restored));
        self.claim(index);
        self.mark_saved(index);
        self.release_peers(former_lids);
        if self.has_external_manager() && known_lids != Some(self.hca(index).lids()) {
            self.with(index, |hca, _| hca.retrain_links());
        }
        if !self.switch.administrator.adopt(memberships, identity.lids) {
            log::warn!("adapter {index}: its multicast groups have other LIDs on this subnet");
            for port in 1..=2 {
                let event = Notification::UTILITY_EVENT;
                self.with(index, |hca, _| {
                    hca.notify_port(event, port, CLIENT_REREGISTER)
                });
            }
        }
        Ok(())
    }

    pub(crate) fn save<O: Offers>(&self) -> format::Subnet {
        let Self {
            ref offer,
            ref switch,
            ref link,
            round,
            inputs,
            strict,
            // These change no result.
            batch_limit: _,
            batch: _,
            polled: _,
            tracer: _,
            departed_report: _,
        } = *self;
        let Switch {
            adapters,
            administrator,
            stops,
            data_packets,
            topology,
            // These follow from the adapters and the offer.
            holders: _,
            forwarding: _,
            has_agents: _,
            // These last only as long as a delivery.
            replies: _,
            staging: _,
            // A subnet that has an address is never saved.
            ethernet: _,
        } = switch;
        let Scheduler {
            entries,
            turns,
            polled,
            // These follow from the adapters, or last only as long as a step.
            owed: _,
            earliest: _,
            watched: _,
            to_notify: _,
            with_questions: _,
            spent: _,
        } = &adapters.scheduler;
        let Faults {
            rules,
            last_id,
            has_wide_numbers: _,
        } = &link.faults;
        let save_member = |hca: &Hca| format::Member {
            index: hca.monitor.index,
            offer: O::save(&hca.offer()),
            hca: hca.save(),
            stop: (stops.get(&hca.monitor.index)).map(
                |&Stop {
                     is_paused,
                     is_saved,
                 }| format::Stop {
                    is_paused,
                    is_saved,
                },
            ),
            is_displaced: self.holder(&hca.identity()) != Some(hca.monitor.index),
        };
        let save_turn = |&index: &usize| {
            let Entry { outlook: _, owed } = entries[index];
            (index, owed)
        };
        let (groups, last_mlid) = administrator.save();
        format::Subnet {
            now: self.now(),
            offer: O::save(offer),
            adapters: adapters.iter().map(save_member).collect(),
            groups: groups.collect(),
            last_mlid,
            rules: rules.iter().map(save_rule).collect(),
            last_fault_id: *last_id,
            link: link.save(),
            round,
            turns: turns.iter().map(save_turn).collect(),
            polled: polled.iter().copied().collect(),
            inputs,
            strict,
            data_packets: *data_packets,
            topology: topology.save(),
            transfers: administrator.save_transfers().collect(),
        }
    }

    pub(crate) fn restore<O: Offers>(&mut self, saved: &format::Subnet) -> Result<(), Error> {
        let present: Vec<_> = (self.switch.adapters.iter().map(|hca| hca.monitor.index)).collect();
        let named: Vec<_> = saved.adapters.iter().map(|member| member.index).collect();
        if named != present {
            return Err(Error::BadState(format!(
                "has the adapters {named:?}, and this subnet has {present:?}"
            )));
        }
        let offer = O::restore(&saved.offer)?;
        let is_in_range = saved.now <= LATEST
            && saved.round.is_none_or(|began| began <= saved.now)
            && saved.inputs.max(saved.data_packets) < MAX_TOTAL
            && offer.pages_size() == self.offer.pages_size();
        let clock = Clock {
            saved: saved.now,
            now: saved.now,
        };
        let mut adapters = BTreeMap::new();
        for member in &*saved.adapters {
            let hca = self.restore_hca(&member.hca, O::restore(&member.offer)?, clock)?;
            adapters.insert(member.index, hca);
        }
        check(is_in_range, "a time, a count or a limit is out of range").map_err(inconsistent)?;
        let indices = self.switch.adapters.indices().end;
        let scheduler = restore_scheduler(saved, &adapters, indices).map_err(inconsistent)?;
        let holders = restore_holders(&saved.adapters).map_err(inconsistent)?;
        let topology = Topology::restore(&saved.topology).map_err(inconsistent)?;
        if topology.is_external != self.has_external_manager() {
            return Err(other_manager());
        }
        let link = Link::restore(saved).map_err(inconsistent)?;
        let mut administrator =
            Administrator::restore(&saved.groups, saved.last_mlid).map_err(inconsistent)?;
        administrator
            .restore_transfers(&saved.transfers)
            .map_err(inconsistent)?;

        let strict = saved.strict || self.departed_report.is_some();
        let switch = &mut self.switch;
        (switch.adapters.now, switch.adapters.scheduler) = (saved.now, scheduler);
        (switch.holders, switch.topology, switch.administrator) =
            (holders, topology, administrator);
        switch.has_agents = offer.features.contains(Features::SUBNET_MANAGEMENT);
        switch.data_packets = saved.data_packets;
        switch.stops.clear();
        for (member, (index, restored)) in saved.adapters.iter().zip(adapters) {
            let hca = switch.adapters.enter(index);
            hca.take_over(restored);
            hca.monitor.strict = strict;
            if let Some(format::Stop {
                is_paused,
                is_saved,
            }) = member.stop
            {
                switch.stops.insert(
                    index,
                    Stop {
                        is_paused,
                        is_saved,
                    },
                );
            }
        }
        switch.notice_links();
        self.link = Link {
            capture: self.link.capture.take(),
            ..link
        };
        (self.offer, self.round) = (offer, saved.round);
        (self.inputs, self.strict) = (saved.inputs, strict);
        Ok(())
    }
}
