//! Runs a model forward and backward.

use std::collections::HashMap;

use tokscope_base::{Error, Result};
use tokscope_engine::internal::{Math, Op, Processor, Rotations};
use tokscope_engine::{EngineOptions, Graph, Model, Node, NodeId, Rope, TapResult};

use crate::activations::{Activations, Sums};
use crate::batch::Batch;
use crate::depth::Depth;
use crate::hooks::{Listener, Shown, Tap};
use crate::ops::loss::{self, Prediction, Weights};
use crate::ops::{self, Dropout, Pass};
use crate::parameters::Parameters;
use crate::plan::{self, Action, Differentiated, Planner};

/// The logits of so many tokens exist at once. With fewer, reading the output matrix would dominate.
const LOSS_ROWS: usize = 96;
const LEAST_DEFAULT_MEMORY: usize = 192 << 20;

/// A model with its trained parameters, their gradients, and the threads that compute those.
///
/// On one kernel set, gradients are the same to the bit whatever the number of threads and the
/// [memory](Self::set_memory).
///
/// ```
/// use tokscope_engine::{EngineOptions, Model};
/// use tokscope_train::{Backprop, Batch, Parameters};
///
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/builtin/model.gguf");
/// let model = Model::open(path)?;
/// let mut backprop = Backprop::new(&model, Parameters::full(&model), &EngineOptions::default())?;
/// let batch = Batch::of(&model.tokenizer()?.encode("Once upon a time")?);
/// let mut names = Vec::new();
/// let loss = backprop.backward_with_hook(&batch, 1.0, &mut |tap| {
///     names.push(tap.shown.name());
///     Ok(())
/// })?;
/// assert!(loss > 0.0 && names.contains(&"layers.0.attn.grad".into()));
/// # Ok::<(), tokscope_engine::Error>(())
/// ```
pub struct Backprop {
    model: Model,
    pub(crate) processor: Processor,
    pub(crate) parameters: Parameters,
    pub(crate) gradients: Vec<Vec<f32>>,
    differentiated: Differentiated,
    depth: Depth,
    /// By the number of layers that are computed again.
    kept_bytes: Vec<usize>,
    memory: usize,
    outputs: Activations,
    of_outputs: Activations,
    pub(crate) dropout: Option<Dropout>,
    /// What each choice of experts adds to its scores, where that is not the model's own bias.
    pub(crate) expert_biases: HashMap<NodeId, Vec<f32>>,
    /// How often each of those chose each expert, in the passes that had gradients.
    pub(crate) expert_loads: HashMap<NodeId, Vec<usize>>,
}

impl Backprop {
    /// Refuses a GPU, which has no backward pass.
    pub fn check_device(options: &EngineOptions) -> Result<()> {
        if options.device == tokscope_engine::Device::Cpu {
            return Ok(());
        }
        let problem = "gradients are computed only on the CPU; leave out the device";
        Err(Error::Argument(problem.into()))
    }

    /// Of the options it uses the threads, the kernels and `exact`. A model with an operation that
    /// has no backward pass is an error, which names that operation.
    pub fn new(model: &Model, parameters: Parameters, options: &EngineOptions) -> Result<Self> {
        let graph = model.graph();
        Self::check(model)?;
        Self::check_device(options)?;
        let depth = Depth::default();
        let differentiated = Differentiated::new(graph, &parameters, &depth);
        let planner = Planner {
            graph,
            parameters: &parameters,
            differentiated: &differentiated,
            depth: &depth,
        };
        let weight_bytes: usize = model.tensors().map(|it| it.size_bytes()).sum();
        Ok(Self {
            model: model.clone(),
            processor: Processor::new(options.kernels, options.threads, options.exact)?,
            kept_bytes: planner.kept_bytes(model.config().layers),
            memory: LEAST_DEFAULT_MEMORY.max(weight_bytes / 2),
            gradients: parameters.zeros(),
            parameters,
            differentiated,
            depth,
            outputs: Activations::default(),
            of_outputs: Activations::default(),
            dropout: None,
            expert_biases: HashMap::new(),
            expert_loads: HashMap::new(),
        })
    }

    /// The error of [`new`](Self::new), before any parameters have been made.
    pub fn check(model: &Model) -> Result<()> {
        plan::check(model.graph())
    }

    /// Sets the bytes of activations that are kept for the backward pass. Layers that do not fit
    /// keep only their input, and are computed again. The default is 192 MiB, or half the weights.
    pub fn set_memory(&mut self, bytes: usize) {
        self.memory = bytes;
    }

