//! Guests booted by `ehca pseries`, and driven through `guest/init.c` on their consoles.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use tempfile::NamedTempFile;

use crate::host::{Process, QEMU, Subnet, ehca, eventually};
use crate::initramfs::KERNELS;

/// The guests' addresses on their first ports.
pub(crate) const A: &str = "10.0.0.1";
pub(crate) const B: &str = "10.0.0.2";

const DRIVER: &str = "/sys/bus/ibmebus/drivers/ehca";
const DEVICE: &str = "23000100.lhca";

/// The kernel's own complaints, and those of IBM's driver.
const TROUBLE: [&str; 7] = [
    "Oops",
    "BUG",
    "WARNING: at",
    "Call Trace",
    "irq_desc",
    "EHCA_ERR",
    "EHCA_WARN",
];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Datagram,
    Connected,
}

pub(crate) struct Guest {
    name: String,
    console: Process,
    /// Kernel messages that no test has accounted for.
    log: String,
    closes_connections: bool,
    _initramfs: NamedTempFile,
}

impl Guest {
    /// Starts to boot. [`finish`](Self::finish) waits for init.
    pub(crate) fn launch(
        name: &str,
        command: &mut Command,
        kernel: &Path,
        initramfs: &[u8],
    ) -> Self {
        Self::launch_with(name, command, (kernel, initramfs), &[])
    }

    /// The same, with more arguments for QEMU.
    pub(crate) fn launch_with(
        name: &str,
        command: &mut Command,
        (kernel, initramfs): (&Path, &[u8]),
        options: &[&str],
    ) -> Self {
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(initramfs).unwrap();
        command
            .args([
                "--memory",
                "256",
                "--append",
                "loglevel=1 panic=0",
                "--qemu",
            ])
            .arg(&*QEMU)
            .arg("--kernel")
            .arg(kernel)
            .arg("--initrd")
            .arg(file.path())
            .arg("--")
            .args(options);
        let console = Process::start(command);
        Self {
            name: name.into(),
            console,
            log: String::new(),
            closes_connections: false,
            _initramfs: file,
        }
    }

    pub(crate) fn start(&mut self, command: &str) {
        println!("{}$ {command}", self.name);
        self.console.write_line(command);
    }

    /// Waits for the running command, and gives its output.
    #[track_caller]
    pub(crate) fn try_finish(&mut self) -> Result<String, String> {
        let mut output = String::new();
        loop {
            let line = self.console.read_line();
            match line.strip_prefix("@exit ") {
                Some("0") => return Ok(output),
                Some(_) => return Err(output),
                None if line.is_empty() => continue,
                None => println!("{}: {line}", self.name),
            }
            assert!(!line.contains("Kernel panic"));
            output += &line;
            output += "\n";
        }
    }

    #[track_caller]
    pub(crate) fn finish(&mut self) -> String {
        match self.try_finish() {
            Ok(output) => output,
            Err(output) => panic!(
                "{output}the command failed; kernel log:\n{}",
                self.read_log()
            ),
        }
    }

    #[track_caller]
    pub(crate) fn try_run(&mut self, command: &str) -> Result<String, String> {
        self.start(command);
        self.try_finish()
    }

    #[track_caller]
    pub(crate) fn run(&mut self, command: &str) -> String {
        self.start(command);
        self.finish()
    }

    /// Starts `rds-serve`, and leaves it running.
    pub(crate) fn serve_rds(&mut self, address: &str) {
        if !self
            .run(&format!("&rds-serve {address}"))
            .contains("serving")
        {
            while self.console.read_line() != "serving" {}
        }
    }

    /// Brings up IPoIB on the first port.
    pub(crate) fn bring_up(&mut self, address: &str, mode: Mode) {
        self.expect_log("port 1 is active");
        if mode == Mode::Connected {
            self.run("put /sys/class/net/ib0/mode connected");
        }
        self.run(&format!("ifup ib0 {address}"));
    }

    pub(crate) fn unbind(&mut self) {
        self.run(&format!("put {DRIVER}/unbind {DEVICE}"));
    }

    pub(crate) fn bind(&mut self) {
        self.run(&format!("put {DRIVER}/bind {DEVICE}"));
    }

