//! Completion queue entries.

use zerocopy::big_endian::{U16, U32, U64};

constants! {
    "cqe" {
        /// The bit of `cqe_flags` that is 1 on the first lap of the ring, and inverts on each later one.
        VALID: u8 = 0x80,
    }
}

layout! {
    /// A completion. The device writes its last 8 bytes together and last.
    Cqe = "ehca_cqe" at 0 {
        work_request_id: U64,
        /// An [`Operation`](crate::work::Operation).
        optype: u8,
        w_completion_flags: u8,
        reserved1: U16,
        nr_bytes_transferred: U32,
        immediate_data: U32,
        local_qp_number: U32,
        freed_resource_count: u8,
        service_level: u8,
        /// Our definition: in a send's completion, the slot of its entry.
        wqe_count: U16,
        qp_token: U32,
        qkey_ee_token: U32,
        remote_qp_number: U32,
        /// The destination path bits.
        dlid: U16,
        /// The source LID.
        rlid: U16,
        reserved2: U16,
        pkey_index: U16,
        cqe_timestamp: U32,
        wqe_timestamp: U32,
        wqe_timestamp_valid: u8,
        reserved3: u8,
        reserved4: u8,
        cqe_flags: u8,
        status: U32,
    }
}

flags! {
    /// `w_completion_flags`.
    CompletionFlags(u8) = "completion_flag" {
        RECEIVE = 0x80,
        IMMEDIATE = 0x40,
        GRH = 0x20,
        SOLICITED = 0x10,
        /// Our extension: the send invalidated the key in `immediate_data`.
        INVALIDATED = 0x08,
    }
}

codes! {
    /// `status`.
    Status(u32) = "status" {
        SUCCESS = 0,
        LOCAL_LENGTH = 0x8000_0001,
        LOCAL_OPERATION = 0x8000_0002,
        LOCAL_PROTECTION = 0x8000_0004,
        FLUSHED = 0x8000_0005,
        BIND_ERROR = 0x8000_0006,
        REMOTE_INVALID_REQUEST = 0x8000_0807,
        REMOTE_ACCESS = 0x8000_1007,
        REMOTE_OPERATION = 0x8000_1807,
        RETRY_EXCEEDED = 0x8000_0008,
        RNR_RETRY_EXCEEDED = 0x8000_0009,
        BAD_RESPONSE = 0x8000_000d,
        PURGED = 0x8000_0010,
        RECEIVE_LENGTH = 0x8000_0021,
        RECEIVE_OPERATION = 0x8000_0022,
        RECEIVE_PROTECTION = 0x8000_0024,
        RECEIVE_FLUSHED = 0x8000_0025,
        /// Our definition, with `FLUSH_COMPLETIONS`: a write with immediate data had a bad R_Key.
        RECEIVE_ACCESS = 0x8000_0026,
    }
}
