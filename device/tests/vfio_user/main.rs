//! The vfio-user server and the control socket, as a library.

mod control;
mod farewells;
mod maps;
mod memory;
mod protocol;
mod raw;
mod sockets;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use ehca_device::Subnet;
use ehca_device::vfio_user::{Server, ServerThread, adapter_socket, any_socket};
use tempfile::TempDir;

/// A running server with one adapter and all three kinds of socket.
struct Served {
    subnet: Subnet,
    socket: PathBuf,
    thread: ServerThread,
    directory: TempDir,
}

fn serve() -> Served {
    serve_subnet(Subnet::new())
}

fn serve_subnet(subnet: Subnet) -> Served {
    let directory = TempDir::new().unwrap();
    let socket = adapter_socket(&directory, 0);
    let mut server = Server::new(&subnet).unwrap();
    server.serve(&socket).unwrap();
    server.serve_any(any_socket(&directory)).unwrap();
    server
        .serve_control(ehca_device::control::socket(&directory))
        .unwrap();
    let thread = server.spawn().unwrap();
    Served {
        subnet,
        socket,
        thread,
        directory,
    }
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120));
        std::thread::sleep(Duration::from_millis(2));
    }
}
