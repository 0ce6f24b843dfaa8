//! A snapshot of a subnet, for people and for tests.

use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Fault, FaultId, Mistake};

/// Everything on a subnet.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// By ascending index.
    pub adapters: Vec<AdapterStatus>,
    /// The rules in force.
    pub faults: Vec<FaultStatus>,
    /// Packets that have reached an adapter since the subnet began, apart from management datagrams.
    #[serde(default)]
    pub data_packets: u64,
    /// Its place on an IP network, if it has one.
    #[serde(default)]
    pub roce: Option<RoceStatus>,
}

/// The address at which a subnet speaks RoCE.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RoceStatus {
    /// The address that its Ethernet ports share.
    pub address: IpAddr,
    /// The network interface that has the address.
    pub interface: String,
    /// The ports' MTU, in bytes.
    pub mtu: u32,
    /// Totals since it began.
    pub counters: RoceCounters,
}

/// Datagrams to and from other machines. Those that a queue pair refuses count as its adapter's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RoceCounters {
    /// Given to the kernel.
    pub sent: u64,
    /// Not sent, because of their addresses or length, or because the kernel refused them.
    pub unsent: u64,
    /// Received, whatever became of them.
    pub received: u64,
    /// Dropped because they are no packet that the adapter knows.
    pub malformed: u64,
    /// Dropped for their invariant CRC.
    pub bad_crcs: u64,
    /// Dropped because no adapter can have their queue pair.
    pub unclaimed: u64,
}

/// One adapter.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AdapterStatus {
    /// Its place in the subnet.
    pub index: usize,
    /// Whether its VMM has paused it.
    pub paused: bool,
    /// Whether a mistake in strict mode has halted it.
    pub halted: bool,
    /// The names of the extensions that its driver has accepted.
    pub features: Vec<String>,
    /// Its two ports, or its one Ethernet port.
    pub ports: Vec<PortStatus>,
    /// How many event queues it has, the notification queue included.
    pub event_queues: usize,
    /// How many completion queues.
    pub completion_queues: usize,
    /// How many memory regions.
    pub regions: usize,
    /// How many memory windows.
    pub windows: usize,
    /// Its queue pairs and shared receive queues.
    pub queue_pairs: Vec<QpStatus>,
    /// Totals since it was attached.
    pub counters: Counters,
    /// The latest 64 different driver mistakes.
    pub mistakes: Vec<Mistake>,
}

/// One port.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortStatus {
    /// 1 or 2.
    pub number: u8,
    /// Its LID.
    pub lid: u16,
    /// Its GID, in IPv6 notation.
    pub gid: std::net::Ipv6Addr,
    /// `DOWN`, `INIT` or `ACTIVE`.
    pub state: String,
    /// Packets dropped for their P_Key.
    pub pkey_violations: u32,
    /// Datagrams dropped for their Q_Key.
    pub qkey_violations: u32,
}

/// One queue pair or shared receive queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QpStatus {
    /// Its number.
    pub number: u32,
    /// Its handle.
    pub handle: u64,
    /// Where its register page is in BAR2.
    pub page: u64,
    /// `RC`, `UC`, `UD` or `SRQ`.
    pub transport: String,
    /// `RESET`, `INIT`, `RTR`, `RTS`, `SQD`, `SQE` or `ERR`.
    pub state: String,
    /// Why it is in the error state, unless the driver put it there.
    pub cause: Option<String>,
    /// The status of its first failed completion since RESET.
    pub first_failure: Option<String>,
    /// The port that it uses, or 0.
    pub port: u8,
    /// The LID and queue pair that it is connected to.
    pub peer: Option<(u16, u32)>,
    /// On an Ethernet port, the address that it is connected to.
    #[serde(default)]
    pub peer_address: Option<IpAddr>,
    /// Sends posted and not completed.
    pub sends: u64,
    /// Receives known to be posted, and not taken.
    pub receives: u64,
    /// How often it has gone back to send packets again.
    pub retries: u64,
    /// Why its work is not moving.
    pub stall: Option<String>,
    /// Why it last dropped a packet or refused an access.
    pub last_refusal: Option<String>,
}

/// What an adapter has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    /// Hypercalls made.
    pub hypercalls: u64,
    /// Stores to send and receive doorbells.
    pub doorbells: u64,
    /// Packets sent.
    pub packets_sent: u64,
    /// Packets that arrived.
    pub packets_received: u64,
    /// Packets that arrived and were dropped. A burst counts whole.
    pub packets_dropped: u64,
    /// Bytes of payload sent.
    pub bytes_sent: u64,
    /// Bytes of payload written to guest memory.
    pub bytes_received: u64,
    /// Completions written.
    pub completions: u64,
    /// Interrupts raised.
    pub interrupts: u64,
    /// Driver mistakes.
    pub mistakes: u64,
}

