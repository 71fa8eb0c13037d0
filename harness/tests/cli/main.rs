//! The `tokscope` command, run as a user runs it, on the fixtures and with no network.

mod adapters;
mod advice;
mod auto_names;
#[cfg(target_os = "linux")]
mod bad_files;
#[cfg(target_os = "linux")]
mod boards;
#[cfg(target_os = "linux")]
mod bundle;
#[cfg(unix)]
mod c_header;
#[cfg(unix)]
mod cache;
mod calibration;
mod chat;
#[cfg(target_os = "linux")]
mod chat_terminal;
mod commands;
mod constraints;
mod conversion;
mod coverage;
mod devices;
mod diff;
#[cfg(feature = "hub")]
mod downloads;
mod failed_cells;
#[cfg(unix)]
mod gate;
#[cfg(unix)]
mod gate_action;
#[cfg(unix)]
mod gate_projects;
#[cfg(unix)]
mod gate_protocol;
#[cfg(unix)]
mod gate_support;
#[cfg(feature = "gpu")]
mod gpu;
mod gradients;
mod history;
mod hub;
#[cfg(feature = "hub")]
mod hub_answers;
#[cfg(feature = "hub")]
mod hub_files;
mod imports;
mod ingest;
#[cfg(feature = "hub")]
mod ingest_hub;
mod inspect;
mod int16;
mod kv_types;
#[cfg(unix)]
mod load;
#[cfg(feature = "hub")]
mod mock_hub;
mod only_outputs;
mod other_engines;
#[cfg(unix)]
mod outputs;
mod pack;
mod pages;
#[cfg(unix)]
mod peers;
mod plans;
mod predict;
mod prompt_files;
mod ranks;
mod reports;
mod rewards;
mod routing;
#[cfg(unix)]
mod serve;
#[cfg(unix)]
mod serve_limits;
mod serve_options;
#[cfg(unix)]
mod server;
mod shell_help;
mod shorthand;
#[cfg(target_os = "linux")]
mod signals;
mod speculation;
#[cfg(target_os = "linux")]
mod sshd;
mod support;
mod sweep;
mod tasks;
#[cfg(unix)]
mod text;
mod train;
mod verify;
#[cfg(unix)]
mod verify_url;
