//! The keys under an architecture's name, none of which may go unread.

use super::value::{Metadata, Value};

pub(crate) struct Settings<'a> {
    metadata: &'a Metadata,
    prefix: String,
    read: Vec<&'static str>,
}

impl<'a> Settings<'a> {
    pub fn of(metadata: &'a Metadata, architecture: &str) -> Self {
        Self { metadata, prefix: format!("{architecture}."), read: Vec::new() }
    }

    /// Calls one of the getters of [`Metadata`].
    pub fn get<T>(
        &mut self,
        setting: &'static str,
        get: impl Fn(&'a Metadata, &str) -> Result<Option<T>, String>,
    ) -> Result<Option<T>, String> {
        self.read.push(setting);
        get(self.metadata, &(self.prefix.clone() + setting))
    }

    pub fn need<T>(
        &mut self,
        setting: &'static str,
        get: impl Fn(&'a Metadata, &str) -> Result<Option<T>, String>,
    ) -> Result<T, String> {
        self.read.push(setting);
        self.metadata.need(&(self.prefix.clone() + setting), get)
    }

    /// A number for which 0 means none.
    pub fn factor(&mut self, setting: &'static str) -> Result<Option<f32>, String> {
        Ok(self.get(setting, Metadata::number)?.map(|it| it as f32).filter(|it| *it != 0.0))
    }

    /// Refuses each setting that was not read, unless `is_neutral`.
    pub fn finish(self, is_neutral: impl Fn(&str, &Value) -> bool) -> Result<(), String> {
        for (key, value) in &self.metadata.0 {
            let Some(setting) = key.strip_prefix(&self.prefix) else { continue };
            if !self.read.contains(&setting) && !is_neutral(setting, value) {
                return Err(crate::format::unimplemented(key, value));
            }
        }
        Ok(())
    }
}
