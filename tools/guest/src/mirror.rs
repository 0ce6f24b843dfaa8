//! Where Debian's packages come from.

use std::process::Command;

use crate::Result;
use crate::tool::run;

/// For a host that is not Debian. Signatures protect what is fetched.
const CURRENT: &str = "http://deb.debian.org/debian/";
/// Where a suite goes when it leaves the mirrors.
const RETIRED: &str = "http://archive.debian.org/debian/";

/// The mirrors to ask for a suite, in order.
pub(crate) fn candidates() -> Result<Vec<String>> {
    let chosen = std::env::var("EHCA_DEBIAN_MIRROR").unwrap_or_default();
    if !chosen.trim().is_empty() {
        return Ok(chosen.split_whitespace().map(String::from).collect());
    }
    let mut apt = Command::new("apt-get");
    apt.args(["indextargets", "--no-release-info", "--format"]);
    let sources = run(apt.arg("$(RELEASE) $(COMPONENT) $(REPO_URI)"))?;
    let own = mirror_among(&sources).unwrap_or(CURRENT);
    Ok([own, RETIRED].map(String::from).into())
}

fn mirror_among(sources: &str) -> Option<&str> {
    const RELEASES: [&str; 8] = [
        "bookworm",
        "trixie",
        "forky",
        "sid",
        "oldstable",
        "stable",
        "testing",
        "unstable",
    ];
    // Other vendors name their suites `stable` or `bookworm` too, and on Ubuntu those are the only
    // matches. So `stable` counts only if its address has "debian", and one that ends with it wins.
    (sources.lines())
        .filter_map(|line| line.split_once(" main "))
        .filter(|(release, _)| RELEASES.contains(release))
        .filter(|(release, address)| !release.ends_with("stable") || address.contains("debian"))
        .map(|(_, address)| address)
        .min_by_key(|address| !address.ends_with("/debian/"))
}

#[cfg(test)]
mod tests {
    use super::mirror_among;

    #[test]
    fn the_mirror_is_debians_main_archive_among_other_sources() {
        let sources = "stable main https://vendor.example/apt/\n\
                       bookworm-security main http://mirror.example/debian-security/\n\
                       bookworm stable https://engine.example/linux/debian/\n\
                       bookworm main http://mirror.example/debian/\n";
        assert_eq!(mirror_among(sources), Some("http://mirror.example/debian/"));
        let ubuntu = "noble main http://m.example/ubuntu/\nstable main https://vendor.example/apt/";
        assert_eq!(mirror_among(ubuntu), None);
    }
}
