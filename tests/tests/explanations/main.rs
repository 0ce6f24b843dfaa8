//! What the adapters say of a driver's mistakes: status, dumps, traces, notes and conformance mode.

mod cases;
mod conformance;
mod drivers;
mod linux_guest;
#[path = "../serve/process.rs"]
mod process;
mod refusals;
mod rust_tests;
mod seeing;

use ehca_device::Subnet;
use ehca_script::Session;

/// Two adapters with a queue pair each, not yet connected.
const ENDS: &str = "let a = adapter()\nlet b = adapter()\nlet qa = qp(a)\nlet qb = qp(b)\n";

/// What a script prints, and then its failure if it has one.
fn run_in(mut session: Session, script: &str) -> String {
    let mut printed = Vec::new();
    let failure = session.run("test.poke", script, &mut printed).err();
    String::from_utf8(printed).unwrap() + &failure.map(|it| it.to_string()).unwrap_or_default()
}

fn run(script: &str) -> String {
    run_in(Session::new(&Subnet::new()), script)
}

/// The driver of `scripts/driver.poke`, with each `right` replaced by its `wrong`.
#[track_caller]
fn driver_with(changes: &[(&str, &str)]) -> String {
    let driver = include_str!("../../scripts/driver.poke").to_owned();
    changes.iter().fold(driver, |driver, (right, wrong)| {
        assert_eq!(driver.matches(right).count(), 1, "{right}");
        driver.replace(right, wrong)
    })
}

#[track_caller]
fn assert_says(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "no {wanted:?} in:\n{text}");
}
