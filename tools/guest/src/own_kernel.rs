//! A kernel that the user has built, in place of Debian's.

use std::fs;
use std::path::Path;

use crate::cache::path_for_make;
use crate::error::At;
use crate::image::{INITRAMFS, make_initramfs};
use crate::tool::{run, script};
use crate::{Error, Image, Progress, Result};

const INSTALL: &str = include_str!("../boot/install-kernel.sh");
/// What a guest cannot boot or take commands without. Each may be built in or a module.
const NEEDED_OPTIONS: &str = "X86_64 MODULES BLK_DEV_INITRD BINFMT_ELF BINFMT_SCRIPT DEVTMPFS \
    PROC_FS SYSFS TMPFS UNIX98_PTYS INET PCI_MSI SERIAL_8250_CONSOLE VIRTIO_PCI VIRTIO_CONSOLE \
    NET_9P_VIRTIO 9P_FS OVERLAY_FS";

impl Image {
    /// Like [`Image::prepare`], with the kernel and modules that `make` has left in the folder `build`.
    /// Modules for it are compiled with the host's `gcc`.
    pub fn with_own_kernel(build: impl AsRef<Path>, progress: Progress) -> Result<Self> {
        let build = build.as_ref();
        let build = path_for_make(&build.canonicalize().at(build)?, "move it to")?;
        let unbuilt = |name: &str| {
            let build = build.display();
            Error::Invalid(format!("{build} has no {name}: run `make` there first"))
        };
        let read = |name| fs::read_to_string(build.join(name)).map_err(|_| unbuilt(name));
        check_options(&read(".config")?)?;
        let release = read("include/config/kernel.release")?.trim().to_owned();

        // A change to the kernel or to any module makes a new entry in the cache.
        let order = read("modules.order")?;
        let modules = (order.lines()).map(|line| Path::new(line).with_extension("ko"));
        let times = (modules.chain(["arch/x86/boot/bzImage".into()])).map(|file| {
            let time = fs::metadata(build.join(&file)).and_then(|found| found.modified());
            time.map_err(|_| unbuilt(&file.to_string_lossy()))
        });
        let times = times.collect::<Result<Vec<_>>>()?;

        Self::with_kernel_from(progress, |cache, root| {
            let recipe = (&build, times, INSTALL, INITRAMFS);
            let tree = cache.entry("own-kernel", recipe, |tree| {
                progress(&format!("Installing Linux {release}"));
                let mut install = script(INSTALL);
                run(install
                    .arg(root)
                    .arg(&build)
                    .arg(&release)
                    .current_dir(tree))?;
                make_initramfs(tree, root, &release)
            })?;
            Ok((tree, release))
        })
    }
}

fn check_options(config: &str) -> Result<()> {
    let is_set = |option: &str| {
        let prefix = format!("CONFIG_{option}=");
        (config.lines()).any(|line| matches!(line.strip_prefix(&prefix), Some("y" | "m")))
    };
    let missing: Vec<_> = (NEEDED_OPTIONS.split_whitespace())
        .filter(|option| !is_set(option))
        .map(|option| format!("CONFIG_{option}"))
        .collect();
    match missing.is_empty() {
        true => Ok(()),
        false => Err(Error::Invalid(format!(
            "a guest's kernel needs {}",
            missing.join(", ")
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_missing_option_is_named() {
        let lines = (NEEDED_OPTIONS.split_whitespace()).map(|it| format!("CONFIG_{it}=y\n"));
        let config: String = lines.collect();
        check_options(&config.replace("9P_FS=y", "9P_FS=m")).unwrap();
        let lacking = (config.replace("CONFIG_9P_FS=y", "# CONFIG_9P_FS is not set"))
            .replace("CONFIG_TMPFS=", "CONFIG_TMPFS_XATTR=");
        assert_eq!(
            check_options(&lacking).unwrap_err().to_string(),
            "a guest's kernel needs CONFIG_TMPFS, CONFIG_9P_FS"
        );
    }
}
