//! The files of a port's `counters`, which Linux fills from the port's performance agent.

const PORT_COUNTERS: u8 = 0x12;
const EXTENDED: u8 = 0x1d;

/// A file's name, and the attribute, offset and size of its counter.
pub(crate) type Counter = (&'static str, u8, usize, usize);

pub(crate) const COUNTERS: [Counter; 21] = [
    ("symbol_error", PORT_COUNTERS, 4, 2),
    ("link_error_recovery", PORT_COUNTERS, 6, 1),
    ("link_downed", PORT_COUNTERS, 7, 1),
    ("port_rcv_errors", PORT_COUNTERS, 8, 2),
    ("port_rcv_remote_physical_errors", PORT_COUNTERS, 10, 2),
    ("port_rcv_switch_relay_errors", PORT_COUNTERS, 12, 2),
    ("port_xmit_discards", PORT_COUNTERS, 14, 2),
    ("port_xmit_constraint_errors", PORT_COUNTERS, 16, 1),
    ("port_rcv_constraint_errors", PORT_COUNTERS, 17, 1),
    // These two share a byte, which is always 0.
    ("local_link_integrity_errors", PORT_COUNTERS, 19, 1),
    ("excessive_buffer_overrun_errors", PORT_COUNTERS, 19, 1),
    ("VL15_dropped", PORT_COUNTERS, 22, 2),
    ("port_xmit_wait", PORT_COUNTERS, 40, 4),
    ("port_xmit_data", EXTENDED, 8, 8),
    ("port_rcv_data", EXTENDED, 16, 8),
    ("port_xmit_packets", EXTENDED, 24, 8),
    ("port_rcv_packets", EXTENDED, 32, 8),
    ("unicast_xmit_packets", EXTENDED, 40, 8),
    ("unicast_rcv_packets", EXTENDED, 48, 8),
    ("multicast_xmit_packets", EXTENDED, 56, 8),
    ("multicast_rcv_packets", EXTENDED, 64, 8),
];
