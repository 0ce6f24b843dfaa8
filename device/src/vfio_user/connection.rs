//! One client's socket: framing, descriptors, the handshake and replies. Nothing here blocks.

use std::io::{self, ErrorKind, IoSliceMut};
use std::mem::{MaybeUninit, take};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use nix::sys::socket::{getsockopt, sockopt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, UCred, recv, recvmsg,
};
use rustix::process::{Gid, Pid, Uid};
use rustix::rand::{GetRandomFlags, getrandom};
use zerocopy::{FromBytes, IntoBytes};

use super::maps::MAX_MAPS;
use super::protocol::{
    Access, Capabilities, Handshake, Header, MAX_BULK, MAX_DESCRIPTORS, MAX_MESSAGE, MAX_TRANSFER,
    Refusal, Version, command, flag, split,
};
use super::proxy::was_handed_on;
use super::session::{Device, Session};
use crate::lock;
use crate::socket::outbox::Outbox;

/// How many messages a client gets through before the others, and the subnet, have their turn.
const MESSAGES_PER_TURN: usize = 32;
/// Room for one turn's worth of the shortest accesses.
const PEEK_LENGTH: usize = MESSAGES_PER_TURN * (HEADER + size_of::<Access>());
const HEADER: usize = size_of::<Header>();

/// Finds the device for a client that has shaken hands.
pub(super) type Claim<'a> = &'a mut dyn FnMut() -> Result<Arc<Device>, Refusal>;

pub(super) struct Connection {
    pub(super) socket: UnixStream,
    pub(super) outbox: Outbox,
    pub(super) session: Option<Session>,
    /// For the log.
    name: String,
    header: Header,
    body: Vec<u8>,
    /// Bytes of the current message so far, with its header.
    received: usize,
    descriptors: Vec<OwnedFd>,
    /// Why the current message's descriptors were dropped.
    descriptors_lost: Option<Refusal>,
}

impl Connection {
    pub(super) fn new(socket: UnixStream, name: String) -> Self {
        Self {
            socket,
            outbox: Outbox::default(),
            session: None,
            name,
            header: Header::default(),
            body: Vec::new(),
            received: 0,
            descriptors: Vec::new(),
            descriptors_lost: None,
        }
    }

    pub(super) fn has_hung_up(&self) -> bool {
        let mut socket = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        poll(&mut socket, Some(&Timespec::default())) == Ok(1)
    }

    /// Takes one turn. An error ends the connection.
    pub(super) fn serve(&mut self, claim: Claim<'_>) -> io::Result<()> {
        if self.serve_accesses(claim)? {
            return Ok(());
        }
        for _ in 0..MESSAGES_PER_TURN {
            if !self.outbox.flush(&self.socket)? || !self.receive()? {
                return Ok(());
            }
            let outcome = self.run(claim);
            self.finish(outcome);
            if self.session.is_none() {
                return self.give_up();
            }
        }
        self.outbox.flush(&self.socket).map(drop)
    }

    /// Serves the register accesses that are waiting with two reads in all, and says whether there were any.
    ///
    /// It peeks, so that what is left over keeps its descriptors, and keeps the socket ready.
    fn serve_accesses(&mut self, claim: Claim<'_>) -> io::Result<bool> {
        if self.session.is_none() || self.received > 0 || !self.outbox.is_empty() {
            return Ok(false);
        }
        let mut bytes = [0; PEEK_LENGTH];
        let peeked = recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut RecvAncillaryBuffer::default(),
            RecvFlags::DONTWAIT | RecvFlags::PEEK,
        );
        let peeked = (peeked.ok()).filter(|got| !got.flags.contains(ReturnFlags::CTRUNC));
        let (waiting, mut done) = (&bytes[..peeked.map_or(0, |got| got.bytes)], 0);
        while let Ok((header, _)) = Header::read_from_prefix(&waiting[done..])
            && matches!(header.command, command::REGION_READ | command::REGION_WRITE)
            && let Some(body) = waiting[done..].get(HEADER..header.size as usize)
            && self.outbox.is_empty()
        {
            self.header = header;
            body.clone_into(&mut self.body);
            done += HEADER + body.len();
            let outcome = self.run(claim);
            self.finish(outcome);
            self.outbox.flush(&self.socket)?;
        }
        // Take the peeked bytes off the socket only after replying, since doing so wakes a client that is
        // waiting.
        if done > 0 && recv(&self.socket, &mut bytes[..done], RecvFlags::DONTWAIT)?.0 != done {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(done > 0)
    }

    /// Reads no further than the current message, so that descriptors stay with their own.
    /// Says whether it is complete.
    fn receive(&mut self) -> io::Result<bool> {
        while self.received < HEADER {
            if !self.read_some()? {
                return Ok(false);
            }
        }
        let size = self.header.size as usize;
        let is_resuming = (self.session.as_ref()).is_some_and(|it| it.migration.is_resuming());
        let most = MAX_MESSAGE + if is_resuming { MAX_BULK } else { 0 };
        if !(HEADER..=most).contains(&size) {
            self.start_reply();
            self.finish(Err(Refusal::invalid(format!(
                "a message has {HEADER} to {most} bytes, not {size}"
            ))));
            self.give_up()?;
        }
        self.body.resize(size - HEADER, 0);
        while self.received < size {
            if !self.read_some()? {
                return Ok(false);
            }
        }
        self.received = 0;
        Ok(true)
    }

