//! The engine's one error type.

use std::path::{Path, PathBuf};

/// The result of any fallible call in the engine.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. Every message is written for the end user.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system could not read or write a file.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system reported.
        cause: std::io::Error,
    },
    /// A file is damaged, or uses something that the engine does not implement.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What was found, what was expected, and the fix.
        problem: String,
    },
    /// An argument is out of range.
    #[error("{0}")]
    Argument(String),
    /// The tokens do not fit in the cache. The cache is unchanged.
    #[error("at least {needed} tokens do not fit in a context of {limit}; shorten the input")]
    ContextFull {
        /// The tokens in the cache plus those offered. A long text is not counted to its end.
        needed: usize,
        /// The cache's limit.
        limit: usize,
    },
    /// A schema, regular expression or grammar cannot be enforced.
    #[error("cannot constrain the output: {0}")]
    Constraint(String),
    /// The same call may succeed later.
    #[error("{0}; try again later")]
    Busy(String),
    /// A GPU or a rank is missing, has too little memory, or has failed. Every cache has the tokens that it had.
    #[error("{0}")]
    Device(String),
    /// A hook's callback returned an error, which ended the step.
    #[error("the hook at {name} failed: {cause}")]
    Hook {
        /// The hook's name.
        name: String,
        /// What the callback returned.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
}

impl Error {
    #[doc(hidden)]
    pub fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.to_owned(), problem: problem.into() }
    }
}

/// Attaches the file that an error is about.
pub trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T>;
}

impl<T> InFile<T> for std::io::Result<T> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { path: path.to_owned(), cause })
    }
}

impl<T> InFile<T> for std::result::Result<T, String> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|problem| Error::file(path, problem))
    }
}
