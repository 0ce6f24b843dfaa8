//! Checks that take too long for CI.

use ehca_guest::Kernel;

use crate::conformance::Conformance;
use crate::lab::{Lab, step};
use crate::{recovery, stock, storage};

#[test]
#[ignore = "downloads QEMU and Debian"]
fn data_is_stored_over_nvme_srp_and_nfs() {
    let lab = Lab::new(2);
    let (old, new) = lab.boot_oldest_and_newest(&["nfs-kernel-server"], |guest| guest);
    step("NVMe-oF", || storage::nvme(&old, &new));
    step("SRP", || storage::srp(&old, &new));
    step("NFS", || storage::nfs(&old, &new));
    lab.assert_no_mistakes();
    recovery::assert_not_tainted(&old);
    recovery::assert_not_tainted(&new);
}

#[test]
#[ignore = "downloads QEMU and Debian"]
fn both_kernels_work_behind_an_iommu() {
    let lab = Lab::new(2);
    let (old, new) = lab.boot_oldest_and_newest(&[], |guest| guest.iommu(true));
    for guest in [&old, &new] {
        let domain = guest.check("cat /sys/class/infiniband/ehca0/device/iommu_group/type");
        assert!(domain.unwrap().starts_with("DMA"));
    }
    step("ping-pongs", || stock::ping_pongs(&old, &new));
    step("rping", || stock::rping(&old, &new));
    step("IPoIB", || stock::ipoib(&old, &new));
    step("NVMe-oF", || storage::nvme(&old, &new));
    lab.assert_no_mistakes();
    recovery::assert_not_tainted(&old);
    recovery::assert_not_tainted(&new);
}

#[test]
#[ignore = "downloads QEMU and Debian"]
fn soft_roce_gives_the_same_answers() {
    let lab = Lab::new(1);
    let guest = lab.guest(0, Kernel::Newest).boot().unwrap();
    Conformance::compile(&lab).check_soft_roce(&guest);
}
