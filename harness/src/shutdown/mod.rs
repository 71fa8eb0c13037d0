//! Ends the process early, leaving no partial file, no child and the terminal as it was.

#[cfg(unix)]
mod children;
#[cfg(windows)]
mod ctrl_c;
pub mod mapped_files;
#[cfg(unix)]
mod signals;
#[cfg(unix)]
mod terminal;

use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

#[cfg(unix)]
pub use children::end_with_this_process;
#[cfg(windows)]
pub use ctrl_c::listen;
#[cfg(unix)]
pub use signals::listen;
#[cfg(unix)]
pub use terminal::{QuietTerminal, is_controlling_terminal};
use tokscope_engine::internal::Partial;

use crate::console;

/// Windows sends Ctrl-C to the console's other programs by itself.
#[cfg(not(unix))]
pub fn end_with_this_process(_: &mut std::process::Command) {}

/// A Windows console echoes keys only while a program reads them.
#[cfg(not(unix))]
pub struct QuietTerminal;

#[cfg(not(unix))]
impl QuietTerminal {
    pub fn from_now() -> std::io::Result<Self> {
        Ok(Self)
    }
}

#[cfg(not(unix))]
pub fn is_controlling_terminal() -> bool {
    true
}

/// Set as soon as a signal arrives, which is before the clean-up starts.
static IS_ENDING: AtomicBool = AtomicBool::new(false);
static IS_CLEANING_UP: AtomicBool = AtomicBool::new(false);
static IS_CHATTING: AtomicBool = AtomicBool::new(false);
static IS_TRAINING: AtomicBool = AtomicBool::new(false);
static IS_SERVING: AtomicBool = AtomicBool::new(false);
static LINGERING: OnceLock<Duration> = OnceLock::new();
static WAS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// From now on Ctrl-C and SIGTERM are the server's, which finishes its requests first.
pub fn leave_to_server() {
    IS_SERVING.store(true, SeqCst);
}

/// From now on the process lives for so long after a signal.
pub fn linger_for(time: Duration) {
    LINGERING.get_or_init(|| time);
}

/// From now on Ctrl-C does not end the process, and only shows in [`was_interrupted`].
pub fn leave_to_chat() {
    IS_CHATTING.store(true, SeqCst);
}

/// The same for SIGTERM and the first Ctrl-C, and only on Unix, so that a run can save itself.
pub fn leave_to_training() {
    IS_TRAINING.store(true, SeqCst);
}

/// Ends the process as the signal that was put off would have.
pub fn end_as_interrupted() -> ! {
    #[cfg(unix)]
    signals::die_of(signals::PUT_OFF.load(SeqCst));
    #[cfg(not(unix))]
    fail("interrupted")
}

pub fn was_interrupted() -> bool {
    WAS_INTERRUPTED.load(SeqCst)
}

/// [`was_interrupted`], which is then false until the next Ctrl-C.
pub fn take_interrupt() -> bool {
    WAS_INTERRUPTED.swap(false, SeqCst)
}

/// Prints the error and exits with status 2, from any thread.
pub fn fail(error: impl Display) -> ! {
    clean_up();
    console::error(error);
    std::process::exit(2)
}

/// Never returns if the process is ending. Call it before reporting a child's death, which may be
/// only the same Ctrl-C.
pub fn wait_if_ending() {
    while IS_ENDING.load(SeqCst) {
        std::thread::park();
    }
}

/// Ends every program that this one has started, and those that they have.
pub fn end_children() {
    #[cfg(unix)]
    children::end_all();
}

/// Ends them when it is dropped, along with any that their parents have left behind meanwhile.
pub struct EndsChildren(());

impl EndsChildren {
    pub fn from_now() -> Self {
        end_children();
        Self(())
    }
}

impl Drop for EndsChildren {
    fn drop(&mut self) {
        end_children();
    }
}

/// Returns in only the first thread to call it.
fn clean_up() {
    IS_ENDING.store(true, SeqCst);
    if IS_CLEANING_UP.swap(true, SeqCst) {
        wait_if_ending();
    }
    #[cfg(unix)]
    terminal::restore();
    // Before the partial folders go, since they write into them.
    end_children();
    Partial::abandon_all();
}
