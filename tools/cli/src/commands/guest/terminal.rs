//! Connects the user's terminal to a shell in each guest.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use anyhow::Result;
use ehca_guest::{Guest, quote};
use rustix::termios::{self, OptionalActions, Termios};

use super::output::TICK;
use crate::signals::is_stop_requested;

/// Ctrl-].
const NEXT_GUEST: u8 = 0x1d;

/// Passes every key through, Ctrl-C included, until dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let saved = termios::tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(saved))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only if the terminal has gone.
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}

/// Ends when any of the shells does.
pub(super) fn run(guests: &[(u8, Guest)], preamble: impl Fn(u8) -> String) -> Result<ExitCode> {
    if guests.len() > 1 {
        eprintln!("Ctrl-] goes to the next guest. Leaving any shell ends all the guests.");
    }
    let size = termios::tcgetwinsize(io::stdin())?;
    let kind = quote(&std::env::var("TERM").unwrap_or_else(|_| "vt100".into()));
    let shell = format!(
        "export TERM={kind} PS1='\\h:\\w# '; exec <>/dev/hvc0 >&0 2>&0; stty rows {} cols {}; \
         bash --norc -i",
        size.ws_row, size.ws_col
    );

    let _raw = RawMode::enter()?;
    let (mut keyboards, mut shells) = (Vec::new(), Vec::new());
    for (number, guest) in guests {
        let mut screen = guest.terminal()?;
        keyboards.push(screen.try_clone()?);
        std::thread::spawn(move || show(&mut screen));
        shells.push(guest.spawn(&(preamble(*number) + &shell))?);
    }
    std::thread::spawn(move || send_keys(&keyboards));

    loop {
        for shell in &shells {
            if shell.status_within(TICK)?.is_some() || is_stop_requested() {
                return Ok(ExitCode::SUCCESS);
            }
        }
    }
}

fn show(screen: &mut UnixStream) -> io::Result<()> {
    let mut bytes = [0; 4096];
    while let count @ 1.. = screen.read(&mut bytes)? {
        io::stdout().write_all(&bytes[..count])?;
        io::stdout().flush()?;
    }
    Ok(())
}

fn send_keys(keyboards: &[UnixStream]) -> io::Result<()> {
    let mut keys = io::stdin().lock().bytes();
    for mut keyboard in keyboards.iter().cycle() {
        // A fresh prompt shows which guest is listening.
        keyboard.write_all(b"\r")?;
        loop {
            match keys.next().transpose()? {
                None => return Ok(()),
                Some(NEXT_GUEST) if keyboards.len() > 1 => break,
                Some(key) => keyboard.write_all(&[key])?,
            }
        }
    }
    Ok(())
}
