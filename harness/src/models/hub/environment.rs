//! The variables of `huggingface_hub`, read as it reads them.

use std::path::PathBuf;

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn is_true(value: &str) -> bool {
    ["1", "on", "yes", "true"].iter().any(|word| value.eq_ignore_ascii_case(word))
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

#[cfg(feature = "hub")]
pub fn flag(name: &str) -> bool {
    variable(name).is_some_and(|value| is_true(&value))
}
