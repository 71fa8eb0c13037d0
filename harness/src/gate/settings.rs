//! Finds and reads `gate.toml`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Deserialize;

use super::git;
use super::policy::{Acceptance, Percent, Policy, Threshold};
use super::project::command_line::CommandLine;
use super::project::criterion_setting::CriterionSetting;
use crate::settings::{self, Within};

const FILE_NAME: &str = "gate.toml";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(rename = "version")]
    _version: Option<Within<1, 1>>,
    threshold_percent: Percent,
    kernels: Vec<Threshold>,
    accept: Vec<Acceptance>,
    pub build: Option<CommandLine>,
    pub program: Option<CommandLine>,
    pub criterion: Option<CriterionSetting>,
    pub commands: Vec<NamedCommand>,
    pub share: Vec<PathBuf>,
    pub steady_build: Option<bool>,
    pub timeout_seconds: Option<Within<1, 86_400>>,
    /// Where they were read from.
    #[serde(skip)]
    pub file: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[commands]] table with `name` and `run`")]
pub struct NamedCommand {
    name: Option<String>,
    #[serde(alias = "command")]
    pub run: CommandLine,
    pub check_output: Option<bool>,
}

impl NamedCommand {
    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| self.run.to_string())
    }
}

/// The current folder and those above it, up to the top of the repository.
pub fn enclosing_folders() -> Vec<PathBuf> {
    let here = std::env::current_dir().unwrap_or_default();
    let Some(root) = git::repository() else { return vec![here] };
    let inside = here.ancestors().take_while(|folder| folder.starts_with(&root));
    inside.map(Path::to_path_buf).chain([root.clone()]).dedup().collect()
}

impl Settings {
    /// From the given file, or else the one at the top of the repository. A project may have a nearer one.
    pub fn find(given: Option<&Path>, is_project: bool) -> Result<Self> {
        let folders = enclosing_folders();
        let folders = &folders[if is_project { 0 } else { folders.len() - 1 }..];
        let mut usual = folders.iter().map(|folder| folder.join(FILE_NAME));
        let Some(path) = given.map(Path::to_path_buf).or_else(|| usual.find(|it| it.exists()))
        else {
            return Ok(Self::default());
        };
        let read: Self = settings::read(&path)?;
        read.check().with_context(|| path.display().to_string())?;
        Ok(Self { file: Some(path), ..read })
    }

    fn check(&self) -> Result<()> {
        self.accept.iter().try_for_each(Acceptance::check)?;
        let names = self.commands.iter().map(NamedCommand::name).collect_vec();
        ensure!(
            names.iter().all(|name| !name.trim().is_empty()),
            "one of the [[commands]] has an empty `name`"
        );
        let twice = names.iter().duplicates().join("`, `");
        ensure!(twice.is_empty(), "two [[commands]] are named `{twice}`; give each its own `name`");
        Ok(())
    }

    /// `threshold` replaces the file's general one.
    pub fn policy(&self, threshold: Option<Percent>) -> Policy {
        Policy {
            threshold_percent: threshold.unwrap_or(self.threshold_percent),
            kernels: self.kernels.clone(),
            accept: self.accept.clone(),
        }
    }
}
