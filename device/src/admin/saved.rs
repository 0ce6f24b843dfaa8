//! Saving and restoring the multicast groups: all of them, or those that one adapter has joined.

use zerocopy::{FromBytes, IntoBytes};

use super::Administrator;
use super::mad::Mad;
use super::multicast::{Group, Groups, MemberRecord};
use super::transfers::{MAX_BYTES, Transfer, Transfers};
use crate::agent::port_info::MULTICAST_LIDS;
use crate::saved::{Inconsistency, check, management, subnet as format};

/// Groups that have been checked.
pub(crate) struct Memberships(Vec<Group>);

impl Group {
    fn save(&self, is_chosen: impl Fn(u16) -> bool) -> format::Group {
        let Self {
            record,
            members,
            standing,
        } = self;
        let members = members.iter().map(|(&lid, &state)| (lid, state));
        format::Group {
            record: record.as_bytes().to_vec().into(),
            members: members.filter(|&(lid, _)| is_chosen(lid)).collect(),
            standing: *standing,
        }
    }

    fn restore(saved: &format::Group) -> Result<Self, Inconsistency> {
        let record = MemberRecord::read_from_bytes(&saved.record).ok();
        let is_valid =
            |it: &MemberRecord| it.mgid[0] == 0xff && MULTICAST_LIDS.contains(&it.mlid.get());
        check(
            (saved.members.iter()).all(|(_, state)| (1..=0xf).contains(state)),
            "a port has no valid join state",
        )?;
        Ok(Self {
            record: record
                .filter(is_valid)
                .ok_or("a multicast group is malformed")?,
            members: saved.members.iter().copied().collect(),
            standing: saved.standing,
        })
    }
}

impl Memberships {
    /// The groups of the ports with these LIDs.
    pub(crate) fn restore(saved: &[format::Group], lids: [u16; 2]) -> Result<Self, Inconsistency> {
        let is_own = |(lid, _): &(u16, u8)| lids.contains(lid);
        let count = |lid| {
            let members = saved.iter().flat_map(|group| &*group.members);
            members.filter(|member| member.0 == lid).count()
        };
        check(
            (saved.iter()).all(|it| !it.members.is_empty() && it.members.iter().all(is_own))
                && lids
                    .map(count)
                    .iter()
                    .all(|&it| it <= super::multicast::GROUPS_PER_PORT),
            "its ports have memberships that they cannot have",
        )?;
        let groups = saved.iter().map(Group::restore);
        groups.collect::<Result<_, _>>().map(Self)
    }
}

impl Administrator {
    /// All groups, and the MLID that was last given out.
    pub(crate) fn save(&self) -> (impl Iterator<Item = format::Group>, u16) {
        let Self {
            groups:
                Groups {
                    by_mgid,
                    mlids: _,
                    last_mlid,
                },
            // See `save_transfers`.
            transfers: _,
        } = self;
        let groups = by_mgid.values().map(|group| group.save(|_| true));
        (groups, *last_mlid)
    }

    pub(crate) fn restore(saved: &[format::Group], last_mlid: u16) -> Result<Self, Inconsistency> {
        check(
            last_mlid <= *MULTICAST_LIDS.end(),
            "the last MLID is out of range",
        )?;
        let mut groups = Groups {
            last_mlid,
            ..Groups::default()
        };
        for group in saved {
            let group = Group::restore(group)?;
            check(
                groups.mlids.insert(group.record.mlid.get())
                    && groups.by_mgid.insert(group.record.mgid, group).is_none(),
                "two multicast groups have the same name",
            )?;
        }
        let transfers = Transfers::default();
        Ok(Self { groups, transfers })
    }

    pub(crate) fn save_transfers(&self) -> impl Iterator<Item = management::Transfer> {
        (self.transfers.0.iter()).map(
            |Transfer {
                 lid,
                 reply,
                 records,
                 sent,
             }| management::Transfer {
                lid: *lid,
                reply: reply.as_bytes().to_vec().into(),
                records: records.clone().into(),
                sent: *sent,
            },
        )
    }

    pub(crate) fn restore_transfers(
        &mut self,
        saved: &[management::Transfer],
    ) -> Result<(), Inconsistency> {
        const BAD_TABLE: Inconsistency = "a table that the administrator is sending is malformed";
        for transfer in saved {
            self.transfers.0.push_back(Transfer {
                lid: transfer.lid,
                reply: Mad::read_from_bytes(&transfer.reply).or(Err(BAD_TABLE))?,
                records: transfer.records.to_vec(),
                sent: transfer.sent,
            });
        }
        check(self.transfers.bytes() <= MAX_BYTES, BAD_TABLE)
    }

    pub(crate) fn save_memberships(&self, lids: [u16; 2]) -> impl Iterator<Item = format::Group> {
        (self.groups.by_mgid.values())
            .map(move |group| group.save(|lid| lids.contains(&lid)))
            .filter(|group| !group.members.is_empty())
    }

    /// Makes these the memberships of the ports with `lids`. It says whether it could for all: on another
    /// subnet, a group may have another MLID, or its MLID may be taken.
    pub(crate) fn adopt(&mut self, memberships: Memberships, lids: [u16; 2]) -> bool {
        let groups = &mut self.groups;
        for group in groups.by_mgid.values_mut() {
            group.members.retain(|lid, _| !lids.contains(lid));
        }
        let mut has_all = true;
        for group in memberships.0 {
            let (mgid, mlid) = (group.record.mgid, group.record.mlid);
            match groups.by_mgid.get_mut(&mgid) {
                Some(known) if known.record.mlid == mlid => known.members.extend(group.members),
                None if groups.mlids.insert(mlid.get()) => drop(groups.by_mgid.insert(mgid, group)),
                Some(_) | None => has_all = false,
            }
        }
        groups.remove_deserted();
        has_all
    }
}
