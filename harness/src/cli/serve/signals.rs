//! The first SIGTERM or Ctrl-C drains the server, and the second ends it.

use anyhow::Result;
use tokscope_server::Stopper;

use crate::{cluster, console, shutdown};

/// Call it inside the server's runtime.
pub fn listen(stopper: Stopper) -> Result<()> {
    #[cfg(unix)]
    let [mut first_kind, mut second_kind] = {
        use tokio::signal::unix::{SignalKind, signal};
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]
    };
    #[cfg(windows)]
    let (mut first_kind, mut second_kind) =
        (tokio::signal::windows::ctrl_break()?, tokio::signal::windows::ctrl_c()?);
    shutdown::leave_to_server();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = first_kind.recv() => {}
                _ = second_kind.recv() => {}
            }
            if stopper.is_stopping() {
                shutdown::fail("stopped with requests unfinished");
            }
            stopper.stop();
            if !cluster::abandon_soon() {
                console::note("finishing the accepted requests; signal again to stop at once");
            }
        }
    });
    Ok(())
}
