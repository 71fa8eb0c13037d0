//! The Python that runs the reference: the user's, or one environment of tested versions.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use crate::{console, shutdown, storage};

static REQUIREMENTS: &str = include_str!(concat!(env!("OUT_DIR"), "/embedded/requirements.txt"));
const OR_BRING_YOUR_OWN: &str =
    "or set TOKSCOPE_PYTHON to a Python that has torch, transformers and gguf";

pub fn chosen_by_user() -> Option<OsString> {
    std::env::var_os("TOKSCOPE_PYTHON").filter(|python| !python.is_empty())
}

/// Changes with the versions that would make a reference. Finding it out starts no Python.
pub fn identity() -> String {
    let Some(python) = chosen_by_user() else { return REQUIREMENTS.to_owned() };
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&search_path).map(|folder| folder.join(&python));
    let program =
        on_path.chain([PathBuf::from(&python)]).find(|path| path.is_file()).unwrap_or_default();
    let libraries = program
        .ancestors()
        .nth(2)
        .into_iter()
        .flat_map(|prefix| storage::children(&prefix.join("lib")));
    let packages = libraries.flat_map(|library| storage::children(&library.join("site-packages")));
    let names = packages.filter_map(|package| Some(package.file_name()?.to_str()?.to_owned()));
    let mut versions: Vec<_> = names
        .filter(|name| {
            ["torch-", "transformers-", "gguf-", "tokenizers-"].iter().any(|p| name.starts_with(p))
        })
        .collect();
    versions.sort();
    format!("{} {}", python.display(), versions.join(" "))
}

pub fn python() -> Result<PathBuf> {
    if let Some(python) = chosen_by_user() {
        return Ok(python.into());
    }
    let folder =
        storage::cached_path(&format!("python/{:016x}", xxh3_64(REQUIREMENTS.as_bytes())))?;
    let python = folder.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" });
    let complete = folder.join("complete");
    if complete.exists() && python.exists() {
        return Ok(python);
    }
    // An environment cannot be moved into place, so a lock and a marker stand in for a rename.
    std::fs::create_dir_all(&folder)?;
    let lock = File::create(folder.with_extension("lock"))?;
    lock.lock()?;
    if !(complete.exists() && python.exists()) {
        install(&folder, &python)?;
        File::create(complete)?;
    }
    Ok(python)
}

fn install(folder: &Path, python: &Path) -> Result<()> {
    let system = system_python()?;
    console::note(format_args!(
        "The reference needs PyTorch. Installing {} with pip, once, into {}.\n\
         That takes some minutes and about 6 GB of disk on Linux, where PyTorch brings CUDA's libraries.\n\
         To skip it, press Ctrl-C and set TOKSCOPE_PYTHON to a Python that has torch, transformers and gguf.",
        REQUIREMENTS.split_whitespace().collect::<Vec<_>>().join(", "),
        folder.display()
    ));
    let made = succeeds(Command::new(system).args(["-m", "venv", "--clear"]).arg(folder));
    ensure!(
        made,
        "`{system} -m venv` failed; install Python's venv module (python3-venv), {OR_BRING_YOUR_OWN}"
    );
    let installed = succeeds(
        Command::new(python)
            .args(["-m", "pip", "install", "--quiet"])
            .args(REQUIREMENTS.split_whitespace()),
    );
    ensure!(
        installed,
        "pip could not install the packages; check the network and the free disk space, {OR_BRING_YOUR_OWN}"
    );
    Ok(())
}

fn system_python() -> Result<&'static str> {
    let is_recent = |name: &&str| {
        succeeds(
            Command::new(name).args(["-c", "import sys; sys.exit(sys.version_info < (3, 11))"]),
        )
    };
    let found = ["python3", "python3.14", "python3.13", "python3.12", "python3.11", "python"]
        .into_iter()
        .find(is_recent);
    found.with_context(|| {
        format!("found no Python 3.11 or later on PATH; install one, {OR_BRING_YOUR_OWN}")
    })
}

/// Runs a program whose output is for the user's eyes.
pub fn run(command: &mut Command) -> std::io::Result<ExitStatus> {
    shutdown::end_with_this_process(command);
    let status = command.stdin(Stdio::null()).stdout(std::io::stderr()).status();
    shutdown::wait_if_ending();
    status
}

fn succeeds(command: &mut Command) -> bool {
    run(command).is_ok_and(|status| status.success())
}
