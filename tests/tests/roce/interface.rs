//! What a real socket puts on an interface, and the addresses that it refuses.

use std::fs;

use crate::machines::*;
use crate::programs::compile_checked;

/// Otherwise tshark takes every empty send for a short message of NFS.
const NO_GUESSES: &str = "--disable-protocol rpcordma";

/// Captures `eth0` to the file `wire` while `traffic` runs.
fn capture(machine: &Machine, traffic: impl FnOnce()) {
    // Otherwise the capture would show each call's datagrams as one.
    at_the_switch(
        r#"for name in $(ip netns | cut -d' ' -f1); do ip netns exec $name ethtool -K eth0 tx-udp-segmentation off; done"#,
    );
    let script = "dumpcap -q -P -B 32 -i eth0 -f 'udp port 4791 or udp port 9' -w - >wire & echo $! >pid; wait";
    let dumpcap = machine.start_as_root(script).wait_for("File: ");
    traffic();
    // Everything has been written once a later packet has.
    let mark =
        "until grep -qa THE-END wire; do echo THE-END >/dev/udp/192.0.2.1/9; sleep 0.1; done";
    machine
        .start_as_root(&format!("bash -c '{mark}'; kill $(cat pid)"))
        .check();
    dumpcap.check();
}

/// One line for each RoCE packet of a file.
fn tshark(file: &str, fields: &[&str]) -> Vec<String> {
    let fields = fields.join(" -e ");
    let script = format!(
        "tshark -r {file} {NO_GUESSES} -Y 'udp.port == 4791' -T fields -e {fields} 2>/dev/null"
    );
    at_the_switch(&script).lines().map(Into::into).collect()
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages"]
fn scapy_agrees_with_every_crc_and_tshark_decodes_every_packet() {
    isolated(|| {
        compile_checked();
        let [a, b] = [1, 2].map(|number| Machine::new(number, 1500));
        let program = "./checked swra 1 99000";
        capture(&b, || {
            let server = b.serve(&b.ipv4, program, true);
            let exec = format!("ehca exec --roce {} --pcap own --record recording", a.ipv4);
            a.start(&format!("{exec} -- {program} {}", b.ipv4)).check();
            server.check();
        });
        for file in ["wire", "own"] {
            let lines = tshark(file, &["infiniband.bth.opcode", "_ws.malformed"]);
            let mut opcodes: Vec<u8> = lines
                .iter()
                .map(|it| it.trim().parse().expect(it))
                .collect();
            opcodes.sort();
            opcodes.dedup();
            assert_eq!(
                opcodes,
                [0, 1, 2, 4, 6, 7, 8, 12, 13, 14, 15, 16, 17, 18, 19, 20, 100]
            );
        }
        let identifications = tshark("wire", &["ip.id"]);
        assert!(
            identifications.iter().any(|id| id == "0x0002"),
            "nothing was segmented"
        );
        fs::write(format!("{SCRATCH}/check.py"), include_str!("check_crcs.py")).unwrap();
        let agreed = at_the_switch("python3 check.py wire 2>errors || cat errors");
        assert_eq!(agreed.trim(), identifications.len().to_string());
        eprintln!("Scapy agrees with {}", agreed.trim());
        at_the_switch("ehca replay recording");
    });
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages"]
fn a_scripts_registers_drive_the_ip_header() {
    isolated(|| {
        let [a, b] = [1, 2].map(|number| Machine::new(number, 1500));
        fs::write(format!("{SCRATCH}/script"), include_str!("ip_header.poke")).unwrap();
        let _server = a
            .start(&format!("ehca serve --dir subnet --roce {}", a.ipv4))
            .wait_for("Serving");
        capture(&b, || _ = a.start("ehca run --dir subnet script").check());
        let fields = ["ip.dst", "ip.dsfield", "ip.ttl", "infiniband.bth.opcode"];
        assert_eq!(tshark("wire", &fields), ["192.0.2.2\t0x68\t9\t36"]);
    });
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages"]
fn only_the_given_address_is_used_and_a_bad_one_is_explained() {
    isolated(|| {
        let a = Machine::new(1, 1500);
        let _server = a
            .start("ehca serve --dir subnet --roce 192.0.2.1")
            .wait_for("Serving");
        let sockets = a.start("ss -Hanu").check();
        assert!(
            sockets.lines().count() == 1 && sockets.contains("192.0.2.1:4791"),
            "{sockets}"
        );
        for (address, reason) in [
            ("192.0.2.1", "port 4791 in use"),
            ("192.0.2.9", "not an address of this machine"),
            ("0.0.0.0", "cannot be a GID"),
            ("ff02::1", "cannot be a GID"),
        ] {
            for command in [
                "exec --roce $address true",
                "serve --dir other --roce $address",
            ] {
                let output = a
                    .start(&format!("address={address}; ! ehca {command}"))
                    .check();
                assert!(
                    output.contains(address) && output.contains(reason),
                    "{output}"
                );
            }
        }
    });
}
