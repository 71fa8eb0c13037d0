//! Runs the Python scripts that the binary carries.

mod environment;

use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tokscope_engine::internal::Partial;

use crate::storage;
use environment::run;

macro_rules! embedded {
    ($($name:literal),*) => { [$(($name, include_str!(concat!(env!("OUT_DIR"), "/embedded/", $name)))),*] };
}

static SCRIPTS: &[(&str, &str)] = &embedded![
    "dump.py",
    "families.py",
    "gguf_blocks.py",
    "gguf_file.py",
    "gguf_model.py",
    "gguf_settings.py",
    "gguf_tokenizer.py",
    "loading.py",
    "output_file.py",
    "problems.py",
    "recorder.py",
    "recording.py",
    "trace_file.py",
    "unpickle.py"
];

/// Runs one of the scripts in the reference environment.
pub fn run_script(name: &str, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
    let python = environment::python()?;
    let folder = Partial::folder_in(storage::cache_dir()?)?;
    for (name, text) in SCRIPTS {
        std::fs::write(folder.path().join(name), text)?;
    }
    let mut command = Command::new(&python);
    command.arg(folder.path().join(name)).args(arguments);
    let status = run(&mut command);
    let advice = "set TOKSCOPE_PYTHON to a Python that has torch, transformers and gguf";
    let status = status.with_context(|| format!("cannot run {}; {advice}", python.display()))?;
    ensure!(
        status.success(),
        "PyTorch's {name} with {} failed ({status}); its own message is above",
        python.display()
    );
    Ok(())
}

/// Changes with the scripts, and with the packages that they run on.
pub fn identity() -> String {
    let scripts: String = SCRIPTS.iter().map(|(_, text)| *text).collect();
    scripts + &environment::identity()
}
