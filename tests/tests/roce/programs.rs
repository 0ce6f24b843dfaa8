//! Stock programs between machines that each have their own `ehca exec --roce`.

use crate::machines::*;
use crate::steady_rping;

pub(crate) fn compile_checked() {
    compile("cc", "roce/checked.c", "-lrdmacm -libverbs");
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages"]
fn stock_programs_connect_over_both_ip_versions() {
    isolated(|| {
        steady_rping::install(SCRATCH);
        let [a, b] = [1, 2].map(|number| Machine::new(number, 1500));
        for (near, far) in [(&a.ipv4, &b.ipv4), (&a.ipv6, &b.ipv6)] {
            for transport in ["rc", "uc", "ud"] {
                let program = format!("ibv_{transport}_pingpong -g 1 -c -e -n 20 -s 1000");
                let server = b.serve(far, &program, false);
                a.exec(near, &format!("{program} {}", b.ipv4)).check();
                server.check();
            }
            for (server, client) in [
                (
                    format!("./rping -s -V -C 5 -a {far}"),
                    format!("./rping -c -V -C 5 -a {far}"),
                ),
                (format!("udaddy -b {far}"), format!("udaddy -s {far}")),
            ] {
                let server = b.serve(far, &server, true);
                a.exec(near, &client).check();
                server.check();
            }
        }
    });
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages"]
fn each_listener_at_a_shared_address_gets_its_own_clients() {
    isolated(|| {
        steady_rping::install(SCRATCH);
        let [a, b] = [1, 2].map(|number| Machine::new(number, 1500));
        let three = |role| {
            let rping = format!("./rping {role} -V -C 5 -a {} -p $port", b.ipv4);
            format!("for port in 7001 7002 7003; do {rping} & jobs=\"$jobs $!\"; done")
        };
        let wait = "for job in $jobs; do wait $job; done";
        let listening = r#"until [ "$(grep -c 'CM listens' log)" = 3 ]; do sleep 0.02; done"#;
        let script = format!(
            "export RUST_LOG=info; {} 2>log; {listening}; echo ready; {wait}",
            three("-s")
        );
        let servers = b.exec(&b.ipv4, &script).wait_for("ready");
        let nobody = format!("! rping -c -a {} -p 7004", b.ipv4);
        let output = a
            .exec(&a.ipv4, &format!("{nobody}; {}; {wait}", three("-c")))
            .check();
        assert!(output.contains("REJECTED, error 8"), "{output}");
        servers.check();
    });
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages"]
fn a_disconnect_completes_when_the_reply_of_a_server_that_has_exited_is_lost() {
    isolated(|| {
        compile_checked();
        let [a, b] = [1, 2].map(|number| Machine::new(number, 1500));
        let server = b.serve(&b.ipv4, "./checked s 0 8", true);
        // REQ, REP, RTU, one message each way and DREQ come before the DREP. If a stall causes a retransmission,
        // an earlier packet is lost instead. The device's `farewells` tests do not depend on timing.
        let lose = fault("drop --kind send --nth 7");
        let script = format!("{lose}; ./checked s 0 8 {}; {STATUS}", b.ipv4);
        assert_eq!(fired(&a.exec(&a.ipv4, &script).check()), [1]);
        server.check();
    });
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages"]
fn stopping_ehca_serve_disconnects_the_peers_of_its_programs() {
    isolated(|| {
        let [a, b] = [1, 2].map(|number| Machine::new(number, 1500));
        let peer = b.serve(&b.ipv4, "rping -s", true);
        let serve = format!(
            "echo $$ >pid; exec ehca serve --dir subnet --roce {}",
            a.ipv4
        );
        let serve = a.start(&serve).wait_for("Serving");
        let rping = format!("ehca exec --dir subnet -- rping -c -v -a {}", b.ipv4);
        let _client = a.start(&rping).wait_for("ping data");
        at_the_switch("kill $(cat pid)");
        serve.check();
        peer.wait_for("DISCONNECT EVENT");
    });
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages"]
fn programs_of_one_exec_stay_off_the_network() {
    isolated(|| {
        steady_rping::install(SCRATCH);
        let script = format!(
            "ibv_devinfo -v
            RUST_LOG=info ./rping -s -V -C 5 2>log &
            until grep -qs 'CM listens' log; do sleep 0.02; done
            ./rping -c -V -C 5 -a 127.0.0.1
            wait $!
            {STATUS}"
        );
        let output = Machine::new(1, 1500).exec("127.0.0.1", &script).check();
        for text in [
            "Ethernet",
            "4096 (5)",
            "[  1]:\t\t::ffff:127.0.0.1, RoCE v2",
            "Sent: 0 datagrams",
        ] {
            assert!(output.contains(text), "{text}: {output}");
        }
    });
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages"]
fn an_mpi_program_passes_over_ucx_on_four_machines() {
    isolated(|| {
        compile("mpicc", "host_verbs/c/mpi.c", "");
        let machines = [1, 2, 3, 4].map(|number| Machine::new(number, 1500));
        // It stands for ssh. Each machine needs a name of its own, or Open MPI takes them for one.
        let agent = r#"address=$1; shift; exec ip netns exec "machine${address##*.}" unshare -u sh -c \
            'hostname "host${0##*.}"; exec ehca exec --require-traffic --roce "$0" -- sh -c "$*"' "$address" "$@""#;
        std::fs::write(format!("{SCRATCH}/agent"), format!("#!/bin/sh\n{agent}\n")).unwrap();
        let hosts = machines.each_ref().map(|it| it.ipv4.as_str()).join(",");
        at_the_switch("chmod +x agent; ip address add 192.0.2.254/24 dev switch");
        for transport in ["rc", "ud"] {
            let output = at_the_switch(&format!(
                "mpirun --allow-run-as-root --host {hosts} --mca plm_rsh_agent $PWD/agent \
                --mca plm_rsh_no_tree_spawn 1 --leave-session-attached --bind-to none --mca rtc ^hwloc \
                --mca mpi_yield_when_idle 1 --mca pml ucx --mca osc ucx --mca btl self \
                -x UCX_TLS={transport},self ./mpi"
            ));
            assert_eq!(output.matches(" of 4: 0 wrong").count(), 4, "{output}");
            assert!(!output.contains("ehca:"), "{output}");
        }
    });
}

/// Runs `checked` with 5 ms of delay and 0.1% loss, each way.
fn over_a_long_path(arguments: &str) {
    isolated(|| {
        compile_checked();
        let [a, b] = [1, 2].map(|number| Machine::new(number, 9000));
        let server = b.serve(&b.ipv4, &format!("./checked {arguments}"), true);
        let faults = [fault("drop --rate 0.001 --seed 1"), fault("delay 5ms")].join("; ");
        let script = format!("{faults}; ./checked {arguments} {}; {STATUS}", b.ipv4);
        let output = a.exec(&a.ipv4, &script).check();
        assert!(fired(&output).iter().all(|&count| count > 0), "{output}");
        eprintln!("{output}");
        server.check();
    });
}

#[test]
#[ignore = "needs user namespaces and .ci/roce.packages"]
fn every_operation_finishes_with_delay_and_loss() {
    over_a_long_path("swra 1 0x400000");
}

#[test]
#[ignore = "takes a minute or more"]
fn a_gibibyte_arrives_with_delay_and_loss() {
    over_a_long_path("w 1 0x40000000");
}
