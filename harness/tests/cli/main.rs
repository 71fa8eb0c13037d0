//! The `tokscope` command, run as a user runs it, on the fixtures and with no network.

#[cfg(target_os = "linux")]
mod bad_files;
#[cfg(target_os = "linux")]
mod boards;
mod chat;
mod commands;
mod diff;
#[cfg(feature = "hub")]
mod downloads;
#[cfg(unix)]
mod gate;
mod hub;
#[cfg(unix)]
mod load;
mod other_engines;
mod plans;
mod reports;
#[cfg(unix)]
mod serve;
#[cfg(unix)]
mod server;
#[cfg(target_os = "linux")]
mod sshd;
mod support;
mod sweep;
mod verify;