/// One fault rule.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FaultStatus {
    /// What [`Subnet::inject`](crate::Subnet::inject) gave.
    pub id: FaultId,
    /// The rule.
    pub fault: Fault,
    /// How often it has fired.
    pub fired: u64,
}

impl Display for Status {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        (self.roce.iter()).try_for_each(|roce| roce.fmt(f))?;
        (self.adapters.iter()).try_for_each(|adapter| adapter.fmt(f))?;
        (self.faults.iter()).try_for_each(|fault| writeln!(f, "{fault}"))
    }
}

impl Display for RoceStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (address, interface, mtu, c) =
            (self.address, &self.interface, self.mtu, &self.counters);
        writeln!(
            f,
            "RoCE at {address} on {}, MTU {mtu}",
            interface.escape_debug()
        )?;
        writeln!(f, "  Sent: {} datagrams, {} not sent", c.sent, c.unsent)?;
        writeln!(
            f,
            "  Received: {} datagrams, {} malformed, {} with a bad CRC, {} for no adapter",
            c.received, c.malformed, c.bad_crcs, c.unclaimed
        )
    }
}

impl Display for AdapterStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let condition = match (self.halted, self.paused) {
            (true, _) => ", halted by a mistake",
            (_, true) => ", paused",
            _ => "",
        };
        writeln!(f, "Adapter {}{condition}", self.index)?;
        for port in &self.ports {
            let (number, state, lid, gid) = (port.number, &port.state, port.lid, port.gid);
            write!(f, "  Port {number}: {state}, LID {lid}, GID {gid}")?;
            match (port.pkey_violations, port.qkey_violations) {
                (0, 0) => writeln!(f),
                (pkey, qkey) => writeln!(f, ", {pkey} P_Key and {qkey} Q_Key violations"),
            }?;
        }
        if !self.features.is_empty() {
            writeln!(f, "  Extensions: {}", self.features.join(", "))?;
        }
        let c = &self.counters;
        let (qps, cqs, eqs) = (
            self.queue_pairs.len(),
            self.completion_queues,
            self.event_queues,
        );
        let (regions, windows) = (self.regions, self.windows);
        writeln!(
            f,
            "  Resources: {qps} QPs, {cqs} CQs, {eqs} EQs, {regions} regions, {windows} windows"
        )?;
        writeln!(
            f,
            "  Sent: {} packets, {} bytes",
            c.packets_sent, c.bytes_sent
        )?;
        let (packets, bytes, dropped) = (c.packets_received, c.bytes_received, c.packets_dropped);
        writeln!(
            f,
            "  Received: {packets} packets, {bytes} bytes, {dropped} packets dropped"
        )?;
        writeln!(
            f,
            "  Driver: {} hypercalls, {} doorbells, {} completions, {} interrupts, {} mistakes",
            c.hypercalls, c.doorbells, c.completions, c.interrupts, c.mistakes
        )?;
        (self.queue_pairs.iter()).try_for_each(|qp| writeln!(f, "  {qp}"))?;
        (self.mistakes.iter()).try_for_each(|mistake| writeln!(f, "  Mistake: {mistake}"))
    }
}

impl Display for QpStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "QP {}: {} in {}",
            self.number, self.transport, self.state
        )?;
        if let Some(cause) = &self.cause {
            write!(f, " for {cause}")?;
        }
        if self.port != 0 {
            write!(f, ", port {}", self.port)?;
        }
        match (self.peer, self.peer_address) {
            (Some((_, qp)), Some(address)) => write!(f, ", to {address} QP {qp}")?,
            (Some((lid, qp)), None) => write!(f, ", to LID {lid} QP {qp}")?,
            (None, _) => {}
        }
        let (sends, receives, retries) = (self.sends, self.receives, self.retries);
        write!(f, ", {sends} sends, {receives} receives, {retries} retries")?;
        if let Some(status) = &self.first_failure {
            write!(f, "\n    First failed completion: {status}")?;
        }
        if let Some(stall) = &self.stall {
            write!(f, "\n    Stalled: {stall}")?;
        }
        if let Some(refusal) = &self.last_refusal {
            write!(f, "\n    Last packet refused: {refusal}")?;
        }
        Ok(())
    }
}

impl Display for FaultStatus {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Fault {}: {}; fired {} times",
            self.id, self.fault, self.fired
        )
    }
}
