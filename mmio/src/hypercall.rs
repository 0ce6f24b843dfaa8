//! Hypercall opcodes, return codes and the packed words among their arguments.

codes! {
    /// What r3 holds on entry.
    Opcode(u64) = "opcode" {
        H_EOI = 0x64,
        H_RESET_EVENTS = 0x15c,
        H_ALLOC_RESOURCE = 0x160,
        H_FREE_RESOURCE = 0x164,
        H_MODIFY_QP = 0x168,
        H_QUERY_QP = 0x16c,
        H_REREGISTER_PMR = 0x170,
        H_REGISTER_SMR = 0x174,
        H_QUERY_MR = 0x178,
        H_QUERY_HCA = 0x180,
        H_QUERY_PORT = 0x184,
        H_MODIFY_PORT = 0x188,
        H_DEFINE_AQP1 = 0x18c,
        H_ATTACH_MCQP = 0x19c,
        H_DETACH_MCQP = 0x1a0,
        H_REGISTER_RPAGES = 0x1ac,
        H_DISABLE_AND_GETC = 0x1b0,
        H_ERROR_DATA = 0x1b4,
        H_QUERY_INT_STATE = 0x1e4,
        H_QUERY_MW = 0x17c,
        H_DEFINE_AQP0 = 0x194,
        H_GET_TRACE_BUFFER = 0x190,
        H_RESIZE_MR = 0x198,
        H_CREATE_RPT = 0x1a4,
        H_REMOVE_RPT = 0x1a8,
        H_GET_HCA_INFO = 0x1b8,
        H_GET_PERF_COUNT = 0x1bc,
        H_MANAGE_TRACE = 0x1c0,
        /// Our extension.
        H_RESIZE_CQ = 0xf100,
        /// Our extension.
        H_PROCESS_MAD = 0xf104,
    }
}

codes! {
    /// r4 of H_PROCESS_MAD. The values are our definition.
    MadVerdict(u8) = "mad_verdict" {
        /// No agent of the firmware takes it, so it is the driver's.
        NOT_TAKEN = 0,
        /// The block now holds the reply.
        ANSWERED = 1,
        /// It has the wrong M_Key, and gets no reply.
        DROPPED = 2,
    }
}

codes! {
    /// What r3 holds on return.
    ReturnCode(i64) = "return_code" {
        H_SUCCESS = 0,
        H_BUSY = 1,
        H_CLOSED = 2,
        H_NOT_AVAILABLE = 3,
        H_CONSTRAINED = 4,
        H_PARTIAL = 5,
        H_IN_PROGRESS = 14,
        H_PAGE_REGISTERED = 15,
        H_LONG_BUSY_ORDER_1_MSEC = 9900,
        H_LONG_BUSY_ORDER_10_MSEC = 9901,
        H_LONG_BUSY_ORDER_100_MSEC = 9902,
        H_LONG_BUSY_ORDER_1_SEC = 9903,
        H_LONG_BUSY_ORDER_10_SEC = 9904,
        H_LONG_BUSY_ORDER_100_SEC = 9905,
        H_HARDWARE = -1,
        H_FUNCTION = -2,
        H_PRIVILEGE = -3,
        H_PARAMETER = -4,
        H_BAD_MODE = -5,
        H_NOT_FOUND = -7,
        H_NO_MEM = -9,
        H_AUTHORITY = -10,
        H_PERMISSION = -11,
        H_DROPPED = -12,
        H_SOURCE_PARM = -13,
        H_DEST_PARM = -14,
        H_REMOTE_PARM = -15,
        H_RESOURCE = -16,
        H_ADAPTER_PARM = -17,
        H_RH_PARM = -18,
        H_RCQ_PARM = -19,
        H_SCQ_PARM = -20,
        H_EQ_PARM = -21,
        H_RT_PARM = -22,
        H_ST_PARM = -23,
        H_SIGT_PARM = -24,
        H_TOKEN_PARM = -25,
        H_MLENGTH_PARM = -27,
        H_MEM_PARM = -28,
        H_MEM_ACCESS_PARM = -29,
        H_ATTR_PARM = -30,
        H_PORT_PARM = -31,
        H_MCG_PARM = -32,
        H_VL_PARM = -33,
        H_TSIZE_PARM = -34,
        H_TRACE_PARM = -35,
        H_MASK_PARM = -37,
        H_MCG_FULL = -38,
        H_ALIAS_EXIST = -39,
        H_P_COUNTER = -40,
        H_TABLE_FULL = -41,
        H_ALT_TABLE = -42,
        H_MR_CONDITION = -43,
        H_NOT_ENOUGH_RESOURCES = -44,
        H_R_STATE = -45,
        H_RESCINDED = -46,
    }
}

codes! {
    /// What H_ALLOC_RESOURCE makes.
    ResourceType(u8) = "resource_type" {
        QP = 1,
        CQ = 2,
        EQ = 3,
        MR = 5,
        MW = 6,
    }
}

codes! {
    /// A queue pair's transport.
    ServiceType(u8) = "service_type" {
        RC = 0,
        UC = 1,
        RD = 2,
        UD = 3,
    }
}

codes! {
    /// Where a queue pair's receives come from.
    QpKind(u8) = "qp_kind" {
        NORMAL = 0,
        LOW_LATENCY = 1,
        /// It takes its receives from a shared queue.
        SRQ_BASE = 2,
        /// It is a shared receive queue.
        SRQ = 3,
    }
}

