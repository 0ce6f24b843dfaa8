//! What a driver can accept through `features_on`. All of it is our definition.

use zerocopy::big_endian::U32;

flags! {
    /// The bits of `features` and `features_on`.
    Features(u64) = "feature" {
        /// The device writes a flush completion for each request left in a failed queue.
        FLUSH_COMPLETIONS = 0x01,
        /// `rdma_atomic_ctrl` holds the remote [`Rights`](crate::hypercall::Rights) of a queue pair.
        QP_ACCESS_FLAGS = 0x02,
        /// Queues may have a [`QpShadow`] or [`CqShadow`].
        SHADOW_DOORBELLS = 0x04,
        /// Atomic operands in memory are little-endian.
        LITTLE_ENDIAN_ATOMICS = 0x08,
        /// Regions may have the page size [`DIRECT`](crate::hypercall::PageSize::DIRECT).
        DIRECT_REGIONS = 0x10,
        /// Fast regions, type 2 windows, and local and remote invalidation.
        FAST_REGISTRATION = 0x20,
        /// A queue pair may have [`DEEP_READ_LIMIT`] reads and atomics outstanding.
        DEEP_READS = 0x40,
        /// H_RESIZE_CQ gives a completion queue another ring.
        RESIZE_CQ = 0x80,
        /// A region may have length 0.
        EMPTY_REGIONS = 0x100,
        /// An address vector may have [`LNH_WIRE_GRH`](crate::work::LNH_WIRE_GRH).
        WIDE_FLOW_LABELS = 0x200,
        /// The adapter has one port, which is Ethernet and speaks RoCEv2. Only a subnet with an IP address offers it.
        ROCE = 0x400,
        /// Each InfiniBand port may have a QP0, and H_PROCESS_MAD reaches the firmware's management agents.
        SUBNET_MANAGEMENT = 0x800,
    }
}

constants! {
    "extension" {
        /// The most pages in a fast region.
        MAX_FAST_PAGES: u32 = 512,
        /// The most reads and atomics outstanding in each direction, with that feature.
        DEEP_READ_LIMIT: u32 = 16,
    }
}

layout! {
    /// The doorbells of a queue pair or shared receive queue, in guest memory. It is aligned to 64 bytes.
    QpShadow = "ehca_qp_shadow" at 0 {
        /// Send entries posted since RESET, modulo 2^32. The driver writes it.
        sq_total: U32,
        reserved1: [U32; 15],
        /// Receive entries posted since RESET. The driver writes it.
        rq_total: U32,
        reserved2: [U32; 15],
        /// Not 0 while the device needs a store to `qpx_sqa` to notice `sq_total`. The device writes it.
        sq_kick: U32,
        /// The same for `qpx_rqa` and `rq_total`.
        rq_kick: U32,
        reserved3: [U32; 14],
    }
}

layout! {
    /// The doorbells of a completion queue, in guest memory. It is aligned to 64 bytes, and the driver writes all of it.
    CqShadow = "ehca_cq_shadow" at 0 {
        /// Entries consumed, modulo 2^32.
        consumed_total: U32,
        reserved1: [U32; 15],
        /// Each change stands for a store to `cqx_n0`.
        arm_solicited_total: U32,
        /// Each change stands for a store to `cqx_n1`.
        arm_any_total: U32,
        reserved2: [U32; 14],
    }
}
