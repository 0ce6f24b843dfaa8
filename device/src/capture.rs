//! Writes packets as a pcap file.
//!
//! Wireshark does not read pcap's own InfiniBand link type, so each packet is wrapped in an
//! Extensible Record Format (ERF) header, as `ibdump` does.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

const PCAP_MAGIC_NANOSECONDS: u32 = 0xa1b2_3c4d;
const PCAP_VERSION: [u16; 2] = [2, 4];
const LINK_TYPE_ERF: u32 = 197;
const ERF_HEADER_SIZE: u16 = 16;
const ERF_VARYING_LENGTH: u8 = 0x04;

/// What a packet starts with, as ERF's record type.
#[derive(Clone, Copy)]
pub(crate) enum Framing {
    Infiniband = 21,
    Ipv4 = 22,
    Ipv6 = 23,
}

type Output = BufWriter<Box<dyn Write + Send>>;

/// A capture in progress, or the error that ended it.
pub(crate) struct Capture(io::Result<Output>);

impl Capture {
    pub(crate) fn new(out: Box<dyn Write + Send>) -> Self {
        let mut capture = Self(Ok(BufWriter::with_capacity(1 << 16, out)));
        capture.attempt(write_file_header);
        capture
    }

    /// Adds one packet, from its first header to its last CRC.
    pub(crate) fn write(&mut self, now: Duration, framing: Framing, packet: &[u8]) {
        self.attempt(|out| write_record(out, now, framing, packet));
    }

    /// Lets a live reader see everything so far.
    pub(crate) fn flush(&mut self) {
        self.attempt(Output::flush);
    }

    /// Flushes, and returns the first error of the whole capture.
    pub(crate) fn finish(mut self) -> io::Result<()> {
        self.flush();
        self.0.map(drop)
    }

    fn attempt(&mut self, action: impl FnOnce(&mut Output) -> io::Result<()>) {
        if let Ok(out) = &mut self.0
            && let Err(error) = action(out)
        {
            log::error!("the packet capture has stopped: {error}");
            self.0 = Err(error);
        }
    }
}

fn write_file_header(out: &mut Output) -> io::Result<()> {
    let (time_zone, accuracy, longest_record) = (0, 0, u32::from(u16::MAX));
    out.write_all(&PCAP_MAGIC_NANOSECONDS.to_le_bytes())?;
    out.write_all(PCAP_VERSION.map(u16::to_le_bytes).as_flattened())?;
    let words = [time_zone, accuracy, longest_record, LINK_TYPE_ERF];
    out.write_all(words.map(u32::to_le_bytes).as_flattened())
}

fn write_record(
    out: &mut Output,
    now: Duration,
    framing: Framing,
    packet: &[u8],
) -> io::Result<()> {
    // Only injected bytes can be too long for a record.
    let packet = &packet[..packet.len().min(usize::from(u16::MAX - ERF_HEADER_SIZE))];
    let wire_size = packet.len() as u16;
    let record_size = ERF_HEADER_SIZE + wire_size;
    let (seconds, nanoseconds) = (now.as_secs() as u32, now.subsec_nanos());
    let fraction = (u64::from(nanoseconds) << 32).div_ceil(1_000_000_000) as u32;
    let records_lost = 0;

    let pcap_header = [seconds, nanoseconds, record_size.into(), record_size.into()];
    out.write_all(pcap_header.map(u32::to_le_bytes).as_flattened())?;
    out.write_all([fraction, seconds].map(u32::to_le_bytes).as_flattened())?;
    out.write_all(&[framing as u8, ERF_VARYING_LENGTH])?;
    let sizes = [record_size, records_lost, wire_size];
    out.write_all(sizes.map(u16::to_be_bytes).as_flattened())?;
    out.write_all(packet)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_in_the_file_after_a_flush() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut capture = Capture::new(Box::new(file.reopen().unwrap()));
        capture.write(Duration::from_millis(2500), Framing::Infiniband, b"abc");
        capture.flush();

        let bytes = std::fs::read(file.path()).unwrap();
        assert_eq!(bytes[..8], [0x4d, 0x3c, 0xb2, 0xa1, 2, 0, 4, 0]);
        assert_eq!(bytes[20], 197);
        assert_eq!(bytes[40..48], [0, 0, 0, 0x80, 2, 0, 0, 0]);
        assert_eq!(bytes[48..], *b"\x15\x04\0\x13\0\0\0\x03abc");
    }

    #[test]
    fn a_full_disk_ends_the_capture_and_is_reported() {
        let mut capture = Capture::new(Box::new(io::Cursor::new([0; 30])));
        for _ in 0..3 {
            capture.write(Duration::ZERO, Framing::Infiniband, &[0; 70_000]);
        }
        let error = capture.finish().unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::WriteZero);
    }
}
