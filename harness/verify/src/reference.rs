//! A model as a list of steps that can be run again on another engine's values.

use anyhow::Result;
use tokscope_engine::internal::{self, Op, head_size, operand_of};
use tokscope_engine::{Engine, EngineOptions, Graph, Model, Node};
use tokscope_trace::{Precision, Trace, TraceWriter};

use crate::record::{DEFAULT_CHUNK, replay, steps};
use crate::verdict::kinds::role_of;

/// What is known of one hook without running the model.
#[derive(Clone, Debug, Default, serde::Deserialize)]
pub struct Step {
    pub name: String,
    /// Other names of the same values.
    pub aliases: Vec<String>,
    pub width: usize,
    /// The indices of earlier steps.
    pub inputs: Vec<usize>,
    pub head_size: Option<usize>,
    pub operand: Option<Operand>,
    /// For queries and keys, the numbers of channels that RoPE may turn in a head.
    pub rotated: Vec<usize>,
    /// For queries and keys, the scale of their product.
    pub scale: Option<f64>,
    /// Engines lay it out in too many ways for its values to identify it.
    pub needs_a_name: bool,
    /// It only selects some of its input's values.
    pub is_part: bool,
    pub has_matrix: bool,
    /// Its row is each head's weight for each key.
    pub is_attention_weights: bool,
    /// This and the rest serve a reference that [judges by replay](crate::replayed). The longest sum that it may hold.
    pub terms: usize,
    /// The sliding window of its attention, in tokens.
    pub window: Option<usize>,
    /// What the reference can do wrongly here, on request. Each completes "… matches when".
    pub mistakes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operand {
    Queries,
    Keys,
}

impl Step {
    pub fn role(&self) -> (String, Option<usize>) {
        role_of(&self.name)
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.name == name || self.aliases.iter().any(|alias| alias == name)
    }
}

pub trait Reference {
    /// In the order of execution.
    fn steps(&self) -> &[Step];

    /// Every step's own output, when those that `values` holds are replaced as they are made.
    fn replay(&mut self, values: &Trace) -> Result<Trace>;

    /// False for a recording, which ignores the values.
    fn can_replace(&self) -> bool {
        true
    }
}

/// Gives a trace the rows that it has only for the last tokens.
pub fn fill_tails(trace: &mut Trace, reference: &mut dyn Reference) -> Result<()> {
    if trace.tails().is_empty() {
        return Ok(());
    }
    let width_of =
        |name: &str| reference.steps().iter().find(|it| it.name == name).map(|it| it.width);
    let values = trace.keeping(|name| width_of(name) == trace.width(name));
    trace.fill_tails(&reference.replay(&values)?)
}

/// The engine in exact mode.
pub struct EngineReference {
    model: Model,
    options: EngineOptions,
    /// Made on first use, since most traces need none.
    engine: Option<Engine>,
    steps: Vec<Step>,
}

impl EngineReference {
    pub fn new(model: &Model, options: &EngineOptions) -> Self {
        let mut options = options.clone();
        options.exact = true;
        let steps = model.graph().nodes().iter().map(|node| step_of(model.graph(), node));
        Self { model: model.clone(), options, engine: None, steps: steps.collect() }
    }

    /// Frees the engine's memory until it is needed again.
    pub fn release(&mut self) {
        self.engine = None;
    }
}

fn step_of(graph: &Graph, node: &Node) -> Step {
    let attention = operand_of(graph, node);
    let operand = attention.and_then(|(_, operand)| match operand {
        internal::Operand::Queries => Some(Operand::Queries),
        internal::Operand::Keys => Some(Operand::Keys),
        internal::Operand::Values => None,
    });
    let mut in_layer = graph.nodes().iter().filter(|it| it.layer == node.layer);
    let rotated = in_layer.find_map(|it| match &it.op {
        Op::Rope { rope, .. } => Some(rope.channels),
        _ => None,
    });
    let head_size = head_size(graph, node);
    Step {
        name: node.name.clone(),
        width: node.width,
        inputs: node.inputs.iter().map(|id| id.index()).collect(),
        head_size,
        operand,
        // A converter permutes the heads of layers without RoPE too.
        rotated: operand.and(rotated.or(head_size)).into_iter().collect(),
        scale: attention.map(|(it, _)| it.scale.into()),
        has_matrix: node.op.is_matmul(),
        needs_a_name: node.role().starts_with("expert"),
        ..Step::default()
    }
}

impl Reference for EngineReference {
    fn steps(&self) -> &[Step] {
        &self.steps
    }

    fn replay(&mut self, values: &Trace) -> Result<Trace> {
        let vocabulary = self.model.config().vocab_size;
        if let Some(token) = values.tokens().iter().find(|&&id| id as usize >= vocabulary) {
            anyhow::bail!(
                "{}: found token {token}, expected ids below {vocabulary}; use a trace of this model",
                values.name
            );
        }
        let engine = match &mut self.engine {
            Some(engine) => engine,
            none => none.insert(Engine::new(&self.model, &self.options)?),
        };
        isolate(engine, values, 0)
    }
}

/// The engine's output at every hook, given the trace's values at the hooks before it. The last
/// `decoded` tokens go through the cache one at a time.
pub fn isolate(exact: &mut Engine, values: &Trace, decoded: usize) -> Result<Trace> {
    let sequence = &values.sequence;
    let mut writer = TraceWriter::scratch(sequence, Precision::F32)?;
    replay(
        exact,
        sequence,
        &steps(sequence.len(), DEFAULT_CHUNK, decoded),
        |node, first, rows| {
            writer.append_named(&node.name, node.width, rows)?;
            if let Some(table) = values.table(&node.name) {
                table.read(first, rows);
            }
            Ok(())
        },
    )?;
    writer.into_trace("the engine")
}

/// A trace that stands for its model.
pub struct Recording {
    trace: Trace,
    steps: Vec<Step>,
}

impl Recording {
    pub fn new(trace: &Trace) -> Self {
        let heads = trace.declared_settings().get("heads").and_then(|it| it.as_u64());
        let queries = trace.tables().iter().find(|(name, _)| name.ends_with(".q"));
        let head_size = queries.and_then(|(_, it)| it.width.checked_div(heads? as usize));
        let step = |(index, (name, table)): (usize, (&String, &tokscope_trace::table::Table))| {
            let operand = match name.rsplit('.').next() {
                Some("q" | "q_norm" | "q_rope" | "q_proj" | "queries") => Some(Operand::Queries),
                Some("k" | "k_norm" | "k_rope" | "k_proj" | "keys") => Some(Operand::Keys),
                _ => None,
            };
            Step {
                name: name.clone(),
                width: table.width,
                inputs: Vec::from_iter(index.checked_sub(1)),
                head_size: head_size.filter(|&it| it > 0 && table.width.is_multiple_of(it)),
                operand,
                rotated: operand.and(head_size).into_iter().collect(),
                ..Step::default()
            }
        };
        Self { trace: trace.clone(), steps: trace.tables().iter().enumerate().map(step).collect() }
    }
}

impl Reference for Recording {
    fn steps(&self) -> &[Step] {
        &self.steps
    }

    fn replay(&mut self, values: &Trace) -> Result<Trace> {
        anyhow::ensure!(
            values.tokens() == self.trace.tokens(),
            "{} has other tokens than {}, so its values cannot be matched or completed from that; run both on the same ids",
            values.name,
            self.trace.name
        );
        Ok(self.trace.clone())
    }

    fn can_replace(&self) -> bool {
        false
    }
}
