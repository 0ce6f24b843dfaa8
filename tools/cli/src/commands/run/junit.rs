//! Results as JUnit XML: a suite for each script.

use std::io::{self, Write};

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};
use quick_xml::writer::ElementWriter;

use super::case::{Outcome, Verdict};

/// XML has no way to write most control characters, even escaped.
fn legal(text: &str) -> String {
    let is_illegal = |it| matches!(it, '\0'..'\t' | '\x0b'..' ' | '\u{fffe}' | '\u{ffff}');
    text.replace(is_illegal, "\u{fffd}")
}

fn seconds(outcomes: &[Outcome]) -> String {
    format!(
        "{:.3}",
        outcomes.iter().map(|it| it.time.as_secs_f64()).sum::<f64>()
    )
}

/// A script that could not be run is an error, and one that ran and went wrong is a failure.
fn with_totals<'a, W>(element: ElementWriter<'a, W>, outcomes: &[Outcome]) -> ElementWriter<'a, W> {
    let with_status = |status| {
        outcomes
            .iter()
            .filter(|it| it.exit_status() == status)
            .count()
    };
    let skipped = outcomes
        .iter()
        .filter(|it| matches!(it.verdict, Verdict::Skipped))
        .count();
    let counts = [
        ("tests", outcomes.len()),
        ("failures", with_status(1)),
        ("errors", with_status(2)),
        ("skipped", skipped),
    ];
    let element = (counts.into_iter()).fold(element, |it, (name, count)| {
        it.with_attribute((name, &*count.to_string()))
    });
    element.with_attribute(("time", &*seconds(outcomes)))
}

pub(super) fn write(out: impl Write, outcomes: &[Outcome]) -> io::Result<()> {
    let mut xml = Writer::new_with_indent(out, b' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    with_totals(xml.create_element("testsuites"), outcomes).write_inner_content(|xml| {
        for script in outcomes.chunk_by(|a, b| a.case.file == b.case.file) {
            let suite = xml
                .create_element("testsuite")
                .with_attribute(("name", &*legal(&script[0].case.file)));
            with_totals(suite, script)
                .write_inner_content(|xml| script.iter().try_for_each(|it| write_case(xml, it)))?;
        }
        Ok(())
    })?;
    writeln!(xml.get_mut())?;
    xml.get_mut().flush()
}

fn write_case(xml: &mut Writer<impl Write>, outcome: &Outcome) -> io::Result<()> {
    let case = &outcome.case;
    let element = (xml.create_element("testcase"))
        .with_attribute(("classname", &*legal(&case.file)))
        .with_attribute(("name", &*legal(case.test.as_ref().unwrap_or(&case.file))))
        .with_attribute(("time", &*seconds(std::slice::from_ref(outcome))));
    element.write_inner_content(|xml| {
        match &outcome.verdict {
            Verdict::Passed(_) => {}
            Verdict::Skipped => _ = xml.create_element("skipped").write_empty()?,
            Verdict::Failed(failure) => {
                let report = legal(&failure.to_string());
                xml.create_element(if outcome.exit_status() == 1 {
                    "failure"
                } else {
                    "error"
                })
                .with_attribute(("message", report.lines().next().unwrap_or_default()))
                .write_text_content(BytesText::new(&report))?;
            }
        }
        if !outcome.output.is_empty() {
            xml.create_element("system-out")
                .write_text_content(BytesText::new(&legal(&outcome.output)))?;
        }
        Ok(())
    })?;
    Ok(())
}
