use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use serde_json::json;
use tokscope_hub::internal::Bundled;

use super::Outcome;
use crate::models::HUB;
use crate::models::derived::{self, Derived};
use crate::table::Table;
use crate::{console, storage};

#[derive(clap::Args)]
pub struct Arguments {
    /// Delete files that tokscope made: one by its name or source, a kind such as panels, or all
    #[arg(long, value_name = "NAME")]
    remove: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Downloaded {
    model: String,
    /// The names of the weight files, in any revision.
    files: Vec<String>,
    bytes: u64,
}

fn downloaded((model, folder): (String, PathBuf)) -> Downloaded {
    let mut paths = storage::children(&folder.join("snapshots"));
    for _ in 0..2 {
        let inside: Vec<_> = paths.iter().flat_map(|path| storage::children(path)).collect();
        paths = paths.into_iter().filter(|path| path.is_file()).chain(inside).collect();
    }
    let names = paths.iter().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
    let is_weights =
        |name: &String| [".gguf", ".safetensors", ".bin"].iter().any(|it| name.ends_with(it));
    let files = names.filter(is_weights).unique().collect_vec();
    let bytes = storage::size_on_disk(&folder);
    Downloaded { model, files, bytes }
}

#[derive(serde::Serialize)]
struct Installed {
    model: String,
    folder: String,
    bytes: u64,
}

fn installed(model: &Bundled) -> Installed {
    let bytes = storage::size_on_disk(&model.folder);
    Installed { model: model.title(), folder: model.folder.display().to_string(), bytes }
}

fn show_installed(models: &[Installed]) -> Result<()> {
    let mut table = Table::new(["model", "folder", "size"]);
    for Installed { model, folder, bytes } in models {
        table.push([model.clone(), folder.clone(), console::size(*bytes as usize)]);
    }
    console::print_line(format_args!(
        "\nInstalled from bundles (to remove one, delete its folder):\n{}",
        table.to_terminal()
    ))
}

fn remove(names: &[String]) -> Result<()> {
    let made = derived::list();
    for name in names.iter().filter(|name| *name != "all") {
        let is_made = made.iter().any(|it| it.is_called(name));
        if !is_made && let Some(it) = Bundled::all().iter().find(|it| it.title() == *name) {
            bail!("{name:?} came from a bundle; to remove it, delete {}", it.folder.display());
        }
        ensure!(
            is_made,
            "tokscope made nothing called {name:?}; `tokscope models` lists the names. Downloads \
             are shared with other programs, and `hf cache rm` removes those"
        );
    }
    for chosen in made.iter().filter(|it| names.iter().any(|name| it.is_called(name))) {
        chosen.remove()?;
        let name = console::printable(&chosen.name);
        let size = console::size(chosen.bytes as usize);
        console::note(format_args!("removed {name} ({size})"));
    }
    Ok(())
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    remove(&arguments.remove)?;
    let hub = HUB.download_dir()?;
    let ours = tokscope_engine::default_cache_dir();
    let models: Vec<_> = HUB.downloads()?.into_iter().map(downloaded).collect();
    let made = derived::list();
    let bundled = Bundled::all().iter().map(installed).collect_vec();
    if arguments.json {
        let [hub, ours] = [&hub, &ours].map(|path| path.to_string_lossy());
        console::print_json(
            &json!({"hub_cache": hub, "models": models, "cache": ours, "derived": made, "bundled": bundled}),
        )?;
        return Ok(Outcome::Passed);
    }
    let mut from_hub = Table::new(["model", "weights", "size"]);
    for Downloaded { model, files, bytes } in &models {
        let weights = match &files[..] {
            [first, rest @ ..] if rest.len() > 2 => format!("{first} and {} more", rest.len()),
            few => few.join(", "),
        };
        from_hub.push([model.clone(), weights, console::size(*bytes as usize)]);
    }
    let mut made_here = Table::new(["name", "holds", "size"]);
    for Derived { name, holds, bytes, .. } in &made {
        made_here.push([name.clone(), holds.clone(), console::size(*bytes as usize)]);
    }
    let shown =
        |table: Table, is_empty| if is_empty { "nothing".into() } else { table.to_terminal() };
    console::print_line(format_args!(
        "Downloaded into {}:\n{}\n\nMade in {} (`tokscope models --remove NAME`, or `all`, deletes them):\n{}",
        hub.display(),
        shown(from_hub, models.is_empty()),
        ours.display(),
        shown(made_here, made.is_empty())
    ))?;
    if !bundled.is_empty() {
        show_installed(&bundled)?;
    }
    Ok(Outcome::Passed)
}
