//! Each kernel, with inputs of a typical size.

use bytemuck::Zeroable;

use super::cold::ColdPool;
use super::inputs::{random_matrix, random_values, with_panels};
use crate::format::blocks::{DType, GROUP};
use crate::graph::{Function, Matrices, Rule, State};
use crate::kernels::Compute;
use crate::kernels::attention::{Heads, Sequence, attend};
use crate::kernels::buffer::Buffer;
use crate::kernels::int16;
use crate::kernels::isa::{Int8Group, Isa};
use crate::kernels::kv::{KvShape, KvType, Layout, Pages};
use crate::kernels::linear_attention::Recurrence;
use crate::kernels::matmul::{Batch, QuantizedInput, matmul_quantized};
use crate::kernels::moe::Routes;
use crate::kernels::page_counter::PageCounter;
use crate::kernels::recurrence::{Convolution, Decay, Selection};
use crate::kernels::states::States;

const ROWS: usize = 128;
const COLUMNS: usize = 768;
const HEADS: Heads = Heads {
    query: 6,
    key_value: 2,
    key_dim: 64,
    value_dim: 64,
    scale: 0.125,
    window: usize::MAX,
    score_cap: None,
    is_latent: false,
};
const DEPTH: usize = 512;
const SHAPE: KvShape =
    KvShape { heads: HEADS.key_value, key_dim: HEADS.key_dim, value_dim: HEADS.value_dim };

