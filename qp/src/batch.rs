//! The unit of work: consecutive packets of one queue pair that travel together.
//!
//! A [`Batch`] has one [`Header`], which all of its packets share, and a [`Burst`] for each message or
//! part of one. The payloads stay in the sender's memory, and the batch only says where they are.

use crate::{Grh, Psn, Sge, Syndrome, Transport};

/// The transport service of a packet, with the header that only that service has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Service {
    /// Reliable connected.
    #[default]
    Rc,
    /// Unreliable connected.
    Uc,
    /// Unreliable datagram, with its DETH.
    Ud {
        /// The Q_Key that the receiver must have.
        qkey: u32,
        /// The sender's number.
        source_qp: u32,
    },
}

impl Service {
    /// The service without its header.
    #[inline]
    pub fn transport(self) -> Transport {
        match self {
            Self::Rc => Transport::Rc,
            Self::Uc => Transport::Uc,
            Self::Ud { .. } => Transport::Ud,
        }
    }
}

/// Where the packets of a batch go: the LRH, the GRH, and the fields of the BTH that stay the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "InfiniBand's own names")]
pub struct Header {
    pub slid: u16,
    pub dlid: u16,
    pub service_level: u8,
    pub grh: Option<Grh>,
    pub service: Service,
    /// The MigReq bit.
    pub migrated: bool,
    pub pkey: u16,
    pub destination_qp: u32,
}

impl Header {
    /// Whether it goes from one QP0 to another.
    #[inline]
    pub fn is_subnet_management(&self) -> bool {
        self.destination_qp == 0 && matches!(self.service, Service::Ud { source_qp: 0, .. })
    }

    /// The words that each packet has for these headers and for its ICRC.
    #[inline]
    fn words(&self) -> u64 {
        let deth = if matches!(self.service, Service::Ud { .. }) {
            2
        } else {
            0
        };
        6 + deth + if self.grh.is_some() { 10 } else { 0 }
    }
}

/// How much some packets take on a link, as a port's counters have it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Volume {
    /// How many they are.
    pub packets: u64,
    /// Their words of 4 bytes, from each LRH to its ICRC.
    pub words: u64,
}

impl Volume {
    /// That of bursts with this header.
    pub fn of(header: &Header, bursts: &[Burst]) -> Self {
        let add =
            |(packets, words), burst: &Burst| (packets + burst.packets, words + burst.words());
        let (packets, words) = bursts.iter().fold((0, 0), add);
        Self::with_headers(header, packets, words)
    }

    #[inline]
    fn with_headers(header: &Header, packets: u32, words: u32) -> Self {
        let packets = packets.into();
        let words = u64::from(words) + packets * header.words();
        Self { packets, words }
    }

    /// Its negative, so that adding this to a wrapping total subtracts it.
    pub fn negated(self) -> Self {
        Self {
            packets: self.packets.wrapping_neg(),
            words: self.words.wrapping_neg(),
        }
    }
}

/// What an atomic request does to its 8 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "InfiniBand's own names")]
pub enum Atomic {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd { add: u64 },
}

/// The word that the last packet of a message may have after its other headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    /// It has none.
    None,
    /// Immediate data.
    Immediate(u32),
    /// An R_Key for the receiver to invalidate. Only an RC send has one.
    Invalidate(u32),
}

impl From<Option<u32>> for Extra {
    #[inline]
    fn from(immediate: Option<u32>) -> Self {
        immediate.map_or(Self::None, Self::Immediate)
    }
}

/// What a requester asks for. Only the end of a message has immediate data or a key to invalidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "InfiniBand's own names")]
#[repr(u8)]
pub enum Request {
    Send {
        extra: Extra,
    },
    /// The target counts only in the message's first packet.
    Write {
        immediate: Option<u32>,
        target: Sge,
    },
    Read {
        source: Sge,
    },
    Atomic {
        address: u64,
        key: u32,
        operation: Atomic,
    },
}

/// What a response brings beside its AETH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// Nothing: it is an ACK or a NAK.
    Acknowledge,
    /// The data of a read, as its payload.
    Read,
    /// The result of an atomic.
    Atomic {
        /// What the 8 bytes held.
        original: u64,
    },
}

/// What a responder sends back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "InfiniBand's own names")]
pub struct Response {
    pub answer: Answer,
    pub syndrome: Syndrome,
    pub msn: u32,
}

/// A packet's opcode, apart from its place in the message, with its extended headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Body {
    /// For the responder.
    Request(Request),
    /// For the requester.
    Response(Response),
}

/// A run of DMA addresses. It does not wrap around.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "described above")]
pub struct Span {
    pub address: u64,
    pub length: u32,
}

/// Where a burst's bytes are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Payload {
    /// The DMA address of bytes that lie in one run. Otherwise, how far into their spans they start.
    pub start: u64,
    /// How many they are.
    pub length: u32,
    /// For bytes that lie in several runs, the first of the batch's spans that holds them.
    pub first_span: Option<u32>,
}

