use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Arg, Command};
use clap_mangen::Man;
use itertools::Itertools;
use tokscope_engine::internal::AtomicFile;

use super::Outcome;
use crate::{console, storage};

/// In the title line of every page, which tells ours from another file of the same name.
const MANUAL: &str = "tokscope manual";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  tokscope man run | man -l -
  tokscope man -o ~/.local/share/man/man1")]
pub struct Arguments {
    /// The command whose page is wanted [default: tokscope's own page, or with -o every page]
    command: Option<String>,
    /// Write into this folder instead of printing
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, all: Command) -> Result<Outcome> {
    let mut all = all.disable_help_subcommand(true).mut_subcommands(|it| it.mut_args(with_aliases));
    all.build();
    let visible = || all.get_subcommands().filter(|command| !command.is_hide_set());
    let chosen = match arguments.command.as_deref() {
        None => std::iter::once(&all).chain(visible()).collect(),
        Some("tokscope") => vec![&all],
        Some(name) => vec![visible().find(|it| it.get_name() == name).with_context(|| {
            let names = visible().map(Command::get_name).join(", ");
            format!("found no command called {name:?}; expected one of {names}")
        })?],
    };
    match &arguments.output {
        Some(folder) => write(&chosen, folder)?,
        None => drop(console::print(&page(chosen[0])?.1)?),
    }
    Ok(Outcome::Passed)
}

/// Its file's name, and its text.
fn page(command: &Command) -> Result<(String, String)> {
    let source = concat!("tokscope ", env!("CARGO_PKG_VERSION"));
    // An empty date would be left out, and the source taken for it.
    let man = Man::new(command.clone()).date("\"\"").source(source).manual(MANUAL);
    let mut text = Vec::new();
    man.render(&mut text)?;
    Ok((man.get_filename(), String::from_utf8(text)?))
}

/// clap_mangen leaves an option's other names out.
fn with_aliases(argument: Arg) -> Arg {
    let aliases = argument.get_visible_aliases().unwrap_or_default();
    match argument.get_help().filter(|_| !aliases.is_empty()) {
        Some(help) => {
            let help = format!("{help} [also: --{}]", aliases.join(", --"));
            argument.help(help)
        }
        None => argument,
    }
}

fn write(commands: &[&Command], folder: &Path) -> Result<()> {
    ensure!(
        folder.is_dir() || !folder.exists(),
        "{}: found a file, expected a folder; name another with -o",
        folder.display()
    );
    let pages: Vec<_> = commands.iter().map(|command| page(command)).try_collect()?;
    for path in pages.iter().map(|(name, _)| folder.join(name)) {
        let is_ours = || storage::read_text(&path, 1 << 20).is_ok_and(|it| it.contains(MANUAL));
        ensure!(
            !path.exists() || is_ours(),
            "{}: this command did not write the file; move it, or name another folder with -o",
            path.display()
        );
    }
    for (name, text) in &pages {
        AtomicFile::write(&folder.join(name), text)?;
    }
    let written = match &pages[..] {
        [(name, _)] => name.clone(),
        pages => format!("{} pages", pages.len()),
    };
    console::note(console::printable(&format!("wrote {written} into {}", folder.display())));
    Ok(())
}
