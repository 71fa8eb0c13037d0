//! Each kernel, with inputs of a typical size.

use bytemuck::Zeroable;

use super::cold::ColdPool;
use super::inputs::{random_matrix, random_values, with_panels};
use crate::blocks::{DType, GROUP};
use crate::kernels::Compute;
use crate::kernels::attention::{Heads, Sequence, attend};
use crate::kernels::buffer::Buffer;
use crate::kernels::census::Census;
use crate::kernels::isa::{Int8Group, Isa};
use crate::kernels::kv::{KvShape, KvType, Pages};
use crate::kernels::matmul::{Batch, RoundedInput, multiply_rounded};
use crate::kernels::recurrence::{Convolution, Decay, Selection, StateShape, States};
use crate::kernels::routed::Routes;

const ROWS: usize = 128;
const COLUMNS: usize = 768;
const HEADS: Heads =
    Heads { query: 6, key_value: 2, dim: 64, scale: 0.125, window: usize::MAX, score_cap: None };
const DEPTH: usize = 512;
const SHAPE: KvShape = KvShape { layers: 1, heads: HEADS.key_value, head_dim: HEADS.dim };

pub(super) type Operation = Box<dyn FnMut(Compute<'_>, &mut Buffer)>;

/// A cold case starts with the hot matrix, so that its first output means something. Rounding the
/// input has a case of its own, and here would only water a slowdown down.
pub(super) fn product(dtype: DType, pool: Option<&ColdPool>, tokens: usize) -> Operation {
    let hot = with_panels(random_matrix(dtype, ROWS, COLUMNS, 1));
    let (cold, mut is_first) = (pool.map(|pool| pool.matrices_like(&hot)), true);
    let (input, mut rounded) = (random_values(tokens * COLUMNS, 3), RoundedInput::default());
    Box::new(move |compute, out| {
        let matrix = if std::mem::take(&mut is_first) {
            rounded.fill(compute, [&input[..]].into_iter(), COLUMNS);
            &hot
        } else {
            cold.as_ref().and_then(|cold| cold.next()).unwrap_or(&hot)
        };
        let products = [(matrix, out.sized(tokens * ROWS))];
        multiply_rounded(compute, &rounded, &mut [Batch { input: &input, products }]);
    })
}

/// Each token goes through two of eight.
pub(super) fn experts(tokens: usize) -> Operation {
    let matrices: Vec<_> =
        (0..8).map(|seed| with_panels(random_matrix(DType::Q4_0, ROWS, COLUMNS, seed))).collect();
    let (input, mut routes, mut rounded) =
        (random_values(tokens * COLUMNS, 3), Routes::default(), RoundedInput::default());
    Box::new(move |compute, out| {
        routes.plan((0..2 * tokens).map(|choice| choice * 3 % 8).collect());
        routes.multiply(compute, &input, &mut rounded, [(&matrices, out)]);
    })
}

/// The scan, or else the convolution. Each run starts from an empty memory.
pub(super) fn recurrence(scans: bool, tokens: usize) -> Operation {
    let shape = StateShape { layers: 1, channels: COLUMNS, history: 3, state_size: 16 };
    let matrix = |columns| random_matrix(DType::F32, COLUMNS, columns, 12);
    let convolution = Convolution::new(&matrix(shape.history + 1), None);
    let decay =
        Decay::new(&matrix(shape.state_size).mapped(|rate| -40.0 * rate.abs()), vec![0.5; COLUMNS]);
    let [input, steps, gate, b, c] =
        [13, 14, 15, 16, 17].map(|seed| random_values(tokens * COLUMNS, seed));
    let mut states = States::new(shape, 0, &Census::default());
    Box::new(move |compute, out| {
        states.clear();
        let (memories, out) = (&mut [states.layer(0, tokens)], out.sized(input.len()));
        let rows = Selection { input: &input, steps: &steps, gate: &gate, b: &b, c: &c };
        match scans {
            true => decay.scan(compute, memories, rows, out),
            false => convolution.apply(compute, memories, &input, out),
        }
    })
}

pub(super) fn attention(kv_type: KvType, tokens: usize) -> Operation {
    let (len, mut pages) =
        (DEPTH * HEADS.key_value * HEADS.dim, Pages::new(SHAPE, kv_type, &Census::default()));
    pages.fit(DEPTH);
    pages.store(0, 0, &random_values(len, 4), &random_values(len, 5));
    let queries = random_values(tokens * HEADS.query * HEADS.dim, 6);
    Box::new(move |compute, out| {
        let sequence = Sequence { pages: &pages, slots: DEPTH - tokens..DEPTH };
        attend(compute, HEADS, 0, &[sequence], &queries, out.sized(queries.len()));
    })
}

pub(super) fn rows(kernel: fn(&dyn Isa, &[f32], &[f32], &mut [f32])) -> Operation {
    let (first, second) = (random_values(COLUMNS, 7), random_values(COLUMNS, 8));
    Box::new(move |compute, out| kernel(compute.isa, &first, &second, out.sized(COLUMNS)))
}

/// The output is each group's rounded sum, which depends on all its codes.
pub(super) fn round_to_int8() -> Operation {
    let (values, mut groups) = (random_values(COLUMNS, 9), [Int8Group::zeroed(); COLUMNS / GROUP]);
    Box::new(move |compute, out| {
        compute.isa.round_to_int8(&values, &mut groups, 1);
        out.sized(groups.len()).iter_mut().zip(&groups).for_each(|(out, group)| *out = group.sum);
    })
}

/// A job so short that handing it out and collecting it is most of its cost.
pub(super) fn short_jobs() -> Operation {
    let (first, second) = (random_values(COLUMNS, 10), random_values(COLUMNS, 11));
    Box::new(move |compute, out| {
        let (isa, tasks) = (compute.isa, out.sized(8 * COLUMNS).chunks_mut(COLUMNS));
        compute.crew.for_each(tasks, |out| isa.swiglu(&first, &second, out));
    })
}
