//! The first SIGTERM or Ctrl-C drains the server, and the second ends it.

use anyhow::Result;
use tokio::sync::watch;

use super::Stop;
use crate::{console, shutdown};

pub fn listen() -> Result<Stop> {
    #[cfg(unix)]
    let [mut first_kind, mut second_kind] = {
        use tokio::signal::unix::{SignalKind, signal};
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]
    };
    #[cfg(windows)]
    let (mut first_kind, mut second_kind) =
        (tokio::signal::windows::ctrl_break()?, tokio::signal::windows::ctrl_c()?);
    shutdown::leave_to_server();
    let (stop, stopped) = watch::channel(false);
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = first_kind.recv() => {}
                _ = second_kind.recv() => {}
            }
            if stop.send_replace(true) {
                shutdown::fail("stopped with requests unfinished");
            }
            console::note("finishing the accepted requests; signal again to stop at once");
        }
    });
    Ok(stopped)
}
