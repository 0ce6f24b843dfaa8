//! Messages on the program's standard error, filtered by `RUST_LOG`.

use std::sync::atomic::{AtomicBool, Ordering};

use log::{Log, Metadata, Record};

/// Writes by a raw system call, and uses `env_logger` only to filter. Its writer takes a lock, which
/// `fork` could copy while held, and can be cancelled.
struct Logger {
    filter: env_logger::Logger,
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        self.filter.enabled(metadata)
    }

    fn log(&self, record: &Record) {
        if self.filter.matches(record) {
            let line = format!("ehca: {}\n", record.args());
            _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
        }
    }

    fn flush(&self) {}
}

pub(crate) fn start() {
    static IS_STARTED: AtomicBool = AtomicBool::new(false);
    if !IS_STARTED.swap(true, Ordering::Relaxed) {
        let environment = env_logger::Env::new().default_filter_or("warn");
        let filter = env_logger::Builder::from_env(environment).build();
        log::set_max_level(filter.filter());
        _ = log::set_logger(Box::leak(Box::new(Logger { filter })));
    }
}
