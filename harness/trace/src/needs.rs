//! Errors that the caller can fix by saying more about a trace.

#[derive(Clone, Copy, Debug)]
pub enum Setting {
    Names,
    Tokens,
    Precision,
}

/// The message ends by asking for the setting, so that a program can add how it takes one.
#[derive(Debug)]
pub struct Needs {
    pub setting: Setting,
    message: String,
}

impl Setting {
    pub fn needed(self, message: String) -> anyhow::Error {
        Needs { setting: self, message }.into()
    }
}

impl std::fmt::Display for Needs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Needs {}