    fn read_some(&mut self) -> io::Result<bool> {
        let wanted = match self.received.checked_sub(HEADER) {
            None => &mut self.header.as_mut_bytes()[self.received..],
            Some(at) => &mut self.body[at..],
        };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let got = match recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(wanted)],
            &mut ancillary,
            flags,
        ) {
            Err(Errno::AGAIN) => return Ok(false),
            result => result?,
        };
        if got.bytes == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.received += got.bytes;
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        let allowed = self.session.as_ref().map_or(0, |_| MAX_DESCRIPTORS);
        if self.descriptors.len() > allowed || got.flags.contains(ReturnFlags::CTRUNC) {
            // The kernel also cuts the list short when it cannot give us another descriptor.
            let refusal = match self.descriptors.len() < allowed {
                true => Refusal::new(
                    Errno::MFILE,
                    "the server has reached its limit on open files (ulimit -n)",
                ),
                false => Refusal::invalid("the message has too many descriptors"),
            };
            self.descriptors.clear();
            self.descriptors_lost = Some(refusal);
        }
        Ok(true)
    }

    fn start_reply(&mut self) {
        self.outbox.bytes.resize(HEADER, 0);
    }

    fn run(&mut self, claim: Claim<'_>) -> Result<(), Refusal> {
        self.start_reply();
        let descriptors = take(&mut self.descriptors);
        if let Some(refusal) = self.descriptors_lost.take() {
            return Err(refusal);
        }
        if self.header.flags & flag::TYPE != 0 {
            return Err(Refusal::invalid("the message is not a command"));
        }
        let out = &mut self.outbox.bytes;
        match (&mut self.session, self.header.command) {
            (Some(session), command) => session.run(command, &self.body, descriptors, out),
            (None, command::VERSION) => self.shake_hands(claim),
            (None, _) => Err(Refusal::invalid("the first command must be VERSION")),
        }
    }

    fn shake_hands(&mut self, claim: Claim<'_>) -> Result<(), Refusal> {
        let (Version { major, minor }, text) = split(&self.body)?;
        if major != 0 {
            let reason = format!("the client speaks version {major}.{minor}, and the server 0.1");
            return Err(Refusal::new(Errno::NOTSUP, reason));
        }
        let proposed = Handshake::parse(text)?.capabilities;
        let challenge = proposed.ehca_process_memory.and_then(|_| random_word());
        let peer = peer(&self.socket).filter(|_| !was_handed_on(&self.socket));
        let session = Session::new(claim()?, challenge, peer);
        let index = session.device.function.adapter().index();
        log::info!("{}: a client has adapter {index}", self.name);
        self.session = Some(session);

        // The reply may name only what the client has.
        let capabilities = Capabilities {
            max_msg_fds: proposed.max_msg_fds.and(Some(MAX_DESCRIPTORS)),
            max_data_xfer_size: proposed.max_data_xfer_size.and(Some(MAX_TRANSFER)),
            max_dma_maps: proposed.max_dma_maps.and(Some(MAX_MAPS)),
            ehca_process_memory: challenge,
        };
        let minor = minor.min(1);
        self.outbox
            .bytes
            .extend(Version { major, minor }.as_bytes());
        self.outbox
            .bytes
            .extend(Handshake { capabilities }.to_bytes());
        Ok(())
    }

    /// Completes the reply in the outbox, or discards it if none is wanted.
    fn finish(&mut self, outcome: Result<(), Refusal>) {
        let mut reply = Header {
            flags: flag::REPLY,
            error: 0,
            ..self.header
        };
        if let Err(refusal) = outcome {
            self.log(&refusal);
            self.outbox.bytes.truncate(HEADER);
            reply.flags |= flag::ERROR;
            reply.error = refusal.errno.raw_os_error().cast_unsigned();
        }
        reply.size = self.outbox.bytes.len() as u32;
        self.outbox.bytes[..HEADER].copy_from_slice(reply.as_bytes());
        if self.header.flags & flag::NO_REPLY != 0 {
            self.outbox.bytes.clear();
        }
    }

    fn log(&self, refusal: &Refusal) {
        // A client that may not be mapped by pid passes a descriptor instead, which is routine.
        let level = if refusal.errno == Errno::PERM || !may_warn() {
            log::Level::Debug
        } else {
            log::Level::Warn
        };
        let (name, command) = (&self.name, self.header.command);
        log::log!(
            level,
            "{name}: refused command {command}: {}",
            refusal.reason
        );
    }

    /// Sends the last reply if the socket takes it at once, and ends the connection.
    fn give_up(&mut self) -> io::Result<()> {
        self.outbox.flush(&self.socket)?;
        Err(ErrorKind::InvalidData.into())
    }
}

/// Allows 20 warnings a minute, so that no client can fill the log, however often it reconnects.
pub(super) fn may_warn() -> bool {
    static RECENT: Mutex<Vec<Instant>> = Mutex::new(Vec::new());
    let mut recent = lock(&RECENT);
    recent.retain(|time| time.elapsed().as_secs() < 60);
    (recent.len() < 20)
        .then(|| recent.push(Instant::now()))
        .is_some()
}

/// Who connected. rustix's own call cannot express pid 0, which a peer outside our pid namespace has.
fn peer(socket: &UnixStream) -> Option<UCred> {
    let peer = getsockopt(socket, sockopt::PeerCredentials).ok()?;
    Some(UCred {
        pid: Pid::from_raw(peer.pid())?,
        uid: Uid::from_raw(peer.uid()),
        gid: Gid::from_raw(peer.gid()),
    })
}

fn random_word() -> Option<u64> {
    let mut bytes = [0; 8];
    let count = getrandom(&mut bytes, GetRandomFlags::NONBLOCK).ok()?;
    (count == bytes.len()).then_some(u64::from_ne_bytes(bytes))
}
