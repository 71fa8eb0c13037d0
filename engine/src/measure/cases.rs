//! One small workload for every kernel.

use bytemuck::Zeroable;

use super::cold::ColdPool;
use super::inputs::{random_matrix, random_values, with_panels};
use super::whole_model;
use crate::blocks::{DType, GROUP};
use crate::engine::EngineOptions;
use crate::error::Result;
use crate::files::Model;
use crate::kernels::Compute;
use crate::kernels::attention::{Heads, Sequence, attend};
use crate::kernels::buffer::Buffer;
use crate::kernels::census::Census;
use crate::kernels::isa::{Int8Group, Isa};
use crate::kernels::kv::{KvShape, KvType, Pages};
use crate::kernels::matmul::{Batch, RoundedInput, multiply_rounded};
use crate::kernels::recurrence::{Convolution, Decay, Selection, StateShape, States};
use crate::kernels::routed::Routes;
use crate::kernels::team::Team;

const ROWS: usize = 128;
const COLUMNS: usize = 768;
const PREFILL_TOKENS: usize = 64;
const HEADS: Heads =
    Heads { query: 6, key_value: 2, dim: 64, scale: 0.125, window: usize::MAX, score_cap: None };
const ATTENTION_TOKENS: usize = 16;
const DEPTH: usize = 512;
/// The portable kernels get this share of the work, which keeps their runs as short as the others'.
const SCALAR_DIVISOR: usize = 8;

