//! The event loop: one thread that accepts and serves every client, and steps the subnet.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::connection::{Connection, may_warn};
use super::directory::Directory;
use super::protocol::Refusal;
use super::session::Device;
use crate::socket::listener::Listener;
use crate::{Adapter, PciIds, Subnet, control};

/// While the subnet has work, how often the sockets are looked at.
const LOOK_INTERVAL: Duration = Duration::from_micros(25);
/// How long fruitless polling keeps the CPU from a guest that may share it.
const SPIN: Duration = Duration::from_micros(4);
/// A step and a yield take no longer than this unless another thread has run in between.
const LONE_YIELD: Duration = Duration::from_nanos(1500);
/// A wait shorter than this needs better than epoll's whole milliseconds.
const SHORT_WAIT: Duration = Duration::from_millis(20);
/// The longest sleep while descriptors have run out, or while another thread may be adding to a trace.
const RECHECK: Duration = Duration::from_millis(50);
const MAX_CONTROL_CLIENTS: usize = 64;

/// What an epoll event is about. Numbers are never reused, so a stale event finds nothing.
type Token = u64;
const WAKE: Token = 0;
const STOP: Token = 1;
/// Added to a client's token for the end of its process.
const PROCESS_ENDED: Token = 1 << 63;

/// What a listening socket leads to.
enum Service {
    Adapter(Arc<Device>),
    AnyAdapter,
    Control,
}

struct Door {
    listener: Listener,
    service: Service,
}

enum Talk {
    Device(Box<Connection>),
    Control(control::Connection),
}

struct Peer {
    door: Token,
    talk: Talk,
    /// It is watched for room to write, and not for input.
    writing: bool,
    process_watched: bool,
}

impl Peer {
    fn socket(&self) -> &UnixStream {
        match &self.talk {
            Talk::Device(connection) => &connection.socket,
            Talk::Control(connection) => &connection.socket,
        }
    }

    fn has_adapter(&self) -> bool {
        matches!(&self.talk, Talk::Device(connection) if connection.session.is_some())
    }

    fn process(&self) -> Option<&OwnedFd> {
        match &self.talk {
            Talk::Device(connection) => connection.session.as_ref()?.maps.process.as_ref(),
            Talk::Control(_) => None,
        }
    }
}

/// Serves adapters of one subnet over Unix sockets.
///
/// It steps the whole subnet on real time, adapters attached in other ways included, so nothing
/// else should. Sockets are private to their user, and are removed when the server is dropped. A
/// stale socket is replaced; any other file at the path is an error.
pub struct Server {
    subnet: Subnet,
    epoll: OwnedFd,
    ids: PciIds,
    group: Option<u32>,
    directory: Directory,
    peers: BTreeMap<Token, Box<Peer>>,
    doors: BTreeMap<Token, Door>,
    last_token: Token,
    /// Control clients that follow the trace.
    tracers: Vec<Token>,
    /// Doors that are not watched because accepting failed, and since when.
    closed_doors: Vec<(Token, Instant)>,
}

impl Server {
    /// A server with no sockets yet.
    pub fn new(subnet: &Subnet) -> io::Result<Self> {
        let server = Self {
            subnet: subnet.clone(),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            ids: PciIds::default(),
            group: None,
            directory: Directory::default(),
            peers: BTreeMap::new(),
            doors: BTreeMap::new(),
            last_token: STOP,
            tracers: Vec::new(),
            closed_doors: Vec::new(),
        };
        server.watch(subnet.wake_fd()?, WAKE)?;
        Ok(server)
    }

    /// Sets the PCI ids of the adapters that are attached from now on.
    pub fn set_ids(&mut self, ids: PciIds) {
        self.ids = ids;
    }

    /// Lets a group connect to the sockets that [`serve`](Self::serve) makes from now on.
    pub fn set_group(&mut self, gid: u32) {
        self.group = Some(gid);
    }

