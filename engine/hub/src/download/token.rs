//! The user's access token.

use anyhow::{Result, ensure};

use super::environment;
use crate::files::read_text;

pub const DISABLING_VARIABLE: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

pub struct Token {
    pub secret: String,
    /// The variable or the file that it came from.
    pub source: String,
}

impl Token {
    /// From the environment, or where `hf auth login` keeps it.
    pub fn find() -> Option<Self> {
        if environment::flag(DISABLING_VARIABLE) {
            return None;
        }
        let named = |name: &str| Self::new(&environment::variable(name)?, name.into());
        let stored = || {
            let path = environment::path("HF_TOKEN_PATH");
            let path = path.or_else(|| Some(environment::home()?.join("token")))?;
            Self::new(&read_text(&path, 4096).ok()?, path.display().to_string())
        };
        named("HF_TOKEN").or_else(|| named("HUGGING_FACE_HUB_TOKEN")).or_else(stored)
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.secret.chars().all(|it| it.is_ascii() && !it.is_ascii_control()),
            "the token in {} has characters that no token has; copy it again, or remove it",
            self.source
        );
        Ok(())
    }

    fn new(text: &str, source: String) -> Option<Self> {
        let secret = text.replace(['\r', '\n'], "").trim().to_owned();
        (!secret.is_empty()).then_some(Self { secret, source })
    }
}
