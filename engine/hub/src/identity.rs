//! Tells whether a derived file was made from a model.

use std::path::Path;

use tokscope_engine::Model;
use tokscope_engine::internal::Bytes;
use xxhash_rust::xxh3::Xxh3;

use crate::selection::names::{LONGEST_SETTINGS, settings_in};

/// A hash of all that a file made from `model` depends on: its weights, settings and tokenizer.
pub fn source_id(model: &Model, cache_dir: &Path) -> String {
    let mut hasher = Xxh3::new();
    hasher.update(model.content_id(Some(cache_dir)).as_bytes());
    if let Some(folder) = model.folder() {
        hash_settings(folder, &mut hasher);
    }
    hasher.update(env!("CARGO_PKG_VERSION").as_bytes());
    format!("{:032x}", hasher.digest128())
}

/// A file that is too long or cannot be read is left out, and the engine refuses it if it is needed.
pub fn hash_settings(folder: &Path, hasher: &mut Xxh3) {
    for name in settings_in(folder) {
        let bytes = Bytes::map(&folder.join(name)).ok();
        if let Some(bytes) = bytes.filter(|it| it.len() <= LONGEST_SETTINGS) {
            hasher.update(&bytes);
        }
    }
}