impl Payload {
    /// Bytes that lie in one run.
    #[inline]
    pub fn run(start: u64, length: u32) -> Self {
        Self {
            start,
            length,
            first_span: None,
        }
    }
}

/// One or more consecutive packets of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Burst {
    /// What they do.
    pub body: Body,
    /// What they carry.
    pub payload: Payload,
    /// The first one's sequence number.
    pub psn: Psn,
    /// How many they are.
    pub packets: u32,
    /// The payload of each but the last.
    pub mtu: u32,
    /// They start their message.
    pub first: bool,
    /// They end their message.
    pub last: bool,
    /// The last one's solicited-event bit.
    pub solicited: bool,
    /// The last one's AckReq bit.
    pub ack_request: bool,
}

impl Burst {
    /// A message of one packet with no payload.
    #[inline]
    pub fn only(psn: Psn, body: Body) -> Self {
        Self {
            body,
            payload: Payload::default(),
            psn,
            packets: 1,
            mtu: 0,
            first: true,
            last: true,
            solicited: false,
            ack_request: false,
        }
    }

    /// `count` of the packets, from number `start` on.
    pub fn part(&self, start: u32, count: u32) -> Self {
        let skipped = start * self.mtu;
        let mut part = Self {
            psn: self.psn + start,
            packets: count,
            first: self.first && start == 0,
            ..*self
        };
        part.payload.start += u64::from(skipped);
        part.payload.length -= skipped;
        if start + count < self.packets {
            part.payload.length = count * self.mtu;
            (part.last, part.solicited, part.ack_request) = (false, false, false);
            match &mut part.body {
                Body::Request(Request::Send { extra }) => *extra = Extra::None,
                Body::Request(Request::Write { immediate, .. }) => *immediate = None,
                Body::Request(Request::Read { .. } | Request::Atomic { .. })
                | Body::Response(_) => {}
            }
        }
        part
    }

    /// Each packet by itself.
    pub fn singles(&self) -> impl Iterator<Item = Self> {
        (0..self.packets).map(|index| self.part(index, 1))
    }

    /// The words of its extended headers and its padded payloads.
    #[inline(always)]
    fn words(&self) -> u32 {
        let headers = match self.body {
            Body::Request(Request::Send { extra }) => (extra != Extra::None).into(),
            Body::Request(Request::Write { immediate, .. }) => {
                4 * u32::from(self.first) + u32::from(immediate.is_some())
            }
            Body::Request(Request::Read { .. }) => 4,
            Body::Request(Request::Atomic { .. }) => 7,
            Body::Response(response) => match response.answer {
                Answer::Acknowledge => 1,
                // The first and the last packet each have an AETH, and may be the same.
                Answer::Read => (u32::from(self.first) + u32::from(self.last)).min(self.packets),
                Answer::Atomic { .. } => 3,
            },
        };
        // A length is at most 2^31, so this needs none of `div_ceil`'s care about overflow.
        headers + ((self.payload.length + 3) >> 2)
    }

    /// Whether it ends a message that completes a receive.
    #[inline]
    pub fn consumes_a_receive(&self) -> bool {
        match self.body {
            Body::Request(Request::Send { .. }) => self.last,
            Body::Request(Request::Write { immediate, .. }) => immediate.is_some(),
            Body::Request(Request::Read { .. } | Request::Atomic { .. }) | Body::Response(_) => {
                false
            }
        }
    }
}

/// Where a batch must end. It has one burst whatever this says.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// No burst is added once it has more packets than this.
    pub packets: u32,
    /// The most bursts.
    pub bursts: usize,
}

/// What one call of [`QueuePair::transmit`](crate::QueuePair::transmit) sends. It is meant to be used
/// again, so that its lists are allocated only once.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// What all of its packets share.
    pub header: Header,
    /// Its packets, in order.
    pub bursts: Vec<Burst>,
    /// The runs of the payloads that have several.
    pub spans: Vec<Span>,
    /// The packets of all its bursts, and their bytes of payload.
    pub packets: u32,
    #[allow(missing_docs, reason = "described above")]
    pub bytes: u64,
    /// The words of its bursts, without what its header adds to each packet.
    words: u32,
    /// The port that it leaves by.
    pub port: u8,
    /// One past the highest PSN that its sender had sent before it.
    pub(crate) earlier_high_psn: Psn,
}

impl Batch {
    #[inline]
    pub(crate) fn restart(&mut self, port: u8) {
        self.bursts.clear();
        self.spans.clear();
        (self.port, self.packets, self.bytes, self.words) = (port, 0, 0, 0);
    }

    /// What all of it takes on a link.
    #[inline]
    pub fn volume(&self) -> Volume {
        Volume::with_headers(&self.header, self.packets, self.words)
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, burst: Burst) {
        self.packets += burst.packets;
        self.bytes += u64::from(burst.payload.length);
        self.words += burst.words();
        self.bursts.push(burst);
    }
}
