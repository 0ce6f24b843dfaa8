//! What programs under `ehca exec` find in `/sys` and `/dev`. This serves the `ehca` command and its
//! verbs library, and is no stable interface.
//!
//! The command makes a real directory tree, and the library redirects paths into it, so every way of
//! listing a directory works. Each process has an adapter of its own, so a file whose text depends on
//! the adapter is empty in the tree, and the library supplies the text when the file is opened.

#![forbid(unsafe_code)]
#![doc(hidden)]

mod counters;
mod live;

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use ehca_mmio::bar0::{DEVICE_ID, VENDOR_ID};
pub use live::{Adapter, LiveAttribute, could_be_live, live_attributes};

/// The environment variable that names the directory of the subnet's sockets.
pub const DIRECTORY_VARIABLE: &str = "EHCA_DIR";
/// The environment variable that names the socket by which a program that has dropped root joins.
pub const PASS_VARIABLE: &str = "EHCA_PASS";
/// The environment variable that names the root of the tree.
pub const ROOT_VARIABLE: &str = "EHCA_SYSFS";
/// The environment variable that gives programs an address on the guests' IPoIB network.
pub const IPOIB_VARIABLE: &str = "EHCA_IPOIB";

/// The device's directory.
pub const DEVICE_PATH: &str = "/sys/class/infiniband/ehca0";
/// The directory of its verbs node.
pub const VERBS_PATH: &str = "/sys/class/infiniband_verbs/uverbs0";
/// The node that libibverbs would open.
pub const VERBS_NODE: &str = "/dev/infiniband/uverbs0";
/// The node that librdmacm opens.
pub const CM_NODE: &str = "/dev/infiniband/rdma_cm";
/// For each port, the nodes that libibumad opens: that for datagrams, and that of a subnet manager.
pub const MANAGEMENT_NODES: [(u8, &str, &str); 2] = [
    (1, "/dev/infiniband/umad0", "/dev/infiniband/issm0"),
    (2, "/dev/infiniband/umad1", "/dev/infiniband/issm1"),
];
/// The version of the PCI function's firmware interface, as the guest driver prints it.
pub const FIRMWARE_VERSION: &str = "1.0.0";

const PORTS: [u8; 2] = [1, 2];

/// Whether an absolute path leads into the tree. Real adapters are hidden behind it.
#[inline]
pub fn covers(path: &[u8]) -> bool {
    let mut parts = (path.split(|&byte| byte == b'/')).filter(|part| !matches!(*part, b"" | b"."));
    let mut next = || parts.next().unwrap_or_default();
    match next() {
        b"dev" => next() == b"infiniband",
        b"sys" if next() == b"class" => match next() {
            b"misc" => next() == b"rdma_cm",
            class => class.starts_with(b"infiniband"),
        },
        _ => false,
    }
}

/// The files whose text is the same for every adapter.
fn constant_attributes(interface: Option<&str>) -> Vec<(String, String)> {
    let device = |name: &str, text: &str| (format!("{DEVICE_PATH}/{name}"), text.to_owned());
    let mut all = vec![
        device("node_type", "1: CA"),
        device("node_desc", "Emulated eHCA"),
        device("hca_type", "eHCA"),
        device("board_id", "ehca"),
        device("fw_ver", FIRMWARE_VERSION),
        device("device/vendor", &format!("{VENDOR_ID:#06x}")),
        device("device/device", &format!("{DEVICE_ID:#06x}")),
        device("device/numa_node", "-1"),
        (format!("{VERBS_PATH}/ibdev"), "ehca0".into()),
        (format!("{VERBS_PATH}/abi_version"), "1".into()),
        ("/sys/class/infiniband_verbs/abi_version".into(), "6".into()),
        ("/sys/class/misc/rdma_cm/abi_version".into(), "4".into()),
    ];
    let mut add = |port, name: &str, text| all.push(device(&format!("ports/{port}/{name}"), text));
    if let Some(interface) = interface {
        add(1, "link_layer", "Ethernet");
        for index in 0..=1 {
            add(1, &format!("gid_attrs/types/{index}"), "RoCE v2");
            add(1, &format!("gid_attrs/ndevs/{index}"), interface);
        }
    } else {
        for port in PORTS {
            add(port, "link_layer", "InfiniBand");
            add(port, "gid_attrs/types/0", "IB/RoCE v1");
        }
        all.push(("/sys/class/infiniband_mad/abi_version".into(), "5".into()));
        for (port, node) in management_nodes() {
            let directory = node.replace("/dev/infiniband", "/sys/class/infiniband_mad");
            all.push((format!("{directory}/ibdev"), "ehca0".into()));
            all.push((format!("{directory}/port"), port.to_string()));
        }
    }
    all
}

fn management_nodes() -> impl Iterator<Item = (u8, &'static str)> {
    (MANAGEMENT_NODES.into_iter())
        .flat_map(|(port, datagrams, manager)| [(port, datagrams), (port, manager)])
}

/// Makes the tree under `root`. It holds no secret, so a program can read it whichever user it becomes.
/// `root` must be private to start with, and is opened to others only when the tree is complete.
/// With an `interface`, the adapter has one port, which speaks RoCE there.
pub fn create(root: &Path, interface: Option<&str>) -> io::Result<()> {
    let place = |path: &str| -> io::Result<_> {
        let path = root.join(path.trim_start_matches('/'));
        make_directories(root, path.parent().unwrap_or(root))?;
        Ok(path)
    };
    let constant = constant_attributes(interface).into_iter();
    let live = live_attributes().filter(|attribute| attribute.exists(interface.is_some()));
    let live = live.map(|attribute| (attribute.to_string(), String::new()));
    for (path, text) in constant.map(|(path, text)| (path, text + "\n")).chain(live) {
        let path = place(&path)?;
        fs::write(&path, text)?;
        fs::set_permissions(path, Permissions::from_mode(0o444))?;
    }
    for (_, node) in management_nodes().filter(|_| interface.is_none()) {
        symlink("/dev/null", place(node)?)?;
    }
    let device = |name: &str| format!("{DEVICE_PATH}/device/{name}");
    let interface = interface.unwrap_or("lo");
    let links = [
        // Programs require character devices that they may read and write.
        (VERBS_NODE.into(), "/dev/null"),
        (CM_NODE.into(), "/dev/null"),
        (
            format!("{VERBS_PATH}/device"),
            "../../infiniband/ehca0/device",
        ),
        (device("infiniband/ehca0"), "../.."),
        (
            device("infiniband_verbs/uverbs0"),
            "../../../../infiniband_verbs/uverbs0",
        ),
        // Tools look here for an IP address that reaches the device, and for InfiniBand any local one does.
        (
            device(&format!("net/{interface}")),
            &format!("/sys/class/net/{interface}"),
        ),
    ];
    (links.iter()).try_for_each(|(path, target)| symlink(target, place(path)?))?;
    fs::set_permissions(root, Permissions::from_mode(0o755))
}

/// The interface that the tree under `root` was made with.
pub fn interface(root: &Path) -> io::Result<String> {
    let file = root
        .join(&DEVICE_PATH[1..])
        .join("ports/1/gid_attrs/ndevs/1");
    Ok(fs::read_to_string(file)?.trim_end().into())
}

/// Unlike `create_dir_all`, this sets the mode whatever the umask is.
fn make_directories(root: &Path, directory: &Path) -> io::Result<()> {
    if directory == root || directory.exists() {
        return Ok(());
    }
    make_directories(root, directory.parent().unwrap_or(root))?;
    fs::create_dir(directory)?;
    fs::set_permissions(directory, Permissions::from_mode(0o755))
}