    /// Attaches a new adapter and offers it at `path`, to one client at a time.
    pub fn serve(&mut self, path: impl AsRef<Path>) -> io::Result<Adapter> {
        let device = Device::attach(&self.subnet, self.ids, None).map_err(io::Error::other)?;
        let adapter = device.function.adapter().clone();
        self.open(path.as_ref(), self.group, Service::Adapter(device))?;
        Ok(adapter)
    }

    /// Gives each client of `path` a new adapter, which leaves the subnet with it.
    pub fn serve_any(&mut self, path: impl AsRef<Path>) -> io::Result<()> {
        self.open(path.as_ref(), None, Service::AnyAdapter)
    }

    /// Answers [`control::Client`]s at `path`. They can read and change every adapter of the subnet.
    pub fn serve_control(&mut self, path: impl AsRef<Path>) -> io::Result<()> {
        self.open(path.as_ref(), None, Service::Control)
    }

    /// Runs on a new thread until the result is dropped.
    pub fn spawn(self) -> io::Result<ServerThread> {
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let stopped = Arc::clone(&stop);
        let thread = thread::Builder::new()
            .name("ehca-server".into())
            .spawn(move || {
                if let Err(error) = self.run_until(stopped) {
                    log::error!("the server has stopped: {error}");
                }
            })?;
        Ok(ServerThread {
            stop,
            thread: Some(thread),
        })
    }

    /// Runs on this thread until `stop`, such as an eventfd or a signalfd, is readable.
    ///
    /// Before it returns, it ends its clients' RDMA CM connections to other machines.
    pub fn run_until(mut self, stop: impl AsFd) -> io::Result<()> {
        self.watch(&stop, STOP)?;
        let (origin, start) = (self.subnet.now(), Instant::now());
        let (mut next_look, mut next_yield, mut spin) = (origin, origin, SPIN);
        loop {
            let now = origin + start.elapsed();
            let (step, has_worked) = self.subnet.step_and_report_work(now);
            if step.busy || has_worked {
                next_yield = now + spin;
            } else if step.polling && now >= next_yield {
                thread::yield_now();
                let back = origin + start.elapsed();
                // Whoever shares the CPU is probably the program that we wait for.
                let is_shared = back - now > LONE_YIELD;
                spin = if is_shared { Duration::ZERO } else { SPIN };
                next_yield = back + spin;
            }
            let timeout = if !step.busy && !step.polling {
                step.timer
                    .map(|due| due.saturating_sub(origin + start.elapsed()))
            } else if now >= next_look {
                Some(Duration::ZERO)
            } else {
                continue;
            };
            let clock = || origin + start.elapsed();
            if !self.look(timeout, clock)? {
                self.dismiss_all();
                self.directory.finish(&self.subnet, clock);
                return Ok(());
            }
            next_look = origin + start.elapsed() + LOOK_INTERVAL;
        }
    }

