//! The primary and alternate paths, and migration from one to the other.

use ehca_mmio::control::MigrationState;
use ehca_mmio::event::EventCode;
use ehca_mmio::extension::Features;
use ehca_mmio::qpedmm::{qpedx_apav as apav, qpedx_apsav as apsav, qpedx_hcr, qpedx_phh};
use zerocopy::big_endian::U64;

use crate::{Discard, Grh, Header, Host, QueuePair, Service, Transport};

/// The part of a path that is not its GRH.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Path {
    pub(crate) dlid: u16,
    pub(crate) pkey_index: u16,
    pub(crate) service_level: u8,
    pub(crate) has_grh: bool,
    pub(crate) path_bits: u8,
    pub(crate) port: u8,
    pub(crate) static_rate: u8,
    pub(crate) timeout: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
}

pub(crate) fn gid(prefix: U64, guid: U64) -> [u8; 16] {
    zerocopy::transmute!([prefix, guid])
}

/// Two keys match if they name one valid partition, and at least one is a full member.
#[inline]
pub(crate) fn pkeys_match(a: u16, b: u16) -> bool {
    (a ^ b) & 0x7fff == 0 && a & 0x7fff != 0 && (a | b) & 0x8000 != 0
}

impl QueuePair {
    /// An Ethernet port ignores the LID that it is given, so it cannot reach InfiniBand's ports.
    #[inline]
    pub(crate) fn usable_lid(&self, lid: u16) -> u16 {
        if self.has(Features::ROCE) { 0 } else { lid }
    }

    /// The alternate path, as its registers stand.
    pub(crate) fn alternate(&self) -> Path {
        let (vector, timers) = (
            self.registers.qpedx_apav.get(),
            self.registers.qpedx_apsav.get(),
        );
        Path {
            dlid: self.usable_lid(apav::DLID.get(vector) as u16),
            pkey_index: apav::PKEY_INDEX.get(vector) as u16,
            service_level: apav::SERVICE_LEVEL.get(vector) as u8,
            has_grh: apav::GRH.is_set(vector),
            path_bits: apav::PATH_BITS.get(vector) as u8,
            port: apav::PORT.get(vector) as u8,
            static_rate: apav::STATIC_RATE.get(vector) as u8,
            timeout: apsav::TIMEOUT.get(timers) as u8,
            retry_count: apsav::RETRY_COUNT.get(timers) as u8,
            rnr_retry_count: apsav::RNR_RETRY_COUNT.get(timers) as u8,
        }
    }

    pub(crate) fn set_alternate(&mut self, path: Path) {
        self.registers.qpedx_apav.set(
            apav::DLID.put(path.dlid.into())
                | apav::PKEY_INDEX.put(path.pkey_index.into())
                | apav::SERVICE_LEVEL.put(path.service_level.into())
                | apav::GRH.put(path.has_grh.into())
                | apav::PATH_BITS.put(path.path_bits.into())
                | apav::PORT.put(path.port.into())
                | apav::STATIC_RATE.put(path.static_rate.into()),
        );
        self.registers.qpedx_apsav.set(
            apsav::TIMEOUT.put(path.timeout.into())
                | apsav::RETRY_COUNT.put(path.retry_count.into())
                | apsav::RNR_RETRY_COUNT.put(path.rnr_retry_count.into()),
        );
    }

    #[inline]
    pub(crate) fn migration(&self) -> MigrationState {
        MigrationState(qpedx_hcr::MIGRATION_STATE.get(self.registers.qpedx_hcr.get()) as u8)
    }

    pub(crate) fn set_migration(&mut self, state: MigrationState) {
        self.set_control(qpedx_hcr::MIGRATION_STATE, state.0.into());
    }

