//! Scripts, one after another, on the same adapters and variables.

mod replay;

use std::cell::RefCell;
use std::io::{self, Write};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ehca_driver::Subnet;
use ehca_driver::device::control;

use crate::check::{Checker, Scope};
use crate::code::Step;
use crate::error::{Error, ErrorKind, Failure, Problem, printable};
use crate::run::Machine;
use crate::sources::Sources;
use crate::value::Value;
use crate::world::{Fabric, OwnSubnet, World};
use crate::{complete, pci};

/// What a script that ran to its end did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// How many times an `expect` or a `wait` held.
    pub expectations: u64,
}

/// Variables, and the adapters that scripts have made. Those leave their subnet when it is dropped.
pub struct Session {
    // Dropped first, so that the adapters stop before their memory goes.
    world: World,
    scope: Scope,
    variables: Vec<Value>,
}

impl Session {
    fn with(fabric: Fabric) -> Self {
        Self {
            world: World::new(fabric),
            scope: Scope::default(),
            variables: Vec::new(),
        }
    }

    /// Scripts make adapters on `subnet`, and step it on virtual time.
    pub fn new(subnet: &Subnet) -> Self {
        Self::with(Fabric::Own(OwnSubnet::new(subnet)))
    }

    /// The same in strict mode: a driver mistake halts its adapter and fails the script.
    pub fn strict(subnet: &Subnet) -> Self {
        subnet.set_strict(true);
        let mut session = Self::new(subnet);
        session.world.own().is_strict = true;
        session
    }

    /// The same in [conformance mode](Subnet::set_conformance), whose report the subnet gives.
    pub fn conformance(subnet: &Subnet) -> Self {
        subnet.set_conformance(true);
        Self::strict(subnet)
    }

    /// Scripts reach the adapters of a running `ehca serve`, and make more there, on real time.
    pub fn attach(directory: impl AsRef<Path>) -> io::Result<Self> {
        let server = Rc::new(RefCell::new(control::Client::connect(&directory)?));
        Ok(Self::with(Fabric::Server(
            directory.as_ref().into(),
            server,
        )))
    }

    /// Inside a guest, as root: each adapter that a script makes is the next of these PCI functions.
    /// With no address given, they are the eHCAs that no kernel driver has.
    pub fn pci(addresses: &[String]) -> io::Result<Self> {
        Ok(Self::with(Fabric::Pci(pci::find(addresses)?)))
    }

    /// Says whether [`run`](Self::run) would refuse a script, and runs none of it.
    pub fn check(&mut self, file: &str, script: impl AsRef<[u8]>) -> Result<(), Error> {
        self.tests(file, script).map(drop)
    }

    /// Checks a script, and gives the names of its tests.
    #[doc(hidden)]
    pub fn tests(&mut self, file: &str, script: impl AsRef<[u8]>) -> Result<Vec<String>, Error> {
        let compiled = self.compile(file, script.as_ref(), false);
        self.scope.truncate(self.variables.len());
        compiled.map(|it| it.tests)
    }

    /// Checks a script, and runs it, with all of its tests in turn. Errors call it `file`, beside which
    /// it finds the files that it includes. What it prints goes to `out`.
    pub fn run(
        &mut self,
        file: &str,
        script: impl AsRef<[u8]>,
        out: &mut dyn Write,
    ) -> Result<Summary, Error> {
        self.execute(file, script.as_ref(), Mode::Whole, out)
    }

    /// The same as [`run`](Self::run), but of the script's tests only the one called `test` runs.
    #[doc(hidden)]
    pub fn run_test(
        &mut self,
        file: &str,
        script: impl AsRef<[u8]>,
        test: &str,
        out: &mut dyn Write,
    ) -> Result<Summary, Error> {
        if !self.tests(file, &script)?.iter().any(|name| name == test) {
            let message = format!("it has no test \"{}\"", printable(test));
            return Err(Error::new(
                ErrorKind::Invalid,
                file,
                "",
                Problem { line: 1, message },
            ));
        }
        self.execute(file, script.as_ref(), Mode::Test(test), out)
    }

    /// The same as [`run`](Self::run) for what is typed into a shell, where a value alone on a line is printed.
    #[doc(hidden)]
    pub fn enter(
        &mut self,
        input: impl AsRef<[u8]>,
        out: &mut dyn Write,
    ) -> Result<Summary, Error> {
        self.execute("input", input.as_ref(), Mode::Shell, out)
    }

    /// Setting this flag makes the running script fail soon, which clears it.
    pub fn interrupt_flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.world.interrupted)
    }

    /// What completes a shell's input from the variables as they are now.
    #[doc(hidden)]
    pub fn completer(&self) -> complete::Completer {
        complete::Completer::new(self.scope.clone(), self.world.reach())
    }

    fn compile(
        &mut self,
        file: &str,
        script: &[u8],
        shows_values: bool,
    ) -> Result<Compiled, Error> {
        let mut checker = Checker {
            scope: &mut self.scope,
            reach: self.world.reach(),
            shows_values,
            tests: Vec::new(),
        };
        let mut sources = Sources::default();
        let steps = (sources.parse(file, script)).and_then(|statements| checker.block(&statements));
        let steps = steps.map_err(|problem| sources.error(ErrorKind::Invalid, problem))?;
        Ok(Compiled {
            sources,
            steps,
            tests: checker.tests,
        })
    }

    fn execute(
        &mut self,
        file: &str,
        script: &[u8],
        mode: Mode<'_>,
        out: &mut dyn Write,
    ) -> Result<Summary, Error> {
        let compiled = self.compile(file, script, matches!(mode, Mode::Shell));
        let outcome = compiled.and_then(|Compiled { sources, steps, .. }| {
            self.world.has_timed_out = false;
            let mut machine = Machine {
                world: &mut self.world,
                variables: &mut self.variables,
                out,
                chosen_test: match mode {
                    Mode::Test(name) => Some(name),
                    Mode::Whole | Mode::Shell => None,
                },
                steps: 0,
                expectations: 0,
                wants_notes: false,
            };
            let mut outcome = machine.block(&steps);
            if let (Ok(()), Mode::Whole | Mode::Test(_), Some(last)) =
                (&outcome, mode, steps.last())
            {
                let line = last.line;
                outcome = (machine.world.check_end())
                    .map_err(|Failure(message)| Problem { line, message });
            }
            let (expectations, wants_notes) = (machine.expectations, machine.wants_notes);
            outcome
                .map(|()| Summary { expectations })
                .map_err(|mut problem| {
                    let wants_notes = wants_notes || self.world.has_timed_out;
                    let notes = wants_notes.then(|| self.world.notes(&problem.message));
                    for note in notes.unwrap_or_default() {
                        problem.message += &format!("\nnote: {note}");
                    }
                    sources.error(ErrorKind::Failed, problem)
                })
        });
        // A `let` that never ran has made no variable.
        self.scope.truncate(self.variables.len());
        outcome
    }
}

#[derive(Clone, Copy)]
enum Mode<'a> {
    Whole,
    Test(&'a str),
    Shell,
}

struct Compiled {
    sources: Sources,
    steps: Vec<Step>,
    tests: Vec<String>,
}
