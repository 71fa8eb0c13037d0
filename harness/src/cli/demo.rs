use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::Result;
use tokscope_engine::{Engine, GenerateOptions, Hook, Point, Session, SessionOptions};
use tokscope_trace::{Precision, Sequence, Trace, TraceWriter};
use tokscope_verify::Verifier;
use tokscope_verify::record::{replay, steps};

use super::Outcome;
use super::options::Compute;
use crate::advice::needs::Needs;
use crate::bench::axes::DEVICE;
use crate::bench::plan::{Plan, PlannedBoard};
use crate::bench::store::{Finished, Repeat};
use crate::console::print_line;
use crate::models::{self, Located};
use crate::outputs::folder::{self, Kind};
use crate::report::sweep::Report;
use crate::report::verdict::Rendered;
use crate::verdict::verify;

const PROMPT: &str = "Once upon a time";
const FAULTY_LAYER: usize = 1;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder for the reports
    #[arg(short, long, value_name = "DIR", default_value = "tokscope-demo")]
    output: PathBuf,
    #[command(flatten)]
    compute: Compute,
}

pub fn run(Arguments { output, compute }: &Arguments) -> Result<Outcome> {
    let options = compute.options()?;
    let builtin = models::open(models::BUILTIN_NAME)?;
    let model = &builtin.model;
    let [healthy_folder, faulty_folder] = ["verify", "planted-fault"].map(|name| output.join(name));
    folder::claim(output, Kind::Sweep)?;
    folder::claim(&healthy_folder, Kind::Verdict)?;
    folder::claim(&faulty_folder, Kind::Verdict)?;

    print_line("1. The built-in model, a Llama of a million parameters, tells a story.\n")?;
    let mut session =
        Session::new(compute.engine(model)?, model.tokenizer()?, &SessionOptions::default())?;
    let story =
        session.generate(PROMPT, &GenerateOptions::default(), |_| ControlFlow::Continue(()))?;
    print_line(format_args!("{PROMPT}{}", story.text))?;

    print_line("\n2. Every operation is checked against a trace from PyTorch.\n")?;
    let reference = models::builtin::trace()?;
    let verifier = Verifier::new(model).options(options.clone());
    let healthy = verify(&verifier, &reference)?;
    Rendered::of(&healthy, true)?.write(&healthy_folder)?;
    print_line(&healthy)?;

    let planted = Point::QRope.at(FAULTY_LAYER);
    print_line(
        "\n3. A fault is planted in one layer's rotary embedding. The check sees only the trace.\n",
    )?;
    let faulty =
        verify(&verifier, &faulty_trace(&builtin, compute, &reference.sequence, planted)?)?;
    Rendered::of(&faulty, true)?.write(&faulty_folder)?;
    let located = matches!(faulty.failures(), [only] if only.hook == planted.to_string());
    for failure in faulty.failures() {
        print_line(failure)?;
    }
    print_line(if located {
        "That is where it was planted."
    } else {
        "The fault was not located."
    })?;

    print_line("\n4. Speed is swept over quantizations and threads.\n")?;
    let settings = format!(
        "quants = ['F16', 'Q8_0', 'Q4_K_M']\nthreads = [1, {}]\nprompt_tokens = [256]",
        options.threads.min(4)
    );
    let board =
        PlannedBoard { kernels: Some(options.kernels.name().into()), ..PlannedBoard::default() };
    let axes = [(DEVICE.plan_key, vec![options.device.to_string()])].into();
    let plan =
        Plan { boards: vec![board], exact: options.exact, axes, ..toml::from_str(&settings)? };
    let Finished { results, .. } = &plan.sweep(&[], (1, 1))?.run(output, Repeat::All)?;
    super::bench::show(Some(&Report::new(results, &Needs::default()).write(output)?), output)?;
    let swept = super::bench::outcome(results);
    let pages = ["index.html", "verify/index.html", "planted-fault/index.html"]
        .map(|page| format!("  {}\n", output.join(page).display()));
    print_line(format_args!(
        "\nThe reports are pages for a browser:\n{}\nNext, a real model: tokscope verify -m HuggingFaceTB/SmolLM2-135M-Instruct",
        pages.concat()
    ))?;
    Ok(Outcome::passed_if(healthy.passed() && located && swept == Outcome::Passed))
}

/// The trace of an engine that, at `planted`, rotates neighbouring channels instead of halves.
fn faulty_trace(
    builtin: &Located,
    compute: &Compute,
    sequence: &Sequence,
    planted: Hook,
) -> Result<Trace> {
    let config = builtin.model.config();
    let mut options = compute.options()?;
    options.exact = true;
    let mut writer = TraceWriter::scratch(sequence, Precision::F32)?;
    let mut queries = Vec::new();
    replay(
        &mut Engine::new(&builtin.model, &options)?,
        sequence,
        &steps(sequence.len(), 1, 0),
        |node, position, row| {
            if node.role() == "q" {
                queries = row.to_vec();
            }
            if node.hook == Some(planted) {
                for (pair, ([x, y], out)) in
                    queries.as_chunks().0.iter().zip(row.as_chunks_mut().0).enumerate()
                {
                    let exponent = (2 * pair % config.head_dim) as f32 / config.head_dim as f32;
                    let (sin, cos) = (position as f32 * config.rope.base.powf(-exponent)).sin_cos();
                    *out = [x * cos - y * sin, y * cos + x * sin];
                }
            }
            writer.append_named(&node.name, row.len(), row)
        },
    )?;
    writer.into_trace("the built-in model with a planted fault")
}
