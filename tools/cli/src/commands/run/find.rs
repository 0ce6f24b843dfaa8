//! From the command's arguments to scripts.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ehca_script::MAX_SCRIPT;
use walkdir::{DirEntry, WalkDir};

/// A folder stands for the `.poke` files under it, in order of name. Names that start with `_` are
/// for files that others include.
pub(super) fn scripts(arguments: &[PathBuf]) -> anyhow::Result<Vec<PathBuf>> {
    let is_shown = |entry: &DirEntry| {
        entry.depth() == 0 || !matches!(entry.file_name().as_encoded_bytes(), [b'_' | b'.', ..])
    };
    let mut scripts = Vec::new();
    for argument in arguments {
        if !argument.is_dir() {
            scripts.push(argument.clone());
            continue;
        }
        let before = scripts.len();
        for entry in WalkDir::new(argument)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(is_shown)
        {
            let path = entry?.into_path();
            if path
                .extension()
                .is_some_and(|it| it.eq_ignore_ascii_case("poke"))
                && !path.is_dir()
            {
                scripts.push(path);
            }
        }
        ensure!(scripts.len() > before, "{argument:?} holds no .poke files");
    }
    Ok(scripts)
}

pub(super) fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut script = Vec::new();
    let source = match path.to_str() {
        Some("-") => Ok(Box::new(io::stdin()) as Box<dyn Read>),
        _ => File::open(path).map(|file| Box::new(file) as _),
    };
    (source.and_then(|source| source.take(MAX_SCRIPT as u64 + 1).read_to_end(&mut script)))
        .with_context(|| format!("cannot read {path:?}"))?;
    // An empty script usually means that its generator failed, and must not count as a pass.
    ensure!(!script.is_empty(), "{path:?} is empty");
    Ok(script)
}
