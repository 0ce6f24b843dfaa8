//! Our Linux module in conformance mode, and then mistakes planted in a copy of it.
//!
//! The copy has them all, and its parameter `plant` turns one on. So one build and one boot serve.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use ehca_device::vfio_user::{Server, adapter_socket};
use ehca_device::{Adapter, Bar, Subnet};
use ehca_guest::{Driver, Guest, Image, Kernel, Module};
use ehca_mmio::qptemm::qpx_sqa;

const PING_PONG: &str = "both ibv_rc_pingpong -n 5";
const QUERIES: &str = "saquery -c; saquery -c; saquery -c";
/// Runs a program's server and its client.
const BOTH: &str = r#"both() {
    "$@" & server=$!
    until ss -Hltn | grep -q 18515; do kill -0 $server || return; sleep 0.1; done
    "$@" 127.0.0.1 && wait $server
}
"#;

struct Plant {
    file: &'static str,
    right: &'static str,
    /// What replaces it. `$ON` holds while the mistake is turned on.
    wrong: &'static str,
    workload: &'static str,
    /// What the status must come to say.
    explanation: &'static str,
}

const PLANTS: &[Plant] = &[
    Plant {
        file: "module/queue.c",
        right: "dma = dma_map_page(",
        wrong: "if ($ON && buffer->count) memset(page_address(page), 0x6b, PAGE_SIZE);\ndma = dma_map_page(",
        workload: PING_PONG,
        explanation: "starts dirty",
    },
    Plant {
        file: "module/queue.c",
        right: "pages + 1 + primary, receive)",
        wrong: "pages + 1 + ($ON ? 0 : primary), receive)",
        workload: PING_PONG,
        explanation: "overlaps the send ring",
    },
    Plant {
        file: "module/qp_attr.c",
        right: "if (mask & IB_QP_DEST_QPN)",
        wrong: "if (mask & IB_QP_DEST_QPN && !$ON)",
        workload: PING_PONG,
        explanation: "this transition needs DEST_QP_NR",
    },
    Plant {
        file: "module/qp_attr.c",
        right: "timeout, attr->timeout)",
        wrong: "timeout, $ON ? swab32(attr->timeout) : attr->timeout)",
        workload: PING_PONG,
        explanation: "in the control block looks little-endian",
    },
    Plant {
        file: "module/qp_attr.c",
        right: "attr->rq_psn & EHCA_PSN_MASK",
        wrong: "($ON ? attr->sq_psn : attr->rq_psn) & EHCA_PSN_MASK",
        workload: PING_PONG,
        explanation: "the ends disagree on the PSN: the peer expects 0",
    },
    Plant {
        file: "module/qp.c",
        right: "EVERY : EHCA_SIGNAL_TYPE_BY_WQE",
        wrong: "EVERY : $ON ? 0 : EHCA_SIGNAL_TYPE_BY_WQE",
        workload: PING_PONG,
        explanation: "is unsignalled and has no completion: the queue pair's signal_type is NO_CQE",
    },
    Plant {
        file: "module/memory.c",
        right: "u64 controls = EHCA_PUT(EHCA_REGION_CONTROLS_ACCESS_WORD, ehca_rights(access))",
        wrong: "u64 controls = EHCA_PUT(EHCA_REGION_CONTROLS_ACCESS_WORD, ehca_rights($ON ? access & IB_ACCESS_LOCAL_WRITE : access))",
        workload: "both ib_write_bw -F -n 5 -s 64",
        explanation: "the peer refused it because the key does not grant the right that the access needs (REMOTE_WRITE",
    },
    Plant {
        file: "module/events.c",
        right: "ehca_store(ehca_registers(cq->queue) + EHCA_CQX_EP, 0);",
        wrong: "if (!$ON) ehca_store(ehca_registers(cq->queue) + EHCA_CQX_EP, 0);",
        workload: "both ibv_rc_pingpong -e -n 500",
        explanation: "an event is still pending",
    },
    Plant {
        file: "include/ehca_rings.h",
        right: "if (READ_ONCE(*wq->kick)",
        wrong: "if (!$ON && READ_ONCE(*wq->kick)",
        workload: QUERIES,
        explanation: "sq_total has moved while sq_kick was set, and no doorbell has followed",
    },
    Plant {
        file: "include/ehca_rings.h",
        right: "writeq(0, wq->doorbell);",
        wrong: "$ON ? writel(0, wq->doorbell) : writeq(0, wq->doorbell);",
        workload: QUERIES,
        explanation: "Only its upper half is written: qpx_sqa",
    },
    Plant {
        file: "module/memory.c",
        right: "int err = ehca_free(dev, mr->handle);",
        wrong: "int err = $ON ? 0 : ehca_free(dev, mr->handle);",
        workload: "rmmod ib_ehca",
        explanation: "resources are left: MR",
    },
    Plant {
        file: "module/main.c",
        right: "pci_set_master(pci);",
        wrong: "if (!$ON) pci_set_master(pci);",
        workload: "insmod /run/ehca/modules/ib_ehca.ko plant=$plant",
        explanation: "it needs DMA, and Bus Master Enable is not set",
    },
    // The kernel never gets over this one, so it comes last.
    Plant {
        file: "module/cq.c",
        right: "ehca_cq_arm(&cq->ring,",
        wrong: "if (!$ON) ehca_cq_arm(&cq->ring,",
        workload: QUERIES,
        explanation: "it is not armed, so its latest",
    },
];

