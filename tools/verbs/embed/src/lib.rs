//! Puts the shared library of `ehca-verbs` inside the `ehca` command, since `cargo install` installs
//! only binaries.
//!
//! Cargo builds that library beside the rlib, before it compiles any dependent, but stable Cargo
//! tells no build script where. Only the compiler's command line has the path, and only a
//! procedural macro can read that.

use std::path::{Path, PathBuf};

use proc_macro::TokenStream;

/// The shared library's bytes, or a compile error that says why they cannot be had.
///
/// There are none where no program is made, as under `cargo check` or in an editor.
#[doc(hidden)]
#[proc_macro]
pub fn library(_: TokenStream) -> TokenStream {
    let arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    let code = match find_library(&expand_argument_files(arguments)) {
        Ok(Some(path)) => format!("include_bytes!({:?})", path.to_string_lossy()),
        Ok(None) => "&[]".into(),
        Err(reason) => {
            let message = format!("ehca cannot carry its verbs library: {reason}");
            format!("compile_error!({message:?})")
        }
    };
    code.parse().expect("each is an expression")
}

/// Cargo passes a command line that is too long as `@FILE`, with one argument on each line.
fn expand_argument_files(arguments: impl Iterator<Item = String>) -> Vec<String> {
    let expand = |argument: String| match argument.strip_prefix('@').map(std::fs::read_to_string) {
        Some(Ok(text)) => text.lines().map(Into::into).collect(),
        _ => vec![argument],
    };
    arguments.flat_map(expand).collect()
}

/// The library that the compiler's `arguments` lead to, or none if they ask for no machine code.
fn find_library(arguments: &[String]) -> Result<Option<PathBuf>, String> {
    let value = |prefix| arguments.iter().find_map(|it| it.strip_prefix(prefix));
    if !value("--emit=").is_some_and(|kinds| kinds.contains("link")) {
        return Ok(None);
    }
    let rlib = value("ehca_verbs=").ok_or("the compiler was given no `--extern ehca_verbs`")?;
    let library = Path::new(rlib).with_extension("so");
    library.canonicalize().map(Some).map_err(|error| {
        let cure = "Build for a target with shared libraries, such as x86_64-unknown-linux-gnu";
        format!("{}: {error}. {cure}", library.display())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(arguments: &[&str]) -> Result<Option<PathBuf>, String> {
        find_library(&expand_argument_files(
            arguments.iter().map(|&it| it.into()),
        ))
    }

    #[test]
    fn only_a_build_that_links_needs_the_library() {
        let (check, build) = ("--emit=dep-info,metadata", "--emit=dep-info,link");
        let missing = "ehca_verbs=/nowhere/libehca_verbs.rlib";
        assert_eq!(find(&[check, missing]), Ok(None));
        assert!(find(&[build]).unwrap_err().contains("--extern"));
        let reason = find(&[build, missing]).unwrap_err();
        assert!(
            reason.starts_with("/nowhere/libehca_verbs.so: "),
            "{reason}"
        );
    }
}
