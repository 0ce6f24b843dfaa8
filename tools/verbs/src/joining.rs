//! Finding the subnet that `ehca exec` has named in the environment.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;

use ehca_driver::device::vfio_user::{Client, any_socket};
use ehca_sysfs::{DIRECTORY_VARIABLE, PASS_VARIABLE};
use rustix::io::retry_on_intr;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

pub(crate) fn connect() -> io::Result<Client> {
    let directory = std::env::var_os(DIRECTORY_VARIABLE).ok_or_else(|| {
        io::Error::other("EHCA_DIR is not set: pass on the environment that `ehca exec` gives")
    })?;
    let outcome = Client::connect(any_socket(directory));
    match (&outcome, std::env::var_os(PASS_VARIABLE)) {
        (Err(error), Some(pass)) if error.kind() == ErrorKind::PermissionDenied => {
            Client::over(show_pass(&pass)?)
        }
        _ => outcome,
    }
}

/// For a program that has dropped root: `ehca exec` connects for it, and hands the socket over.
fn show_pass(pass: &OsStr) -> io::Result<UnixStream> {
    let socket = UnixStream::connect(pass)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    retry_on_intr(|| {
        let byte = &mut [0];
        let flags = RecvFlags::CMSG_CLOEXEC;
        recvmsg(&socket, &mut [IoSliceMut::new(byte)], &mut ancillary, flags)
    })?;
    let connection = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    (connection.map(UnixStream::from))
        .ok_or_else(|| io::Error::other("`ehca exec` did not let this process onto the subnet"))
}
