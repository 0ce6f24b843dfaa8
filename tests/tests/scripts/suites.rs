//! `ehca run` with many scripts, named tests and included files.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::{ehca, run_strictly};

struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(TempDir::new().unwrap());
        for (name, text) in files {
            let path = folder.0.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        folder
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }
}

const NAMED: &str = r#"include "../_shared/adapter.poke"
test "first"
    print("one")
    expect a.adapter_handle == hca0.adapter_handle
end
test "second"
    expect 1 == 2
end
test "third"
    expect a.adapter_handle == hca0.adapter_handle
end"#;

fn suite() -> Folder {
    Folder::with(&[
        ("_shared/adapter.poke", "let a = adapter()\r\n"),
        ("b/named.poke", NAMED),
        ("a.POKE", "expect 1"),
        ("c.poke", "expect nonsense"),
        ("d.poke", ""),
        ("notes.txt", "no script"),
    ])
}

#[test]
fn a_folder_runs_to_its_end_and_each_test_has_new_adapters() {
    let folder = suite();
    let ran = ehca(&["run", &folder.path("")], "");
    let lines = [
        "ok   a.POKE",
        "one",
        "ok   b/named.poke: first",
        "FAIL b/named.poke: second",
        "ok   b/named.poke: third",
        "FAIL c.poke",
        "FAIL d.poke",
        "3 passed, 3 failed\n",
    ];
    assert_eq!(ran.out.replace(&folder.path(""), ""), lines.join("\n"));
    ran.assert(2, "named.poke:7: the expectation failed");

    let named = folder.path("b/named.poke");
    ehca(&["run", &named], "").assert(1, "the expectation failed");
    ehca(&["run", "--test", "third", &named], "").assert(0, "1 passed, 0 failed");
    ehca(&["run", "--test", "fourth", &named], "").assert(2, "no test is called");
    ehca(&["run", "--pcap", &folder.path("p"), &named], "").assert(2, "choose it with --test");
    let document: Value = serde_json::from_str(&ehca(&["run", "--json", &named], "").out).unwrap();
    assert_eq!(
        (&document["passed"], &document["tests"][0]["output"]),
        (&false.into(), &"one\n".into())
    );
    assert_eq!(document["tests"][1]["error"]["line"], 7);
}

#[test]
fn the_junit_file_is_valid_whatever_names_and_messages_hold() {
    let nasty = r#"test "<a> & \"b\" ]]> \0"
        print("\0</system-out>")
        expect "]]>\0" == "&"
    end"#;
    let folder = suite();
    fs::write(folder.path("e<&\"\u{7}\n.poke"), nasty).unwrap();
    let results = folder.path("results.xml");
    assert_eq!(
        ehca(&["run", "--junit", &results, &folder.path("")], "").status,
        2
    );

    let text = fs::read_to_string(&results).unwrap();
    let document = roxmltree::Document::parse(&text).unwrap();
    let totals = ["tests", "failures", "errors"]
        .map(|name| document.root_element().attribute(name).unwrap());
    assert_eq!(totals, ["7", "2", "2"], "{text}");
    let cases: Vec<_> = document
        .descendants()
        .filter(|it| it.has_tag_name("testcase"))
        .collect();
    assert_eq!(cases[0].attribute("name"), Some(&*folder.path("a.POKE")));
    assert_eq!(cases[6].attribute("name"), Some("<a> & \"b\" ]]> \u{fffd}"));
    let failure = cases[6].first_element_child().unwrap();
    assert!(
        failure.has_tag_name("failure") && failure.text().unwrap().contains("]]>"),
        "{text}"
    );

    let script = folder.path("a.POKE");
    ehca(&["run", "--junit", &script, &script], "").assert(2, "the script itself");
    assert_eq!(fs::read_to_string(script).unwrap(), "expect 1");
}

#[test]
fn a_fault_in_an_included_file_is_placed_there() {
    let folder = Folder::with(&[
        ("main.poke", "\ninclude \"inner/first.poke\"\n"),
        ("inner/first.poke", "let x = 1\ninclude \"second.poke\""),
        ("inner/second.poke", "\n\nexpect x == 2"),
        ("after.poke", "include \"inner/one.poke\"\nexpect 0"),
        ("inner/one.poke", "expect 1\n\n\n"),
        ("circle.poke", "include \"inner/../circle.poke\""),
        ("syntax.poke", "\n\ninclude \"inner/open.poke\""),
        ("inner/open.poke", "print(1,\n2 3)"),
    ]);
    let said = |name| {
        ehca(&["run", &folder.path(name)], "")
            .err
            .replace(&folder.path(""), "")
    };
    let report = said("main.poke");
    assert!(
        report.starts_with("inner/second.poke:3: the expectation failed\n  | expect x == 2"),
        "{report}"
    );
    assert!(
        report.ends_with("from inner/first.poke:2\n  included from main.poke:2\n"),
        "{report}"
    );
    assert!(said("after.poke").starts_with("after.poke:2: "));
    assert!(said("circle.poke").contains("includes itself"));
    assert!(
        said("syntax.poke")
            .starts_with("inner/open.poke:2: expected `,` or `)` for the bracket on line 1")
    );
}

#[test]
fn misplaced_tests_and_includes_are_refused() {
    for (script, reason) in [
        ("poke 1\ntest \"a\"\nend", "needs `poke 2`"),
        ("test \"a\"\ntest \"b\"\nend\nend", "inside another"),
        ("test \"a\"\nend\ntest \"a\"\nend", "a name of its own"),
        ("test \"a\"\nlet x = 1\nend\nprint(x)", "`x`"),
        ("test \"a\"", "has no `end`"),
        ("test first\nend", "text in quotes"),
        ("repeat 2\ninclude \"a\"\nend", "inside a loop"),
        ("include \"/dev/zero\"", "not a plain file"),
        ("include \"missing.poke\"", "No such file"),
    ] {
        ehca(&["run", "-"], script).assert(2, reason);
    }
    let variables = "poke 1\nlet test = 1\nlet include = 2\nlet notify = 3\ntest = include + notify\nprint(test)";
    assert_eq!(run_strictly("old.poke", variables).unwrap().1, "5\n");
}

#[test]
fn an_hour_with_a_stalled_send_takes_few_retries_and_the_send_still_arrives() {
    let script = "let a = adapter()\nlet q = qp(a)\nconnect(q, q)\nsend(q, \"late\")
        advance(3600s)\nexpect now() == 3600s and packets(q, SEND) < 25_000
        receive(q, buffer(a, 8))\nexpect poll(q).status == SUCCESS";
    assert_eq!(run_strictly("hour.poke", script).unwrap().0, 2);
}
