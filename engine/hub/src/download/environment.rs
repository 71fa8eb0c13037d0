//! The variables of `huggingface_hub`, read as it reads them.

use std::path::PathBuf;

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// With `~` and `$NAME` expanded, which a service's or a container's settings leave as they are.
pub fn path(name: &str) -> Option<PathBuf> {
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    let expanded = |text: String| {
        shellexpand::full_with_context_no_errors(&text, home, |name| std::env::var(name).ok())
            .into_owned()
    };
    variable(name).map(expanded).map(PathBuf::from)
}

/// Whether the variable is `1`, `on`, `yes` or `true`.
pub fn flag(name: &str) -> bool {
    let is_true =
        |value: String| ["1", "on", "yes", "true"].iter().any(|it| value.eq_ignore_ascii_case(it));
    variable(name).is_some_and(is_true)
}

/// The folder that holds the cache and the token.
pub fn home() -> Option<PathBuf> {
    let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")))
}