fn build_planted_copy(image: &Image, copy: &Path) -> Module {
    let (source, mut whole) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tools/linux"),
        String::new(),
    );
    for folder in ["include", "module"] {
        fs::create_dir(copy.join(folder)).unwrap();
        for entry in fs::read_dir(source.join(folder)).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            let is_code = name.ends_with(".c") && !name.ends_with(".mod.c");
            if is_code || name.ends_with(".h") || name == "Kbuild" {
                fs::copy(
                    source.join(folder).join(&name),
                    copy.join(folder).join(&name),
                )
                .unwrap();
                whole.extend(is_code.then(|| format!("#include \"{name}\"\n")));
            }
        }
    }
    for (number, plant) in (1..).zip(PLANTS) {
        let text = fs::read_to_string(copy.join(plant.file)).unwrap();
        assert_eq!(text.matches(plant.right).count(), 1, "{}", plant.right);
        let wrong = plant.wrong.replace("$ON", &format!("(plant == {number})"));
        fs::write(copy.join(plant.file), text.replace(plant.right, &wrong)).unwrap();
    }
    // As one file it builds in a tenth of the time.
    let parameter =
        "#include <linux/module.h>\nstatic int plant;\nmodule_param(plant, int, 0644);\n";
    fs::write(copy.join("module/all.c"), parameter.to_owned() + &whole).unwrap();
    let kbuild = fs::read_to_string(copy.join("module/Kbuild")).unwrap();
    fs::write(copy.join("module/Kbuild"), kbuild + "ib_ehca-y := all.o\n").unwrap();
    Module::build(image, copy.join("module"), &|line| eprintln!("{line}")).unwrap()
}

/// Waits until the status has, or lacks, some words five times running, which no passing state does.
fn await_status(subnet: &Subnet, words: &str, is_wanted: bool) {
    let (start, mut looks) = (Instant::now(), 0);
    while looks < 5 {
        std::thread::sleep(Duration::from_millis(if is_wanted { 100 } else { 10 }));
        let status = subnet.status().to_string();
        let line = status.lines().find(|line| line.contains(words));
        looks = if line.is_some() == is_wanted {
            looks + 1
        } else {
            0
        };
        if let (5, Some(line)) = (looks, line) {
            eprintln!("{}", line.trim());
        }
        assert!(
            start.elapsed().as_secs() < 180,
            "waiting on {words:?}:\n{status}"
        );
    }
}

/// Rings for the kernel's own sends, since a process that waits for one cannot be killed.
fn ring_doorbells(adapter: &Adapter) {
    for qp in &adapter.subnet().status().adapters[0].queue_pairs {
        adapter.store(Bar::Pages, qp.page + qpx_sqa::OFFSET, 0);
    }
}

#[test]
#[ignore = "boots a QEMU guest, from Debian's packages"]
fn the_module_has_no_findings_and_each_planted_mistake_is_named() {
    let (scratch, progress) = (tempfile::tempdir().unwrap(), |step: &str| {
        eprintln!("{step}")
    });
    let image = Image::prepare(Kernel::V6_1, &progress).unwrap();
    let driver = Driver::build(&image, &progress).unwrap();
    let planted = build_planted_copy(&image, scratch.path());
    let (subnet, socket) = (Subnet::new(), adapter_socket(scratch.path(), 0));
    subnet.set_conformance(true);
    let mut server = Server::new(&subnet).unwrap();
    server.serve(&socket).unwrap();
    let (_server, adapter) = (server.spawn().unwrap(), subnet.adapter(0).unwrap());
    let guest = Guest::builder(&image)
        .adapter(socket)
        .driver(&driver)
        .boot()
        .unwrap();

    let work = "set -e; ip link set lo up; saquery -t 10000 -c; both ibv_rc_pingpong -e -n 600; both ibv_uc_pingpong -n 5
        both ibv_ud_pingpong -n 5; both ibv_srq_pingpong -n 20 -q 2; both ib_read_bw -F -n 20; rmmod ib_ipoib ib_ehca";
    guest.check(&format!("{BOTH}{work}")).unwrap();
    let report = subnet.conformance();
    eprintln!("{report}");
    assert!(report.findings.is_empty() && report.operations["RDMA_READ"] >= 20);
    assert!(subnet.status().adapters[0].eqs.is_empty());

    // A halted adapter would have to be probed again for each mistake.
    subnet.set_strict(false);
    guest.load(&planted).unwrap();
    let turn_on =
        |number| format!("plant={number}; echo $plant >/sys/module/ib_ehca/parameters/plant\n");
    for (number, plant) in (1..).zip(PLANTS) {
        await_status(&subnet, plant.explanation, false);
        let job = guest
            .spawn(&(turn_on(number) + BOTH + plant.workload))
            .unwrap();
        await_status(&subnet, plant.explanation, true);
        if number == PLANTS.len() {
            break;
        }
        guest.run(&turn_on(0)).unwrap();
        if plant.workload == QUERIES {
            ring_doorbells(&adapter);
        }
        match plant.workload.starts_with("both") {
            true => job.kill().unwrap(),
            false => job.wait().unwrap(),
        };
    }
}
