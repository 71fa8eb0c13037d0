//! `pack` and `unpack`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tokscope_engine::Model;

use super::Outcome;
use super::options::ModelChoice;
use crate::console;

#[derive(clap::Args)]
pub struct PackArguments {
    #[command(flatten)]
    model: ModelChoice,
    /// The file to write, such as model.tokscope
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

#[derive(clap::Args)]
pub struct UnpackArguments {
    /// A file that `pack` wrote
    #[arg(short, long, value_name = "FILE")]
    model: PathBuf,
    /// The GGUF file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn pack(PackArguments { model, output }: &PackArguments) -> Result<Outcome> {
    let model = model.locate()?.model;
    model.pack(output, progress("packing"))?;
    report(output, &format!("{}, packed", model.quant_label()))?;
    console::note(
        "it needs no other file; `tokscope models` lists the downloads and cached copies that you \
         can remove",
    );
    Ok(Outcome::Passed)
}

pub fn unpack(UnpackArguments { model, output }: &UnpackArguments) -> Result<Outcome> {
    Model::unpack(model, output, progress("unpacking"))?;
    report(output, "GGUF")?;
    Ok(Outcome::Passed)
}

fn progress(label: &str) -> impl FnMut(usize, usize) {
    let bar = console::progress(label, "{msg} {wide_bar} {percent}% {eta}");
    move |done, total| {
        bar.update(|state| {
            state.set_len(total as u64);
            state.set_pos(done as u64);
        })
    }
}

fn report(output: &Path, kind: &str) -> Result<()> {
    let size = console::size(output.metadata()?.len() as usize);
    console::print_line(format_args!("wrote {} ({kind}, {size})", output.display()))
}
