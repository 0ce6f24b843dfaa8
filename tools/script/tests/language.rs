//! The language, through the library.

use ehca_driver::Subnet;
use ehca_script::{Error, ErrorKind, MAX_SCRIPT, Session, is_unfinished};

const SAMPLE: &str = include_str!("data/version-1.poke");
const PAIR: &str = "let a = adapter()\nlet q = qp(a)\nconnect(q, q)\nlet b = buffer(a, 64)\n";

fn run(script: impl AsRef<[u8]>) -> Result<(u64, String), Error> {
    let mut printed = Vec::new();
    let summary = Session::new(&Subnet::new()).run("test.poke", script, &mut printed)?;
    Ok((summary.expectations, String::from_utf8(printed).unwrap()))
}

#[test]
fn a_script_of_version_1_runs_as_it_always_has() {
    let printed = "0x02a0000100000040 (traffic_class=42, flow_label=1, hop_limit=64) \
        1.5ms RTS 65535 0x10000 done\n";
    assert_eq!(run(SAMPLE).unwrap(), (43, printed.into()));
}

#[test]
fn a_script_of_version_2_runs_as_it_always_has() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/version-2.poke");
    let script = std::fs::read(file).unwrap();
    let session = || Session::new(&Subnet::new());
    let tests = session().tests(file, &script).unwrap();
    assert_eq!(tests, ["the first", "the second"]);
    let mut printed = Vec::new();
    for test in tests {
        let summary = session().run_test(file, &script, &test, &mut printed);
        assert_eq!(summary.unwrap().expectations, 1);
    }
    assert_eq!(
        session()
            .run(file, &script, &mut printed)
            .unwrap()
            .expectations,
        2
    );
    assert_eq!(printed, b"2\n1\n2\n");
}

#[test]
fn a_faulty_script_is_refused_with_its_line_before_anything_runs() {
    for (line, reason) in [
        ("q.qpedx_rva0 = 1", "nearest known name is `qpedx_rrva0`"),
        ("q.rrva0 = 1", "nearest known name is `qpedx_rrva0`"),
        (
            "q.qpedx_hcr.hold_read = 1",
            "nearest known name is `hold_reads`",
        ),
        ("conect(q, q)", "nearest known name is `connect`"),
        ("connect(q, q, timout=1)", "nearest known name is `timeout`"),
        ("expct 1", "nearest known name is `expect`"),
        (
            "hcall(a, H_QUERY_HAC)",
            "nearest known name is `H_QUERY_HCA`",
        ),
        (
            "expect poll(q).status == SUCESS",
            "nearest known name is `SUCCESS`",
        ),
        ("print(qp_stat::RTS)", "nearest known name is `qp_state`"),
        ("ehca_cqe(b, stats=1)", "nearest known name is `status`"),
        ("print(INIT)", "write port_state::INIT or qp_state::INIT"),
        ("qpedx_phh = 1", "`let` makes one"),
        ("print(qpedx_phh)", "a register needs its owner"),
        (
            "q.qpedx_phh.hop_limit = 256",
            "hop_limit is at most 255, not 256",
        ),
        ("b[0] = 256", "at most 255"),
        ("buffer(a, 1G)", "at most 0x10000000"),
        ("advance(5)", "write 5ms"),
        ("advance(3601s)", "at most 3600s"),
        ("repeat 10_000_001\nend", "a loop's count is at most"),
        ("qp(raw_adapter())", "needs an adapter from adapter()"),
        ("hcall(a, H_QUERY_HCA, b)", "take its .address"),
        ("send(q)", "`memory` is missing"),
        ("send(q, b, 1)", "too many arguments"),
        ("send(q, b, id=1, id=2)", "given twice"),
        ("q.number = 1", "can be stored to"),
        ("q.qpx_c.state == RTS", "use `expect`"),
        ("expect q.qpx_c.state = RTS", "compare with `==`"),
        ("expect 1 < 2 < 3", "with `and`"),
        ("expect b == 1", "cannot join memory and a number"),
        ("let x = connect(q, q)", "not nothing"),
        ("print(b[4..2])", "4 is after 2"),
        ("print(1 / 0)", "division by zero"),
        ("print(0x1_0000_0000_0000_0000)", "does not fit in 64 bits"),
        ("print(12ab)", "hexadecimal starts with 0x"),
        ("print(“hi”)", "plain double quotes"),
        ("print(\"hi)", "no closing quote"),
        ("print b", "arguments go in brackets"),
        ("print(1);", "needs no `;`"),
        ("print(1) // One.", "a comment starts with `#`"),
        ("expect 1 && 2", "write `and`"),
        ("expect !0", "write `not`"),
        ("q.qpedx_phh |= 1", "write x = x | 1"),
        ("connect(q, q, grh=true)", "write 1 or 0"),
        ("for i in 0..3", "write `repeat COUNT as NAME`"),
        ("if 1", "write `repeat CONDITION`"),
        ("assert(1)", "write `expect CONDITION`"),
        ("repeat 2", "has no `end`"),
        ("end", "has no `repeat`"),
        ("poke 1", "must be the first statement"),
        (
            &format!("print({}1)", "(".repeat(100_000)),
            "at most 64 deep",
        ),
        (
            &format!("print({}1)", "-".repeat(100_000)),
            "at most 64 deep",
        ),
        (
            &format!("print({}1)", "not ".repeat(100_000)),
            "at most 64 deep",
        ),
        (
            &format!("print(1{})", "+1".repeat(100_000)),
            "at most 64 operations deep",
        ),
    ] {
        let subnet = Subnet::new();
        let mut session = Session::new(&subnet);
        let error = session.run("test.poke", format!("{PAIR}{line}"), &mut Vec::new());
        let error = error.expect_err(line);
        assert!(error.message.contains(reason), "{error}");
        assert!(error.to_string().starts_with("test.poke:5: "), "{error}");
        assert_eq!(error.kind, ErrorKind::Invalid);
        assert!(subnet.status().adapters.is_empty());
    }
}