type Operation = Box<dyn FnMut(Compute<'_>, &mut Buffer)>;
/// Takes the number to divide the work by.
type Preparation = Box<dyn Fn(&EngineOptions, usize) -> Result<PreparedCase>>;
type Runs = Box<dyn FnMut(u64, &mut Buffer)>;

/// A kernel with inputs of a typical size. The same name means the same work in every version.
///
/// ```
/// use tokscope_engine::EngineOptions;
/// use tokscope_engine::measure::{ColdPool, KernelCase};
///
/// let cases = KernelCase::all(&ColdPool::default());
/// let case = cases.iter().find(|case| case.name() == "rms_norm").unwrap();
/// let mut prepared = case.prepare(&EngineOptions::default())?;
/// assert_eq!(prepared.run(3).len(), 768);
/// # Ok::<(), tokscope_engine::Error>(())
/// ```
pub struct KernelCase {
    name: String,
    is_threaded: bool,
    tolerance: f64,
    prepare: Preparation,
}

/// A [`KernelCase`] whose inputs are made.
pub struct PreparedCase {
    runs: Runs,
    out: Buffer,
}

impl KernelCase {
    /// Every case. A *hot* one reuses a matrix that fits the level-2 cache; a *cold* one takes
    /// each matrix from main memory. `model/prefill` and `model/decode` run a small random model.
    pub fn all(pool: &ColdPool) -> Vec<Self> {
        let mut cases = Vec::new();
        for (phase, tokens) in [("decode", 1), ("prefill", PREFILL_TOKENS)] {
            for dtype in DType::ALL {
                for (weights, pool) in [("hot", None), ("cold", Some(pool.clone()))] {
                    let name = format!("{dtype}/{phase}/{weights}");
                    cases.push(Self::alone(name, move |divisor| {
                        product(dtype, pool.as_ref(), tokens.div_ceil(divisor))
                    }));
                }
            }
            cases.push(Self::alone(format!("experts/{phase}"), move |divisor| {
                experts(tokens.div_ceil(divisor))
            }));
            for (name, scans) in [("convolution", false), ("scan", true)] {
                cases.push(Self::alone(format!("{name}/{phase}"), move |divisor| {
                    recurrence(scans, tokens.min(ATTENTION_TOKENS).div_ceil(divisor))
                }));
            }
            // The unbiased forms run these kernels twice.
            for cache in KvType::all().filter(|cache| !cache.to_string().ends_with("-ip")) {
                let name = format!("attention/{phase}/{cache}");
                cases.push(Self::alone(name, move |divisor| {
                    attention(cache, tokens.min(ATTENTION_TOKENS).div_ceil(divisor))
                }));
            }
        }
        cases.extend([
            Self::alone("round_to_int8", |_| round_to_int8()),
            Self::alone("rms_norm", |_| rows(|isa, a, b, out| isa.rms_norm(a, b, 1e-5, out))),
            Self::alone("swiglu", |_| rows(|isa, a, b, out| isa.swiglu(a, b, out))),
            Self::alone("geglu", |_| rows(|isa, a, b, out| isa.geglu(a, b, out))),
            Self::alone("soft_cap", |_| {
                rows(|isa, scores, _, out| {
                    out.copy_from_slice(scores);
                    isa.soft_cap(out, 0.5);
                })
            }),
            Self::alone("softmax", |_| {
                rows(|isa, scores, _, out| {
                    out.copy_from_slice(scores);
                    isa.exponentiate(out);
                })
            }),
            Self::of_kernel("team".into(), true, |_| short_jobs()),
        ]);
        cases.extend(Self::of_whole("model", whole_model::small_model));
        cases
    }

    /// `NAME/prefill`, of 64 tokens, and `NAME/decode`, of one token after 64.
    pub fn of_model(name: &str, model: &Model) -> Vec<Self> {
        let model = model.clone();
        Self::of_whole(name, move || Ok(model.clone()))
    }

    fn of_whole(name: &str, model: impl Fn() -> Result<Model> + Clone + 'static) -> Vec<Self> {
        let phases =
            [("prefill", whole_model::prefill as fn(&_, &_) -> _), ("decode", whole_model::decode)];
        let case = |(phase, prepare): (_, fn(&Model, &EngineOptions) -> _)| {
            let model = model.clone();
            Self {
                name: format!("{name}/{phase}"),
                is_threaded: true,
                // Another order of sums tips some int8 roundings, and the layers magnify that.
                tolerance: 0.2,
                prepare: Box::new(move |options, _| prepare(&model()?, options)),
            }
        };
        phases.into_iter().map(case).collect()
    }

    fn alone(name: impl Into<String>, build: impl Fn(usize) -> Operation + 'static) -> Self {
        Self::of_kernel(name.into(), false, build)
    }

    fn of_kernel(
        name: String,
        is_threaded: bool,
        build: impl Fn(usize) -> Operation + 'static,
    ) -> Self {
        let prepare = move |&EngineOptions { threads, kernels, exact, .. }: &EngineOptions,
                            divisor| {
            let (team, mut operation) =
                (Team::new(if is_threaded { threads } else { 1 })?, build(divisor));
            Ok(PreparedCase::new(move |times, out| {
                team.work(|crew| {
                    (0..times)
                        .for_each(|_| operation(Compute { isa: kernels.0, crew, exact }, out));
                });
            }))
        };
        Self { name, is_threaded, tolerance: 1e-5, prepare: Box::new(prepare) }
    }

    /// Such as `Q4_0/decode/cold` or `rms_norm`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it uses the threads that it is given. Most cases run on one.
    pub fn is_threaded(&self) -> bool {
        self.is_threaded
    }

    /// How far the first run's outputs from two right implementations may lie apart, as the length
    /// of their difference over the length of one.
    pub fn tolerance(&self) -> f64 {
        self.tolerance
    }

    /// Makes the inputs, which are the same every time.
    pub fn prepare(&self, options: &EngineOptions) -> Result<PreparedCase> {
        (self.prepare)(options, if options.kernels.name() == "scalar" { SCALAR_DIVISOR } else { 1 })
    }
}

impl PreparedCase {
    pub(super) fn new(runs: impl FnMut(u64, &mut Buffer) + 'static) -> Self {
        Self { runs: Box::new(runs), out: Buffer::default() }
    }

    /// Runs the kernel `times` times, and returns its output.
    pub fn run(&mut self, times: u64) -> &[f32] {
        (self.runs)(times, &mut self.out);
        &self.out
    }
}

/// A cold case starts with the hot matrix, so that its first output means something. Rounding the
/// input has a case of its own, and here would only water a slowdown down.
fn product(dtype: DType, pool: Option<&ColdPool>, tokens: usize) -> Operation {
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

const SHAPE: KvShape = KvShape { layers: 1, heads: HEADS.key_value, head_dim: HEADS.dim };

/// Each token goes through two of eight.
fn experts(tokens: usize) -> Operation {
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
fn recurrence(scans: bool, tokens: usize) -> Operation {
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

fn attention(kv_type: KvType, tokens: usize) -> Operation {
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

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::Kernels;

    fn length(values: impl Iterator<Item = f32>) -> f64 {
        values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
    }

    #[test]
    fn every_case_gives_the_portable_kernels_output_on_every_set() {
        let cases = KernelCase::all(&ColdPool::default());
        assert_eq!(cases.iter().map(KernelCase::name).collect::<HashSet<_>>().len(), cases.len());
        for case in cases {
            let prepare = |kernels| {
                (case.prepare)(&EngineOptions { kernels, ..EngineOptions::default() }, 1).unwrap()
            };
            let expected = prepare("scalar".parse().unwrap()).run(1).to_vec();
            let size = length(expected.iter().copied());
            assert!(size.is_normal(), "{}", case.name());
            for kernels in Kernels::available() {
                let mut prepared = prepare(kernels);
                let found = prepared.run(1).to_vec();
                assert_eq!(found.len(), expected.len());
                let distance = length(found.iter().zip(&expected).map(|(a, b)| a - b)) / size;
                assert!(
                    distance <= case.tolerance() / 2.0,
                    "{kernels:?} {}: {distance}",
                    case.name()
                );
                let later = prepared.run(3);
                assert!(later.iter().all(|value| value.is_finite()));
                assert_eq!(later != found, case.name().ends_with("/cold"), "{}", case.name());
            }
        }
    }
}
