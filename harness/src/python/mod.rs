//! Runs the Python scripts that the binary carries.

mod dialogue;
mod environment;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use tokscope_engine::internal::Partial;

use crate::embedded::{Embedded, embed};
use crate::storage;
pub use dialogue::Dialogue;
pub use environment::chosen_by_user;
use environment::run;

macro_rules! embedded {
    ($($name:literal),*) => { LazyLock::new(|| vec![$(($name, embed!($name))),*]) };
}

static SCRIPTS: LazyLock<Vec<(&str, Embedded)>> = embedded![
    "any_model.py",
    "arithmetic.py",
    "dataflow.py",
    "dump.py",
    "families.py",
    "gguf_blocks.py",
    "gguf_deepseek.py",
    "gguf_file.py",
    "gguf_gemma4.py",
    "gguf_lfm2.py",
    "gguf_mamba.py",
    "gguf_mistral3.py",
    "gguf_model.py",
    "gguf_qwen.py",
    "gguf_rope.py",
    "gguf_settings.py",
    "gguf_tokenizer.py",
    "gradients.py",
    "hooks_attention.py",
    "hooks_deepseek4.py",
    "hooks_feed_forward.py",
    "hooks_gemma4.py",
    "hooks_recurrent.py",
    "listener.py",
    "loading.py",
    "lora.py",
    "mamba3.py",
    "mamba3_mixer.py",
    "mistakes.py",
    "module_paths.py",
    "output_file.py",
    "problems.py",
    "recorder.py",
    "recording.py",
    "replay.py",
    "replaying.py",
    "scaled_weights.py",
    "steps.py",
    "text_model.py",
    "trace_file.py",
    "unpickle.py"
];

/// One of the scripts, written out with the others that it imports.
struct Script {
    name: String,
    python: PathBuf,
    folder: Partial,
}

impl Script {
    fn unpack(name: &str) -> Result<Self> {
        let python = environment::python()?;
        let folder = Partial::folder_in(storage::cache_dir()?)?;
        for (name, text) in SCRIPTS.iter() {
            std::fs::write(folder.path().join(name), text.bytes())?;
        }
        Ok(Self { name: name.into(), python, folder })
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.python);
        command.arg(self.folder.path().join(&self.name));
        command
    }

    fn cannot_run(&self) -> String {
        let advice = "set TOKSCOPE_PYTHON to a Python that has torch, transformers and gguf";
        format!("cannot run {}; {advice}", self.python.display())
    }

    fn failure(&self, status: ExitStatus) -> String {
        let Self { name, python, .. } = self;
        format!(
            "PyTorch's {name} with {} failed ({status}); its own message is above",
            python.display()
        )
    }
}

/// Runs one of the scripts in the reference environment.
pub fn run_script(name: &str, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
    let script = Script::unpack(name)?;
    let status = run(script.command().args(arguments)).with_context(|| script.cannot_run())?;
    ensure!(status.success(), script.failure(status));
    Ok(())
}

/// Changes with the scripts, and with the packages that they run on.
pub fn identity() -> String {
    let scripts: String =
        SCRIPTS.iter().map(|(_, text)| String::from_utf8_lossy(text.bytes())).collect();
    scripts + &environment::identity()
}
