//! The transport by itself, as transcripts: this goes in, and that comes out.
//!
//! `send [..]` is one batch, with each burst's first PSN. `x3` is three packets, and `8@0` a remote range.

mod end;
mod requester;
mod responder;
