//! A hub id.

pub const DEFAULT_REVISION: &str = "main";

#[derive(Clone, Debug, PartialEq)]
pub struct Repository {
    pub owner: String,
    pub name: String,
    pub revision: String,
}

impl std::fmt::Display for Repository {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        if self.revision == DEFAULT_REVISION { Ok(()) } else { write!(f, "@{}", self.revision) }
    }
}

fn is_name(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

impl Repository {
    /// `owner/name` or `owner/name@revision`. `None` for text that is more likely a mistyped path.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let (owner, name) = id.split_once('/')?;
        let is_file =
            [".gguf", ".safetensors", ".json", ".bin"].iter().any(|suffix| name.ends_with(suffix));
        (is_name(owner) && is_name(name) && !is_file && revision.split('/').all(is_name))
            .then(|| Self { owner: owner.into(), name: name.into(), revision: revision.into() })
    }

    /// Its folder in the standard cache.
    pub fn folder_name(&self) -> String {
        format!("models--{}--{}", self.owner, self.name)
    }
}
