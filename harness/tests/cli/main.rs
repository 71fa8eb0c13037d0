//! The `tokscope` command, run as a user runs it, on the fixtures and with no network.

mod commands;
mod diff;
mod hub;
mod other_engines;
mod support;
mod sweep;
mod verify;
