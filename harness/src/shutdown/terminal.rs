//! Changes the terminal on standard input, and puts it back however the process ends.

use std::fs::File;
use std::io::{self, IsTerminal, Write, stdin, stdout};
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::termios::{self, LocalFlags, SetArg, SpecialCharacterIndices, Termios};
use nix::unistd::{getpgrp, tcgetpgrp};

use super::signals;

const BRACKETED_PASTE_OFF: &[u8] = b"\x1b[?2004l";

/// The settings from before, and where a line editor draws.
static SAVED: Mutex<Option<(Termios, File)>> = Mutex::new(None);

fn saved() -> MutexGuard<'static, Option<(Termios, File)>> {
    SAVED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether standard input is what `/dev/tty` opens.
pub fn is_controlling_terminal() -> bool {
    tcgetpgrp(stdin()).is_ok()
}

/// While it lives, keys are neither echoed nor edited by the system. Those typed during an answer
/// then stay out of it, and reach the line editor as they are.
pub struct QuietTerminal(());

impl QuietTerminal {
    pub fn from_now() -> io::Result<Self> {
        let screen = match stdout().is_terminal() {
            true => stdout().as_fd().try_clone_to_owned()?.into(),
            false => File::options().write(true).open("/dev/tty")?,
        };
        let mut settings = termios::tcgetattr(stdin())?;
        *saved() = Some((settings.clone(), screen));
        // Ctrl-\ would skip the clean-up.
        signals::catch(libc::SIGQUIT)?;
        settings.local_flags.remove(LocalFlags::ECHO | LocalFlags::ICANON);
        settings.control_chars[SpecialCharacterIndices::VMIN as usize] = 1;
        termios::tcsetattr(stdin(), SetArg::TCSANOW, &settings)?;
        Ok(Self(()))
    }
}

impl Drop for QuietTerminal {
    fn drop(&mut self) {
        restore();
    }
}

pub(super) fn restore() {
    // In the background the terminal is the shell's, and touching it would stop this process.
    let is_ours = !tcgetpgrp(stdin()).is_ok_and(|group| group != getpgrp());
    if let Some((settings, mut screen)) = saved().take().filter(|_| is_ours) {
        // These fail only if the terminal is gone.
        let _ = termios::tcsetattr(stdin(), SetArg::TCSANOW, &settings);
        let _ = screen.write_all(BRACKETED_PASTE_OFF);
    }
}
