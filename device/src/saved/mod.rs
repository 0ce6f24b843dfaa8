//! Saved state: a stored format, which knows nothing of the live structures.
//!
//! `adapter`, `management` and `subnet` are its types, and `envelope` turns them into bytes. Each layer converts its own
//! part in a file named `saved`. It takes the live structures apart with no `..`, so a new member does not
//! compile until it is saved, or is said not to need it.
//!
//! A member has the meaning of the live one with its name, and names are part of the format. A new member
//! needs `#[serde(default)]`, with the value that older state stands for. An older release refuses a name
//! that it does not know.

pub(crate) mod adapter;
mod clock;
mod envelope;
pub(crate) mod management;
pub(crate) mod subnet;

pub(crate) use clock::Clock;
pub(crate) use ehca_qp::saved::{Inconsistency, MAX_TOTAL, check};
pub(crate) use envelope::{Content, MAX_SIZE};
