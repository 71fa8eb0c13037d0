//! What release 0.1.0 promised. Additions pass; a removal or a change fails.
//!
//! These tests use only the public API and the command. Their stored values, in
//! `fixtures/released/`, come from the release: `RECORD_FROM=BINARY` writes them from that binary.

mod api;
mod flags;
#[cfg(unix)]
mod gate;
mod json;
mod library;
mod server;
mod stored;
mod support;
