//! `ehca shell`.

use std::io::{self, BufRead, IsTerminal, Read};
use std::path::PathBuf;
use std::process::ExitCode;

use ehca_script::{Completer, MAX_SCRIPT, Session, help, is_unfinished};
use rustyline::error::ReadlineError;
use rustyline::history::DefaultHistory;
use rustyline::{CompletionType, Config, Editor};

use crate::interrupts::Interrupts;
use crate::print::print;
use crate::session::{Target, exit_status};

/// Drive adapters interactively in the poke language, with history, completion and help
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ehca shell\n  ehca shell --dir /tmp/ehca\n  \
    echo 'find_qp(hca0, 8)' | ehca shell --dir /tmp/ehca\n  sudo ehca shell --pci"
)]
pub(crate) struct Args {
    #[command(flatten)]
    target: Target,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let interrupts = Interrupts::watch()?;
    let work = |session: &mut Session| read_and_run(session, &interrupts, &mut |_, _| None);
    Ok(args.target.with_session(work)?.into())
}

/// Extra commands. It sees each statement's words first, and returns an exit status if it has handled them.
pub(super) type Commands<'a> = &'a mut dyn FnMut(&mut Session, &[&str]) -> Option<u8>;

/// Reads statements until the input ends. From a pipe it gives the worst exit status of any.
pub(super) fn read_and_run(
    session: &mut Session,
    interrupts: &Interrupts,
    commands: Commands<'_>,
) -> anyhow::Result<u8> {
    interrupts.direct_to(session);
    let mut terminal = io::stdin().is_terminal().then(Terminal::open).transpose()?;
    let (mut input, mut lines, mut worst) = (Vec::new(), 0, 0);
    let mut lines_before = 0;
    loop {
        let line = match &mut terminal {
            Some(terminal) => terminal.read(session, input.is_empty())?,
            None => read_piped()?,
        };
        let is_inside = !input.is_empty();
        match &line {
            Line::Text(text) => input.extend(text),
            Line::Cancelled => input.clear(),
            Line::End => {}
        }
        lines += 1;
        // A line that closes nothing cannot finish the statement, which saves parsing a long loop again
        // at each of its lines.
        let stays_inside = is_inside && matches!(&line, Line::Text(text) if closes_nothing(text));
        if stays_inside && input.len() <= MAX_SCRIPT {
            continue;
        }
        let (text, is_last) = (String::from_utf8_lossy(&input), matches!(line, Line::End));
        if !is_last && input.len() <= MAX_SCRIPT && is_unfinished(&text) {
            continue;
        }
        let words = text.split('#').next().unwrap_or_default().to_lowercase();
        let words = words
            .split(['(', ')', '\u{feff}'])
            .flat_map(str::split_whitespace);
        let words: Vec<_> = words.collect();
        let status = match words[..] {
            _ if let Some(status) = commands(session, &words) => status,
            ["quit" | "exit"] => break,
            ["help" | "?"] => explain("")?,
            ["help" | "?", topic] => explain(topic)?,
            _ => session.enter(&input, &mut io::stdout()).map_or_else(
                |mut error| {
                    match terminal {
                        Some(_) => eprintln!("{}", error.message.replace('\n', "\n  ")),
                        None => {
                            error.line += lines_before;
                            eprintln!("{error}");
                        }
                    }
                    exit_status(&error)
                },
                |_| 0,
            ),
        };
        worst = worst.max(status);
        // After input that was cut for its length, the remainder must not be run as a statement.
        if is_last || input.len() > MAX_SCRIPT {
            break;
        }
        (input, lines_before) = (Vec::new(), lines);
    }
    Ok(if terminal.is_some() { 0 } else { worst })
}

fn closes_nothing(line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(line);
    (["(", "repeat "].iter()).all(|opener| is_unfinished(&format!("{opener}{line}")))
}

fn explain(topic: &str) -> anyhow::Result<u8> {
    match help(topic) {
        Ok(text) => print(text).map(|_| 0),
        Err(message) => {
            eprintln!("{message}");
            Ok(2)
        }
    }
}

enum Line {
    /// With its newline.
    Text(Vec<u8>),
    Cancelled,
    End,
}

fn read_piped() -> io::Result<Line> {
    let mut line = Vec::new();
    let count = (io::stdin().lock().take(MAX_SCRIPT as u64 + 1)).read_until(b'\n', &mut line)?;
    Ok(if count == 0 {
        Line::End
    } else {
        Line::Text(line)
    })
}

struct Terminal {
    editor: Editor<Names, DefaultHistory>,
    history: Option<PathBuf>,
}

impl Terminal {
    fn open() -> anyhow::Result<Self> {
        let config = Config::builder().completion_type(CompletionType::List);
        let config = config.max_history_size(1000)?.auto_add_history(true);
        let (mut editor, history) = (Editor::with_config(config.build())?, history_file());
        if let Some(file) = &history {
            // There is none the first time.
            _ = editor.load_history(file);
        }
        print("The poke language. `help` explains it, Tab completes, and Ctrl-D leaves.")?;
        Ok(Self { editor, history })
    }

    fn read(&mut self, session: &Session, is_first: bool) -> anyhow::Result<Line> {
        self.editor.set_helper(Some(Names(session.completer())));
        match self
            .editor
            .readline(if is_first { "poke> " } else { "  ... " })
        {
            Ok(line) => {
                if let Some(Err(error)) = self
                    .history
                    .as_ref()
                    .map(|file| self.editor.append_history(file))
                {
                    log::warn!("the history is not kept: {error}");
                    self.history = None;
                }
                Ok(Line::Text((line + "\n").into_bytes()))
            }
            Err(ReadlineError::Interrupted) => Ok(Line::Cancelled),
            Err(ReadlineError::Eof) => Ok(Line::End),
            Err(error) => Err(error.into()),
        }
    }
}

fn history_file() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let state = state.filter(|folder| folder.is_absolute());
    let folder = state
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")))?
        .join("ehca");
    std::fs::create_dir_all(&folder).ok()?;
    Some(folder.join("history"))
}

struct Names(Completer);

impl rustyline::completion::Completer for Names {
    type Candidate = String;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &rustyline::Context<'_>,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        Ok(self.0.complete(&line[..cursor]))
    }
}

impl rustyline::hint::Hinter for Names {
    type Hint = String;
}

impl rustyline::highlight::Highlighter for Names {}
impl rustyline::validate::Validator for Names {}
impl rustyline::Helper for Names {}
