//! One test case: a named test, or a script that has none.

use std::io::{self, Write};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ehca_script::{Error, Session};

use crate::interrupts::Interrupts;
use crate::session::{Target, exit_status};

/// How much of a case's output is kept if it is also printed. The rest is left out.
const KEPT_COPY: usize = 1 << 20;
/// How much is kept if it is not printed. More is an error.
const KEPT_ALONE: usize = 64 << 20;

pub(super) struct Case {
    pub(super) file: String,
    pub(super) test: Option<String>,
    script: Rc<[u8]>,
    /// Why it cannot be run.
    pub(super) refusal: Option<Failure>,
}

#[derive(Clone)]
pub(super) enum Failure {
    Script(Error),
    Unreadable(String),
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Script(error) => error.fmt(f),
            Self::Unreadable(reason) => f.write_str(reason),
        }
    }
}

pub(super) enum Verdict {
    /// With how many expectations held.
    Passed(u64),
    Failed(Failure),
    Skipped,
}

pub(super) struct Outcome {
    pub(super) case: Case,
    pub(super) verdict: Verdict,
    pub(super) output: String,
    pub(super) time: Duration,
}

impl Case {
    pub(super) fn all_of(file: String, script: &Rc<[u8]>, checker: &mut Session) -> Vec<Self> {
        let case = |test, refusal| Self {
            file: file.clone(),
            test,
            script: Rc::clone(script),
            refusal,
        };
        match checker.tests(&file, script) {
            Ok(tests) if tests.is_empty() => vec![case(None, None)],
            Ok(tests) => tests
                .into_iter()
                .map(|name| case(Some(name), None))
                .collect(),
            Err(error) => vec![case(None, Some(Failure::Script(error)))],
        }
    }

    pub(super) fn unreadable(file: String, error: &anyhow::Error) -> Self {
        let refusal = Some(Failure::Unreadable(format!("{error:#}")));
        Self {
            file,
            test: None,
            script: Rc::default(),
            refusal,
        }
    }

    /// Does not run it. One that cannot be run has still failed.
    pub(super) fn skip(self) -> Outcome {
        let verdict = self
            .refusal
            .clone()
            .map_or(Verdict::Skipped, Verdict::Failed);
        Outcome {
            case: self,
            verdict,
            output: String::new(),
            time: Duration::ZERO,
        }
    }

    pub(super) fn run(
        self,
        target: &Target,
        interrupts: &Interrupts,
        prints: bool,
    ) -> anyhow::Result<Outcome> {
        if self.refusal.is_some() {
            return Ok(self.skip());
        }
        let (start, mut output) = (
            Instant::now(),
            Output {
                kept: Vec::new(),
                prints,
            },
        );
        let ran = target.with_session(|session| {
            interrupts.direct_to(session);
            Ok(match &self.test {
                Some(name) => session.run_test(&self.file, &self.script, name, &mut output),
                None => session.run(&self.file, &self.script, &mut output),
            })
        })?;
        Ok(Outcome {
            case: self,
            verdict: match ran {
                Ok(summary) => Verdict::Passed(summary.expectations),
                Err(error) => Verdict::Failed(Failure::Script(error)),
            },
            output: String::from_utf8_lossy(&output.kept).into(),
            time: start.elapsed(),
        })
    }
}

impl Outcome {
    pub(super) fn exit_status(&self) -> u8 {
        match &self.verdict {
            Verdict::Passed(_) | Verdict::Skipped => 0,
            Verdict::Failed(Failure::Script(error)) => exit_status(error),
            Verdict::Failed(Failure::Unreadable(_)) => 2,
        }
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        match &self.verdict {
            Verdict::Failed(failure) => Some(failure),
            Verdict::Passed(_) | Verdict::Skipped => None,
        }
    }
}

/// What a script prints.
struct Output {
    kept: Vec<u8>,
    prints: bool,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.prints {
            io::stdout().write_all(bytes)?;
            self.kept
                .extend(bytes.iter().take(KEPT_COPY - self.kept.len()));
        } else if self.kept.len() + bytes.len() > KEPT_ALONE {
            return Err(io::Error::other(
                "with --json a script prints at most 64 MiB",
            ));
        } else {
            self.kept.extend(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
