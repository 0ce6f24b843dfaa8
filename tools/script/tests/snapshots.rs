//! `save` and `restore`.

use ehca_driver::Subnet;
use ehca_script::Session;

const PAIR: &str = "let a = adapter()
    let q = qp(a)
    connect(q, q)
    let b = buffer(a, 64)
    let m = memory(a, 8)
    ";

/// How many expectations held, or the failure.
fn run(session: &mut Session, script: &str) -> Result<u64, String> {
    let summary = session.run("test.poke", script, &mut Vec::new());
    (summary.map(|summary| summary.expectations)).map_err(|error| error.to_string())
}

fn pair(subnet: &Subnet) -> Session {
    let mut session = Session::strict(subnet);
    run(&mut session, PAIR).unwrap();
    session
}

#[test]
fn memory_queues_faults_and_time_come_back_many_times() {
    let script = "m[0] = 1
        let loss = fault(DROP, kind=WRITE, nth=2)
        write(q, \"first\", b, id=1)
        write(q, \"later\", b, id=2)
        expect ready(q)
        let s = save()
        repeat 3
            expect b[..5] == \"first\" and m[0] == 1 and now() == 0ns
            expect packets(q, WRITE) == 2 and fired(loss) == 1
            expect poll(q).id == 1 and poll(q).id == 2 and b[..5] == \"later\"
            m[0] = 2
            clear_faults()
            modify(q, qp_state=RESET)
            restore(s)
        end";
    assert_eq!(run(&mut pair(&Subnet::new()), script), Ok(10));
}

/// Together the turns take more than a script's memory, and one frees a queue behind the driver's back.
#[test]
fn what_is_newer_is_removed() {
    let script = "let s = save()
        repeat 5
            let other = adapter()
            let r = qp(other)
            let t = qp(a, cq=q.cq)
            connect(t, r)
            let large = buffer(other, 100M)
            let raw = memory(a, 8)
            expect other.index == 1 and raw[0] == 0
            raw[0] = 1
            write(t, \"hello\", large)
            hcall(a, H_FREE_RESOURCE, qp(a).handle)
            restore(s)
            expect not ready(q)
        end";
    assert_eq!(run(&mut pair(&Subnet::new()), script), Ok(10));
}

#[test]
fn a_variable_that_names_something_removed_is_an_error_to_use() {
    for newer in [
        "adapter()",
        "raw_adapter()",
        "qp_page(raw_adapter(), 0)",
        "peek(adapter(), 0, 0)",
        "qp(a)",
        "qp(a).cq",
        "buffer(a, 8)[2..]",
        "memory(a, 8)",
        "fault(DROP)",
    ] {
        let mut session = pair(&Subnet::new());
        let script = format!("let s = save()\nlet x = {newer}\nlet t = save()\nrestore(s)");
        assert_eq!(run(&mut session, &script), Ok(0), "{newer}");
        let error = run(&mut session, "print(x)").unwrap_err();
        assert!(error.contains("restore() has removed"), "{newer}: {error}");
        // Only a fault is no object that a later snapshot depends on.
        let outcome = run(&mut session, "restore(t)");
        assert_eq!(outcome.is_ok(), newer.starts_with("fault"), "{newer}");
        run(&mut session, "print(a, q, b, m, s)").unwrap();
    }
}

#[test]
fn a_recording_allows_no_restore() {
    let subnet = Subnet::new();
    subnet.record(std::io::sink()).unwrap();
    let mut session = pair(&subnet);
    let error = run(&mut session, "let s = save()\nlet r = qp(a)\nrestore(s)").unwrap_err();
    assert!(error.contains("being recorded"), "{error}");
    assert_eq!(run(&mut session, "connect(r, r)"), Ok(0));
}

#[test]
fn snapshots_count_against_a_limit_while_a_variable_holds_them() {
    let mut session = pair(&Subnet::new());
    let script = "memory(a, 180M)\nlet s = save()\nlet same = s\nrepeat 2\nlet t = save()\nend";
    assert_eq!(run(&mut session, script), Ok(0));
    let error = run(&mut session, "let t = save()\nlet u = save()").unwrap_err();
    assert!(error.contains("512 MiB for snapshots"), "{error}");
}

#[test]
fn older_scripts_may_use_the_names_for_variables() {
    let script = "poke 1\nlet save = 1\nlet restore = save + 1\nexpect restore == 2";
    assert_eq!(run(&mut Session::new(&Subnet::new()), script), Ok(1));
}
