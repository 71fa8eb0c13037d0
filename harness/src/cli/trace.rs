use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use tokscope_engine::{Engine, Graph, Node, NodeId};
use tokscope_trace::{Sequence, TraceWriter};
use tokscope_verify::record::{DEFAULT_CHUNK, metadata_of, precision_of, replay, steps};
use tokscope_verify::verdict::text::counted;
use tokscope_verify::{gradients, weights_id};

use super::Outcome;
use super::options::{Compute, ModelChoice, TraceInput, announced, within};
use super::parallel::Parallel;
use crate::cluster::Part;
use crate::console;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    #[command(flatten)]
    input: TraceInput,
    /// The trace to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Record only hooks that match, such as 'layers.0.*' or '*.{q,k}'; may be repeated, or list several with commas
    #[arg(long, value_name = "GLOB")]
    hooks: Vec<String>,
    /// Run the trainer in exact mode, and also record the gradients of the mean next-token loss
    #[arg(long, conflicts_with_all = ["chunk", "kv_type"])]
    gradients: bool,
    /// Tokens in each step; 1 is decode
    #[arg(long, value_name = "N", default_value_t = DEFAULT_CHUNK, value_parser = within(1..=u64::MAX))]
    chunk: usize,
    #[command(flatten)]
    compute: Compute,
    #[command(flatten, next_help_heading = "Several ranks, under mpirun")]
    parallel: Parallel,
}

impl Arguments {
    pub fn part_in_job(&self) -> Result<Option<Part>> {
        self.parallel.refuse_with(self.gradients, "--gradients")?;
        self.parallel.part(self.parallel.layout(), &self.model, &self.compute)
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    arguments.compute.check()?;
    let located = arguments.model.locate()?;
    let model = &located.model;

    let wanted = matching_hooks(model.graph(), &arguments.hooks)?;
    let tokens = match &arguments.input.prompt {
        Some(prompt) => arguments.input.tokenizer.of(&located)?.encode(prompt)?,
        None => arguments.input.tokens.clone(),
    };
    ensure!(!tokens.is_empty(), "the prompt has no tokens; give some text");
    let mut sequence = Sequence::new(tokens);
    let len = sequence.len();
    let last = &arguments.input.last_positions;
    ensure!(last.len() <= len, "found {} positions for {len} tokens", last.len());
    sequence.positions[len - last.len()..].copy_from_slice(last);

    let mut options = arguments.compute.options_for(model)?;
    options.exact |= arguments.gradients;
    let mut engine = announced(Engine::new(model, &options)?);
    let mut writer =
        TraceWriter::create(&arguments.output, &sequence.tokens, precision_of(&engine))?;
    writer.set_positions(&sequence.positions)?;
    let is_wanted = |node: &Node| wanted.contains(&node.id);
    let count = if arguments.gradients {
        gradients::record(model, &options, &sequence, is_wanted, &mut writer)?
    } else {
        let steps = steps(len, arguments.chunk, 0);
        replay(&mut engine, &sequence, &steps, |node, _, rows| match is_wanted(node) {
            true => writer.append_named(&node.name, node.width, rows),
            false => Ok(()),
        })?;
        wanted.len()
    };
    for (key, value) in metadata_of(&engine, &located.title())? {
        writer.set_metadata(key, &value);
    }
    writer.set_metadata(weights_id::VALUES_KEY, &weights_id::of_values(model));
    if let Some(prompt) = &arguments.input.prompt {
        writer.set_metadata("prompt", prompt);
    }
    writer.finish()?;
    console::print_line(format_args!(
        "wrote {} ({}, {})",
        arguments.output.display(),
        counted(count, "hook"),
        counted(len, "token")
    ))?;
    Ok(Outcome::Passed)
}

fn matching_hooks(graph: &Graph, patterns: &[String]) -> Result<BTreeSet<NodeId>> {
    // No hook's name has a comma, so one outside braces can only separate patterns.
    let parts = patterns.iter().flat_map(|pattern| match pattern.contains('{') {
        true => vec![pattern.as_str()],
        false => pattern.split(',').collect(),
    });
    let parts: Vec<_> = if patterns.is_empty() { vec!["*"] } else { parts.collect() };
    let nodes = graph.matching(&parts).map_err(|error| anyhow!("--hooks {error}"))?;
    Ok(nodes.into_iter().map(|node| node.id).collect())
}
