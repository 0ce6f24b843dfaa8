//! What a script may ask for. `docs/scripts.md` states each.

use std::time::Duration;

/// The newest version of the language.
pub(crate) const VERSION: u64 = 2;
/// The most bytes in a script.
pub const MAX_SCRIPT: usize = 1 << 20;
pub(crate) const MAX_TESTS: usize = 4096;
pub(crate) const MAX_INCLUDES: usize = 256;
pub(crate) const MAX_INCLUDE_DEPTH: usize = 16;
/// How deep an expression or a nest of loops may be.
pub(crate) const MAX_DEPTH: usize = 64;
/// Statements and turns of loops in one run.
pub(crate) const MAX_STEPS: u64 = 10_000_000;
/// Bytes of memory, buffers and rings in one session.
pub(crate) const MAX_MEMORY: u64 = 256 << 20;
/// Bytes in the snapshots that variables hold.
pub(crate) const MAX_SNAPSHOTS: usize = 512 << 20;
pub(crate) const MAX_ADAPTERS: usize = 64;
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(3600);
pub(crate) const DEFAULT_WAIT: Duration = Duration::from_secs(10);
