//! What `--base` and `--head` name.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::git::{git, output, repository};

pub struct Source {
    /// Such as `the base (main)`.
    pub title: String,
    pub origin: Origin,
}

pub enum Origin {
    Binary(PathBuf),
    Revision { root: PathBuf, commit: String },
    WorkingTree(PathBuf),
}

impl Source {
    /// `role` is `base` or `head`. Nothing is built yet, so that a mistake is reported at once.
    pub fn find(role: &str, name: Option<&str>) -> Result<Self> {
        let title = format!("the {role} ({})", name.unwrap_or("working tree"));
        if let Some(file) = name.map(Path::new).filter(|path| path.is_file()) {
            return Ok(Self { title, origin: Origin::Binary(std::path::absolute(file)?) });
        }
        let Some(root) = repository() else {
            match name {
                Some(name) => bail!(
                    "--{role} {name}: there is no such file, and this folder is not in a git \
                     repository; name a binary, or run this in the project's source"
                ),
                None => bail!("this folder is not in a git repository; name a binary with --head"),
            }
        };
        let Some(name) = name else {
            return Ok(Self { title, origin: Origin::WorkingTree(root) });
        };
        Self::revision(role, name, &root).with_context(|| {
            format!(
                "--{role} {name}: expected a binary or a revision, but there is neither; \
                 in a shallow clone, fetch the revision first"
            )
        })
    }

    /// The revision of that name, even if a file has it too, as a C program called `main` does.
    pub fn revision(role: &str, name: &str, root: &Path) -> Option<Self> {
        let verify = ["rev-parse", "--verify", "--quiet", "--end-of-options"];
        let commit = output(git(root).args(verify).arg(format!("{name}^{{commit}}"))).ok()?;
        Some(Self {
            title: format!("the {role} ({name})"),
            origin: Origin::Revision { root: root.into(), commit },
        })
    }

    /// `None` for a binary.
    pub fn root(&self) -> Option<&Path> {
        match &self.origin {
            Origin::Binary(_) => None,
            Origin::Revision { root, .. } | Origin::WorkingTree(root) => Some(root),
        }
    }
}
