//! Runs a script in every guest, and prints what they print.

use std::fs::File;
use std::io::{self, Read, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use ehca_guest::Guest;

use crate::signals::is_stop_requested;

pub(super) const TICK: Duration = Duration::from_millis(50);

/// A growing file, copied out with a label before each line.
struct Follower {
    file: File,
    label: String,
    /// A labelled line is held until it is whole, so that guests do not cut into each other's.
    held: Vec<u8>,
}

impl Follower {
    const LONGEST_LINE: usize = 1 << 16;

    fn copy_to(&mut self, out: &mut dyn Write, ended: bool) -> io::Result<()> {
        if self.label.is_empty() {
            io::copy(&mut self.file, out)?;
            return out.flush();
        }
        loop {
            let room = (Self::LONGEST_LINE - self.held.len()) as u64;
            let more = (&self.file).take(room).read_to_end(&mut self.held)? > 0;
            let whole = self.held.iter().rposition(|&byte| byte == b'\n');
            let ready = match whole {
                Some(newline) => newline + 1,
                None if self.held.len() == Self::LONGEST_LINE || ended && !more => self.held.len(),
                None => 0,
            };
            for line in self.held[..ready].split_inclusive(|&byte| byte == b'\n') {
                let line = line.strip_suffix(b"\n").unwrap_or(line);
                out.write_all(&[self.label.as_bytes(), line, b"\n"].concat())?;
            }
            self.held.drain(..ready);
            if !more {
                return Ok(());
            }
        }
    }
}

pub(super) fn run(guests: &[(u8, Guest)], script: impl Fn(u8) -> String) -> Result<ExitCode> {
    let mut running = Vec::new();
    for (number, guest) in guests {
        let job = guest.spawn(&script(*number))?;
        let followers = job.streams()?.map(|file| Follower {
            file,
            label: if guests.len() > 1 {
                format!("guest{number}: ")
            } else {
                String::new()
            },
            held: Vec::new(),
        });
        running.push((number, job, followers));
    }

    let mut code = ExitCode::SUCCESS;
    while !running.is_empty() {
        std::thread::sleep(TICK);
        if is_stop_requested() {
            return Ok(ExitCode::FAILURE);
        }
        for (number, job, [mut out, mut err]) in std::mem::take(&mut running) {
            let status = job.status_within(Duration::ZERO)?;
            out.copy_to(&mut io::stdout(), status.is_some())?;
            err.copy_to(&mut io::stderr(), status.is_some())?;
            match status {
                None => running.push((number, job, [out, err])),
                Some(0) => {}
                Some(status) => {
                    eprintln!("ehca: the command ended with status {status} in guest{number}");
                    code = ExitCode::FAILURE;
                }
            }
        }
    }
    Ok(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_labelled_once_however_it_arrives() {
        let mut source = tempfile::NamedTempFile::new().unwrap();
        let mut follower = Follower {
            file: source.reopen().unwrap(),
            label: "g: ".into(),
            held: Vec::new(),
        };
        let mut out = Vec::new();
        for (piece, ended) in [("one\nt", false), ("w", false), ("o\n\nlast", true)] {
            source.write_all(piece.as_bytes()).unwrap();
            follower.copy_to(&mut out, ended).unwrap();
        }
        assert_eq!(out, b"g: one\ng: two\ng: \ng: last\n");
    }
}
