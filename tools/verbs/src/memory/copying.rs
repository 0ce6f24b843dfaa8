//! The thread that fetches long payloads from other programs. It copies once, and the server twice.

use crate::adapter::Adapter;
use crate::signals::spawn_without_signals;

/// The server hands over no shorter payload.
const SMALLEST_REGION: usize = 64 << 10;

/// Valgrind would take the thread's copies for the program's own accesses.
fn is_under_valgrind() -> bool {
    std::env::var_os("LD_PRELOAD").is_some_and(|list| list.to_string_lossy().contains("vgpreload"))
}

/// Starts the thread when the first region that can take a long payload is registered.
/// If it does not start, the server does the copying.
pub(super) fn start_for(adapter: &Adapter, region_length: usize) {
    if region_length >= SMALLEST_REGION
        && !is_under_valgrind()
        && let Ok(Some(thread)) = adapter.client().lend_thread()
    {
        _ = spawn_without_signals(|| {
            _ = rustix::thread::set_name(c"ehca-copier");
            thread.run()
        });
    }
}
