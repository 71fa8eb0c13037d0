//! One small workload for every kernel.

use std::sync::LazyLock;

use bytemuck::Zeroable;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use super::cold_bytes;
use crate::blocks::{DType, GROUP};
use crate::bytes::Bytes;
use crate::kernels::attention::{Heads, Sequence, attend};
use crate::kernels::buffer::Buffer;
use crate::kernels::fetch::LINE_BYTES;
use crate::kernels::isa::{Int8Group, Isa, TILE_TOKENS};
use crate::kernels::kv::{KvShape, KvStore, Pages, with_pages};
use crate::kernels::matmul::{RoundedInput, multiply};
use crate::kernels::team::Team;
use crate::kernels::tensor::Tensor;
use crate::kernels::{Compute, Kernels};

const ROWS: usize = 128;
const COLUMNS: usize = 768;
/// The cold pool repeats after this many bytes, so all its matrices give the same product.
const PERIOD: usize = 61 * LINE_BYTES;
const HEADS: Heads = Heads { query: 6, key_value: 2, dim: 64, scale: 0.125 };
const DEPTH: usize = 512;

type Operation = Box<dyn FnMut(Compute<'_>, &mut Buffer)>;

/// A kernel with inputs of a typical size. The same name means the same work in every version.
///
/// ```
/// use tokscope_engine::{Kernels, measure::KernelCase};
///
/// let case = KernelCase::all().into_iter().find(|case| case.name() == "Q4_0/decode/hot").unwrap();
/// let mut prepared = case.prepare(Kernels::default());
/// assert_eq!(prepared.run(3).len(), 128);
/// ```
pub struct KernelCase {
    name: String,
    threads: usize,
    build: Box<dyn Fn() -> Operation>,
}

/// A [`KernelCase`] whose inputs are made.
pub struct PreparedCase {
    kernels: Kernels,
    team: Team,
    operation: Operation,
    out: Buffer,
}

impl KernelCase {
    /// Every case. A *hot* one reuses a matrix that fits the level-2 cache; a *cold* one takes
    /// each matrix from main memory.
    pub fn all() -> Vec<Self> {
        let mut cases = Vec::new();
        for (phase, tokens) in [("decode", 1), ("prefill", TILE_TOKENS)] {
            for dtype in DType::ALL {
                let name = format!("{dtype}/{phase}");
                cases.push(Self::new(name.clone() + "/hot", move || product(hot(dtype), tokens)));
                cases.push(Self::new(name + "/cold", move || product(cold(dtype), tokens)));
            }
            for (cache, store) in [("f16", f16_store as fn() -> _), ("f32", f32_store)] {
                let name = format!("attention/{phase}/{cache}");
                cases.push(Self::new(name, move || attention(store(), tokens)));
            }
        }
        cases.extend([
            Self::new("round_to_int8", round_to_int8),
            Self::new("rms_norm", || rows(|isa, a, b, out| isa.rms_norm(a, b, 1e-5, out))),
            Self::new("swiglu", || rows(|isa, a, b, out| isa.swiglu(a, b, out))),
            Self::new("softmax", || {
                rows(|isa, scores, _, out| {
                    out.copy_from_slice(scores);
                    isa.exponentiate(out);
                })
            }),
            Self { threads: 2, ..Self::new("team", short_jobs) },
        ]);
        cases
    }

    fn new(name: impl Into<String>, build: impl Fn() -> Operation + 'static) -> Self {
        Self { name: name.into(), threads: 1, build: Box::new(build) }
    }

    /// Such as `Q4_0/decode/cold` or `rms_norm`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Makes the inputs, which are the same every time.
    pub fn prepare(&self, kernels: Kernels) -> PreparedCase {
        let team = Team::new(self.threads).expect("the system starts one thread");
        PreparedCase { kernels, team, operation: (self.build)(), out: Buffer::default() }
    }
}

impl PreparedCase {
    /// Runs the kernel `times` times, and returns its output.
    pub fn run(&mut self, times: u64) -> &[f32] {
        self.team.work(|crew| {
            let compute = Compute { isa: self.kernels.0, crew, exact: false };
            (0..times).for_each(|_| (self.operation)(compute, &mut self.out));
        });
        &self.out
    }
}

fn random_values(len: usize, seed: u64) -> Buffer {
    let (mut random, mut values) = (Pcg64::seed_from_u64(seed), Buffer::default());
    values.sized(len).fill_with(|| random.random_range(-1.0..1.0));
    values
}

/// Ordinary numbers in every float format, so they serve as weights of any type.
fn ordinary_bytes(len: usize) -> Vec<u8> {
    let mut random = Pcg64::seed_from_u64(2);
    (0..len).map(|_| random.random_range(0x28..0x3c)).collect()
}

fn hot(dtype: DType) -> Vec<Tensor> {
    let mut data = Vec::new();
    match dtype {
        DType::Q8_K => data = ordinary_bytes(ROWS * dtype.bytes_for(COLUMNS)),
        _ => dtype.encode(&random_values(ROWS * COLUMNS, 1), &mut data),
    }
    let matrix = Tensor::new("hot", dtype, ROWS, COLUMNS, Bytes::aligned(data));
    if matrix.panel_bytes() > 0 {
        let mut panels = vec![0; matrix.panel_count() * matrix.panel_bytes()];
        matrix.pack_panels(0, &mut panels);
        matrix.attach_panels(Bytes::aligned(panels));
    }
    vec![matrix]
}

fn cold(dtype: DType) -> Vec<Tensor> {
    static POOL: LazyLock<Bytes> = LazyLock::new(|| {
        let pattern = ordinary_bytes(PERIOD);
        let mut pool = Vec::with_capacity(cold_bytes() + LINE_BYTES);
        (0..cold_bytes() / PERIOD).for_each(|_| pool.extend_from_slice(&pattern));
        Bytes::aligned(pool)
    });
    let size = ROWS * dtype.bytes_for(COLUMNS);
    let (mut matrices, mut start) = (Vec::new(), 0);
    while let Some(window) = POOL.slice(start, 2 * size) {
        let part = |len| window.slice(0, len).expect("panels are under twice the file's size");
        let matrix = Tensor::new("cold", dtype, ROWS, COLUMNS, part(size));
        let panels = matrix.panel_count() * matrix.panel_bytes();
        if panels > 0 {
            matrix.attach_panels(part(panels));
        }
        matrices.push(matrix);
        start += size.max(panels).next_multiple_of(PERIOD);
    }
    matrices
}

fn product(matrices: Vec<Tensor>, tokens: usize) -> Operation {
    let (input, mut rounded) = (random_values(tokens * COLUMNS, 3), RoundedInput::default());
    let mut turns = (0..matrices.len()).cycle();
    Box::new(move |compute, out| {
        let matrix = &matrices[turns.next().unwrap_or(0)];
        multiply(compute, &input, &mut rounded, [(matrix, out.sized(tokens * ROWS))]);
    })
}

const SHAPE: KvShape = KvShape { layers: 1, heads: HEADS.key_value, head_dim: HEADS.dim };

fn f16_store() -> KvStore {
    KvStore::F16(Pages::new(SHAPE))
}

fn f32_store() -> KvStore {
    KvStore::F32(Pages::new(SHAPE))
}

fn attention(mut store: KvStore, tokens: usize) -> Operation {
    let len = DEPTH * HEADS.key_value * HEADS.dim;
    with_pages!(&mut store, pages => {
        pages.fit(DEPTH);
        pages.store(0, 0, &random_values(len, 4), &random_values(len, 5));
    });
    let queries = random_values(tokens * HEADS.query * HEADS.dim, 6);
    Box::new(move |compute, out| {
        let sequence = Sequence { store: &store, slots: DEPTH - tokens..DEPTH };
        attend(compute, HEADS, 0, &[sequence], &queries, out.sized(queries.len()));
    })
}

fn rows(kernel: fn(&dyn Isa, &[f32], &[f32], &mut [f32])) -> Operation {
    let (first, second) = (random_values(COLUMNS, 7), random_values(COLUMNS, 8));
    Box::new(move |compute, out| kernel(compute.isa, &first, &second, out.sized(COLUMNS)))
}

/// The output is each group's rounded sum, which depends on all its codes.
fn round_to_int8() -> Operation {
    let (values, mut groups) = (random_values(COLUMNS, 9), [Int8Group::zeroed(); COLUMNS / GROUP]);
    Box::new(move |compute, out| {
        compute.isa.round_to_int8(&values, &mut groups, 1);
        out.sized(groups.len()).iter_mut().zip(&groups).for_each(|(out, group)| *out = group.sum);
    })
}

/// A job so short that handing it out and collecting it is most of its cost.
fn short_jobs() -> Operation {
    let (first, second) = (random_values(COLUMNS, 10), random_values(COLUMNS, 11));
    Box::new(move |compute, out| {
        let (isa, tasks) = (compute.isa, out.sized(8 * COLUMNS).chunks_mut(COLUMNS));
        compute.crew.for_each(tasks, |out| isa.swiglu(&first, &second, out));
    })
}
