use std::path::PathBuf;

use anyhow::Result;
use tokscope_engine::internal::AtomicFile;
use tokscope_quantize::Imatrix;

use super::Outcome;
use super::calibration::CalibrationOptions;
use super::options::ModelChoice;
use crate::console;

#[derive(clap::Args)]
// The group that --chunks requires. This command always reads a text.
#[command(group = clap::ArgGroup::new("reads_text").arg("output"))]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    /// UTF-8 text to run the model on, or - for standard input [default: a built-in mixed text]
    #[arg(short, long, value_name = "TEXT_FILE")]
    file: Option<PathBuf>,
    /// The file to write: GGUF, or llama.cpp's older format if the name ends in .dat
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    calibration: CalibrationOptions,
}

pub fn run(Arguments { model, file, output, calibration }: &Arguments) -> Result<Outcome> {
    let source = calibration.start(file.as_deref())?;
    let located = model.locate()?;
    // A path that cannot be written should not wait for the work.
    drop(AtomicFile::create(output)?);
    let text = calibration.read(&located, source, false)?;
    let name = file.as_deref().and_then(|path| path.file_name());
    let dataset = name.map_or("tokscope's built-in text".into(), |it| it.to_string_lossy());
    Imatrix::collect(&located.model, &text, &dataset, console::show_phases())?.write(output)?;
    console::print_line(format_args!("wrote {}", output.display()))?;
    Ok(Outcome::Passed)
}
