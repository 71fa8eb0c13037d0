//! Phrases of advice in a report. A program that has its own way to follow one puts that in its
//! place, with [`Report::reword`](crate::Report::reword).

/// The name of a precision follows.
pub const SET_PRECISION: &str = "set the trace's precision to";
pub const VERIFIER: &str = "a `Verifier`";
