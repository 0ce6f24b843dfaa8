//! The usual way from RESET to RTS.

use std::net::{IpAddr, Ipv6Addr};

use ehca_device::Transport;

use crate::error::require;
use crate::{Features, Gid, MigrationState, Modify, Mtu, Path, Qp, QpState, Result, Rights};

/// What a peer must know to reach a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Endpoint {
    /// Its number.
    pub qp: u32,
    /// The LIDs of its adapter's ports 1 and 2.
    pub lids: [u16; 2],
    /// Their GIDs.
    pub gids: [Gid; 2],
}

impl Endpoint {
    /// The queue pair with this number at an IP address, for a port that speaks RoCE.
    pub fn at(address: IpAddr, qp: u32) -> Self {
        let gid = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        Self {
            qp,
            lids: [0; 2],
            gids: [gid; 2],
        }
    }

    /// Whether it has a GID and no LID, as a port that speaks RoCE does.
    #[doc(hidden)]
    pub fn is_on_ethernet(&self) -> bool {
        self.lids == [0; 2] && self.gids[0] != Gid::default()
    }
}

/// The settings that both ends of a connection share. [`Modify`] explains the timers.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub(crate) port: u8,
    pkey_index: u16,
    mtu: Mtu,
    psn: u32,
    timeout: u8,
    retry_count: u8,
    rnr_retry_count: u8,
    rnr_timer: u8,
    read_depth: u8,
    access: Rights,
    pub(crate) qkey: u32,
    grh: bool,
    alternate: bool,
}

impl Default for Connection {
    fn default() -> Self {
        Self {
            port: 1,
            pkey_index: 0,
            mtu: Mtu::BYTES_4096,
            psn: 0,
            timeout: 14,
            retry_count: 7,
            rnr_retry_count: 7,
            rnr_timer: 12,
            read_depth: 4,
            access: Rights::all(),
            qkey: 0x1111_1111,
            grh: false,
            alternate: false,
        }
    }
}

impl Connection {
    setters! {
        /// The primary port of both ends. Default 1.
        port: u8,
        /// Default 0.
        pkey_index: u16,
        /// Default 4096 bytes. A RoCE port lowers it to its own.
        mtu: Mtu,
        /// The first PSN in both directions. Default 0.
        psn: u32,
        /// The ACK timeout. Default 14, which is 67 ms; 0 is none.
        timeout: u8,
        /// Default 7.
        retry_count: u8,
        /// Default 7, which is for ever.
        rnr_retry_count: u8,
        /// Default 12, which is 0.64 ms.
        rnr_timer: u8,
        /// Unanswered reads and atomics in each direction. Default 4.
        read_depth: u8,
        /// What the peer may do. Default everything.
        access: Rights,
        /// The Q_Key, for UD. Default 0x11111111.
        qkey: u32,
        /// Whether packets carry a global route header. Default false. On a RoCE port they always do.
        grh: bool,
        /// Whether to load a path between the other two ports, ready to arm. Default false.
        alternate: bool,
    }

    pub(crate) fn path(&self, peer: &Endpoint, port: u8) -> Path {
        let index = usize::from(port - 1);
        let path = Path::to(peer.lids[index]);
        if self.grh || peer.is_on_ethernet() {
            path.global(peer.gids[index])
        } else {
            path
        }
    }

    fn init(&self) -> Result<Modify> {
        require(matches!(self.port, 1 | 2), "there is no such port")?;
        let change = Modify::to(QpState::INIT).port(self.port);
        Ok(change.pkey_index(self.pkey_index))
    }
}

impl Qp {
    /// What to tell a peer.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let context = self.context();
        if context.has(Features::ROCE) {
            return Ok(Endpoint::at(
                Ipv6Addr::from(context.gid(1, 1)?).into(),
                self.number(),
            ));
        }
        Ok(Endpoint {
            qp: self.number(),
            lids: [context.lid(1)?, context.lid(2)?],
            gids: [context.gid(1, 0)?, context.gid(2, 0)?],
        })
    }

    /// Takes an RC or UC queue pair from RESET or INIT to RTS, connected to `peer`.
    pub fn connect(&self, peer: &Endpoint, settings: &Connection) -> Result<()> {
        require(
            self.transport != Transport::Ud,
            "a UD queue pair has no peer; use start_datagrams",
        )?;
        self.modify(&settings.init()?.access(settings.access))?;
        let mut settings = *settings;
        if self.context().has(Features::ROCE) {
            let most = self.context().query_port(settings.port)?.max_mtu.get();
            settings.mtu = Mtu(settings.mtu.0.min(most as u8));
        }

        let mut rtr = Modify::to(QpState::RTR)
            .path(&settings.path(peer, settings.port))
            .mtu(settings.mtu)
            .peer(peer.qp)
            .receive_psn(settings.psn);
        let mut rts = Modify::to(QpState::RTS).send_psn(settings.psn);
        if self.transport == Transport::Rc {
            rtr = (rtr.responder_depth(settings.read_depth)).rnr_timer(settings.rnr_timer);
            rts = rts
                .initiator_depth(settings.read_depth)
                .timeout(settings.timeout)
                .retry_count(settings.retry_count)
                .rnr_retry_count(settings.rnr_retry_count);
        }
        if settings.alternate {
            let port = 3 - settings.port;
            let path = settings.path(peer, port);
            rts = rts
                .alternate(&path, port, settings.pkey_index, settings.timeout)
                .migration(MigrationState::REARM);
        }
        self.modify(&rtr)?;
        self.modify(&rts)
    }

    /// Takes a UD queue pair from RESET or INIT to RTS, with the port, P_Key, Q_Key and PSN of `settings`.
    pub fn start_datagrams(&self, settings: &Connection) -> Result<()> {
        require(
            self.transport == Transport::Ud,
            "only a UD queue pair carries datagrams; use connect",
        )?;
        self.modify(&settings.init()?.qkey(settings.qkey))?;
        self.modify(&Modify::to(QpState::RTR))?;
        self.modify(&Modify::to(QpState::RTS).send_psn(settings.psn))
    }
}
