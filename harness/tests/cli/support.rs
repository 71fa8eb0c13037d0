use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::process::Command;

use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde_json::Value;

pub fn fixture(name: &str) -> String {
    format!("{}/../fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// An object with some fields added or replaced.
pub fn merged(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

/// One field of each row.
pub fn column(rows: &[Value], name: &str) -> Value {
    rows.iter().map(|row| row[name].clone()).collect()
}

/// That of a report's first failure; empty if it has none.
pub fn cause(report: &Value) -> &str {
    report["first_failure"]["cause"].as_str().unwrap_or_default()
}

/// A folder that is a command's working directory, and holds all its caches.
pub struct Sandbox(tempfile::TempDir);

pub struct Finished {
    pub status: i32,
    pub out: String,
    pub errors: String,
}

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    #[cfg(unix)]
    pub fn write_script(&self, name: &str, body: &str) {
        // A file that this process had open could be inherited by another test's child, and be busy.
        self.write("script-text", format!("#!/bin/sh\n{body}\n"));
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        let mut install = Command::new("install");
        finish(install.args(["-m", "755"]).arg(self.path("script-text")).arg(self.path(name)))
            .with_status(0);
    }

    /// Of the sweep in `folder`; none before its first cell ends.
    pub fn rows(&self, folder: &str) -> Vec<Value> {
        let Ok(bytes) = std::fs::read(self.path(folder).join("results.json")) else {
            return Vec::new();
        };
        serde_json::from_slice::<Value>(&bytes).unwrap()["rows"].as_array().unwrap().clone()
    }

    /// For arguments without spaces.
    pub fn run_line(&self, line: &str) -> Finished {
        self.run(&line.split(' ').collect::<Vec<_>>())
    }

    pub fn copy_fixture(&self, name: &str, to: &str) {
        for entry in std::fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            self.write(
                &format!("{to}/{}", entry.file_name().display()),
                std::fs::read(entry.path()).unwrap(),
            );
        }
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tokscope"));
        command.args(arguments).current_dir(self.0.path()).env_clear();
        command.env("TOKSCOPE_CACHE", self.path("cache")).env("HF_HOME", self.path("hf"));
        command.env("PATH", format!("{}:/usr/bin:/bin", self.path("bin").display()));
        command.env("HF_HUB_OFFLINE", "1").env("TOKSCOPE_PYTHON", self.path("no-python"));
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Finished {
        finish(&mut self.command(arguments))
    }

    pub fn json(&self, arguments: &[&str], status: i32) -> Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat()).with_status(status).out)
            .unwrap()
    }
}

pub fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap();
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Finished { status: output.status.code().unwrap(), out, errors }
}

impl Finished {
    #[track_caller]
    pub fn with_status(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}\n{}", self.out, self.errors);
        self
    }

    #[track_caller]
    pub fn refused_for(self, reason: &str) {
        assert!(
            self.status == 2 && self.out.is_empty() && self.errors.contains(reason),
            "{}: {}{}",
            self.status,
            self.out,
            self.errors
        );
    }
}

/// A PyTorch trace from the fixtures, to be changed and saved with the safetensors library.
#[derive(Clone)]
pub struct Edited {
    pub tokens: Vec<i64>,
    pub hooks: BTreeMap<String, Vec<f32>>,
    pub metadata: HashMap<String, String>,
    pub dtype: Dtype,
}

impl Edited {
    /// A relative path starts at the fixtures.
    pub fn of(trace: impl AsRef<Path>) -> Self {
        let bytes = std::fs::read(Path::new(&fixture("")).join(trace)).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let floats = file.iter().filter(|(_, view)| view.dtype() == Dtype::F32);
        Self {
            tokens: bytemuck::pod_collect_to_vec(file.tensor("tokens").unwrap().data()),
            hooks: floats
                .map(|(name, view)| (name.into(), bytemuck::pod_collect_to_vec(view.data())))
                .collect(),
            metadata: SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap(),
            dtype: Dtype::F32,
        }
    }

    pub fn row(&mut self, hook: &str, token: usize) -> &mut [f32] {
        let values = self.hooks.get_mut(hook).unwrap();
        let width = values.len() / self.tokens.len();
        &mut values[token * width..][..width]
    }

    pub fn save(&self, sandbox: &Sandbox, name: &str) {
        let encode = |value: &f32| match self.dtype {
            Dtype::F64 => f64::from(*value).to_le_bytes().to_vec(),
            Dtype::F16 => half::f16::from_f32(*value).to_le_bytes().to_vec(),
            Dtype::BF16 => half::bf16::from_f32(*value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let count = self.tokens.len();
        let encoded: Vec<(_, _, Vec<u8>)> = self
            .hooks
            .iter()
            .map(|(name, values)| {
                (name, values.len() / count, values.iter().flat_map(encode).collect())
            })
            .collect();
        let hooks = encoded.iter().map(|(name, width, bytes)| {
            (name.as_str(), TensorView::new(self.dtype, vec![1, count, *width], bytes).unwrap())
        });
        let tokens =
            TensorView::new(Dtype::I64, vec![count], bytemuck::cast_slice(&self.tokens)).unwrap();
        sandbox.write(
            name,
            safetensors::serialize(hooks.chain([("tokens", tokens)]), Some(self.metadata.clone()))
                .unwrap(),
        );
    }
}