    /// Waits for the sockets and gives each ready one a turn. Says whether to carry on.
    fn look(
        &mut self,
        mut timeout: Option<Duration>,
        clock: impl Fn() -> Duration,
    ) -> io::Result<bool> {
        let has_farewells = self.directory.send_farewells(&self.subnet);
        if has_farewells || !self.tracers.is_empty() || !self.closed_doors.is_empty() {
            self.tracers
                .clone()
                .into_iter()
                .for_each(|token| self.take_turn(token));
            self.reopen_doors()?;
            timeout = Some(timeout.map_or(RECHECK, |timeout| timeout.min(RECHECK)));
        }
        let timespec = |wait: Duration| Timespec {
            tv_sec: wait.as_secs().min(3600) as _,
            tv_nsec: wait.subsec_nanos() as _,
        };
        if let Some(wait) = timeout.filter(|wait| !wait.is_zero() && *wait < SHORT_WAIT) {
            _ = poll(
                &mut [PollFd::new(&self.epoll, PollFlags::IN)],
                Some(&timespec(wait)),
            );
            timeout = Some(Duration::ZERO);
        }
        let mut space = [const { MaybeUninit::uninit() }; 1024];
        let events = match epoll::wait(&self.epoll, &mut space, timeout.map(timespec).as_ref()) {
            Err(Errno::INTR) => return Ok(true),
            result => result?.0,
        };
        if !events.is_empty() {
            // Step before serving the clients. Hardware has fetched a request by the time its driver can
            // destroy the queue pair, and programs rely on that. The step also brings the subnet's clock up to
            // date after a sleep.
            self.subnet.step(clock());
        }
        for token in events.iter().map(|event| event.data.u64()) {
            match token {
                WAKE => {}
                STOP => return Ok(false),
                PROCESS_ENDED.. => self.close(token - PROCESS_ENDED),
                _ if self.peers.contains_key(&token) => self.take_turn(token),
                _ => self.accept(token)?,
            }
        }
        Ok(true)
    }

    fn watch(&self, source: impl AsFd, token: Token) -> io::Result<()> {
        Ok(epoll::add(
            &self.epoll,
            source,
            EventData::new_u64(token),
            EventFlags::IN,
        )?)
    }

    fn watch_new(&mut self, source: impl AsFd) -> io::Result<Token> {
        self.last_token += 1;
        self.watch(source, self.last_token)?;
        Ok(self.last_token)
    }

    fn open(&mut self, path: &Path, group: Option<u32>, service: Service) -> io::Result<()> {
        let mut listener = Listener::bind(path, group)?;
        if matches!(service, Service::AnyAdapter) {
            listener.keep_reserve();
        }
        let token = self.watch_new(&listener.socket)?;
        self.doors.insert(token, Door { listener, service });
        Ok(())
    }

    fn accept(&mut self, token: Token) -> io::Result<()> {
        let Some(Door { listener, service }) = self.doors.get(&token) else {
            return Ok(());
        };
        let socket = match listener.accept() {
            Ok(socket) => socket,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            Err(error) => {
                // The client stays queued, so a watched listener would make the loop spin.
                if may_warn() {
                    log::warn!("{:?}: cannot accept a client: {error}", listener.path);
                }
                self.closed_doors.push((token, Instant::now()));
                return Ok(epoll::delete(&self.epoll, &listener.socket)?);
            }
        };
        let waiting: Vec<Token> = self
            .peers
            .iter()
            .filter(|(_, peer)| peer.door == token && !peer.has_adapter())
            .map(|(&token, _)| token)
            .collect();
        let talk = match service {
            Service::Control if waiting.len() >= MAX_CONTROL_CLIENTS => {
                control::Connection::new(socket).turn_away(MAX_CONTROL_CLIENTS);
                return Ok(());
            }
            Service::Control => Talk::Control(control::Connection::new(socket)),
            _ => {
                let connection = Connection::new(socket, format!("{:?}", listener.path));
                // Clients that never shake hands make way for newer ones.
                let room = if matches!(service, Service::AnyAdapter) {
                    256
                } else {
                    8
                };
                if waiting.len() >= room {
                    self.close(waiting[0]);
                }
                Talk::Device(Box::new(connection))
            }
        };
        let peer = Box::new(Peer {
            door: token,
            talk,
            writing: false,
            process_watched: false,
        });
        match self.watch_new(peer.socket()) {
            Ok(token) => drop(self.peers.insert(token, peer)),
            Err(error) => log::warn!("cannot watch a new client: {error}"),
        }
        Ok(())
    }

    fn reopen_doors(&mut self) -> io::Result<()> {
        while let Some(&(token, since)) = self.closed_doors.first()
            && since.elapsed() >= 10 * RECHECK
        {
            self.closed_doors.remove(0);
            self.watch(&self.doors[&token].listener.socket, token)?;
        }
        Ok(())
    }

