//! The test bench.

use ehca_device::{Mistake, Subnet, Transport};

use crate::{
    Address, Buffer, Clock, Connection, Context, Cq, Data, Endpoint, Features, LocalLink, Mtu,
    Options, Paging, Pd, Qp, QpOptions, Result, Rights, Work,
};

/// Two connected queue pairs with buffers, on a subnet of their own and on virtual time.
///
/// Nothing moves until a side waits, or the subnet is told to [`settle`](Subnet::settle) or
/// [`advance`](Subnet::advance).
#[non_exhaustive]
pub struct Bench {
    /// For faults, traces, status and time.
    pub subnet: Subnet,
    /// The side on adapter 0.
    pub a: Side,
    /// The side on adapter 1, or on adapter 0 too in loopback.
    pub b: Side,
}

/// One end of a connection.
pub struct Side {
    /// Its adapter.
    pub context: Context,
    /// The domain of `qp` and `buffer`.
    pub pd: Pd,
    /// Where both its sends and its receives complete.
    pub cq: Cq,
    /// Its queue pair, in the RTS state.
    pub qp: Qp,
    /// Zeroed memory with every right.
    pub buffer: Buffer,
    /// On UD, the other side's address, queue pair and Q_Key.
    peer: Option<(Address, u32, u32)>,
}

impl Side {
    /// A send to the other side, whatever the transport.
    pub fn send<'a>(&'a self, data: impl Into<Data<'a>>) -> Work<'a> {
        match &self.peer {
            Some((address, qp, qkey)) => Work::datagram(data, address, *qp, *qkey),
            None => Work::send(data),
        }
    }
}

impl Bench {
    /// An RC connection between two adapters, with 64 KiB buffers.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts from the same defaults.
    pub fn builder() -> BenchBuilder {
        BenchBuilder {
            options: Options::default(),
            queues: QpOptions::default(),
            connection: Connection::default(),
            buffer_size: 64 << 10,
            paging: Paging::default(),
            loopback: false,
            conformance: false,
        }
    }

    /// The driver mistakes that the adapters have seen.
    pub fn mistakes(&self) -> Vec<Mistake> {
        let adapters = (0..2).filter_map(|index| self.subnet.adapter(index));
        adapters.flat_map(|adapter| adapter.mistakes()).collect()
    }
}

/// The options of a [`Bench`].
#[derive(Clone)]
pub struct BenchBuilder {
    options: Options,
    queues: QpOptions,
    connection: Connection,
    buffer_size: usize,
    paging: Paging,
    loopback: bool,
    conformance: bool,
}

macro_rules! forward {
    ($($member:ident: $owner:ident { $($name:ident: $type:ty),* })*) => {$($(
        #[doc = concat!("See [`", stringify!($owner), "::", stringify!($name), "`].")]
        #[must_use]
        pub fn $name(mut self, $name: $type) -> Self {
            self.$member = self.$member.$name($name);
            self
        }
    )*)*};
}

impl BenchBuilder {
    setters! {
        /// Replaces everything about the queue pairs' shape, the transport included.
        queues: QpOptions,
        /// Replaces every setting of the connection.
        connection: Connection,
        /// The size of each side's buffer.
        buffer_size: usize,
        /// How the buffers are registered.
        paging: Paging,
        /// Whether both sides are on one adapter.
        loopback: bool,
        /// Whether the subnet is in [conformance mode](Subnet::set_conformance).
        conformance: bool,
    }

    forward! {
        options: Options { features: Features }
        queues: QpOptions { transport: Transport }
        connection: Connection {
            mtu: Mtu, psn: u32, timeout: u8, retry_count: u8, rnr_retry_count: u8, rnr_timer: u8,
            read_depth: u8, grh: bool, alternate: bool
        }
    }

    /// Makes the subnet, its adapters and the connection.
    pub fn build(&self) -> Result<Bench> {
        let subnet = Subnet::new();
        subnet.set_conformance(self.conformance);
        let open = || Context::open(LocalLink::new(&subnet, Clock::Virtual)?, self.options);
        let first = open()?;
        let second = if self.loopback {
            first.clone()
        } else {
            open()?
        };
        let (a, b) = self.pair(&first, &second)?;
        Ok(Bench { subnet, a, b })
    }

    /// Makes only a connection, between adapters that are open already over any kind of link.
    pub fn pair(&self, first: &Context, second: &Context) -> Result<(Side, Side)> {
        let (mut a, mut b) = (self.side(first)?, self.side(second)?);
        let (to_a, to_b) = (a.qp.endpoint()?, b.qp.endpoint()?);
        self.connect(&mut a, &to_b)?;
        self.connect(&mut b, &to_a)?;
        Ok((a, b))
    }

    fn side(&self, context: &Context) -> Result<Side> {
        let pd = context.create_pd();
        let cq = context.create_cq(self.queues.most_completions())?;
        Ok(Side {
            context: context.clone(),
            qp: pd.create_qp(&cq, &cq, &self.queues)?,
            buffer: pd.allocate_with(self.buffer_size, Rights::all(), self.paging)?,
            pd,
            cq,
            peer: None,
        })
    }

    fn connect(&self, side: &mut Side, peer: &Endpoint) -> Result<()> {
        let settings = &self.connection;
        if self.queues.transport != Transport::Ud {
            return side.qp.connect(peer, settings);
        }
        side.qp.start_datagrams(settings)?;
        let path = settings.path(peer, settings.port);
        let address = side.context.create_address(settings.port, &path)?;
        side.peer = Some((address, peer.qp, settings.qkey));
        Ok(())
    }
}
