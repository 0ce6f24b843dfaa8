//! Where packets go.

use ehca_mmio::qpedmm::qpedx_phh;
use ehca_mmio::work::{AddressVector, LNH_GRH, LNH_WIRE_GRH, av_grh};
use zerocopy::big_endian::U64;

use crate::error::require;
use crate::{Mtu, Result};

/// A global identifier, in wire order.
pub type Gid = [u8; 16];

/// The contents of a global route header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "InfiniBand's own names")]
pub struct GlobalRoute {
    pub destination: Gid,
    /// Which of the port's GIDs is the source.
    pub source_index: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
}

/// The way to another port: verbs' address attributes, without the local port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "InfiniBand's own names")]
pub struct Path {
    pub dlid: u16,
    pub service_level: u8,
    pub path_bits: u8,
    /// The inter-packet delay. 0 is full speed.
    pub static_rate: u8,
    pub grh: Option<GlobalRoute>,
}

impl Path {
    /// The plain path to a LID.
    pub fn to(dlid: u16) -> Self {
        Self {
            dlid,
            ..Self::default()
        }
    }

    /// The same path with a global route header for `destination`, and hop limit 64.
    #[must_use]
    pub fn global(self, destination: Gid) -> Self {
        let grh = Some(GlobalRoute {
            destination,
            hop_limit: 64,
            ..GlobalRoute::default()
        });
        Self { grh, ..self }
    }
}

/// An address handle for datagrams, from [`Context::create_address`](crate::Context::create_address).
#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub(crate) vector: AddressVector,
}

impl Address {
    pub(crate) fn new(path: &Path, source: Gid, has_wide_labels: bool) -> Result<Self> {
        require(path.service_level < 16, "a service level has 4 bits")?;
        let mut vector = AddressVector {
            sl: path.service_level,
            dlid: path.dlid.into(),
            slid_path_bits: path.path_bits,
            ipd: path.static_rate,
            pmtu: Mtu::BYTES_4096.0,
            ..AddressVector::default()
        };
        if let Some(route) = path.grh {
            // IBM's vector gives the flow label one bit less than the wire does.
            let (class, label);
            (vector.lnh, class, label) = match has_wide_labels {
                true => (
                    LNH_GRH | LNH_WIRE_GRH,
                    qpedx_phh::TRAFFIC_CLASS,
                    qpedx_phh::FLOW_LABEL,
                ),
                false => (LNH_GRH, av_grh::TRAFFIC_CLASS, av_grh::FLOW_LABEL),
            };
            require(
                u64::from(route.flow_label) <= label.get(u64::MAX),
                "a datagram's flow label has 20 bits, and 19 bits without WIDE_FLOW_LABELS",
            )?;
            vector.grh_word_0.set(
                class.put(route.traffic_class.into())
                    | label.put(route.flow_label.into())
                    | av_grh::HOP_LIMIT.put(route.hop_limit.into()),
            );
            [vector.grh_word_1, vector.grh_word_2] = halves(source);
            [vector.grh_word_3, vector.grh_word_4] = halves(route.destination);
        }
        Ok(Self { vector })
    }
}

/// A GID's prefix and GUID.
pub(crate) fn halves(gid: Gid) -> [U64; 2] {
    zerocopy::transmute!(gid)
}
