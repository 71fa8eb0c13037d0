//! Our engine as the source of logits.

use anyhow::Result;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use tokscope_engine::{DType, Engine, EngineOptions, Feed, Logits, Model, Node};
use tokscope_trace::Precision;

use super::source::{LogitSource, Query, Visit};
use crate::record::{in_exact_mode, steps};
use crate::verifier::noise::Noise;
use crate::verifier::oracle::tolerance::Tolerance;

const CHUNK: usize = 128;
/// A matrix's relative distance from its original in Q4_0, if its values are normal.
const ERROR_OF_4_BITS: f32 = 0.086;

/// Takes a node, a token's index and position, and its row.
type Change<'a> = &'a mut dyn FnMut(&Node, usize, u32, &mut [f32]);

/// Exact mode; a healthy run has noise of the precision's size added at every hook.
pub struct EngineSource {
    engine: Engine,
    random: Pcg64,
}

impl EngineSource {
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Self> {
        let engine = Engine::new(model, &in_exact_mode(options))?;
        Ok(Self { engine, random: Pcg64::seed_from_u64(0) })
    }

    fn matrix_types(&self) -> impl Iterator<Item = DType> {
        let nodes = self.engine.model().graph().nodes().iter();
        nodes.filter(|node| node.op.is_matmul()).map(|node| node.weights[0].dtype())
    }

    fn is_quantized(&self) -> bool {
        self.matrix_types().any(|dtype| dtype.block_len() > 1)
    }

    fn noise(&mut self, precision: Precision) -> Noise {
        // llama.cpp rounds the input of a matmul to the type of its weights, if they are floats.
        let (inputs, values) = match precision {
            Precision::LlamaCpp if self.is_quantized() => (precision, Precision::F32),
            Precision::LlamaCpp if self.matrix_types().any(|dtype| dtype == DType::BF16) => {
                (Precision::BF16, Precision::BF16)
            }
            Precision::LlamaCpp => (Precision::F16, Precision::F16),
            _ => (precision, Precision::F32),
        };
        let graph = self.engine.model().graph();
        Noise::new(graph, inputs, Tolerance::new(precision, values)).seeded(self.random.random())
    }

    fn run(
        &mut self,
        queries: &[Query],
        mut change: Option<Change<'_>>,
        visit: Visit<'_>,
    ) -> Result<()> {
        let vocab_size = self.vocab_size();
        let taps: &[&str] = if change.is_some() { &["*"] } else { &[] };
        for (index, Query { sequence, rows }) in queries.iter().enumerate() {
            let (Some(&first), Some(&last)) = (rows.first(), rows.last()) else { continue };
            self.engine.model().check_reach(sequence.reach().max(sequence.len()))?;
            let mut cache =
                self.engine.new_cache().with_limit(sequence.len()).reaching(sequence.reach());
            let scored = steps(last + 1 - first, CHUNK, 0).into_iter();
            let scored = scored.map(|step| first + step.start..first + step.end);
            for step in steps(first, CHUNK, 0).into_iter().chain(scored) {
                let feed = Feed::new(&mut cache, &sequence.tokens[step.clone()])
                    .positions(&sequence.positions[step.clone()])
                    .logits(if step.start < first { Logits::None } else { Logits::All });
                let logits = self.engine.step_with_taps(&mut [feed], taps, |mut tap| {
                    let node = tap.node();
                    if let Some(change) = &mut change {
                        for (token, row) in
                            step.clone().zip(tap.values_mut().chunks_mut(node.width))
                        {
                            change(node, token, sequence.positions[token], row);
                        }
                    }
                    Ok(())
                })?;
                for (token, row) in step.zip(logits.chunks(vocab_size)) {
                    if let Ok(place) = rows.binary_search(&token) {
                        visit(index, place, row);
                    }
                }
            }
        }
        Ok(())
    }
}

impl LogitSource for EngineSource {
    fn vocab_size(&self) -> usize {
        self.engine.model().config().vocab_size
    }

    fn context_length(&self) -> usize {
        self.engine.model().config().context_length
    }

    fn exact(&mut self, queries: &[Query], visit: Visit<'_>) -> Result<()> {
        self.run(queries, None, visit)
    }

    fn healthy(
        &mut self,
        queries: &[Query],
        precision: Precision,
        runs: usize,
        visit: Visit<'_>,
    ) -> Result<()> {
        let mut noise = self.noise(precision);
        let mut change = |node: &Node, token, position, row: &mut [f32]| {
            // A choice of experts is a list of whole numbers.
            if !node.op.is_choice() {
                noise.add(node, token, position, row);
            }
        };
        (0..runs).try_for_each(|_| self.run(queries, Some(&mut change), visit))
    }

    fn usual_precision(&self) -> Precision {
        if self.is_quantized() { Precision::LlamaCpp } else { Precision::BF16 }
    }

    fn window(&self) -> Option<usize> {
        self.engine.model().config().window.as_ref().map(|window| window.tokens)
    }

    fn with_4_bit_weights(&mut self, queries: &[Query], visit: Visit<'_>) -> Result<()> {
        let mut random = Pcg64::seed_from_u64(self.random.random());
        let mut change = |node: &Node, _, _, row: &mut [f32]| {
            // Recipes keep the output matrix in a finer type.
            if node.op.is_matmul() && !node.is_for_logits {
                // The mean magnitude, since a few huge channels would rule the mean square.
                let size = row.iter().map(|value| value.abs()).sum::<f32>() / row.len() as f32;
                let size = 1.25 * ERROR_OF_4_BITS * size;
                row.iter_mut().for_each(|it| *it += if random.random() { size } else { -size });
            }
        };
        self.run(queries, Some(&mut change), visit)
    }
}
