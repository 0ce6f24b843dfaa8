//! Letting a program that has dropped root onto a subnet whose sockets are root's alone.
//!
//! The pass is a socket with a secret name, which only the program's environment holds. Whoever
//! connects to it is handed a connection to the subnet.

use std::fs::{self, Permissions};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use ehca_device::vfio_user::{any_socket, connect_for_another};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};

use super::stage::{Stage, private_directory};

/// Gives the path of the pass. Only root can become another user, so others get none.
pub(super) fn offer(stage: Option<&Stage>, subnet: &Path) -> Option<PathBuf> {
    let stage = stage.filter(|_| geteuid().is_root())?;
    let pass = open(stage.path(), any_socket(subnet));
    pass.inspect_err(|error| log::info!("a program that drops root will find no device: {error}"))
        .ok()
}

fn open(stage: &Path, subnet: PathBuf) -> io::Result<PathBuf> {
    // `/proc/net/unix` shows everyone the name that a socket was bound to, but not a later one.
    // So it is bound in a private directory, and then renamed to the secret.
    let private = private_directory("", stage)?;
    let first_name = private.path().join("pass");
    let listener = UnixListener::bind(&first_name)?;
    fs::set_permissions(&first_name, Permissions::from_mode(0o666))?;
    let mut secret = [0; 16];
    getrandom(&mut secret, GetRandomFlags::empty())?;
    let path = stage.join(format!("{:032x}", u128::from_ne_bytes(secret)));
    fs::rename(first_name, &path)?;

    let thread = std::thread::Builder::new().name("ehca-pass".into());
    thread.spawn(move || {
        for visitor in listener.incoming().map_while(Result::ok) {
            if let Err(error) = admit(&visitor, &subnet) {
                log::warn!("cannot let a program onto the subnet: {error}");
            }
        }
    })?;
    Ok(path)
}

fn admit(visitor: &UnixStream, subnet: &Path) -> io::Result<()> {
    let connection = connect_for_another(subnet)?;
    let descriptors = [connection.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
    let byte = [IoSlice::new(&[0])];
    sendmsg(visitor, &byte, &mut ancillary, SendFlags::NOSIGNAL)?;
    Ok(())
}