#[test]
fn a_fraction_may_have_an_exponent_and_a_hexadecimal_number_has_none() {
    let script = "print(decode(F64, array(F64, 1e-3, -2.5E+2, 4e1)), 0x1e-3)";
    assert_eq!(run(script).unwrap().1, "0.001, -250, 40 27\n");
}

#[test]
fn what_is_no_script_of_ours_is_named() {
    let utf16: Vec<u8> = "\u{feff}poke 1"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for (script, line, reason) in [
        (
            &b"# New.\n\nPOKE 3\nfor x in {1; 2}"[..],
            3,
            "from `poke 1` to `poke 2`",
        ),
        (b"print(1)\n# caf\xe9\n", 2, "save the script as UTF-8"),
        (&utf16, 1, "save the script as UTF-8"),
        (&vec![b'\n'; MAX_SCRIPT + 1], 1, "at most 1048576 bytes"),
        (
            b"let rc = 1\nqp(adapter(), RC)",
            2,
            "both a variable and service_type::RC",
        ),
        (b"repeat 1\nlet x = 1\nend\nprint(x)", 4, "unknown name `x`"),
        (b"print(1\nprint(2)", 2, "for the bracket on line 1"),
        (b"print(1) \x1b[2J", 1, "`\\u{1b}`"),
    ] {
        let error = run(script).unwrap_err();
        assert_eq!(
            (error.kind, error.line),
            (ErrorKind::Invalid, line),
            "{error}"
        );
        assert!(error.message.contains(reason), "{error}");
        assert!(!error.to_string().contains('\x1b'));
    }
}

#[test]
fn a_failed_expectation_decodes_both_values() {
    let script = format!(
        "{PAIR}q.qpedx_phh = 0x02a0000000000040\nexpect q.qpedx_phh == 0x02a0000500000003 # Wrong."
    );
    let report = "test.poke:6: the expectation failed
  | expect q.qpedx_phh == 0x02a0000500000003 # Wrong.
  left:  0x02a0000000000040 (traffic_class=42, flow_label=0, hop_limit=64)
  right: 0x02a0000500000003 (traffic_class=42, flow_label=5, hop_limit=3)
  they differ in flow_label, hop_limit";
    assert_eq!(run(script).unwrap_err().to_string(), report);
}

#[test]
fn a_failure_says_what_was_found() {
    for (lines, found) in [
        ("expect 1 and q.qpx_c.state == 2", "left:  RTS\nright: INIT"),
        ("expect b.size < 10", "left:  64 (0x40)\nright: 10 (0xa)"),
        (
            "b[17] = 65\nexpect b == buffer(a, 64)",
            "left:  0010  00 41 00",
        ),
        ("expect b[..2] == hex(\"000000\")", "sizes differ: 2 and 3"),
        (
            "wait now() > 2s within 1s",
            "still not so after 1s\nleft:  1s",
        ),
        (
            "send(q, b)\npoll(q, within=2ms)",
            "is stalled: the peer has no receive posted",
        ),
        (
            "hcall(a, H_FREE_RESOURCE, 5)",
            "H_RH_PARM\nnote: hca0 reported a mistake: H_FREE",
        ),
        ("repeat 9 as i\nexpect i != 3\nend", "in turn 3"),
        ("repeat 300 as i\nb[0] = i\nend", "at most 255, not 256"),
        ("print(b[60..65])", "60..65 is not within these 64 bytes"),
        ("print(ehca_cqe(b[1..]))", "not within these 63 bytes"),
        ("b[..2] = \"abc\"", "3 bytes do not fit in 2"),
        ("send(q, buffer(adapter(), 64))", "queue pair's own adapter"),
        ("write(q, b, buffer(adapter(), 64))", "the peer's adapter"),
        ("print(array(I32, 0.5))", "holds whole numbers"),
        ("reduce(b, XOR, F32, b)", "f32"),
        ("mistake(a)", "no new mistake"),
        ("print(hca1)", "there is no adapter 1"),
        ("buffer(a, 256M)", "256 MiB"),
        ("repeat 64\nraw_adapter()\nend", "at most 64 adapters"),
        ("repeat 10_000_000\nend", "at most 10000000 statements"),
    ] {
        let error = run(format!("{PAIR}{lines}")).expect_err(lines);
        assert!(error.message.contains(found), "{error}");
        assert_eq!(error.kind, ErrorKind::Failed, "{error}");
    }
}

