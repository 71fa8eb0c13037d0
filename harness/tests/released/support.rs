use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

fn recorded_binary() -> Option<PathBuf> {
    std::env::var_os("RECORD_FROM").map(PathBuf::from)
}

pub fn binary() -> PathBuf {
    recorded_binary().unwrap_or(env!("CARGO_BIN_EXE_tokscope").into())
}

/// A command's working directory, with all its caches.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Copies a file or a flat folder from the fixtures.
    pub fn copy(&self, name: &str, to: &str) {
        if fixture(name).is_dir() {
            for entry in fixture(name).read_dir().unwrap() {
                let file = entry.unwrap().file_name().into_string().unwrap();
                self.copy(&format!("{name}/{file}"), &format!("{to}/{file}"));
            }
        } else {
            self.write(to, std::fs::read(fixture(name)).unwrap());
        }
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// The line is split at spaces. A word that starts with `@` is a path in the fixtures.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(binary());
        for word in line.split_whitespace() {
            command.arg(word.strip_prefix('@').map_or(word.into(), fixture));
        }
        command.current_dir(self.0.path()).env_clear().env("PATH", self.path("no-programs"));
        command.env("TOKSCOPE_CACHE", self.path("cache")).env("HF_HOME", self.path("hf"));
        command.env("HF_HUB_OFFLINE", "1").env("COLUMNS", "1000");
        command
    }

    /// Returns standard output.
    #[track_caller]
    pub fn run(&self, line: &str, status: i32) -> String {
        let output = self.command(line).output().unwrap();
        let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert_eq!(output.status.code(), Some(status), "tokscope {line}\n{out}\n{errors}");
        out
    }

    #[track_caller]
    pub fn json(&self, line: &str, status: i32) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json"), status)).unwrap()
    }
}

#[track_caller]
pub fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Statements about the program, each under a subject. A stored line is `subject: fact, fact`.
#[derive(Default)]
pub struct Facts(BTreeSet<(String, String)>);

impl Facts {
    pub fn add(&mut self, subject: &str, fact: impl Into<String>) {
        self.0.insert((subject.into(), fact.into()));
    }

    /// Each field's path, and its type unless it is null.
    pub fn add_shape(&mut self, subject: &str, value: &Value) {
        self.add_field(subject, "", value, true);
    }

    /// Without types, for fields that are null on some machines.
    pub fn add_field_names(&mut self, subject: &str, value: &Value) {
        self.add_field(subject, "", value, false);
    }

    fn add_field(&mut self, subject: &str, path: &str, value: &Value, is_typed: bool) {
        let kind = match value {
            Value::Null => "",
            Value::Bool(_) => "=bool",
            Value::Number(_) => "=number",
            Value::String(_) => "=string",
            Value::Array(items) => {
                for item in items.iter().filter(|item| is_typed || item.is_object()) {
                    self.add_field(subject, &format!("{path}[]"), item, is_typed);
                }
                "=array"
            }
            Value::Object(fields) => {
                for (name, field) in fields {
                    self.add_field(subject, &format!("{path}.{name}"), field, is_typed);
                }
                "=object"
            }
        };
        if !path.is_empty() {
            self.add(subject, format!("{path}{}", if is_typed { kind } else { "" }));
        }
    }

    fn holds(&self, subject: &str, fact: &str) -> bool {
        let mut known = self.0.iter().filter(|(known, _)| known == subject);
        // A field that was null may now have any type.
        known.any(|(_, known)| {
            known == fact || fact.starts_with('.') && known.split('=').next() == Some(fact)
        })
    }

    /// Every fact in `fixtures/released/FILE` must still be true.
    #[track_caller]
    pub fn assert_cover(&self, file: &str) {
        let path = fixture("released").join(file);
        if recorded_binary().is_some() {
            let facts: Vec<_> = self.0.iter().collect();
            let lines = facts.chunk_by(|a, b| a.0 == b.0).map(|facts| {
                let list: Vec<_> = facts.iter().map(|(_, fact)| fact.as_str()).collect();
                format!("{}: {}\n", facts[0].0, list.join(", "))
            });
            std::fs::write(&path, lines.collect::<String>()).unwrap();
        }
        let text = std::fs::read_to_string(path).unwrap();
        let mut lost = Vec::new();
        for (subject, facts) in text.lines().map(|line| line.split_once(": ").unwrap()) {
            let untrue = facts.split(", ").filter(|fact| !self.holds(subject, fact));
            lost.extend(untrue.map(|fact| format!("{subject}: {fact}")));
        }
        assert!(
            !text.is_empty() && lost.is_empty(),
            "no longer true, of {file}:\n{}",
            lost.join("\n")
        );
    }
}

/// Every value in `released` must be in `found`, which may have more fields.
#[track_caller]
pub fn assert_includes(found: &Value, released: &Value, path: &str) {
    match (found, released) {
        (_, Value::Object(fields)) => {
            for (name, field) in fields {
                let path = format!("{path}.{name}");
                let found = found.get(name).unwrap_or_else(|| panic!("{path} is missing"));
                assert_includes(found, field, &path);
            }
        }
        (Value::Array(found), Value::Array(items)) if found.len() == items.len() => {
            for (index, (found, item)) in found.iter().zip(items).enumerate() {
                assert_includes(found, item, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(found, released, "{path}"),
    }
}
