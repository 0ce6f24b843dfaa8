//! The reliable multi-packet protocol, which carries a long message as a run of datagrams.

use zerocopy::IntoBytes;

use super::mad::{self, Mad, RESPONSE, RMPP_HEADER_END, SIZE};

const DATA: u8 = 1;
const ACKNOWLEDGE: u8 = 2;
const ACTIVE: u8 = 0x01;
const FIRST: u8 = 0x02;
const LAST: u8 = 0x04;
const NO_RESPONSE_TIME: u8 = 0xf8;
/// How many segments we let a sender have unacknowledged. A QP1 has receives for several such windows.
const WINDOW: u32 = 64;
/// The paths between all ports of a full subnet take 17 MB.
pub(super) const LONGEST_MESSAGE: usize = 64 << 20;

/// What a datagram is to the protocol.
#[derive(PartialEq)]
pub(super) enum Role {
    None,
    Data,
    Acknowledgement,
    /// A stop or an abort.
    End,
}

pub(super) fn role(datagram: &Mad) -> Role {
    match datagram.rmpp_kind {
        _ if mad::data_offset(datagram.class).is_none() || datagram.rmpp_flags[0] & ACTIVE == 0 => {
            Role::None
        }
        // A program that sends a whole message leaves the kind as 0.
        0 | DATA => Role::Data,
        ACKNOWLEDGE => Role::Acknowledgement,
        _ => Role::End,
    }
}

fn offset(datagram: &Mad) -> usize {
    mad::data_offset(datagram.class).unwrap_or(RMPP_HEADER_END)
}

/// A message on its way out.
pub(super) struct Sender {
    headers: Mad,
    data: Vec<u8>,
    acknowledged: u32,
    sent: u32,
    /// The last segment that may be sent.
    window: u32,
}

impl Sender {
    pub(super) fn new(headers: Mad, message: &[u8]) -> Self {
        let data = message.get(offset(&headers)..).unwrap_or_default().into();
        Self {
            headers,
            data,
            acknowledged: 0,
            sent: 0,
            window: 1,
        }
    }

    fn segments(&self) -> u32 {
        self.data
            .len()
            .div_ceil(SIZE - offset(&self.headers))
            .max(1) as u32
    }

    pub(super) fn is_done(&self) -> bool {
        self.acknowledged == self.segments()
    }

    /// The segments that may be sent and have not been.
    pub(super) fn take_due(&mut self) -> Vec<Mad> {
        let (first, last) = (self.sent + 1, self.window.min(self.segments()));
        self.sent = self.sent.max(last);
        (first..=last).map(|number| self.segment(number)).collect()
    }

    pub(super) fn go_back(&mut self) {
        self.sent = self.acknowledged;
    }

    /// Says whether the acknowledgement is news.
    pub(super) fn acknowledge(&mut self, acknowledgement: &Mad) -> bool {
        let (received, window) = (
            acknowledgement.segment.get(),
            acknowledgement.length_or_window.get(),
        );
        let is_news = received > self.acknowledged && received <= self.segments();
        if is_news {
            (self.acknowledged, self.sent) = (received, self.sent.max(received));
        }
        self.window = self.window.max(window);
        is_news
    }

    fn segment(&self, number: u32) -> Mad {
        let (start, mut segment) = (offset(&self.headers), self.headers);
        let part = self
            .data
            .chunks(SIZE - start)
            .nth(number as usize - 1)
            .unwrap_or_default();
        // The class's own header counts as payload, in each segment.
        let class_header = start - RMPP_HEADER_END;
        let whole = self.segments() as usize * class_header + self.data.len();
        let (place, length) = match (number == 1, number == self.segments()) {
            (true, true) => (FIRST | LAST, whole),
            (true, false) => (FIRST, whole),
            (false, true) => (LAST, class_header + part.len()),
            (false, false) => (0, 0),
        };
        (segment.rmpp_version, segment.rmpp_kind) = (1, DATA);
        segment.rmpp_flags = [NO_RESPONSE_TIME | place | ACTIVE, 0];
        (segment.segment, segment.length_or_window) = (number.into(), (length as u32).into());
        let data = &mut segment.as_mut_bytes()[start..];
        data.fill(0);
        data[..part.len()].copy_from_slice(part);
        segment
    }
}

/// A message on its way in. It takes segments only in order.
#[derive(Default)]
pub(super) struct Receiver {
    /// The first segment's headers, and all the data.
    pub(super) message: Vec<u8>,
    pub(super) is_complete: bool,
    received: u32,
    acknowledged: u32,
}

impl Receiver {
    /// Gives the acknowledgement, if one is due.
    pub(super) fn take(&mut self, segment: &Mad) -> Option<Mad> {
        let (number, start) = (segment.segment.get(), offset(segment));
        if number == self.received + 1 && self.message.len() < LONGEST_MESSAGE {
            self.is_complete = segment.rmpp_flags[0] & LAST != 0;
            let end = match self.is_complete {
                true => (segment.length_or_window.get() as usize).saturating_add(RMPP_HEADER_END),
                false => SIZE,
            };
            let from = if number == 1 { 0 } else { start };
            self.message
                .extend(&segment.as_bytes()[from..end.clamp(start, SIZE)]);
            self.received = number;
            if !self.is_complete && number != 1 && number < self.acknowledged + WINDOW {
                return None;
            }
        } else if number == 0 || number > self.acknowledged {
            return None;
        }
        self.acknowledged = self.received;
        Some(acknowledgement(segment, self.received))
    }
}

/// The answer to the end of a message that is no longer awaited, which lets its sender finish.
pub(super) fn acknowledge_stray(segment: &Mad) -> Option<Mad> {
    (segment.rmpp_flags[0] & LAST != 0).then(|| acknowledgement(segment, segment.segment.get()))
}

fn acknowledgement(segment: &Mad, received: u32) -> Mad {
    let mut answer = Mad::of(&segment.as_bytes()[..offset(segment)]);
    answer.method ^= RESPONSE;
    (answer.rmpp_kind, answer.rmpp_flags) = (ACKNOWLEDGE, [NO_RESPONSE_TIME | ACTIVE, 0]);
    answer.segment.set(received);
    answer.length_or_window.set(received.saturating_add(WINDOW));
    answer
}