#[test]
fn a_session_keeps_the_variables_that_were_really_made() {
    let mut session = Session::new(&Subnet::new());
    let mut enter = |input: &str| {
        let mut printed = Vec::new();
        let outcome = session
            .enter(input, &mut printed)
            .map_err(|error| error.kind);
        outcome.map(|_| String::from_utf8(printed).unwrap())
    };
    enter("let x = 5").unwrap();
    assert_eq!(enter("let x = \"text\"\nnonsense"), Err(ErrorKind::Invalid));
    assert_eq!(
        enter("let y = 6\nlet x = hex(\"z\")"),
        Err(ErrorKind::Failed)
    );
    assert_eq!(
        enter("repeat 2 as x\nexpect 0\nend"),
        Err(ErrorKind::Failed)
    );
    assert_eq!(enter("let z = 1\nx + y + z").unwrap(), "12\n");

    assert!(is_unfinished("print(1,") && is_unfinished("REPEAT 2\nprint(1)"));
    assert!(!is_unfinished("repeat 2\nend") && !is_unfinished("print(\"(\") # repeat"));
}

#[test]
fn completion_follows_the_types() {
    let mut session = Session::new(&Subnet::new());
    session.run("test.poke", PAIR, &mut Vec::new()).unwrap();
    for (text, expected) in [
        ("conn", "connect( connect_to("),
        (
            "expect Q.QPEDX_RRV",
            "qpedx_rrva0 qpedx_rrva1 qpedx_rrva2 qpedx_rrva3",
        ),
        ("print(é, q.qpedx_hcr.h", "hold_reads"),
        ("expect poll(q, within=1s).sta", "status"),
        ("expect poll(q).status == RET", "RETRY_EXCEEDED"),
        ("print(b[1..2].", "address handle lkey rkey size"),
        ("connect(q, qp(a), rnr", "rnr_retry_count= rnr_timer="),
        ("modify(q, qp_state=R", "RESET RTR RTS"),
        ("alloc_controls(service_type = U", "UC UD"),
        ("hcall(a, h_query_h", "H_QUERY_HCA"),
        ("migration_state::", "ARMED MIGRATED REARM"),
        ("help hipz_qpe", "hipz_qpedmm"),
        ("nobody.", ""),
    ] {
        let (start, names) = session.completer().complete(text);
        assert_eq!(names.join(" "), expected, "{text}");
        assert!(
            names
                .iter()
                .all(|n| n.to_lowercase().starts_with(&text[start..].to_lowercase()))
        );
    }
}

/// Gives a line of the sample other numbers, names and marks, and runs it where the original has run.
#[test]
fn no_damage_to_a_script_causes_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let pieces = |text: &'static str| text.split_inclusive(move |c| !is_in_word(c));
    let lines: Vec<_> = SAMPLE.lines().filter(|line| line.contains('(')).collect();
    let edges = [
        "0",
        "1",
        "9",
        "255",
        "0xffffffff",
        "-1",
        "1 << 63",
        "\"\"",
        "0.5",
        "é",
        "hca1",
    ];
    let words = pieces(SAMPLE).map(|piece| piece.trim_end_matches(|c| !is_in_word(c)));
    let words: Vec<_> = words.collect();
    let mut ran = 0;
    for _ in 0..10 {
        let mut session = Session::new(&Subnet::new());
        session.run("sample", SAMPLE, &mut Vec::new()).unwrap();
        for _ in 0..400 {
            let mut parts: Vec<String> = pieces(random.choice(&lines).unwrap())
                .map(Into::into)
                .collect();
            let part = random.choice(&mut parts).unwrap();
            let mark = part.trim_start_matches(is_in_word).to_string();
            *part = match random.u8(..5) {
                0 => part.replace(&mark, ""),
                1 | 2 => format!("{}{mark}", random.choice(edges).unwrap()),
                _ => format!("{}{mark}", random.choice(&words).unwrap()),
            };
            let line = parts.concat();
            let outcome = session.enter(&line, &mut Vec::new());
            ran += u32::from(!outcome.is_err_and(|error| error.kind == ErrorKind::Invalid));
            session
                .completer()
                .complete(&line[..line.floor_char_boundary(random.usize(..=line.len()))]);
        }
    }
    assert!(ran > 300, "only {ran} got past the checker");
}