    /// Makes the alternate path the primary, if it is armed, and says whether it was.
    #[inline(never)]
    pub(crate) fn migrate(&mut self, host: &mut impl Host) -> bool {
        if self.migration() != MigrationState::ARMED {
            return false;
        }
        self.primary = self.alternate();
        let r = &mut self.registers;
        r.qpedx_phh = r.qpedx_aph;
        (r.qpedx_ppsgp, r.qpedx_ppsgu) = (r.qpedx_apsgp, r.qpedx_apsgu);
        (r.qpedx_ppdgp, r.qpedx_ppdgu) = (r.qpedx_apdgp, r.qpedx_apdgu);
        self.set_migration(MigrationState::MIGRATED);
        self.follow_path();
        // Whatever is still on the old path will be refused at either end.
        self.resend_on_new_path();
        host.raise(EventCode::PATH_MIGRATED);
        true
    }

    /// The LID of `port`, and its P_Key at `index`. A poked register may name neither: both are then
    /// 0, which no receiver accepts.
    #[inline]
    pub(crate) fn source(port: u8, index: u16, host: &impl Host) -> (u16, u16) {
        let Some(port) = host.port(port) else {
            return (0, 0);
        };
        (
            port.lid,
            port.pkeys.get(usize::from(index)).copied().unwrap_or(0),
        )
    }

    /// The LID and the queue pair that a connection's packets are addressed to.
    #[inline]
    pub fn peer(&self) -> (u16, u32) {
        (self.primary.dlid, self.destination_qp)
    }

    /// The primary path's global route header, if it has one.
    #[inline]
    pub fn global_route(&self) -> Option<Grh> {
        let r = &self.registers;
        self.primary.has_grh.then(|| Grh {
            traffic_class: qpedx_phh::TRAFFIC_CLASS.get(r.qpedx_phh.get()) as u8,
            flow_label: qpedx_phh::FLOW_LABEL.get(r.qpedx_phh.get()) as u32,
            hop_limit: qpedx_phh::HOP_LIMIT.get(r.qpedx_phh.get()) as u8,
            source_gid: gid(r.qpedx_ppsgp, r.qpedx_ppsgu),
            destination_gid: gid(r.qpedx_ppdgp, r.qpedx_ppdgu),
        })
    }

    /// The header of a connection's packets on the primary path.
    #[inline]
    pub(crate) fn header_to_peer(&self, host: &impl Host) -> Header {
        let (slid, pkey) = Self::source(self.primary.port, self.primary.pkey_index, host);
        Header {
            slid,
            dlid: self.primary.dlid,
            service_level: self.primary.service_level,
            grh: self.global_route(),
            service: match self.config.transport == Transport::Rc {
                true => Service::Rc,
                false => Service::Uc,
            },
            migrated: self.migration() == MigrationState::MIGRATED,
            pkey,
            destination_qp: self.destination_qp,
        }
    }

    /// An Ethernet port has no LID to know its peer by.
    #[inline(never)]
    fn is_from_peers_address(&self, header: &Header, on_alternate: bool) -> bool {
        let r = &self.registers;
        let peer = match on_alternate {
            true => gid(r.qpedx_apdgp, r.qpedx_apdgu),
            false => gid(r.qpedx_ppdgp, r.qpedx_ppdgu),
        };
        header.grh.is_some_and(|grh| grh.source_gid == peer)
    }

    /// Checks that packets on `port` came from the peer, and follows the peer's migration.
    #[inline]
    pub(crate) fn admit_from_peer(
        &mut self,
        header: &Header,
        port: u8,
        host: &mut impl Host,
    ) -> Result<(), Discard> {
        let migration = self.migration();
        let migrating = header.migrated && migration == MigrationState::ARMED;
        let path = if migrating {
            self.alternate()
        } else {
            self.primary
        };
        if (port, header.slid) != (path.port, path.dlid) {
            return Err(Discard::Other("it did not come over the queue pair's path"));
        }
        if self.has(Features::ROCE) && !self.is_from_peers_address(header, migrating) {
            return Err(Discard::Other("it did not come from the peer's address"));
        }
        if !pkeys_match(header.pkey, Self::source(port, path.pkey_index, host).1) {
            return Err(Discard::BadPkey);
        }
        if migrating {
            self.migrate(host);
        } else if !header.migrated && migration == MigrationState::REARM {
            self.set_migration(MigrationState::ARMED);
        }
        Ok(())
    }
}
