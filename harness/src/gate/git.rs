//! Runs git, and other tools whose output is read whole.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The top of the checkout that we are in.
pub fn repository() -> Option<PathBuf> {
    output(Command::new("git").args(["rev-parse", "--show-toplevel"])).ok().map(PathBuf::from)
}

/// Runs in `folder`, whichever repository a hook's variables name.
pub fn git(folder: &Path) -> Command {
    let mut command = Command::new("git");
    command.current_dir(folder);
    if folder.join(".git").exists() {
        forget_repository(&mut command);
    }
    command
}

/// Drops the variables by which a git hook names its repository.
pub fn forget_repository(command: &mut Command) {
    command.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
}

/// Makes git keep its list of files in `index`, and leave the repository as it is.
pub fn with_own_index<'a>(git: &'a mut Command, index: &Path) -> &'a mut Command {
    for setting in ["sparseCheckout", "splitIndex", "fsmonitor", "untrackedCache"] {
        git.args(["-c", &format!("core.{setting}=false")]);
    }
    git.env("GIT_INDEX_FILE", index).args(["-c", "core.hooksPath=/dev/null"])
}

pub fn output(command: &mut Command) -> Result<String> {
    Ok(String::from_utf8_lossy(&bytes(command)?).trim_end_matches(['\r', '\n']).into())
}

pub fn bytes(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.get_program().display().to_string();
    let done = command.output().with_context(|| format!("cannot run {program}; install it"))?;
    let errors = String::from_utf8_lossy(&done.stderr);
    ensure!(
        done.status.success(),
        "{}",
        format!("{program} failed ({}) {errors}", done.status).trim()
    );
    Ok(done.stdout)
}
