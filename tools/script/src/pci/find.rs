//! Choosing PCI functions in sysfs.

use std::path::{Path, PathBuf};
use std::{fs, io};

use ehca_mmio::bar0::{CLASS, DEVICE_ID, VENDOR_ID};

use super::naming;

const DEVICES: &str = "/sys/bus/pci/devices";

/// The sysfs folders of the functions at `addresses`, or with none given, of every free eHCA.
pub(crate) fn find(addresses: &[String]) -> io::Result<Vec<PathBuf>> {
    find_in(Path::new(DEVICES), addresses)
}

fn find_in(devices: &Path, addresses: &[String]) -> io::Result<Vec<PathBuf>> {
    let refuse = |message: String| Err(io::Error::other(message));
    let entries = fs::read_dir(devices).map_err(naming(devices))?;
    let mut all = (entries.map(|entry| Ok(entry?.path()))).collect::<io::Result<Vec<_>>>()?;
    all.sort();
    let holds = |folder: &Path, file, value: String| {
        fs::read_to_string(folder.join(file)).is_ok_and(|text| text.trim() == value)
    };
    let mut chosen = Vec::new();
    for address in addresses {
        let address = address.to_ascii_lowercase();
        let is_it = |folder: &&PathBuf| {
            folder.ends_with(&address) || folder.ends_with(format!("0000:{address}"))
        };
        match all.iter().find(is_it) {
            Some(folder) if chosen.contains(folder) => {
                return refuse(format!("{address} is named twice"));
            }
            Some(folder) if holds(folder, "class", format!("{:#08x}", CLASS)) => {
                chosen.push(folder.clone());
            }
            Some(_) => return refuse(format!("{address} is not an InfiniBand controller")),
            None => return refuse(format!("there is no PCI function {address:?}")),
        }
    }
    let is_bound = |folder: &PathBuf| folder.join("driver").exists();
    if addresses.is_empty() {
        let ids = [("vendor", VENDOR_ID), ("device", DEVICE_ID)];
        all.retain(|folder| {
            ids.iter()
                .all(|(file, id)| holds(folder, file, format!("{id:#06x}")))
        });
        let any_is_free = !all.iter().all(is_bound);
        chosen.extend(
            all.into_iter()
                .filter(|folder| !any_is_free || !is_bound(folder)),
        );
    }
    if let Some(folder) = chosen.iter().find(|folder| is_bound(folder)) {
        let (folder, address) = (
            folder.display(),
            folder.file_name().unwrap_or_default().display(),
        );
        return refuse(format!(
            "a kernel driver has {address}: write that address to {folder}/driver/unbind"
        ));
    }
    if chosen.is_empty() {
        return refuse(format!(
            "no PCI function is {VENDOR_ID:04x}:{DEVICE_ID:04x}: --pci works inside a guest that has an eHCA"
        ));
    }
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_free_ehca_is_chosen() {
        let devices = tempfile::tempdir().unwrap();
        let add = |address: &str, files: &[(&str, &str)]| {
            let folder = devices.path().join(address);
            fs::create_dir_all(&folder).unwrap();
            files
                .iter()
                .for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
            folder
        };
        let find = |addresses: &[&str]| {
            let addresses: Vec<_> = addresses.iter().map(|&address| address.into()).collect();
            find_in(devices.path(), &addresses).map_err(|error| error.to_string())
        };
        let ehca = [
            ("vendor", "0x1014\n"),
            ("device", "0xe4ca\n"),
            ("class", "0x020700\n"),
        ];
        add(
            "0000:00:01.0",
            &[("vendor", "0x1af4\n"), ("class", "0x010000\n")],
        );
        assert!(
            find(&[])
                .unwrap_err()
                .contains("no PCI function is 1014:e4ca")
        );
        add("0000:00:02.0", &ehca);
        add("0000:00:02.0", &[("driver", "")]);
        assert!(
            find(&[])
                .unwrap_err()
                .contains("a kernel driver has 0000:00:02.0")
        );

        let free = vec![add("0000:00:0a.0", &ehca)];
        assert_eq!(find(&[]).unwrap(), free);
        assert_eq!(find(&["00:0A.0"]).unwrap(), free);
        for (addresses, reason) in [
            (&["00:01.0"][..], "not an InfiniBand controller"),
            (&["00:02.0"], "a kernel driver has"),
            (&["00:09.0"], "no PCI function"),
            (&["00:0a.0", "0000:00:0a.0"], "named twice"),
        ] {
            assert!(
                find(addresses).unwrap_err().contains(reason),
                "{addresses:?}"
            );
        }
    }
}
