//! What `--draft` names.

use anyhow::{Context, Result};
use tokscope_engine::Draft;

use super::ModelSpec;

pub const LOOKUP: &str = "lookup";

/// A draft model, or `None` for look-up.
#[derive(Clone, PartialEq)]
pub struct DraftSpec(pub Option<ModelSpec>);

/// Added to the error of a draft that cannot be had.
pub fn advice() -> String {
    format!("the draft must be `{LOOKUP}` or a model")
}

impl DraftSpec {
    pub fn parse(name: &str) -> Result<Self> {
        let model = (name != LOOKUP).then(|| name.parse::<ModelSpec>());
        Ok(Self(model.transpose().with_context(advice)?))
    }

    pub fn open(&self) -> Result<Draft> {
        let Some(spec) = &self.0 else { return Ok(Draft::Lookup) };
        Ok(Draft::Model(super::locate(spec).with_context(advice)?.model))
    }
}
