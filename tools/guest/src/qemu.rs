//! QEMU's command line.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::tool::unpacked;
use crate::{Image, tsc};

/// The hardware of one guest.
#[derive(Clone, Debug)]
pub(crate) struct Machine {
    pub(crate) cpus: u32,
    pub(crate) memory_mib: u32,
    pub(crate) iommu: bool,
    pub(crate) kernel_arguments: Vec<String>,
    pub(crate) qemu_arguments: Vec<String>,
    pub(crate) adapters: Vec<PathBuf>,
    pub(crate) shares: Vec<Share>,
}

/// A folder of the host that the guest sees at the same path.
#[derive(Clone, Debug)]
pub(crate) struct Share {
    pub(crate) folder: PathBuf,
    pub(crate) writable: bool,
}

pub(crate) fn program(tree: &Path) -> Command {
    let mut qemu = unpacked(tree, "usr/bin/qemu-system-x86_64");
    let modules = tree.join("usr/lib/x86_64-linux-gnu/qemu");
    qemu.env("QEMU_MODULE_DIR", modules);
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(tree.join(firmware));
    }
    qemu
}

/// Jobs are started and reported on standard input and output. `control` holds their files, the
/// console's log and the socket that the guest's terminal connects to.
pub(crate) fn command(image: &Image, machine: &Machine, control: &Path) -> Command {
    let mut qemu = program(&image.qemu);
    let mut option = |name: &str, value: &str| {
        qemu.args([name, value]);
    };
    // Nested KVM can open and then barely run, so TCG is the only accelerator that always works.
    option("-accel", "tcg,tb-size=256");
    option("-cpu", "max,la57=off");
    option("-smp", &machine.cpus.to_string());
    option("-machine", "q35,memory-backend=ram,sata=off,smbus=off");
    // The server can map guest memory only if it is a shared file.
    let size = machine.memory_mib;
    option(
        "-object",
        &format!("memory-backend-memfd,id=ram,size={size}M,share=on"),
    );
    option("-nic", "none");
    option("-display", "none");
    option("-kernel", &image.kernel.join("vmlinuz").to_string_lossy());
    option("-initrd", &image.kernel.join("initramfs").to_string_lossy());
    let mut arguments = format!("{KERNEL_ARGUMENTS} tsc_early_khz={}", tsc::khz());
    if machine.iommu {
        // Only in caching mode does the guest report new mappings, which QEMU must pass on.
        option("-device", "intel-iommu,caching-mode=on");
        arguments += " intel_iommu=on";
    }
    for argument in &machine.kernel_arguments {
        arguments = format!("{arguments} {argument}");
    }
    option("-append", &arguments);

    let dir = escape(control);
    option(
        "-chardev",
        &format!("file,id=console,path={dir}/console.log"),
    );
    option("-serial", "chardev:console");
    option("-device", "virtio-serial-pci");
    option("-chardev", "stdio,id=jobs,signal=off");
    option("-device", "virtserialport,chardev=jobs,nr=1");
    option(
        "-chardev",
        &format!("socket,id=tty,path={dir}/tty,server=on,wait=off"),
    );
    option("-device", "virtconsole,chardev=tty");

    option("-virtfs", &export(&image.cache.folder, "cache", false));
    option("-virtfs", &export(control, "control", true));
    for (index, share) in machine.shares.iter().enumerate() {
        option(
            "-virtfs",
            &export(&share.folder, &format!("share{index}"), share.writable),
        );
    }
    for socket in &machine.adapters {
        let socket = json!({"type": "unix", "path": socket.to_string_lossy()});
        // QEMU gives up for good on a server that takes longer than this many milliseconds.
        let device = json!({"driver": "vfio-user-pci", "socket": socket, "x-msg-timeout": 600_000});
        option("-device", &device.to_string());
    }
    qemu.arg("-nodefaults").args(&machine.qemu_arguments);
    qemu
}

/// A panic restarts the guest, which the host notices. The timer options keep the clock on the
/// TSC and let a guest boot on a busy host. Clearing every page as it is allocated is slow under TCG.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 tsc=reliable no_timer_check \
     mitigations=off cryptomgr.notests nosoftlockup init_on_alloc=0";

fn export(folder: &Path, tag: &str, writable: bool) -> String {
    let (path, read_only) = (escape(folder), if writable { "off" } else { "on" });
    format!(
        "local,path={path},mount_tag={tag},security_model=none,multidevs=remap,readonly={read_only}"
    )
}

/// A comma in the value of an option is written twice.
fn escape(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folders_name_cannot_add_an_option() {
        let option = export(Path::new("/data,readonly=off"), "share0", false);
        assert!(option.starts_with("local,path=/data,,readonly=off,mount_tag="));
    }
}
