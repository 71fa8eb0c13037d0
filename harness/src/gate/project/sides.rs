//! Copies both sides of a project into the cache, and builds them there in the same way, in folders
//! whose paths are equally long.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::{Project, cargo, compilers, isolation, tree};
use crate::gate::binaries::Build;
use crate::gate::git::output;
use crate::gate::launch::Launch;
use crate::gate::source::{Origin, Source};
use crate::gate::suites::criterion::Target;
use crate::{console, shutdown, storage};

/// The name of a side's copy of the repository.
const TREE: &str = "source";
/// Beside the sides, for files on their way into one.
const STAGING: &str = "staging";
const TIMEOUT_SECONDS: usize = 60;
/// A shared file up to this size is copied. Through a link, a script would import the checkout's code.
const LARGEST_SHARED_COPY: u64 = 16 << 20;
const WHAT_A_COPY_LACKS: &str = "if a file was missing: a side's copy has no .git, and only those ignored or newer files that `share` lists";

pub struct Built {
    /// Where its commands run.
    pub place: Launch,
    pub benches: Vec<Target>,
}

/// A project's folder in the cache, which no other gate can use meanwhile.
pub struct Sides<'a> {
    project: &'a Project,
    home: PathBuf,
    variables: Vec<(&'static str, OsString)>,
    _lock: File,
}