codes! {
    /// Which successful sends get a completion.
    SignalType(u8) = "signal_type" {
        NO_CQE = 0,
        BY_WQE = 1,
        EVERY = 2,
    }
}

codes! {
    /// The size of a ring that is smaller than a page.
    SmallQueue(u8) = "small_queue" {
        NOT_SMALL = 0,
        BYTES_512 = 2,
        BYTES_1024 = 3,
    }
}

codes! {
    /// What H_REGISTER_RPAGES supplies memory for.
    QueueType(u8) = "queue_type" {
        /// A send, completion or event ring, or a region.
        PRIMARY = 0,
        RECEIVE = 1,
        /// Our extension: the shadow doorbells of a queue pair or completion queue.
        SHADOW = 2,
    }
}

codes! {
    /// The function of H_DISABLE_AND_GETC.
    GetcFunction(u64) = "getc_function" {
        DISABLE_AND_GET_BOTH = 1,
        GET_SQ_WQE = 2,
        GET_RQ_COUNT = 3,
        GET_BOTH_AFTER_ERROR = 4,
    }
}

codes! {
    /// The size of a region's pages.
    PageSize(u8) = "page_size" {
        SIZE_4K = 0,
        SIZE_64K = 1,
        SIZE_1M = 2,
        SIZE_16M = 3,
        /// Our extension: the region is one run of DMA addresses, and has no pages.
        DIRECT = 0x80,
        /// Our extension: a work request gives the region its memory.
        FAST = 0x81,
    }
}

impl PageSize {
    /// The size in bytes, for the four real sizes.
    pub const fn bytes(self) -> Option<u64> {
        if self.0 <= Self::SIZE_16M.0 {
            Some(4096 << (4 * self.0))
        } else {
            None
        }
    }
}

flags! {
    /// The permission bits of an access word. Local read is always allowed.
    Rights(u32) = "rights" {
        LOCAL_WRITE = 0x0080_0000,
        REMOTE_WRITE = 0x0040_0000,
        REMOTE_READ = 0x0020_0000,
        REMOTE_ATOMIC = 0x0010_0000,
        BIND = 0x0008_0000,
    }
}

words! {
    /// r5 of H_ALLOC_RESOURCE. The first two fields are for event queues, the last for every type,
    /// `type_2_window` for windows, and the rest for queue pairs.
    alloc_controls {
        NOTIFICATION_QUEUE: 0..=0 Ibm, INTERRUPT: 7..=7 Ibm, KIND: 9..=11 Ibm, SERVICE_TYPE: 13..=15 Ibm,
        SMALL_STORAGE: 16..=17 Ibm, SIGNAL_TYPE: 22..=23 Ibm, SMALL_SQ: 32..=35 Ibm, SMALL_RQ: 36..=39 Ibm,
        PRIVILEGED: 24..=24 Ours, TYPE_2_WINDOW: 25..=25 Ours, RESOURCE_TYPE: 56..=63 Ibm,
    }
    /// r9 of H_ALLOC_RESOURCE for a queue pair.
    alloc_qp_owner { TOKEN: 0..=31 Ibm, PD: 32..=63 Ibm }
    /// r10 of H_ALLOC_RESOURCE for a queue pair: ring slots and scatter entries wanted.
    alloc_qp_sizes { SEND_WQES: 0..=15 Ibm, RECV_WQES: 16..=31 Ibm, SEND_SGES: 32..=39 Ibm, RECV_SGES: 40..=47 Ibm }
    /// r12 of H_ALLOC_RESOURCE: a base queue pair's shared queue, or a shared queue's limit.
    alloc_qp_srq { SRQ_NUMBER: 40..=63 Ibm, LIMIT: 48..=63 Ibm }
    /// r6 from H_ALLOC_RESOURCE for a queue pair: how many entries may be outstanding.
    alloc_qp_wqes { SEND: 16..=31 Ibm, RECV: 48..=63 Ibm }
    /// r7 from H_ALLOC_RESOURCE for a queue pair. An entry is 64 bytes plus 16 for each of these.
    alloc_qp_sges { SEND: 8..=15 Ibm, RECV: 24..=31 Ibm }
    /// r8 from H_ALLOC_RESOURCE for a queue pair: pages to register, or the bytes of a small ring.
    alloc_qp_pages { SEND: 0..=31 Ibm, RECV: 32..=63 Ibm }
    /// The access word of a region, with the protection domain where a call takes both in one register.
    region_controls { ACCESS_WORD: 0..=31 Ibm, PAGE_SIZE: 0..=7 Ibm, PD: 32..=63 Ibm }
    /// r9 from H_QUERY_MR.
    region_keys { LKEY: 0..=31 Ibm, RKEY: 32..=63 Ibm }
    /// r5 of H_REGISTER_RPAGES.
    rpages_controls { PAGE_SIZE: 48..=55 Ibm, QUEUE_TYPE: 56..=63 Ibm }
    /// r6 of H_MODIFY_PORT. The commands overlap the capability mask.
    modify_port { CAPABILITIES: 32..=63 Ibm, SHUTDOWN: 48..=48 Ibm, RESET_QKEY_COUNTER: 49..=49 Ibm }
}
