//! Catches Ctrl-C on Windows.

use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result};

use super::{IS_CHATTING, IS_SERVING, WAS_INTERRUPTED};

/// STATUS_CONTROL_C_EXIT, with which Windows ends a program that does not catch it.
const INTERRUPTED: i32 = 0xC000_013A_u32.cast_signed();

/// No file needs checking: Windows lets nobody write to a mapped one.
pub fn listen(_checks_files: bool) -> Result<()> {
    let start = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let mut presses = runtime.block_on(async { tokio::signal::windows::ctrl_c() })?;
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            while runtime.block_on(presses.recv()).is_some() {
                handle();
            }
        })
    };
    start().map(drop).context("cannot listen for Ctrl-C")
}

fn handle() {
    if IS_CHATTING.load(SeqCst) {
        WAS_INTERRUPTED.store(true, SeqCst);
    } else if !IS_SERVING.load(SeqCst) {
        super::clean_up();
        std::process::exit(INTERRUPTED);
    }
}
