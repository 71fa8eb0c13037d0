//! Builds a Cargo project's criterion benches.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Deserialize;

use crate::gate::git::output;
use crate::gate::launch::Launch;
use crate::gate::suites::criterion::Target;

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    manifest_path: PathBuf,
    targets: Vec<CargoTarget>,
}

#[derive(Deserialize)]
struct CargoTarget {
    name: String,
    kind: Vec<String>,
    #[serde(default, rename = "required-features")]
    required_features: Vec<String>,
}

/// A line of `cargo --message-format=json` that announces a program.
#[derive(Deserialize)]
struct Artifact {
    manifest_path: PathBuf,
    target: CargoTarget,
    executable: PathBuf,
}

impl CargoTarget {
    fn is_bench(&self) -> bool {
        self.kind == ["bench"]
    }
}

impl Package {
    /// Only a bench with `harness = false` can be criterion's. Libtest's may need a nightly compiler.
    fn has_own_main(&self, bench: &CargoTarget) -> bool {
        let text = std::fs::read_to_string(&self.manifest_path).unwrap_or_default();
        let manifest: serde_json::Value = toml::from_str(&text).unwrap_or_default();
        let mut declared = manifest["bench"].as_array().into_iter().flatten();
        declared.any(|it| it["name"] == *bench.name && it["harness"] == false)
    }
}

/// Whether cargo's settings name a folder for its products that is not in `tree`.
pub fn builds_outside(folder: &Path, tree: &Path) -> bool {
    let mut listing = Command::new("cargo");
    listing.current_dir(folder).args(["metadata", "--no-deps", "--format-version=1"]);
    let listed = folder.join("Cargo.toml").exists().then(|| output(&mut listing).ok()).flatten();
    let metadata: serde_json::Value =
        serde_json::from_str(&listed.unwrap_or_default()).unwrap_or_default();
    let mut folders = ["target_directory", "build_directory"]
        .into_iter()
        .filter_map(|key| metadata[key].as_str());
    folders.any(|it| !Path::new(it).starts_with(tree))
}

/// `place` is where cargo runs, with its variables.
pub fn build_benches(
    place: &Launch,
    given: &[String],
    notes: &mut Vec<String>,
) -> Result<Vec<Target>> {
    let cargo = || Launch { program: "cargo".into(), ..place.clone() }.command();
    let folder = place.folder.clone().unwrap_or_default();
    let mut listing = cargo();
    listing.args(["metadata", "--no-deps", "--format-version=1"]);
    listing.args(values_of(given, &["--manifest-path"]).map(|it| format!("--manifest-path={it}")));
    let Metadata { packages } = serde_json::from_str(&output(&mut listing)?)?;

    let mut command = cargo();
    command.args(["bench", "--no-run", "--message-format=json-render-diagnostics"]);
    // A folder that the user's settings name would be shared by both sides.
    command.arg("--target-dir").arg(folder.join("target"));
    let Some(expected) = choose_targets(&mut command, &packages, given, &folder, notes) else {
        return Ok(Vec::new());
    };
    let messages = output(command.args(given).stderr(Stdio::inherit()))?;
    let artifacts = messages.lines().filter_map(|line| serde_json::from_str::<Artifact>(line).ok());
    let mut artifacts = artifacts.filter(|it| it.target.is_bench()).collect_vec();
    artifacts.sort_by_key(|it| (it.manifest_path.clone(), it.target.name.clone()));
    for bench in
        expected.iter().filter(|it| artifacts.iter().all(|built| built.target.name != it.name))
    {
        notes.push(format!(
            "the bench `{}` was left out; give criterion.features = {:?} in gate.toml",
            bench.name, bench.required_features
        ));
    }
    artifacts.iter().map(|artifact| target_of(artifact, &packages, place)).collect()
}