    fn take_turn(&mut self, token: Token) {
        let Some(mut peer) = self.peers.remove(&token) else {
            return;
        };
        match self.converse(token, &mut peer) {
            Ok(()) => drop(self.peers.insert(token, peer)),
            Err(error) => {
                log::debug!("{:?}: {error}", self.doors[&peer.door].listener.path);
                self.dismiss(token, *peer);
            }
        }
    }

    fn converse(&mut self, token: Token, peer: &mut Peer) -> io::Result<()> {
        let writing = match &mut peer.talk {
            Talk::Device(connection) => {
                connection.serve(&mut || self.claim(peer.door))?;
                !connection.outbox.is_empty()
            }
            Talk::Control(connection) => {
                connection.serve(&self.subnet)?;
                if connection.is_tracing() && !self.tracers.contains(&token) {
                    self.tracers.push(token);
                }
                connection.has_more()
            }
        };
        if writing != peer.writing {
            peer.writing = writing;
            let flags = if writing {
                EventFlags::OUT
            } else {
                EventFlags::IN
            };
            epoll::modify(&self.epoll, peer.socket(), EventData::new_u64(token), flags)?;
        }
        if let Some(process) = peer.process().filter(|_| !peer.process_watched) {
            self.watch(process, token + PROCESS_ENDED)?;
            peer.process_watched = true;
        }
        Ok(())
    }

    /// Finds the device for a client that has just shaken hands at `door`.
    fn claim(&mut self, door: Token) -> Result<Arc<Device>, Refusal> {
        let Service::Adapter(device) = &self.doors[&door].service else {
            return Device::attach(&self.subnet, self.ids, Some(self.directory.clone()))
                .map_err(|error| Refusal::new(Errno::NOSPC, error));
        };
        let device = Arc::clone(device);
        let mut peers = self.peers.iter();
        if let Some((&token, owner)) =
            peers.find(|(_, peer)| peer.door == door && peer.has_adapter())
        {
            // The old client may have left so lately that its turn has not come.
            if !matches!(&owner.talk, Talk::Device(connection) if connection.has_hung_up()) {
                return Err(Refusal::new(Errno::BUSY, "another client has this adapter"));
            }
            self.close(token);
        }
        Ok(device)
    }

    fn close(&mut self, token: Token) {
        if let Some(peer) = self.peers.remove(&token) {
            self.dismiss(token, *peer);
        }
    }

    fn dismiss_all(&mut self) {
        while let Some((token, peer)) = self.peers.pop_first() {
            self.dismiss(token, *peer);
        }
    }

    fn dismiss(&mut self, token: Token, mut peer: Peer) {
        self.tracers.retain(|&tracer| tracer != token);
        // Closing is not enough while a child that the embedder has forked holds copies.
        _ = epoll::delete(&self.epoll, peer.socket());
        if let Some(process) = peer.process() {
            _ = epoll::delete(&self.epoll, process);
        }
        if let Talk::Device(connection) = &mut peer.talk
            && connection.session.take().is_some()
        {
            log::info!(
                "{:?}: a client has left",
                self.doors[&peer.door].listener.path
            );
        }
        // Closing with requests unread resets the client's end, and that aborts QEMU 11.1.
        if peer.socket().shutdown(Shutdown::Both).is_ok() {
            let mut unread = [0; 4096];
            while let Ok((1.., _)) = recv(peer.socket(), &mut unread, RecvFlags::DONTWAIT) {}
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.dismiss_all();
    }
}

/// A [`Server`] on its own thread. Dropping this disconnects its clients and removes its sockets.
#[must_use = "the server stops when this is dropped"]
pub struct ServerThread {
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for ServerThread {
    fn drop(&mut self) {
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok()
            && self
                .thread
                .take()
                .is_some_and(|thread| thread.join().is_err())
        {
            log::error!("the server's thread has panicked");
        }
    }
}