    /// IPoIB closes a connection by waiting for "last WQE reached". The driver has that event only from
    /// one that it also logs as an error.
    pub(crate) fn may_close_connections(&mut self) {
        self.closes_connections = true;
    }

    /// Waits until the peer answers, which may take address resolution or a new connection.
    pub(crate) fn reach(&mut self, peer: &str) {
        eventually("a ping", || {
            self.try_run(&format!("ping {peer} 1 56 2000")).is_ok()
        });
    }

    /// How many interrupts the guest has taken from one of the driver's two sources.
    pub(crate) fn interrupts(&mut self, source: &str) -> u64 {
        let table = self.run("cat /proc/interrupts");
        let row = table
            .lines()
            .find(|row| row.ends_with(source))
            .expect(source);
        row.split_whitespace()
            .skip(1)
            .map_while(|count| count.parse::<u64>().ok())
            .sum()
    }

    fn read_log(&mut self) -> &str {
        let more = self.try_run("dmesg").unwrap();
        self.log += &more;
        &self.log
    }

    /// Accounts for every kernel message that holds `text`, and says whether there was one.
    pub(crate) fn take_log(&mut self, text: &str) -> bool {
        let found = self.read_log().contains(text);
        self.log = self
            .log
            .split_inclusive('\n')
            .filter(|line| !line.contains(text))
            .collect();
        found
    }

    #[track_caller]
    pub(crate) fn expect_log(&mut self, text: &str) {
        eventually(text, || self.take_log(text));
    }

    #[track_caller]
    pub(crate) fn assert_untroubled(&mut self) {
        let closes = self.closes_connections;
        let troubled = |line: &&str| {
            TROUBLE.iter().any(|sign| line.contains(sign))
                && !(closes && line.contains("print_error_data"))
        };
        let trouble: Vec<_> = self.read_log().lines().filter(troubled).collect();
        assert!(trouble.is_empty(), "{trouble:#?}");
    }

    /// Waits until QEMU has gone, which it has been told to.
    pub(crate) fn expect_exit(&mut self) {
        self.console.expect_success();
    }

    pub(crate) fn power_off(&mut self) {
        self.start("poweroff");
        self.console.expect_success();
    }
}

/// Two guests, each in its own QEMU, on one `ehca serve`.
pub(crate) struct Pair {
    pub(crate) a: Guest,
    pub(crate) b: Guest,
    pub(crate) subnet: Subnet,
}

impl Pair {
    /// Boots both guests, and waits until they can ping each other.
    pub(crate) fn boot(subnet: Subnet, kernel: &Path, initramfs: &[u8], mode: Mode) -> Self {
        println!("with {}", kernel.display());
        // One guest has two CPUs, so that hypercalls and doorbells also come from two threads.
        let [a, b] = [("a", "0", "1"), ("b", "1", "2")].map(|(name, adapter, cpus)| {
            let mut command = ehca("pseries");
            command
                .args(["--adapter", adapter, "--cpus", cpus, "--dir"])
                .arg(subnet.dir());
            Guest::launch(name, &mut command, kernel, initramfs)
        });
        let mut pair = Self { a, b, subnet };
        for (guest, address) in [(&mut pair.a, A), (&mut pair.b, B)] {
            guest.finish();
            guest.bring_up(address, mode);
        }
        pair.a.reach(B);
        pair.b.reach(A);
        pair
    }

    /// Checks that neither the guests nor the adapters have complained, and that nothing is left.
    pub(crate) fn shut_down(mut self) -> Subnet {
        self.subnet.assert_no_mistakes();
        self.a.assert_untroubled();
        self.b.assert_untroubled();
        for (adapter, guest) in [&mut self.a, &mut self.b].into_iter().enumerate() {
            guest.power_off();
            eventually("the adapter to empty", || {
                self.subnet.resources(adapter) == [0; 4]
            });
        }
        self.subnet
    }
}

/// Runs a test on a fresh pair for each kernel, in conformance mode.
pub(crate) fn with_each_kernel(initramfs: &[u8], mode: Mode, test: impl Fn(&mut Pair)) {
    for kernel in &*KERNELS {
        let mut pair = Pair::boot(Subnet::serve(&["--conformance"]), kernel, initramfs, mode);
        test(&mut pair);
        pair.shut_down();
    }
}