pub(super) type Operation = Box<dyn FnMut(Compute<'_>, &mut Buffer)>;

/// A cold case starts with the hot matrix, so that its first output means something. Quantizing the
/// input has a case of its own, and here would only water a slowdown down.
pub(super) fn matmul(dtype: DType, pool: Option<&ColdPool>, tokens: usize) -> Operation {
    let hot = with_panels(random_matrix(dtype, ROWS, COLUMNS, 1));
    let cold = pool.map(|pool| pool.matrices_like(&hot));
    let mut is_first = true;
    let input = random_values(tokens * COLUMNS, 3);
    let mut quantized = QuantizedInput::default();
    Box::new(move |compute, out| {
        let matrix = if std::mem::take(&mut is_first) {
            quantized.fill(compute, [&input[..]].into_iter(), COLUMNS);
            if let Some(kernels) = compute.int16.filter(|_| int16::suits(&hot)) {
                quantized.fill_int16(compute, kernels, [&input[..]].into_iter(), COLUMNS);
            }
            &hot
        } else {
            cold.as_ref().and_then(|cold| cold.next()).unwrap_or(&hot)
        };
        let matmuls = [(matrix, out.sized(tokens * ROWS))];
        matmul_quantized(compute, &quantized, &mut [Batch { input: &input, matmuls }]);
    })
}

pub(super) fn without_int16(mut operation: Operation) -> Operation {
    Box::new(move |compute, out| operation(Compute { int16: None, ..compute }, out))
}

/// Each token goes through two of eight.
pub(super) fn experts(tokens: usize) -> Operation {
    let matrices: Vec<_> =
        (0..8).map(|seed| with_panels(random_matrix(DType::Q4_0, ROWS, COLUMNS, seed))).collect();
    let input = random_values(tokens * COLUMNS, 3);
    let mut routes = Routes::default();
    let mut quantized = QuantizedInput::default();
    Box::new(move |compute, out| {
        routes.plan((0..2 * tokens).map(|choice| choice * 3 % 8).collect());
        routes.matmul(compute, &input, &mut quantized, [(&matrices, out)]);
    })
}

/// The scan, or else the convolution. Each run starts from an empty memory.
pub(super) fn recurrence(scans: bool, tokens: usize) -> Operation {
    const HISTORY: usize = 3;
    const STATE_SIZE: usize = 16;
    let shapes = [
        State::Conv { channels: COLUMNS, history: HISTORY },
        State::Recurrent { channels: COLUMNS, size: STATE_SIZE },
    ];
    let matrix = |columns| random_matrix(DType::F32, COLUMNS, columns, 12);
    let convolution = Convolution::new(&matrix(HISTORY + 1), None, Function::Silu);
    let decay =
        Decay::new(&matrix(STATE_SIZE).mapped(|rate| -40.0 * rate.abs()), vec![0.5; COLUMNS]);
    let [input, steps, gate, b, c] =
        [13, 14, 15, 16, 17].map(|seed| random_values(tokens * COLUMNS, seed));
    let mut states = States::new(shapes, 0, &PageCounter::default());
    Box::new(move |compute, out| {
        states.clear();
        let memories = &mut [states.memory(scans.into(), tokens)];
        let out = out.sized(input.len());
        let rows = Selection { input: &input, steps: &steps, gate: &gate, b: &b, c: &c };
        match scans {
            true => decay.scan(compute, memories, rows, out),
            false => convolution.apply(compute, memories, &input, out),
        }
    })
}

pub(super) fn attention(kv_type: KvType, tokens: usize) -> Operation {
    let len = DEPTH * HEADS.key_value * HEADS.key_dim;
    let mut pages = Pages::new(Layout::new([SHAPE], kv_type), &PageCounter::default());
    pages.fit(DEPTH);
    pages.store(0, 0, &random_values(len, 4), &random_values(len, 5));
    let queries = random_values(tokens * HEADS.query * HEADS.key_dim, 6);
    Box::new(move |compute, out| {
        let sequence = Sequence { pages: &pages, slots: DEPTH - tokens..DEPTH };
        attend(compute, HEADS, 0, &[sequence], &queries, out.sized(queries.len()));
    })
}

pub(super) fn rows(kernel: fn(&dyn Isa, &[f32], &[f32], &mut [f32])) -> Operation {
    let first = random_values(COLUMNS, 7);
    let second = random_values(COLUMNS, 8);
    Box::new(move |compute, out| kernel(compute.isa, &first, &second, out.sized(COLUMNS)))
}

/// The output is each group's dequantized sum, which depends on all its codes.
pub(super) fn quantize_activations() -> Operation {
    let values = random_values(COLUMNS, 9);
    let mut groups = [Int8Group::zeroed(); COLUMNS / GROUP];
    Box::new(move |compute, out| {
        compute.isa.quantize_activations(&values, &mut groups, 1);
        out.sized(groups.len()).iter_mut().zip(&groups).for_each(|(out, group)| *out = group.sum);
    })
}

/// A job so short that handing it out and collecting it is most of its cost.
pub(super) fn short_jobs() -> Operation {
    let first = random_values(COLUMNS, 10);
    let second = random_values(COLUMNS, 11);
    Box::new(move |compute, out| {
        let isa = compute.isa;
        let tasks = out.sized(8 * COLUMNS).chunks_mut(COLUMNS);
        compute.workers.for_each(tasks, |out| isa.rowwise().swiglu(&first, &second, out));
    })
}

/// Heads of Qwen3.5's size, or of Mamba-2's. Each run starts from an empty memory.
pub(super) fn linear_attention(rule: Rule, tokens: usize) -> Operation {
    let (key_heads, value_dim) = if rule == Rule::GatedDelta { (4, 128) } else { (1, 64) };
    let sizes = Matrices { heads: 4, key_heads, key_dim: 128, value_dim, rank: 1, angles: 0 };
    let parameter = |name: &str| matches!(name, "a" | "dt_bias").then(|| vec![-0.5; sizes.heads]);
    let recurrence = Recurrence::new(sizes, rule, parameter);
    let inputs = [18, 19, 20, 21, 22].map(|seed| random_values(tokens * 512, seed));
    let mut states = States::new([State::Matrices(sizes)], 0, &PageCounter::default());
    Box::new(move |compute, out| {
        states.clear();
        let rows = inputs.each_ref().map(|all| &all[..]);
        let out = out.sized(tokens * sizes.heads * value_dim);
        recurrence.run(compute, &mut [states.memory(0, tokens)], &rows, out);
    })
}
