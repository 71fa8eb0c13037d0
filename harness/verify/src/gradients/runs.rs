//! The trainer's passes that a judgement needs.

use std::collections::HashMap;

use anyhow::Result;
use ndarray::Array1;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use tokscope_engine::{EngineOptions, Model, NodeId};
use tokscope_trace::Trace;
use tokscope_train::{Backprop, Parameters};

use super::recorded::Recorded;
use super::run::{Hook, Hooks, run};
use crate::record::in_exact_mode;
use crate::verdict::score::Gap;
use crate::verifier::oracle::tolerance::{F32_UNIT, Tolerance};

/// How far a gradient may move, in units of how far one simulation of the rounding moved it.
const SPAN_MARGIN: f64 = 4.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gradient {
    OfNode(NodeId),
    OfParameter(usize),
}

/// What one pass computed.
pub struct Computed {
    pub hooks: Hooks,
    of_parameters: Vec<Vec<f32>>,
}

impl Computed {
    fn new(hooks: Hooks, backprop: &mut Backprop) -> Self {
        Self { hooks, of_parameters: backprop.take_gradients() }
    }

    pub fn get(&self, gradient: Gradient) -> Option<&[f32]> {
        match gradient {
            Gradient::OfNode(node) => self.hooks.get(&Hook::Gradient(node)).map(Vec::as_slice),
            Gradient::OfParameter(index) => Some(&self.of_parameters[index]),
        }
    }
}

pub struct Runs {
    /// The trace's values, and the exact pass's where it has none.
    pub used: Hooks,
    /// Each operation on those.
    pub exact: Computed,
    /// The same on the fast path, if that rounds differently.
    pub fast: Option<Computed>,
    /// For each row, how far the rounding of operations that the trace leaves out could move it.
    pub span_noise: HashMap<Gradient, Array1<f64>>,
    /// The distance from the trace when exact mode runs freely, and when the fast path does.
    pub drifts: [HashMap<Gradient, Gap>; 2],
}

impl Runs {
    pub fn new(
        model: &Model,
        parameters: &Parameters,
        options: &EngineOptions,
        (forward, recorded): (&Trace, &Recorded<'_>),
        tolerance: Tolerance,
    ) -> Result<Self> {
        let (graph, sequence, mut given) = (model.graph(), &forward.sequence, Hooks::new());
        for node in graph.nodes() {
            given.extend(forward.rows(&node.name).map(|rows| (Hook::Output(node.id), rows)));
            given.extend(
                recorded
                    .of_node(node.id, sequence.len() * node.width)
                    .map(|it| (Hook::Gradient(node.id), it)),
            );
        }
        let theirs = |gradient| match gradient {
            Gradient::OfNode(node) => given.get(&Hook::Gradient(node)).cloned(),
            Gradient::OfParameter(index) => recorded.of_parameter(index, &parameters.all()[index]),
        };
        let of_nodes = graph.nodes().iter().map(|node| Gradient::OfNode(node.id));
        let all: Vec<_> =
            of_nodes.chain((0..parameters.all().len()).map(Gradient::OfParameter)).collect();
        let drift = |backprop: &mut Backprop| {
            let free = Computed::new(run(backprop, sequence, &Hooks::new(), |_, _| ())?, backprop);
            anyhow::Ok(
                all.iter()
                    .filter_map(|&it| Some((it, Gap::between(&theirs(it)?, free.get(it)?))))
                    .collect(),
            )
        };

        let backprop = &mut Backprop::new(model, parameters.clone(), &in_exact_mode(options))?;
        let mut drifts = [drift(backprop)?, HashMap::new()];
        let exact = Computed::new(run(backprop, sequence, &given, |_, _| ())?, backprop);
        let mut span_noise = HashMap::new();
        if exact.hooks.keys().any(|hook| !given.contains_key(hook)) {
            let (mut random, unit) =
                (Pcg64::seed_from_u64(0), (tolerance.attention_unit + 16.0 * F32_UNIT) as f32);
            let hooks = run(backprop, sequence, &given, |hook, row| {
                let (Hook::Output(node) | Hook::Gradient(node)) = hook;
                let typical = (row.iter().map(|it| it * it).sum::<f32>() / row.len() as f32).sqrt();
                for value in row.iter_mut().filter(|_| !graph[node].op.is_choice()) {
                    *value += random.random_range(-unit..unit) * (value.abs() + typical);
                }
            })?;
            let noisy = Computed::new(hooks, backprop);
            for (gradient, noisy, exact) in
                all.iter().filter_map(|&it| Some((it, noisy.get(it)?, exact.get(it)?)))
            {
                let width = if let Gradient::OfNode(node) = gradient {
                    graph[node].width
                } else {
                    exact.len()
                };
                let moved = exact
                    .chunks(width)
                    .zip(noisy.chunks(width))
                    .map(|(a, b)| SPAN_MARGIN * Gap::between(a, b).distance);
                span_noise.insert(gradient, moved.collect());
            }
        }

        *backprop = Backprop::new(model, parameters.clone(), options)?;
        if backprop.uses_int16() {
            drifts[1] = drift(backprop)?;
        }
        let mut used = exact.hooks.clone();
        used.extend(given);
        let hooks =
            backprop.uses_int16().then(|| run(backprop, sequence, &used, |_, _| ())).transpose()?;
        let fast = hooks.map(|hooks| Computed::new(hooks, backprop));
        Ok(Self { used, exact, fast, span_noise, drifts })
    }
}
