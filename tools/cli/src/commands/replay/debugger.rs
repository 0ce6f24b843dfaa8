//! Moving a replay forwards and back, under a shell.

use std::fs::File;
use std::io::{BufReader, Seek, SeekFrom};
use std::sync::atomic::Ordering;

use anyhow::Context;
use ehca_device::{Replay, ReplayError};
use ehca_script::Session;
use log::LevelFilter;

use super::breakpoint::Breakpoint;
use super::command::{Command, HELP};
use super::history::History;
use crate::print::print;

pub(super) struct Debugger {
    replay: Replay,
    file: File,
    history: History,
}

impl Debugger {
    pub(super) fn new(
        replay: Replay,
        file: File,
        mut history: History,
        session: &mut Session,
    ) -> anyhow::Result<Self> {
        history.note(&replay, session)?;
        Ok(Self {
            replay,
            file,
            history,
        })
    }

    /// Carries out the words if they are a command, and gives its exit status.
    pub(super) fn run_command(&mut self, session: &mut Session, words: &[&str]) -> Option<u8> {
        if let ["help" | "?"] = words {
            // The language's help follows, and reports any failure to print.
            _ = print(format_args!("{HELP}\n"));
        }
        let command = Command::parse(words, session)?;
        let Err(error) = command.and_then(|command| self.carry_out(command, session)) else {
            return Some(0);
        };
        eprintln!("{error:#}");
        match error.downcast_ref() {
            Some(ReplayError::Mismatch { .. }) => Some(1),
            _ => Some(2),
        }
    }

    fn carry_out(&mut self, command: Command, session: &mut Session) -> anyhow::Result<()> {
        let here = self.replay.events();
        let (target, breakpoint) = match command {
            Command::Help => return print(HELP).map(drop),
            Command::Next(count) => (here.saturating_add(count), None),
            Command::Back(count) => (here.saturating_sub(count), None),
            Command::Continue(breakpoint) => (u64::MAX, Some(breakpoint)),
        };
        // The event to stop at is always run, so that it can be shown.
        let start = here.min(target.saturating_sub(1));
        self.rewind(start, session)?;
        let level = log::max_level();
        // These events have run before, so their log messages would be repeats.
        log::set_max_level(LevelFilter::Off);
        let caught_up = self.run_again(start, session);
        log::set_max_level(level);
        let ran = caught_up.and_then(|()| self.run(target, breakpoint.as_ref(), session));
        self.history.note(&self.replay, session)?;
        ran
    }

    /// Returns to the latest checkpoint with at most so many events, which also undoes the user's changes.
    fn rewind(&mut self, events: u64, session: &mut Session) -> anyhow::Result<()> {
        let moment = self.history.latest(events);
        let offset = SeekFrom::Start(moment.replay.offset());
        (self.file.seek(offset))
            .context("to move, the recording must be a file that can be read again")?;
        let rest = || self.file.try_clone().map(BufReader::new);
        if self.replay.rewind(&moment.replay, rest()?).is_err() {
            release_adapters(session);
            self.replay.rewind(&moment.replay, rest()?)?;
        }
        session.rewind(&moment.packets);
        self.history.forget_after(&self.replay);
        Ok(())
    }

    fn run_again(&mut self, target: u64, session: &mut Session) -> anyhow::Result<()> {
        while self.replay.events() < target {
            match self.replay.play_event() {
                // A difference was reported when it was first met.
                Ok(Some(_)) | Err(ReplayError::Mismatch { .. }) => self.follow(session)?,
                Ok(None) => anyhow::bail!("the recording has become shorter"),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Runs to the target, a breakpoint, Ctrl-C or the end, and shows the last event.
    fn run(
        &mut self,
        target: u64,
        breakpoint: Option<&Breakpoint>,
        session: &mut Session,
    ) -> anyhow::Result<()> {
        if target == 0 {
            return print("This is the start of the recording.").map(drop);
        }
        let (trace, interrupted) = (self.replay.subnet().trace(), session.interrupt_flag());
        loop {
            let played = self.replay.play_event();
            self.follow(session)?;
            let (events, traced) = (self.replay.events(), trace.take());
            let Some(played) = played? else {
                return print(format_args!("The recording ends after event {events}.")).map(drop);
            };
            if events == target
                || breakpoint.is_some_and(|it| it.is_hit(&played, &traced))
                || interrupted.swap(false, Ordering::Relaxed)
            {
                print(format_args!("{events:>7}  {played}"))?;
                return traced.iter().try_for_each(|line| print(line).map(drop));
            }
        }
    }

    fn follow(&mut self, session: &mut Session) -> anyhow::Result<()> {
        if self.replay.has_other_adapters() {
            release_adapters(session);
        }
        session.catch_up();
        self.history.note_if_due(&self.replay, session)
    }
}

fn release_adapters(session: &mut Session) {
    eprintln!(
        "Your variables are dropped, since they hold an adapter that the recording lacks here."
    );
    session.forget_variables();
}
