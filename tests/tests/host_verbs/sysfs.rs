//! The device in `/sys` and `/dev`.

use crate::compiler::compile;
use crate::sandbox::Sandbox;

#[test]
fn every_way_to_a_file_finds_the_device() {
    let fortified = [
        "-O2",
        "-D_FORTIFY_SOURCE=2",
        "-D_FILE_OFFSET_BITS=64",
        "paths.c",
    ];
    for (name, arguments) in [("paths", &fortified[3..]), ("paths-fortified", &fortified)] {
        let sandbox = Sandbox::new();
        sandbox.install(&compile("cc", name, arguments), name);
        sandbox.check(&[&format!("./{name}")]);
    }
}

#[test]
fn every_attribute_has_a_line_of_text() {
    let script =
        "find /sys/class/infiniband /sys/class/infiniband_verbs -type f -exec grep -c . {} +";
    let counts = Sandbox::new().check(&["sh", "-c", script]);
    assert!(
        counts.lines().count() > 60 && counts.lines().all(|line| line.ends_with(":1")),
        "{counts}"
    );
}

#[test]
fn a_port_shows_its_present_state() {
    let script = r#"cd /sys/class/infiniband/ehca0/ports && read -r before <2/state &&
        "$OLDPWD/ehca" fault --dir "$EHCA_DIR" link down --adapter 0 --port 2 >/dev/null &&
        read -r after <2/state && echo "$before, $after""#;
    assert_eq!(
        Sandbox::new().check(&["sh", "-c", script]),
        "4: ACTIVE, 1: DOWN\n"
    );
}

#[test]
#[ignore = "needs infiniband-diags"]
fn ibstat_shows_the_adapter() {
    let output = Sandbox::new().check(&["/usr/sbin/ibstat"]);
    for line in [
        "CA 'ehca0'",
        "CA type: eHCA",
        "Base lid: 3",
        "Port GUID: 0x0002550000000102",
    ] {
        assert!(output.contains(line), "{output}");
    }
    assert_eq!(output.matches("State: Active").count(), 2, "{output}");
}

#[test]
fn no_directory_is_open_to_strangers_whatever_the_umask() {
    let check = r#"find "$EHCA_DIR" "${EHCA_SYSFS%/*}" -type d -perm /022; case $LD_PRELOAD in "$TMPDIR"/*) echo exposed;; esac"#;
    // Anyone could rename a directory in this one, and put another library in its place.
    let script =
        r#"umask 0 && mkdir open && TMPDIR=$PWD/open LD_PRELOAD= ./ehca exec -- sh -c "$0""#;
    assert_eq!(Sandbox::new().check(&["sh", "-c", script, check]), "");
}