    /// Runs only so many layers: the first ones and the last. A fraction scales what one more adds to
    /// the residual stream. A model whose layers do more than add to it is an error.
    pub fn set_active_layers(&mut self, active: f64) -> Result<()> {
        let layers = self.model.config().layers;
        if !(1.0..=layers as f64).contains(&active) {
            return Err(Error::Argument(format!(
                "found {active} active layers, expected 1 to {layers}"
            )));
        }
        self.depth = Depth::new(&self.model, active)?;
        self.differentiated =
            Differentiated::new(self.model.graph(), &self.parameters, &self.depth);
        Ok(())
    }

    /// The model, with the weights of its files.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// What is trained.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// One for each [parameter](Parameters::all): the sum of the passes since they were cleared.
    pub fn gradients(&self) -> &[Vec<f32>] {
        &self.gradients
    }

    /// Gives them up, and leaves zeros.
    pub fn take_gradients(&mut self) -> Vec<Vec<f32>> {
        std::mem::replace(&mut self.gradients, self.parameters.zeros())
    }

    /// Sets them to zero.
    pub fn clear_gradients(&mut self) {
        self.gradients.iter_mut().for_each(|it| it.fill(0.0));
        self.expert_loads.values_mut().for_each(|it| it.fill(0));
    }

    /// Whether a node's output gets a gradient.
    pub fn differentiates(&self, node: &Node) -> bool {
        self.differentiated.contains(node.id)
    }

    /// Whether its matrix products round both sides to int16.
    pub fn uses_int16(&self) -> bool {
        self.processor.uses_int16()
    }

    /// For each of the batch's tokens, how well it predicts the next. No gradient changes.
    pub fn predict(&mut self, batch: &Batch) -> Result<Vec<Prediction>> {
        self.run(batch, None, Listener(None))
    }

    /// Returns the sum of the cross-entropies of the tokens that count, in nats, and adds the
    /// gradient of `weight` times that to the parameters' gradients.
    pub fn backward(&mut self, batch: &Batch, weight: f32) -> Result<f64> {
        self.run(batch, Some(&|_, _| weight), Listener(None)).map(total_loss)
    }

    /// The same, with `hook` called on every output and every gradient.
    pub fn backward_with_hook(
        &mut self,
        batch: &Batch,
        weight: f32,
        hook: &mut dyn FnMut(Tap<'_>) -> TapResult,
    ) -> Result<f64> {
        self.run(batch, Some(&|_, _| weight), Listener(Some(hook))).map(total_loss)
    }

    pub(crate) fn run(
        &mut self,
        batch: &Batch,
        weight: Option<Weights<'_>>,
        mut listener: Listener<'_>,
    ) -> Result<Vec<Prediction>> {
        batch.check(&self.model)?;
        let Self { parameters, differentiated, depth, .. } = &*self;
        let (graph, all_rows) = (self.model.graph(), 0..batch.len());
        let planner = Planner { graph, parameters, differentiated, depth };
        let fitting = self.kept_bytes.iter().position(|bytes| bytes * batch.len() <= self.memory);
        let steps = match weight {
            Some(_) => planner.both(fitting.unwrap_or(self.model.config().layers)),
            None => planner.forward(),
        };
        let (rotations, dropout) =
            (&rotations(graph, batch), self.dropout.filter(|_| weight.is_some()));
        let Self { parameters, differentiated, depth, outputs, of_outputs, gradients, .. } = self;
        let (parameters, differentiated, expert_biases) =
            (&*parameters, &*differentiated, &self.expert_biases);
        outputs.clear();
        of_outputs.clear();
        self.processor.scope(|math: Math<'_>| {
            let pass = Pass {
                math,
                parameters,
                batch,
                depth,
                rotations,
                expert_biases,
                dropout,
                is_for_logits: false,
            };
            let (node, rows) = (graph.logits(), batch.len());
            let mut sums = Sums {
                graph,
                node,
                rows,
                differentiated,
                of_nodes: of_outputs,
                parameters,
                of_parameters: gradients,
            };
            let mut loss = None;
            for step in steps {
                match step.action {
                    Action::Forward(id) => {
                        let (node, mut out) = (&graph[id], outputs.allocate(&graph[id], rows));
                        ops::forward(pass, node, &outputs.inputs_of(node), &mut out);
                        listener.show(Shown::Output(node), all_rows.clone(), &mut out)?;
                        let loads = self
                            .expert_loads
                            .get_mut(&id)
                            .filter(|_| weight.is_some() && loss.is_none());
                        loads.into_iter().for_each(|loads| count_choices(&out, loads));
                        outputs.hold(node, out);
                    }
                    Action::Loss => {
                        loss = Some(run_loss(pass, outputs, weight, &mut sums, &mut listener)?)
                    }
                    Action::Backward(id) => {
                        let (node, mut gradient) =
                            (&graph[id], sums.of_nodes.take(&graph[id], rows));
                        listener.show(Shown::Gradient(node), all_rows.clone(), &mut gradient)?;
                        sums.node = node;
                        ops::backward(
                            pass,
                            node,
                            &outputs.inputs_of(node),
                            &mut gradient,
                            &mut sums,
                        );
                        sums.of_nodes.recycle(node, gradient);
                        show_parameters(&mut sums, &mut listener)?;
                    }
                }
                step.freed.iter().for_each(|&id| outputs.release(&graph[id]));
            }
            Ok(loss.expect("every plan has the loss"))
        })
    }
}

