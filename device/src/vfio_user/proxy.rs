//! Connections that one process makes for another.
//!
//! The kernel names the maker as the peer, whose memory the user must not get. So the maker marks
//! its end with an address, which can never be changed.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::net::{
    AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, connect, socket_with,
};
use rustix::rand::{GetRandomFlags, getrandom};

const MARK: &[u8] = b"ehca-handed-on-";

/// A connection to be handed to another process. The server will not map its maker's memory.
pub fn connect_for_another(server: &Path) -> io::Result<UnixStream> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
    let socket = socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    let mut unique = [0; 16];
    getrandom(&mut unique, GetRandomFlags::empty())?;
    let unique = format!("{:032x}", u128::from_ne_bytes(unique));
    let name = [MARK, unique.as_bytes()].concat();
    bind(&socket, &SocketAddrUnix::new_abstract_name(&name)?)?;
    connect(&socket, &SocketAddrUnix::new(server)?)?;
    Ok(socket.into())
}

/// Whether the peer made this connection for another process. If that cannot be told, it says yes.
pub(super) fn was_handed_on(connection: &UnixStream) -> bool {
    let is_marked = |name: &[u8]| name.starts_with(MARK);
    (connection.peer_addr()).map_or(true, |it| it.as_abstract_name().is_some_and(is_marked))
}
