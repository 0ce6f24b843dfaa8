//! Entries of event queues and of the notification event queue.

use zerocopy::big_endian::U64;

layout! {
    /// An entry of either kind of queue: see [`eqe`] and [`neqe`].
    Eqe = "ehca_eqe" at 0 {
        entry: U64,
    }
}

words! {
    /// An event queue entry. `valid` is 1 on the first lap of the ring, and inverts on each later one.
    eqe { VALID: 0..=0 Ibm, COMPLETION: 1..=1 Ibm, CODE: 2..=7 Ibm, NUMBER: 8..=31 Ibm, TOKEN: 32..=63 Ibm }
    /// A notification queue entry. `flag` means available for one code and disruptive for another.
    neqe { VALID: 0..=0 Ibm, CODE: 2..=7 Ibm, PORT: 8..=15 Ibm, FLAG: 16..=16 Ibm, DETAIL: 16..=23 Ibm }
}

codes! {
    /// The code of an event that is not a completion.
    EventCode(u8) = "event" {
        PATH_MIGRATED = 0x02,
        COMMUNICATION_ESTABLISHED = 0x03,
        SQ_DRAINED = 0x04,
        QP_ERROR = 0x05,
        /// To IBM's driver a second QP error code. Raised when a queue pair on a shared receive queue
        /// enters the error state with no fault left to report.
        LAST_WQE_REACHED = 0x06,
        CQ_ERROR = 0x07,
        SRQ_LIMIT_REACHED = 0x15,
    }
}

codes! {
    /// The code of a notification.
    Notification(u8) = "notification" {
        PORT_AVAILABILITY = 0x30,
        PORT_CONFIGURATION = 0x31,
        ADAPTER_MALFUNCTION = 0x32,
        TRACE_STOPPED = 0x33,
        UTILITY_EVENT = 0x34,
    }
}

/// The detail of a utility event that asks a driver's clients to register with the administrator again.
pub const CLIENT_REREGISTER: u8 = 0x80;
