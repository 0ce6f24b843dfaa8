//! What adapters in this process can add to a failure, so that a test says why it failed.
//!
//! The variants of [`Error`](crate::Error) are public and have no member for notes, and an error is usually
//! printed after its adapters have gone. So each thread keeps the notes of its latest error here.

use std::cell::{Cell, RefCell};
use std::fmt::Display;

use ehca_mmio::hypercall::Opcode;

use crate::Link;

/// Older mistakes are left out of the notes.
const MAX_MISTAKES: usize = 5;

thread_local! {
    /// The message of the latest error, and its notes.
    static LATEST: RefCell<(String, Vec<String>)> = RefCell::default();
    /// Whether notes have been shown, so that a panic does not print them again.
    static ARE_SHOWN: Cell<bool> = const { Cell::new(false) };
}

/// The notes of all adapters on the link's subnet. `waited` adds the reasons why nothing has completed.
pub(crate) fn gather(link: &dyn Link, waited: bool) -> Vec<String> {
    let Some(status) = link.adapter().map(|adapter| adapter.subnet().status()) else {
        return Vec::new();
    };
    let mistakes = status.adapters.iter().flat_map(|adapter| {
        (adapter.mistakes.iter()).map(|mistake| describe(adapter.index, mistake))
    });
    let mut notes: Vec<_> = mistakes.collect();
    notes.drain(..notes.len().saturating_sub(MAX_MISTAKES));
    [notes, status.notes(waited)].concat()
}

fn describe(adapter: usize, mistake: impl Display) -> String {
    format!("hca{adapter} reported a mistake: {mistake}")
}

/// Why the adapter has refused this hypercall.
pub(crate) fn of_hypercall(link: &dyn Link, opcode: Opcode) -> Vec<String> {
    let note = link.adapter().and_then(|adapter| {
        let mut mistakes = adapter.mistakes().into_iter();
        let latest = mistakes.rfind(|mistake| Some(&*mistake.place) == opcode.name())?;
        Some(describe(adapter.index(), latest))
    });
    note.into_iter().collect()
}

/// Makes `error` the thread's latest, with these notes.
#[cold]
pub(crate) fn attach(error: &impl Display, notes: Vec<String>) {
    // A driver may be dropped while its thread ends.
    _ = LATEST.try_with(|latest| latest.replace((error.to_string(), notes)));
}

/// The notes of the error with this message, if it is the thread's latest.
pub(crate) fn of_error(message: &str) -> Vec<String> {
    let notes = LATEST.try_with(|latest| match &*latest.borrow() {
        (own, notes) if own == message => notes.clone(),
        _ => Vec::new(),
    });
    let notes = notes.unwrap_or_default();
    ARE_SHOWN.set(!notes.is_empty());
    notes
}

/// Lets the next panic print notes. A thread that opens an adapter has probably begun another test.
pub(crate) fn forget_shown() {
    ARE_SHOWN.set(false);
}

/// Prints the notes once in a panic, before unwinding frees what they are about.
pub(crate) fn print_if_panicking(link: &dyn Link) {
    if std::thread::panicking() && !ARE_SHOWN.replace(true) {
        (gather(link, true).iter()).for_each(|note| eprintln!("note: {note}"));
    }
}
