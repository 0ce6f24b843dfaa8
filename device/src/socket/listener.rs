//! Socket files: making them private, replacing stale ones, and saying why a path will not do.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{MemfdFlags, Mode, OFlags, fchmod, memfd_create};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::lock;

const MAX_PATH: usize = 107;
const BACKLOG: i32 = 512;

/// A listening socket, whose file goes when it does.
pub(crate) struct Listener {
    pub(crate) socket: UnixListener,
    pub(crate) path: PathBuf,
    identity: (u64, u64),
    /// A descriptor to give up when there are no more, so that a client can be let in and told so.
    reserve: Option<Mutex<Option<OwnedFd>>>,
}

impl Listener {
    pub(crate) fn bind(path: &Path, group: Option<u32>) -> io::Result<Self> {
        Self::try_bind(path, group).map_err(|error| explain("listen on", path, &error))
    }

    /// For a socket that any number of clients may use.
    pub(crate) fn keep_reserve(&mut self) {
        self.reserve = Some(Mutex::new(spare_descriptor()));
    }

    pub(crate) fn accept(&self) -> io::Result<UnixStream> {
        let accept = || self.socket.accept().map(|(socket, _)| socket);
        let Some(mut reserve) = self.reserve.as_ref().map(lock) else {
            return accept();
        };
        *reserve = reserve.take().or_else(spare_descriptor);
        match accept() {
            Err(error) if is_limit(&error) && reserve.take().is_some() => accept(),
            outcome => outcome,
        }
    }

    fn try_bind(path: &Path, group: Option<u32>) -> io::Result<Self> {
        let address = address(path)?;
        let socket = new_socket()?;
        // Linux gives the file the socket's mode, so it is private from the start.
        fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        match net::bind(&socket, &address) {
            Err(Errno::ADDRINUSE) => remove_stale(path, &address)
                .and_then(|()| net::bind(&socket, &address).map_err(Into::into))?,
            Err(errno @ (Errno::ACCESS | Errno::PERM | Errno::ROFS)) => {
                let reason = format!("its directory is not writable: {errno}");
                return Err(io::Error::new(errno.kind(), reason));
            }
            result => result?,
        }
        net::listen(&socket, BACKLOG)?;
        let listener = Self {
            socket: socket.into(),
            path: std::path::absolute(path)?,
            identity: identity(path)?,
            reserve: None,
        };
        if let Some(group) = group {
            lchown(path, None, Some(group)).map_err(|error| {
                let reason = format!("cannot give it to group {group}: {error}");
                io::Error::new(error.kind(), reason)
            })?;
            fs::set_permissions(path, Permissions::from_mode(0o660))?;
        }
        Ok(listener)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Another server may have taken the path since.
        if identity(&self.path).is_ok_and(|now| now == self.identity)
            && let Err(error) = fs::remove_file(&self.path)
        {
            log::warn!("cannot remove {:?}: {error}", self.path);
        }
    }
}

/// Connects to a server's socket. An error names the path.
pub(crate) fn connect(path: &Path) -> io::Result<UnixStream> {
    connect_at_any_depth(path).map_err(|error| match error.kind() {
        kind @ (ErrorKind::NotFound | ErrorKind::ConnectionRefused) => io::Error::new(
            kind,
            format!("no server is listening on {path:?}; start one with `ehca serve`"),
        ),
        _ if is_limit(&error) => error,
        _ => explain("connect to", path, &error),
    })
}

/// A server that was given a relative path may have a socket whose absolute one fits no address.
fn connect_at_any_depth(path: &Path) -> io::Result<UnixStream> {
    let Err(too_long) = address(path) else {
        return UnixStream::connect(path);
    };
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let file = rustix::fs::open(path, flags, Mode::empty()).map_err(|_| too_long)?;
    UnixStream::connect(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// Whether the process is out of descriptors or memory. Callers pass such an error on unchanged, since adding
/// words to it would lose its errno.
pub(crate) fn is_limit(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NOMEM)
    )
}

fn explain(action: &str, path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {action} {path:?}: {error}"))
}

fn address(path: &Path) -> io::Result<SocketAddrUnix> {
    let length = path.as_os_str().len();
    if length > MAX_PATH {
        let reason = format!(
            "the path is too long for a socket: {length} bytes, and the limit is {MAX_PATH}"
        );
        return Err(io::Error::new(ErrorKind::InvalidInput, reason));
    }
    Ok(SocketAddrUnix::new(path)?)
}

fn new_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        flags,
        None,
    )?)
}

/// It is a memfd because the server's seccomp filter allows those.
fn spare_descriptor() -> Option<OwnedFd> {
    memfd_create("ehca-reserve", MemfdFlags::CLOEXEC).ok()
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}

/// Removes `path` only if it is a socket on which nobody listens.
fn remove_stale(path: &Path, address: &SocketAddrUnix) -> io::Result<()> {
    let in_use = |by: &str| {
        let reason = format!("the path is in use by {by}");
        Err(io::Error::new(ErrorKind::AddrInUse, reason))
    };
    if !fs::symlink_metadata(path)?.file_type().is_socket() {
        return in_use("a file that is not a socket");
    }
    match net::connect(new_socket()?, address) {
        Err(Errno::CONNREFUSED) => fs::remove_file(path),
        Err(Errno::ACCESS) => in_use("another user's socket"),
        _ => in_use("a running server"),
    }
}

pub(crate) fn explain_loss(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            io::Error::new(
                ErrorKind::ConnectionReset,
                "the server has closed the connection",
            )
        }
        _ => error,
    }
}