fn total_loss(predictions: Vec<Prediction>) -> f64 {
    predictions.iter().map(|it| it.loss).sum()
}

fn count_choices(chosen: &[f32], loads: &mut [usize]) {
    chosen.iter().for_each(|&expert| loads[(expert as usize).min(loads.len() - 1)] += 1);
}

/// A table of angles for each of the graph's rotary embeddings.
fn rotations<'a>(graph: &'a Graph, batch: &Batch) -> Vec<(&'a Rope, Rotations)> {
    let mut all = Vec::<(&Rope, _)>::new();
    for node in graph.nodes() {
        let Op::Rope { rope, .. } = &node.op else { continue };
        if all.iter().all(|(known, _)| **known != **rope) {
            let rows = batch.sequences.iter().flat_map(|sequence| {
                let is_long = rope.is_long(batch.reach(sequence));
                batch.positions[sequence.clone()].iter().map(move |&position| (position, is_long))
            });
            let mut table = Rotations::default();
            table.prepare(rope, rows);
            all.push((rope, table));
        }
    }
    all
}

/// Shows the gradients that the node's backward operation was the last to add to.
fn show_parameters(sums: &mut Sums<'_>, listener: &mut Listener<'_>) -> Result<()> {
    let pairs = sums.parameters.all().iter().zip(&mut *sums.of_parameters);
    for (parameter, gradient) in pairs.filter(|(it, _)| it.users[0].0 == sums.node.id) {
        listener.show(Shown::ParameterGradient(parameter), 0..sums.rows, gradient)?;
    }
    Ok(())
}

/// Only the tokens that count get logits, unless a hook wants to see all.
fn run_loss(
    pass: Pass<'_>,
    outputs: &mut Activations,
    weight: Option<Weights<'_>>,
    sums: &mut Sums<'_>,
    listener: &mut Listener<'_>,
) -> Result<Vec<Prediction>> {
    let (node, targets, all_rows) = (sums.node, &pass.batch.targets, sums.rows);
    let before = &sums.graph[node.inputs[0]];
    let counts = |&row: &usize| targets[row].is_some() || listener.0.is_some();
    let wanted: Vec<_> = (0..all_rows).filter(counts).collect();
    let mut predictions = vec![Prediction::default(); all_rows];
    let mut of_before = sums.of_nodes.take(before, all_rows);
    for rows in wanted.chunks(wanted.len().div_ceil(wanted.len().div_ceil(LOSS_ROWS))) {
        let row_of = |row: &usize| &outputs.get(before.id)[row * before.width..][..before.width];
        let input = Vec::from_iter(rows.iter().map(row_of)).concat();
        let (span, mut logits) =
            (rows[0]..rows[0] + rows.len(), outputs.allocate(node, rows.len()));
        let dropout = pass.dropout.map(|it| Dropout { seed: it.seed ^ rows[0] as u64, ..it });
        let pass = Pass { dropout, is_for_logits: true, ..pass };
        ops::forward(pass, node, &[&input], &mut logits);
        listener.show(Shown::Output(node), span.clone(), &mut logits)?;
        let capped = match node.op {
            Op::Matmul { soft_cap: Some(cap) } => Some((logits.to_vec(), cap)),
            _ => None,
        };
        let found = loss::cross_entropy(
            pass.math,
            &mut logits,
            (pass.batch, rows),
            weight.unwrap_or(&|_, _| 0.0),
        );
        rows.iter().zip(found).for_each(|(&row, found)| predictions[row] = found);
        if weight.is_some() {
            listener.show(Shown::Gradient(node), span, &mut logits)?;
            capped.inspect(|(capped, cap)| loss::uncap(&mut logits, capped, *cap));
            sums.rows = rows.len();
            ops::backward(pass, node, &[&input], &mut logits, sums);
            let found = sums.of_nodes.take(before, rows.len());
            for (row, found) in rows.iter().zip(found.chunks(before.width)) {
                of_before[row * before.width..][..before.width].copy_from_slice(found);
            }
            sums.of_nodes.recycle(before, found);
        }
        outputs.recycle(node, logits);
    }
    sums.rows = all_rows;
    sums.of_nodes.hold(before, of_before);
    weight.map(|_| show_parameters(sums, listener)).transpose()?;
    Ok(predictions)
}