/// What follows each of these flags, as the next word or after `=`.
fn values_of<'a>(words: &'a [String], flags: &'a [&str]) -> impl Iterator<Item = &'a str> {
    words.iter().enumerate().filter_map(|(at, word)| match word.split_once('=') {
        Some((flag, value)) => flags.contains(&flag).then_some(value),
        None => words.get(at + 1).filter(|_| flags.contains(&word.as_str())).map(String::as_str),
    })
}

/// Selects the packages and benches that the user has not. Returns the benches that it selected,
/// or `None` if there is nothing to build.
fn choose_targets<'a>(
    cargo: &mut Command,
    packages: &'a [Package],
    given: &[String],
    folder: &Path,
    notes: &mut Vec<String>,
) -> Option<Vec<&'a CargoTarget>> {
    let has = |flags: &[&str]| given.iter().any(|word| flags.iter().any(|it| word.starts_with(it)));
    let named = values_of(given, &["-p", "--package"]).collect_vec();
    let is_everywhere = has(&["--workspace", "--manifest-path"]);
    let is_chosen = |package: &&Package| match named[..] {
        [] => is_everywhere || package.manifest_path.starts_with(folder),
        _ => named.contains(&package.name.as_str()),
    };
    let all = packages.iter().filter(is_chosen).flat_map(|package| {
        package.targets.iter().filter(|it| it.is_bench()).map(move |bench| (package, bench))
    });
    let (benches, libtest): (Vec<_>, Vec<_>) =
        all.partition(|(package, it)| package.has_own_main(it));
    if named.is_empty() && !has(&["--workspace"]) {
        cargo.args(
            benches.iter().map(|(package, _)| format!("--package={}", package.name)).unique(),
        );
    }
    if has(&["--bench", "--all-targets"]) {
        return Some(Vec::new());
    }
    notes.extend(libtest.iter().map(|(_, bench)| {
        format!("the bench `{}` was left out; criterion's have `harness = false`", bench.name)
    }));
    let benches = benches.into_iter().map(|(_, bench)| bench).collect_vec();
    // Cargo refuses to build a bench by name without its features, but passes over it otherwise.
    match benches.iter().all(|bench| bench.required_features.is_empty()) {
        true => cargo.args(benches.iter().map(|bench| format!("--bench={}", bench.name)).unique()),
        false => cargo.arg("--benches"),
    };
    // Cargo says best that a named package is not there.
    let is_unknown = |name: &&str| packages.iter().all(|package| package.name != *name);
    (!benches.is_empty() || named.iter().any(is_unknown)).then_some(benches)
}

/// It runs as under `cargo bench`: in its package's folder, and with the libraries built beside it.
fn target_of(artifact: &Artifact, packages: &[Package], place: &Launch) -> Result<Target> {
    let Artifact { manifest_path, target, executable } = artifact;
    let benches = packages.iter().flat_map(|it| &it.targets).filter(|it| it.is_bench());
    let is_ambiguous = benches.filter(|it| it.name == target.name).count() > 1;
    let package = packages.iter().find(|it| it.manifest_path == *manifest_path);
    let prefix = package.filter(|_| is_ambiguous).map(|it| format!("{}:", it.name));

    let folder = manifest_path.parent().context("cargo named no manifest")?;
    let search =
        if cfg!(target_os = "macos") { "DYLD_FALLBACK_LIBRARY_PATH" } else { "LD_LIBRARY_PATH" };
    let inherited = std::env::var_os(search).into_iter();
    let inherited = inherited.flat_map(|paths| std::env::split_paths(&paths).collect_vec());
    let libraries = executable.ancestors().skip(1).take(2).map(Path::to_path_buf).chain(inherited);
    let mut launch =
        Launch { program: executable.clone(), folder: Some(folder.into()), ..place.clone() };
    launch.variables.extend([
        ("CARGO_MANIFEST_DIR", folder.into()),
        ("CRITERION_HOME", executable.with_file_name("criterion").into()),
        (search, std::env::join_paths(libraries)?),
    ]);
    Ok(Target { name: prefix.unwrap_or_default() + &target.name, launch })
}
