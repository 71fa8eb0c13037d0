//! One error type, with a kind that each language turns into its own code or class.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tokscope_engine::Error as EngineError;

/// The result of any fallible call here.
pub type Result<T> = std::result::Result<T, Error>;

/// What a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A setting or a prompt is wrong.
    Argument,
    /// The model is missing or damaged, or uses something that is not implemented.
    Model,
    /// The prompt does not fit in the context.
    ContextFull,
    /// A schema, regular expression or grammar cannot be enforced.
    Constraint,
    /// A hook failed.
    Hook,
    /// The model cannot take this call now, as from inside one of its own hooks.
    Busy,
    /// A bug in tokscope.
    Internal,
    /// A GPU is missing, has too little memory, or has failed.
    Device,
}

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// Its kind.
    pub kind: Kind,
    /// For the end user.
    pub message: String,
    /// What a hook returned, so that its language can pass it on.
    pub hook_error: Option<Box<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error that no hook caused.
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hook_error: None }
    }

    /// An error of [`Kind::Argument`].
    pub fn argument(message: impl Into<String>) -> Self {
        Self::new(Kind::Argument, message)
    }

    pub(crate) fn model(cause: anyhow::Error) -> Self {
        Self::new(Kind::Model, format!("{cause:#}"))
    }

    /// Runs `work`, and turns a panic into an error of [`Kind::Internal`].
    pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err(Self::new(Kind::Internal, format!("a bug in tokscope: {text}")))
        })
    }
}

impl From<EngineError> for Error {
    fn from(error: EngineError) -> Self {
        let message = error.to_string();
        let kind = match error {
            EngineError::Io { .. } | EngineError::File { .. } => Kind::Model,
            EngineError::ContextFull { .. } => Kind::ContextFull,
            EngineError::Constraint(_) => Kind::Constraint,
            EngineError::Busy(_) => Kind::Busy,
            EngineError::Device(_) => Kind::Device,
            EngineError::Hook { cause, .. } => {
                return Self { kind: Kind::Hook, message, hook_error: Some(cause) };
            }
            _ => Kind::Argument,
        };
        Self::new(kind, message)
    }
}
