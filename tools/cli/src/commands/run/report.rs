//! Results as text and as JSON.

use ehca_device::Conformance;
use serde_json::{Value, json};

use super::case::{Failure, Outcome, Verdict};
use crate::print::print;

pub(super) fn alone(outcome: &Outcome) -> anyhow::Result<()> {
    match &outcome.verdict {
        Verdict::Passed(1) => _ = print("ok: 1 expectation held")?,
        Verdict::Passed(count) => _ = print(format_args!("ok: {count} expectations held"))?,
        Verdict::Failed(failure) => eprintln!("{failure}"),
        Verdict::Skipped => {}
    }
    Ok(())
}

pub(super) fn one_of_many(outcome: &Outcome) -> anyhow::Result<()> {
    let word = match outcome.verdict {
        Verdict::Passed(_) => "ok",
        Verdict::Failed(_) => "FAIL",
        Verdict::Skipped => "skip",
    };
    let test = outcome.case.test.as_ref().map(|name| format!(": {name}"));
    let title = outcome.case.file.clone() + &test.unwrap_or_default();
    print(format_args!(
        "{word:4} {}",
        title.replace(char::is_control, "\u{fffd}")
    ))?;
    outcome.failure().inspect(|failure| eprintln!("{failure}"));
    Ok(())
}

pub(super) fn sum_up(outcomes: &[Outcome]) -> anyhow::Result<()> {
    let count =
        |which: fn(&Verdict) -> bool| outcomes.iter().filter(|it| which(&it.verdict)).count();
    let passed = count(|it| matches!(it, Verdict::Passed(_)));
    let failed = count(|it| matches!(it, Verdict::Failed(_)));
    match outcomes.len() - passed - failed {
        0 => print(format_args!("{passed} passed, {failed} failed"))?,
        skipped => print(format_args!(
            "{passed} passed, {failed} failed, {skipped} skipped"
        ))?,
    };
    Ok(())
}

fn describe(outcome: &Outcome) -> Value {
    let error = outcome.failure().map(|failure| match failure {
        Failure::Script(it) => {
            json!({"file": it.file, "line": it.line, "text": it.text, "message": it.message})
        }
        Failure::Unreadable(reason) => json!({"message": reason}),
    });
    json!({
        "script": outcome.case.file,
        "passed": error.is_none(),
        "expectations": match outcome.verdict {
            Verdict::Passed(count) => Some(count),
            Verdict::Skipped => Some(0),
            Verdict::Failed(_) => None,
        },
        "output": outcome.output,
        "error": error,
    })
}

fn print_json(mut document: Value, conformance: Option<Conformance>) -> anyhow::Result<()> {
    if let Some(conformance) = conformance {
        document["conformance"] = json!(conformance);
    }
    print(document)?;
    Ok(())
}

pub(super) fn json_alone(
    outcome: &Outcome,
    conformance: Option<Conformance>,
) -> anyhow::Result<()> {
    print_json(describe(outcome), conformance)
}

pub(super) fn json(outcomes: &[Outcome], conformance: Option<Conformance>) -> anyhow::Result<()> {
    let named = |outcome: &Outcome| {
        let mut described = describe(outcome);
        described["test"] = json!(outcome.case.test);
        described["skipped"] = matches!(outcome.verdict, Verdict::Skipped).into();
        described
    };
    let passed = outcomes.iter().all(|outcome| outcome.failure().is_none());
    let tests: Vec<_> = outcomes.iter().map(named).collect();
    print_json(json!({"passed": passed, "tests": tests}), conformance)
}
