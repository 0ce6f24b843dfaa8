//! A script and the files that it includes.
//!
//! Lines are numbered through all of them, one file after another, so that the checker and the
//! interpreter need only a number to say where something is.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::error::{Checked, Error, ErrorKind, Problem, printable, refuse};
use crate::limits::{MAX_INCLUDE_DEPTH, MAX_INCLUDES, MAX_SCRIPT};
use crate::syntax::{self, Action, Statement};

struct Source {
    name: String,
    text: String,
    /// How many lines the earlier files have.
    offset: usize,
    included_at: Option<usize>,
    /// Finds a file that includes itself under another name. A script that is no file has none.
    canonical_path: Option<PathBuf>,
}

#[derive(Default)]
pub(crate) struct Sources {
    files: Vec<Source>,
    lines: usize,
    size: usize,
}

impl Sources {
    /// The script's statements, with those of each included file in its place.
    pub(crate) fn parse(&mut self, name: &str, script: &[u8]) -> Checked<Vec<Statement>> {
        self.add(name.into(), script, None)
    }

    fn add(
        &mut self,
        name: String,
        bytes: &[u8],
        included_at: Option<usize>,
    ) -> Checked<Vec<Statement>> {
        self.size += bytes.len();
        let (offset, decoded) = (self.lines, decode(bytes, self.size));
        let text = decoded.as_ref().map_or("", |text| text).to_owned();
        self.lines += syntax::lines(&text).count() + 1;
        let canonical_path = Path::new(&name).canonicalize().ok();
        self.files.push(Source {
            name,
            text,
            offset,
            included_at,
            canonical_path,
        });
        let statements = decoded.and_then(|text| syntax::parse(text, offset));
        self.expand(statements.map_err(|problem| problem.after(offset))?)
    }

    fn expand(&mut self, statements: Vec<Statement>) -> Checked<Vec<Statement>> {
        let mut expanded = Vec::new();
        for Statement { line, action } in statements {
            match action {
                Action::Include(path) => expanded.extend(self.include(&path, line)?),
                Action::Test(name, body) => {
                    let action = Action::Test(name, self.expand(body)?);
                    expanded.push(Statement { line, action });
                }
                action => expanded.push(Statement { line, action }),
            }
        }
        Ok(expanded)
    }

    fn include(&mut self, path: &str, line: usize) -> Checked<Vec<Statement>> {
        let folder = Path::new(&self.at(line).name).parent();
        let path = folder.unwrap_or(Path::new("")).join(path);
        let name = path.to_string_lossy().into_owned();
        if self.files.len() > MAX_INCLUDES || self.includers(line).count() > MAX_INCLUDE_DEPTH {
            refuse!(
                line,
                "a script includes at most {MAX_INCLUDES} files, {MAX_INCLUDE_DEPTH} deep"
            );
        }
        let (canonical_path, bytes) = match read(&path) {
            Ok(found) => found,
            Err(error) => refuse!(line, "cannot include \"{}\": {error}", printable(&name)),
        };
        if self
            .includers(line)
            .any(|(source, _)| source.canonical_path.as_ref() == Some(&canonical_path))
        {
            refuse!(line, "\"{}\" includes itself", printable(&name));
        }
        self.add(name, &bytes, Some(line))
    }

    fn at(&self, line: usize) -> &Source {
        let later = self.files.partition_point(|source| source.offset < line);
        &self.files[later.saturating_sub(1)]
    }

    /// The file that has a line, and then each file that led to it, with the line in that file.
    fn includers(&self, line: usize) -> impl Iterator<Item = (&Source, usize)> {
        let lines = std::iter::successors(Some(line), |&line| self.at(line).included_at);
        lines.map(|line| (self.at(line), line - self.at(line).offset))
    }

    pub(crate) fn error(&self, kind: ErrorKind, mut problem: Problem) -> Error {
        for (source, line) in self.includers(problem.line).skip(1) {
            problem.message += &format!("\nincluded from {}:{line}", printable(&source.name));
        }
        let source = self.at(problem.line);
        problem.line -= source.offset;
        Error::new(kind, &source.name, &source.text, problem)
    }
}

/// A pipe or a device might never end, so only a plain file is read, and only as far as its size.
fn read(path: &Path) -> io::Result<(PathBuf, Vec<u8>)> {
    let (metadata, mut bytes) = (path.metadata()?, Vec::new());
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    File::open(path)?
        .take(metadata.len().min(MAX_SCRIPT as u64 + 1))
        .read_to_end(&mut bytes)?;
    Ok((path.canonicalize()?, bytes))
}

/// Checks a file's size and encoding. `total` is its size and that of the files before it.
fn decode(script: &[u8], total: usize) -> Checked<&str> {
    let (good, message) = match std::str::from_utf8(script) {
        _ if total > MAX_SCRIPT => (
            0,
            format!("a script has at most {MAX_SCRIPT} bytes, with what it includes"),
        ),
        Ok(source) => return Ok(source),
        Err(error) => (
            error.valid_up_to(),
            "this is not UTF-8 text: save the script as UTF-8".into(),
        ),
    };
    let line = 1 + script[..good].iter().filter(|&&byte| byte == b'\n').count();
    Err(Problem { line, message })
}
