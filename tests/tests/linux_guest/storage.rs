//! Linux's storage clients, unmodified. What they write must reach the server and come back.

use std::time::Duration;

use ehca_device::{Action, Fault};
use ehca_guest::{Guest, quote};

use crate::lab::{Lab, eventually};

const NEW_DATA: &str = "head -c 8M /dev/urandom >/tmp/data && sha256sum </tmp/data";

/// Writes past every cache: whole commands, then unaligned ones, then some small enough to go inline.
fn write_to(path: &str) -> String {
    let dd = format!("dd if=/tmp/data of={path} oflag=direct conv=notrunc,fsync status=none");
    format!("{dd} bs=1M skip=1 seek=1 && {dd} bs=60K count=18 && {dd} bs=4K count=16")
}

fn sum_of(guest: &Guest, path: &str, flags: &str) -> String {
    let dd = format!("dd if={path} bs=1M count=8 status=none {flags}");
    guest
        .check(&format!("set -o pipefail; {dd} | sha256sum"))
        .unwrap()
}

/// A file on the server, and the path by which the client reaches it.
struct Store<'a> {
    server: &'a Guest,
    client: &'a Guest,
    file: &'a str,
    path: String,
}

impl<'a> Store<'a> {
    fn new(server: &'a Guest, file: &'a str, client: &'a Guest, path: &str) -> Self {
        Self {
            server,
            client,
            file,
            path: path.into(),
        }
    }

    /// `disturb` runs while the write does.
    fn round_trip(&self, disturb: impl FnOnce()) {
        let written = self.client.check(NEW_DATA).unwrap();
        let writing = self.client.spawn(&write_to(&self.path)).unwrap();
        disturb();
        writing.check().unwrap();
        assert_eq!(sum_of(self.server, self.file, ""), written);
        assert_eq!(sum_of(self.client, &self.path, "iflag=direct"), written);
    }
}

fn nvme_disk<'a>(server: &'a Guest, client: &'a Guest) -> Store<'a> {
    let (address, file) = (server.address(), "/tmp/nvme");
    let serve = format!("truncate -s 32M {file} && ehca-nvme serve {address} {file}");
    server.check(&serve).unwrap();
    let path = client
        .check(&format!("ehca-nvme connect {address}"))
        .unwrap();
    Store::new(server, file, client, path.trim())
}

fn disconnect(disk: &Store) {
    disk.client
        .check(&format!("ehca-nvme disconnect {}", disk.path))
        .unwrap();
}

pub(crate) fn nvme(server: &Guest, client: &Guest) {
    let disk = nvme_disk(server, client);
    disk.round_trip(|| ());
    disconnect(&disk);
}

pub(crate) fn nvme_with_faults(lab: &Lab, server: &Guest, client: &Guest) {
    let disk = nvme_disk(server, client);
    let mut control = lab.control();
    disk.round_trip(|| ());

    control.inject(Fault::new(Action::Drop).rate(0.01)).unwrap();
    disk.round_trip(|| ());
    assert!(lab.status().faults[0].fired > 10);
    control.clear_faults().unwrap();

    // Slow packets keep the write going until the link is down. It stays so until the host gives up.
    let delay = Action::Delay(Duration::from_millis(20));
    control.inject(Fault::new(delay)).unwrap();
    let before = lab.bytes_sent();
    disk.round_trip(|| {
        eventually("data flows", || lab.bytes_sent() > before + (64 << 10));
        control.set_link(0, 1, false).unwrap();
        let recovering = "until dmesg | grep -q 'nvme.*Reconnecting'; do sleep 1; done";
        client.check(recovering).unwrap();
        control.clear_faults().unwrap();
        control.set_link(0, 1, true).unwrap();
    });
    let log = client.check("dmesg").unwrap();
    assert!(log.contains("Successfully reconnected"), "{log}");
    disconnect(&disk);
}

fn run_script(guest: &Guest, script: &str, arguments: &str) -> String {
    guest
        .check(&format!("bash -c {} bash {arguments}", quote(script)))
        .unwrap()
}

pub(crate) fn srp(server: &Guest, client: &Guest) {
    let file = "/tmp/scsi";
    // An initiator's name is an extension of 0 and then its port's GUID.
    let name = "sed 's/://g; s/^fe80/0x0000/' /sys/class/infiniband/ehca0/ports/1/gids/0";
    let arguments = format!("{file} {}", client.check(name).unwrap());
    let target = run_script(server, include_str!("srp-target.sh"), &arguments);
    let connect = format!(
        "modprobe -a ib_srp sd_mod && printf {} >/sys/class/infiniband_srp/srp-ehca0-1/add_target \
         && until [ -b /dev/sda ]; do sleep 0.2; done",
        target.trim()
    );
    client.check(&connect).unwrap();
    Store::new(server, file, client, "/dev/sda").round_trip(|| ());
}

pub(crate) fn nfs(server: &Guest, client: &Guest) {
    run_script(server, include_str!("nfs-server.sh"), "/export");
    let (address, own) = (server.address(), client.address());
    let options = format!("vers=4.2,proto=rdma,port=20049,addr={address},clientaddr={own}");
    let mount = format!(
        "modprobe -a nfsv4 rpcrdma && mkdir -p /mnt && mount -t nfs4 -o {options} {address}:/ /mnt"
    );
    client.check(&mount).unwrap();
    Store::new(server, "/export/file", client, "/mnt/file").round_trip(|| ());
    client.check("umount /mnt").unwrap();
}
