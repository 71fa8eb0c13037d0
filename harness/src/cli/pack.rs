//! `pack` and `unpack`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tokscope_engine::Model;

use super::Outcome;
use super::options::{ANY_MODEL, BARE_MODEL, ModelChoice};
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
#[command(group = clap::ArgGroup::new(ANY_MODEL).args([BARE_MODEL, "model"]).required(true))]
pub struct UnpackArguments {
    /// A file that `pack` wrote
    #[arg(value_name = "MODEL")]
    bare_model: Option<PathBuf>,
    /// The model, as an option
    #[arg(short, long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// The GGUF file to write
    #[arg(short, long, value_name = "FILE", required_unless_present = "check")]
    output: Option<PathBuf>,
    /// Write nothing, and only check that every byte is intact
    #[arg(long, conflicts_with = "output")]
    check: bool,
}

pub fn pack(PackArguments { model, output }: &PackArguments) -> Result<Outcome> {
    ensure!(
        !output.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf")),
        "{}: a packed model is no GGUF file; end its name in .tokscope",
        output.display()
    );
    let model = model.locate()?.model;
    model.pack(output, progress("packing"))?;
    report(output, &format!("{}, packed", model.quant_label()))?;
    console::note(
        "it needs no other file; `tokscope models` lists the downloads and cached copies that you \
         can remove",
    );
    Ok(Outcome::Passed)
}

pub fn unpack(arguments: &UnpackArguments) -> Result<Outcome> {
    let UnpackArguments { bare_model, model, output, .. } = arguments;
    let model = bare_model.as_ref().or(model.as_ref()).expect("clap requires one of them");
    if let Some(output) = output {
        Model::unpack(model, output, progress("unpacking"))?;
        report(output, "GGUF")?;
    } else {
        Model::check_packed(model, progress("checking"))?;
        console::print_line(format_args!("{} is intact", model.display()))?;
    }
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
