//! Chooses the Python wheel for a bundle.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use tokscope_engine::internal::Bytes;

use super::binary::target_folders;
use super::{Arch, VERSION};
use crate::{console, storage};

/// The `given` one, or else the newest that fits in `target/wheels` or `dist`.
pub fn choose(given: Option<&Path>, arch: Arch) -> Result<PathBuf> {
    let fix = format!(
        "`scripts/release/build_wheel.sh {arch}` in the source of tokscope {VERSION} makes one, and \
         --no-wheel leaves it out"
    );
    let path = match given {
        Some(path) => path.to_owned(),
        None => newest(arch).ok_or_else(|| {
            anyhow!("found no wheel of tokscope {VERSION} for Linux on {arch} in target/wheels or dist; name it with --wheel. {fix}")
        })?,
    };
    let (file, name) = (Bytes::map(&path)?, path.display());
    if let Err(problem) = check_name(&path, arch) {
        bail!("{name}: {problem}; {fix}");
    }
    // A zip file ends in a record of 22 bytes and a comment.
    let end = &file[file.len().saturating_sub(22 + usize::from(u16::MAX))..];
    ensure!(
        file.starts_with(b"PK\x03\x04") && memchr::memmem::find(end, b"PK\x05\x06").is_some(),
        "{name}: expected a whole zip file, as a wheel is; {fix}"
    );
    console::note(format_args!("the wheel is {name}"));
    Ok(path)
}

fn newest(arch: Arch) -> Option<PathBuf> {
    let targets = target_folders().into_iter();
    let folders = targets.flat_map(|it| [it.join("wheels"), it.with_file_name("dist")]);
    let wheels = folders.flat_map(|folder| storage::children(&folder));
    // A wheel tagged plain `linux` was built for this machine alone.
    wheels.filter(|path| check_name(path, arch).is_ok()).max_by_key(|path| {
        let is_portable = !path.to_string_lossy().ends_with(&format!("-linux_{arch}.whl"));
        (is_portable, path.metadata().and_then(|it| it.modified()).ok())
    })
}

/// pip too goes by the name: `tokscope-VERSION-PYTHON-ABI-PLATFORM.whl`.
fn check_name(path: &Path, arch: Arch) -> Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let parts: Vec<_> = name.strip_suffix(".whl").unwrap_or_default().split('-').collect();
    let ["tokscope", version, _, _, .., platform] = parts[..] else {
        bail!("expected a name like tokscope-{VERSION}-cp39-abi3-manylinux2014_{arch}.whl");
    };
    // As Python spells a prerelease.
    let own = VERSION.replace("-alpha.", "a").replace("-beta.", "b").replace("-rc.", "rc");
    ensure!(version == own, "found a wheel of tokscope {version}, expected {own}");
    ensure!(
        platform.contains("linux") && platform.ends_with(&format!("_{arch}")),
        "found a wheel for {platform}, expected one for Linux on {arch}"
    );
    Ok(())
}
