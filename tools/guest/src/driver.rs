//! Our kernel module and rdma-core provider, built for an image.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::archive::Archive;
use crate::cache::Cache;
use crate::error::At;
use crate::image::ROOT_SUITE;
use crate::tool::{run, script, write};
use crate::{Error, Image, Progress, Result};

macro_rules! sources {
    ($($path:literal)*) => { &[$(($path, include_str!(concat!("../linux/", $path)))),*] };
}

/// An installed `ehca` has no source tree, so it carries these.
const SOURCES: &[(&str, &str)] = sources![
    "Makefile" "dkms.conf" "bin/ehca-benchmark" "bin/ehca-nvme" "bin/ehca-soft-roce" "bin/ehca-up"
    "include/ehca.h" "include/ehca_abi.h" "include/ehca_rings.h"
    "module/Kbuild" "module/compat.h" "module/cq.c" "module/device.c" "module/events.c" "module/hypercall.c"
    "module/ib_ehca.h" "module/mad.c" "module/main.c" "module/memory.c" "module/post.c" "module/qp.c"
    "module/qp_attr.c" "module/queue.c"
    "provider/Makefile" "provider/config.h" "provider/context.c" "provider/cq.c"
    "provider/post.c" "provider/provider.h" "provider/qp.c"
];
const BUILD: &str = include_str!("../boot/build-driver.sh");

/// No Debian package has a provider's private headers, but this crate holds rdma-core's source.
const HEADER_MANIFEST: &str = r#"
[package]
name = "headers"
edition = "2021"
[lib]
path = "lib.rs"
[dependencies]
ibverbs-sys = "=0.3.2"
[workspace]
"#;
const HEADER_PARTS: &str = "CMakeLists.txt buildlib ccan kernel-headers libibverbs util";

/// The driver, ready to be laid over the image that it was built for.
#[derive(Clone, Debug)]
pub struct Driver {
    pub(crate) tree: PathBuf,
}

impl Driver {
    /// Builds the module and the provider, unless the cache has them.
    pub fn build(image: &Image, progress: Progress) -> Result<Self> {
        let cache = &image.cache;
        let headers = cache.entry(
            "headers",
            (HEADER_MANIFEST, HEADER_PARTS, ROOT_SUITE),
            |tree| fetch_headers(cache, tree, progress),
        )?;
        let recipe = (SOURCES, BUILD, &image.kernel, &image.root);
        let tree = cache.entry("driver", recipe, |tree| {
            progress(&format!("Building the driver for Linux {}", image.release));
            for (path, text) in SOURCES {
                write(tree.join("usr/src/ehca").join(path), text)?;
            }
            let mut build = script(BUILD);
            build.arg(&image.kernel).arg(&image.root);
            run(build.arg(&image.release).arg(&headers).current_dir(tree)).map(drop)
        })?;
        Ok(Self { tree })
    }
}

fn fetch_headers(cache: &Cache, tree: &Path, progress: Progress) -> Result<()> {
    let public = Archive::open(cache, ROOT_SUITE, progress)?;
    public.extract("libibverbs-dev", tree)?;

    progress("Downloading rdma-core's private headers");
    write(tree.join("Cargo.toml"), HEADER_MANIFEST)?;
    let mut cargo = Command::new("cargo");
    let listing = run(cargo
        .args(["metadata", "--format-version=1"])
        .current_dir(tree))?;
    let source = vendored_source(&listing)
        .ok_or_else(|| Error::Invalid("cargo did not fetch ibverbs-sys".into()))?;
    let copy = tree.join("rdma-core");
    std::fs::create_dir(&copy).at(&copy)?;
    let parts = HEADER_PARTS.split(' ').map(|part| source.join(part));
    run(Command::new("cp").arg("-R").args(parts).arg(copy)).map(drop)
}

fn vendored_source(listing: &str) -> Option<PathBuf> {
    let listing: serde_json::Value = serde_json::from_str(listing).ok()?;
    let mut packages = listing["packages"].as_array()?.iter();
    let package = packages.find(|package| package["name"] == "ibverbs-sys")?;
    Some(Path::new(package["manifest_path"].as_str()?).with_file_name("vendor/rdma-core"))
}

#[cfg(test)]
mod tests {
    use super::SOURCES;

    #[test]
    fn dkms_knows_the_crates_version() {
        let (_, settings) = SOURCES.iter().find(|file| file.0 == "dkms.conf").unwrap();
        let line = concat!("PACKAGE_VERSION=", env!("CARGO_PKG_VERSION"));
        assert!(settings.lines().any(|found| found == line));
    }
}
