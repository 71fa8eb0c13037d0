//! The folder of derived files.

use std::path::PathBuf;

/// Where derived files are kept: `$TOKSCOPE_CACHE`, else `tokscope` in `$XDG_CACHE_HOME` or
/// `~/.cache`. Everything in it can be deleted, and is made again when needed.
pub fn default_cache_dir() -> PathBuf {
    let from_env = |name| std::env::var_os(name).filter(|dir| !dir.is_empty()).map(PathBuf::from);
    from_env("TOKSCOPE_CACHE").unwrap_or_else(|| {
        let base =
            from_env("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        base.unwrap_or_else(std::env::temp_dir).join("tokscope")
    })
}
