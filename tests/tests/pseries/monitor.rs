//! QEMU's machine protocol.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::{Value, json};

use crate::host::eventually;

pub(crate) struct Monitor(BufReader<UnixStream>);

impl Monitor {
    /// Waits for QEMU to listen.
    pub(crate) fn connect(path: &Path) -> Self {
        let mut socket = None;
        eventually("the monitor", || {
            socket = UnixStream::connect(path).ok();
            socket.is_some()
        });
        let mut monitor = Self(BufReader::new(socket.unwrap()));
        monitor.run("qmp_capabilities", json!({}));
        monitor
    }

    fn message(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        let lines = (&mut self.0).lines();
        lines
            .map(|line| serde_json::from_str(&line.unwrap()).unwrap())
            .find(wanted)
            .unwrap()
    }

    pub(crate) fn send(&mut self, command: &str, arguments: Value) {
        let request = json!({ "execute": command, "arguments": arguments, "id": command });
        (self.0.get_mut().write_all(request.to_string().as_bytes())).unwrap();
    }

    /// What a command returns, if it succeeds.
    #[track_caller]
    pub(crate) fn run(&mut self, command: &str, arguments: Value) -> Value {
        self.send(command, arguments);
        let mut answer = self.message(|message| message["id"] == command);
        assert!(answer["error"].is_null(), "{answer}");
        answer["return"].take()
    }

    pub(crate) fn reset(&mut self) {
        self.send("system_reset", json!({}));
        self.message(|message| message["event"] == "RESET");
    }

    /// Migrates the machine to a QEMU that was started with `-incoming defer`, through a socket at `path`.
    pub(crate) fn migrate(&mut self, target: &mut Self, path: &Path) {
        let uri = json!({ "uri": format!("unix:{}", path.display()) });
        target.run("migrate-incoming", uri.clone());
        self.run("migrate", uri);
        self.wait_for_migration();
        target.wait_for_migration();
    }

    pub(crate) fn wait_for_migration(&mut self) {
        eventually("the migration", || {
            let progress = self.run("query-migrate", json!({}));
            assert_ne!(progress["status"], "failed", "{progress}");
            progress["status"] == "completed"
        });
    }
}
