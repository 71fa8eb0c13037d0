//! The list of kernel cases, which the gate and the benches share.

use tokscope_base::Result;

use super::cold::ColdPool;
use super::operations::{
    Operation, attention, experts, linear_attention, matmul, quantize_activations, recurrence,
    rows, short_jobs, without_int16,
};
use super::prepared::PreparedCase;
use super::whole_model;
use crate::engine::EngineOptions;
use crate::format::blocks::DType;
use crate::graph::{Function, Rule};
use crate::kernels::Compute;
use crate::kernels::kv::KvType;
use crate::kernels::thread_pool::ThreadPool;
use crate::model::Model;

const PREFILL_TOKENS: usize = 64;
const ATTENTION_TOKENS: usize = 16;
/// The portable kernels get this share of the work, which keeps their runs as short as the others'.
const SCALAR_DIVISOR: usize = 8;

/// Takes the number to divide the work by.
type Preparation = Box<dyn Fn(&EngineOptions, usize) -> Result<PreparedCase>>;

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

impl KernelCase {
    /// Every case. A *hot* one reuses a matrix that fits the level-2 cache; a *cold* one takes
    /// each matrix from main memory. `model/prefill` and `model/decode` run a small random model.
    pub fn all(pool: &ColdPool) -> Vec<Self> {
        let mut cases = Vec::new();
        for (phase, tokens) in [("decode", 1), ("prefill", PREFILL_TOKENS)] {
            for dtype in DType::ALL {
                for (weights, pool) in [("hot", None), ("cold", Some(pool.clone()))] {
                    let name = format!("{dtype}/{phase}/{weights}");
                    cases.push(Self::single_threaded(name, move |divisor| {
                        without_int16(matmul(dtype, pool.as_ref(), tokens.div_ceil(divisor)))
                    }));
                }
            }
            for dtype in [DType::F16, DType::BF16] {
                let name = format!("{dtype}-int16/{phase}/hot");
                let case = Self::single_threaded(name, move |divisor| {
                    matmul(dtype, None, tokens.div_ceil(divisor))
                });
                // Some sets round to int16, and some do not.
                cases.push(Self { tolerance: 1e-3, ..case });
            }
            // Those that do also round tq4's codebook.
            for (cache, tolerance) in [(KvType::Q8_0, 1e-3), (KvType::Tq4, 3e-2)] {
                let name = format!("attention/{phase}/{cache}-int16");
                let case = Self::single_threaded(name, move |divisor| {
                    attention(cache, tokens.min(ATTENTION_TOKENS).div_ceil(divisor))
                });
                cases.push(Self { tolerance, ..case });
            }
            cases.push(Self::single_threaded(format!("experts/{phase}"), move |divisor| {
                experts(tokens.div_ceil(divisor))
            }));
            for (name, scans) in [("convolution", false), ("scan", true)] {
                cases.push(Self::single_threaded(format!("{name}/{phase}"), move |divisor| {
                    recurrence(scans, tokens.min(ATTENTION_TOKENS).div_ceil(divisor))
                }));
            }
            let mamba2 = Rule::Mamba2 { step_limits: [0.0, f32::INFINITY] };
            for (name, rule) in [("gated_delta", Rule::GatedDelta), ("mamba2_scan", mamba2)] {
                cases.push(Self::single_threaded(format!("{name}/{phase}"), move |divisor| {
                    linear_attention(rule, tokens.div_ceil(divisor))
                }));
            }
            // The unbiased forms run these kernels twice.
            for cache in KvType::all().filter(|cache| !cache.to_string().ends_with("-ip")) {
                let name = format!("attention/{phase}/{cache}");
                cases.push(Self::single_threaded(name, move |divisor| {
                    without_int16(attention(cache, tokens.min(ATTENTION_TOKENS).div_ceil(divisor)))
                }));
            }
        }
        cases.extend([
            Self::single_threaded("round_to_int8", |_| quantize_activations()),
            Self::single_threaded("rms_norm", |_| {
                rows(|isa, a, b, out| isa.rowwise().rms_norm(a, b, 1e-5, out))
            }),
            Self::single_threaded("layer_norm", |_| {
                rows(|isa, a, b, out| isa.rowwise().layer_norm(a, b, b, 1e-5, out))
            }),
            Self::single_threaded("gelu_tanh", |_| {
                rows(|isa, a, _, out| isa.rowwise().activation(Function::GeluTanh, a, out))
            }),
            Self::single_threaded("gelu_erf", |_| {
                rows(|isa, a, _, out| isa.rowwise().activation(Function::GeluErf, a, out))
            }),
            Self::single_threaded("swiglu", |_| {
                rows(|isa, a, b, out| isa.rowwise().swiglu(a, b, out))
            }),
            Self::single_threaded("geglu", |_| {
                rows(|isa, a, b, out| isa.rowwise().geglu(a, b, out))
            }),
            Self::single_threaded("soft_cap", |_| {
                rows(|isa, scores, _, out| {
                    out.copy_from_slice(scores);
                    isa.rowwise().soft_cap(out, 0.5);
                })
            }),
            Self::single_threaded("softmax", |_| {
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

    pub(super) fn of_whole(
        name: &str,
        model: impl Fn() -> Result<Model> + Clone + 'static,
    ) -> Vec<Self> {
        let phases =
            [("prefill", whole_model::prefill as fn(&_, &_) -> _), ("decode", whole_model::decode)];
        let case = |(phase, prepare): (_, fn(&Model, &EngineOptions) -> _)| {
            let model = model.clone();
            // Another order of sums tips some quantized activations, and the layers magnify that.
            Self::of_steps(format!("{name}/{phase}"), 0.2, move |it| prepare(&model()?, it))
        };
        phases.into_iter().map(case).collect()
    }

    /// A case that runs an engine.
    pub(super) fn of_steps(
        name: String,
        tolerance: f64,
        prepare: impl Fn(&EngineOptions) -> Result<PreparedCase> + 'static,
    ) -> Self {
        Self { name, is_threaded: true, tolerance, prepare: Box::new(move |it, _| prepare(it)) }
    }

    fn single_threaded(
        name: impl Into<String>,
        build: impl Fn(usize) -> Operation + 'static,
    ) -> Self {
        Self::of_kernel(name.into(), false, build)
    }

    fn of_kernel(
        name: String,
        is_threaded: bool,
        build: impl Fn(usize) -> Operation + 'static,
    ) -> Self {
        let prepare = move |&EngineOptions { threads, kernels, exact, .. }: &EngineOptions,
                            divisor| {
            let thread_pool = ThreadPool::new(if is_threaded { threads } else { 1 })?;
            let mut operation = build(divisor);
            Ok(PreparedCase::new(move |times, out| {
                thread_pool.scope(|workers| {
                    (0..times).for_each(|_| operation(Compute::new(kernels, workers, exact), out));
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