impl<'a> Sides<'a> {
    pub fn claim(project: &'a Project) -> Result<Self> {
        let is_steady = project.settings.steady_build.unwrap_or(true);
        // Cargo would not notice that a wrapper changes its compiler's flags.
        let flags = is_steady.then_some(compilers::RUSTC_FLAGS);
        let key = format!("{:?}", (&project.root, &project.folder, flags));
        let id = format!("{:016x}", xxhash_rust::xxh3::xxh3_64(key.as_bytes()));
        let home = storage::cache_dir()?.join("gate/projects").join(id);
        fs::create_dir_all(&home).with_context(|| home.display().to_string())?;
        let home = home.canonicalize()?;
        let lock = File::create(home.join("lock"))?;
        // Some file systems have no locks, which is no reason to stop.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            console::note("waiting for another gate on this project");
            lock.lock()?;
        }
        let variables = match is_steady {
            true => compilers::wrap(&home.join("compilers"))?,
            false => Vec::new(),
        };
        Ok(Self { project, home, variables, _lock: lock })
    }

    pub fn build_both(
        &self,
        [base, head]: &[Source; 2],
        notes: &mut Vec<String>,
    ) -> Result<[Built; 2]> {
        let mut build = |role, source: &Source| {
            self.build(role, source, notes)
                .with_context(|| format!("cannot build {}", source.title))
        };
        // First, since it is the likelier to have a mistake.
        let head = build("head", head)?;
        self.seed_base();
        Ok([build("base", base)?, head])
    }

    /// The first time, the base starts from the dependencies that cargo has built for the head. Its
    /// own sources are copied later, so cargo takes them as changed.
    fn seed_base(&self) {
        let [from, to] =
            ["head", "base"].map(|role| self.home.join(role).join(TREE).join(&self.project.folder));
        if self.home.join("base").exists() || !from.join("target/CACHEDIR.TAG").exists() {
            return;
        }
        let staging = self.home.join(STAGING);
        // Cargo needs the files' times. A failure only costs a longer build.
        if output(Command::new("cp").arg("-Rp").arg(from.join("target")).arg(&staging)).is_ok() {
            let _ = fs::create_dir_all(&to).and_then(|()| fs::rename(staging, to.join("target")));
        }
    }

    fn build(&self, role: &str, source: &Source, notes: &mut Vec<String>) -> Result<Built> {
        let Project { folder, settings, criterion, .. } = self.project;
        let title = source.title.clone();
        if let Origin::Binary(program) = &source.origin {
            let place = Build { title, program: program.clone() }.launch();
            return Ok(Built { place, benches: Vec::new() });
        }
        console::note(format_args!("building {}", console::printable(&title)));
        let tree = self.copy_source(source, &self.home.join(role))?;
        ensure!(tree.join(folder).is_dir(), "it has no folder {}", folder.display());
        let folder = tree.join(folder);
        let mut variables = self.variables.clone();
        // One folder for both sides would leave only the second's programs.
        let is_outside = cargo::builds_outside(&folder, &tree);
        let targets =
            ["CARGO_TARGET_DIR", "CARGO_BUILD_TARGET_DIR", "CARGO_BUILD_BUILD_DIR"].into_iter();
        let targets = targets.filter(|name| is_outside || std::env::var_os(name).is_some());
        variables.extend(targets.map(|name| (name, folder.join("target").into())));
        isolation::redirect(&mut variables, &self.project.root, &tree)?;
        let seconds = settings.timeout_seconds.map_or(TIMEOUT_SECONDS, |it| it.0);
        let timeout = Duration::from_secs(seconds as u64);
        let place = Launch {
            title,
            folder: Some(folder),
            variables,
            tree: Some(tree),
            timeout,
            ..Launch::default()
        };

        if let Some(line) = &settings.build {
            let mut command = line.launch(&place, false).command();
            // Standard output is for the report.
            let status = command.stdin(Stdio::null()).stdout(std::io::stderr()).status();
            shutdown::wait_if_ending();
            let status = status
                .map_err(|cause| anyhow!("cannot run `{line}`: {cause}; {WHAT_A_COPY_LACKS}"))?;
            ensure!(status.success(), "`{line}` failed ({status}); {WHAT_A_COPY_LACKS}");
        }
        let benches = match criterion {
            Some(arguments) => cargo::build_benches(&place, arguments, notes)
                .map_err(|cause| anyhow!("{cause:#}; {WHAT_A_COPY_LACKS}"))?,
            None => Vec::new(),
        };
        Ok(Built { place, benches })
    }

    /// Returns the tree.
    fn copy_source(&self, source: &Source, side: &Path) -> Result<PathBuf> {
        let Project { root, folder, settings, .. } = self.project;
        let staging = self.home.join(STAGING);
        let _ = fs::remove_dir_all(&staging);
        let mut files = match &source.origin {
            Origin::Revision { commit, .. } => tree::export(root, commit, &staging)?,
            _ => tree::working_files(root, &storage::cache_dir()?.canonicalize()?.join("gate"))?,
        };
        files = tree::without_build_folders(files);
        // Libraries often have git ignore it, and both sides should get the versions that are in use.
        let locks = folder.ancestors().map(|folder| folder.join("Cargo.lock"));
        for name in locks.filter(|name| root.join(name).is_file()) {
            files.entry(name.clone()).or_insert(root.join(name));
        }
        let mut links = Vec::new();
        for path in &settings.share {
            let original = root.join(folder).join(path).canonicalize()?;
            let place = shared_place(folder, path)?;
            let is_small = original.is_file() && original.metadata()?.len() <= LARGEST_SHARED_COPY;
            match place.strip_prefix(TREE) {
                Ok(name) if is_small => drop(files.insert(name.into(), original)),
                _ => links.push((original, side.join(place))),
            }
        }

        let tree = side.join(TREE);
        tree::mirror(&files, &tree)?;
        let _ = fs::remove_dir_all(&staging);
        // To cargo such a file is an input, and an old date would hide a change.
        let is_cargos =
            settings.build.as_ref().is_none_or(|line| line.to_string().contains("cargo"));
        if !(is_cargos && files.contains_key(&folder.join("Cargo.toml"))) {
            tree::backdate_products(&files, &tree)?;
        }
        // The links beside the tree, from an earlier `share`.
        storage::children(side).iter().for_each(|link| drop(fs::remove_file(link)));
        for (original, place) in links {
            // Behind another link, making room would delete the user's own files.
            if !place.ancestors().skip(1).any(Path::is_symlink) {
                tree::link(&original, &place)?;
            }
        }
        Ok(tree)
    }
}

/// Where an entry of `share` goes, from the folder that holds a side's tree.
pub fn shared_place(project_folder: &Path, path: &Path) -> Result<PathBuf> {
    let start = Path::new(TREE).join(project_folder);
    let mut place = start.clone();
    let mut is_near = true;
    for part in path.components() {
        match part {
            Component::Normal(name) => place.push(name),
            Component::ParentDir => is_near &= place.pop(),
            other => is_near &= other == Component::CurDir,
        }
    }
    ensure!(
        is_near && !start.starts_with(&place),
        "`share` lists {}; expected a relative path to something in the repository or beside it",
        path.display()
    );
    Ok(place)
}
