//! Catches the signals that end a process. The handlers only wake a thread, which does the rest.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io::{self, Read};
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::time::Duration;

use anyhow::{Context, Result};
use libc::{SIGBUS, SIGHUP, SIGINT, SIGTERM};

use super::{
    IS_CHATTING, IS_ENDING, IS_SERVING, IS_TRAINING, LINGERING, WAS_INTERRUPTED, children,
    mapped_files,
};

/// How often the thread looks for mapped files that have changed.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The socket that the handlers write a signal's number to.
static WAKER: AtomicI32 = AtomicI32::new(-1);
/// The latest signal that only set `WAS_INTERRUPTED`.
pub(super) static PUT_OFF: AtomicI32 = AtomicI32::new(SIGINT);
static FAULT_ADDRESS: AtomicUsize = AtomicUsize::new(0);

/// `checks_files` is false for a process that is being timed, whose parent does that.
pub fn listen(checks_files: bool) -> Result<()> {
    children::note_inherited();
    let start = || {
        let (waker, woken) = UnixStream::pair()?;
        waker.set_nonblocking(true)?;
        woken.set_read_timeout(checks_files.then_some(CHECK_INTERVAL))?;
        WAKER.store(waker.into_raw_fd(), SeqCst);
        std::thread::Builder::new().name("signals".into()).spawn(move || watch(&woken))?;
        [SIGINT, SIGTERM, SIGHUP, SIGBUS].into_iter().try_for_each(catch)
    };
    start().context("cannot listen for signals")
}

pub(super) fn catch(signal: c_int) -> io::Result<()> {
    // SAFETY: a `sigaction` of zeros is valid, each pointer is to one or null, and the handler
    // has the signature that SA_SIGINFO asks for.
    let status = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        // As under nohup.
        if action.sa_sigaction == libc::SIG_IGN && signal != SIGBUS {
            return Ok(());
        }
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
        libc::sigaction(signal, &action, std::ptr::null_mut())
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

extern "C" fn handle(signal: c_int, details: *mut libc::siginfo_t, _: *mut c_void) {
    if IS_SERVING.load(SeqCst) && matches!(signal, SIGINT | SIGTERM) {
        return;
    }
    let may_wait = signal == SIGTERM || signal == SIGINT && !WAS_INTERRUPTED.load(SeqCst);
    if IS_TRAINING.load(SeqCst) && may_wait || IS_CHATTING.load(SeqCst) && signal == SIGINT {
        PUT_OFF.store(signal, SeqCst);
        return WAS_INTERRUPTED.store(true, SeqCst);
    }
    IS_ENDING.store(true, SeqCst);
    // SAFETY: the system passes valid details for SIGBUS, the socket is never closed, and a
    // handler may call `write` and `pause`.
    unsafe {
        if signal == SIGBUS {
            FAULT_ADDRESS.store((*details).si_addr().addr(), SeqCst);
        }
        libc::write(WAKER.load(SeqCst), [signal as u8].as_ptr().cast(), 1);
        // Returning would repeat the faulty read. A SIGBUS from `kill` has no positive code, and
        // may have come to the thread that has to act on it.
        if signal == SIGBUS && (*details).si_code > 0 {
            loop {
                libc::pause();
            }
        }
    }
}

fn watch(mut woken: &UnixStream) {
    let mut received = [0];
    while woken.read(&mut received).is_err() {
        mapped_files::check();
    }
    let signal = received[0].into();
    if signal == SIGBUS {
        mapped_files::explain_fault(FAULT_ADDRESS.load(SeqCst));
    }
    std::thread::sleep(LINGERING.get().copied().unwrap_or_default());
    die_of(signal)
}

pub(super) fn die_of(signal: c_int) -> ! {
    super::clean_up();
    // Dying of the signal, rather than exiting, also stops a shell's loop around the command.
    // SAFETY: these calls take no pointers, and `_exit` is for the first process of a container,
    // which a signal cannot kill.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        libc::_exit(128 + signal);
    }
}
