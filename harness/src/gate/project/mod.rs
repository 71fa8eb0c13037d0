//! The gate on a project other than tokscope.
//!
//! The working tree's `gate.toml` holds for both sides.

mod cargo;
pub mod command_line;
mod compilers;
pub mod criterion_setting;
mod isolation;
mod sides;
mod tree;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use super::comparison::Comparison;
use super::git::{git, output};
use super::launch::Launch;
use super::options::Options;
use super::outcome::{Findings, Measure};
use super::settings::{Settings, enclosing_folders};
use super::source::{Origin, Source};
use super::suites::Suite;
use super::suites::commands::{Command, Commands};
use super::suites::criterion::Criterion;
use super::suites::program::Program;
use super::{builds, callgrind};
use crate::console;
use crate::shutdown::EndsChildren;
use sides::Sides;

const HOW_TO_START: &str = "Write a gate.toml such as\n\n    \
    build = \"make\"\n\n    [[commands]]\n    name = \"sort\"\n    run = \"./bench sort\"\n\n\
    In place of [[commands]], `criterion = true` gates a Cargo project's benches, and \
    `program = \"./bench\"` a program that speaks the sampling protocol";

pub struct Project {
    /// The top of the checkout.
    root: PathBuf,
    /// Where commands run, from the top.
    folder: PathBuf,
    settings: Settings,
    /// The arguments for `cargo bench`, if benches are compared.
    criterion: Option<Vec<String>>,
    /// It has benches, and its settings say nothing of them.
    has_idle_benches: bool,
}

impl Project {
    /// `None` for tokscope's own source.
    pub fn find(root: &Path, mut settings: Settings) -> Result<Option<Self>> {
        let within = |folder: &Path| Some(folder.strip_prefix(root).ok()?.to_path_buf());
        let beside_file = settings.file.as_ref().and_then(|file| {
            within(&std::path::absolute(file).ok()?.parent()?.canonicalize().ok()?)
        });
        let here = enclosing_folders();
        let mut folder = beside_file.or_else(|| within(&here[0])).unwrap_or_default();
        let chosen = settings.criterion.take();
        let may_detect = chosen.is_none();
        let mut criterion = chosen.and_then(|it| it.0);
        if criterion.is_none() && settings.program.is_none() && settings.commands.is_empty() {
            if settings.build.is_none() && builds::is_tokscope(root) {
                return Ok(None);
            }
            let package = here.iter().find(|folder| folder.join("Cargo.toml").exists());
            let Some(package) = package.filter(|it| may_detect && mentions_criterion(it)) else {
                let lack = match &settings.file {
                    Some(file) => format!("{} names nothing to time", file.display()),
                    None => {
                        format!("{} has no gate.toml and no criterion benches", here[0].display())
                    }
                };
                console::note(HOW_TO_START);
                bail!("{lack}; write one of the settings above");
            };
            folder = within(package).unwrap_or_default();
            criterion = Some(Vec::new());
        }
        let has_idle_benches =
            may_detect && criterion.is_none() && mentions_criterion(&root.join(&folder));
        let project = Self { root: root.into(), folder, settings, criterion, has_idle_benches };
        let file = project.settings.file.clone().unwrap_or_default();
        project.check().with_context(|| file.display().to_string())?;
        Ok(Some(project))
    }

    pub fn has_program(&self) -> bool {
        self.settings.program.is_some()
    }

    fn check(&self) -> Result<()> {
        for path in &self.settings.share {
            let original = self.root.join(&self.folder).join(path);
            ensure!(original.exists(), "`share` lists {}, which is not there", original.display());
            sides::shared_place(&self.folder, path)?;
        }
        ensure!(
            self.criterion.iter().flatten().all(|word| word != "--"),
            "`criterion` takes only cargo's own arguments; choose benchmarks with --only"
        );
        let runs = self.settings.commands.iter().map(|it| &it.run).chain(&self.settings.program);
        for line in runs {
            let program = line.launch(&Launch::default(), false).program;
            ensure!(
                !program.starts_with(&self.root),
                "`{line}` would run the checkout's program on both sides; give its path from the \
                 folder of gate.toml"
            );
        }
        Ok(())
    }

    pub fn compare(&self, sources: [Source; 2], options: &Options) -> Result<Findings> {
        if options.measure == Measure::Instructions {
            callgrind::require()?;
        }
        let is_only_program = self.criterion.is_none() && self.settings.commands.is_empty();
        if let Some(binary) = sources.iter().find(|it| it.root().is_none() && !is_only_program) {
            bail!("{} is a file, but benches and [[commands]] need a revision", binary.title);
        }
        let sides = Sides::claim(self)?;
        let mut notes = Vec::new();
        let [base, head] = sides.build_both(&sources, &mut notes)?;
        let places = [base.place, head.place];

        if self.has_idle_benches {
            notes.push(
                "criterion's benches were left out; set `criterion` to true or false in gate.toml"
                    .into(),
            );
        }
        // From here on, what a command leaves running is ours to end.
        let _children = EndsChildren::from_now();

        let started = Instant::now();
        let mut suites: Vec<Box<dyn Suite>> = Vec::new();
        if let Some(line) = &self.settings.program {
            let mut builds = isolation::launches(line, &places, true);
            for (build, binary) in
                builds.iter_mut().zip(&places).filter(|(_, it)| it.tree.is_none())
            {
                build.clone_from(binary);
            }
            notes.extend(isolation::check(&line.to_string(), &builds, &self.settings.share)?);
            suites.push(Box::new(Program::open(builds, options, &mut notes)?));
        }
        let benches = [base.benches, head.benches];
        suites.push(Box::new(Criterion::open(benches, &options.only, &mut notes)?));
        let mut commands = Vec::new();
        for command in &self.settings.commands {
            let (name, builds) =
                (command.name(), isolation::launches(&command.run, &places, false));
            notes.extend(isolation::check(&name, &builds, &self.settings.share)?);
            commands.push(Command {
                name,
                builds,
                check_output: command.check_output.unwrap_or(true),
            });
        }
        suites.push(Box::new(Commands::open(commands, &options.only)?));
        let titles = sources.map(|Source { title, origin }| match origin {
            Origin::Revision { commit, .. } => format!("{title} at {}", &commit[..12]),
            _ => title,
        });
        Comparison { titles, suites, notes, started }.run(options)
    }
}

fn mentions_criterion(folder: &Path) -> bool {
    let search = ["grep", "--quiet", "--untracked", "criterion", "--", "*Cargo.toml"];
    output(git(folder).args(search)).is_ok()
}
