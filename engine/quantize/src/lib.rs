//! Writes GGUF files whose weights, and if wanted their types, are fitted to a model's activations.
//!
//! ```
//! use tokscope_engine::{Model, Quant};
//! use tokscope_quantize::{Calibration, Options, Target, Weighting, quantize};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/builtin/model.gguf");
//! # let folder = tempfile::tempdir().unwrap();
//! # let output = folder.path().join("small.gguf");
//! let model = Model::open(path)?;
//! let mut options = Options::new(Target::Recipe(Quant::Q4_0));
//! options.weighting = Weighting::Text(Calibration::built_in(&model, &model.tokenizer()?, 8)?);
//! options.tensor_types.push("attn_v=q8_0".parse()?);
//! let outcome = quantize(&model, &options, &output, |progress| eprintln!("{progress:?}"))?;
//! assert_eq!(outcome.bytes as u64, output.metadata().unwrap().len());
//! # Ok::<(), tokscope_engine::Error>(())
//! ```
//!
//! The work runs on as many threads as rayon's current pool has. The results do not depend on that.

// Each module uses only those above it.
mod knapsack;
mod linalg;
mod overrides;
mod progress;
mod stream;
mod text;

mod grids;
mod hessian;
mod layout;

mod correction;
mod divergence;
mod gptq;

mod fit;

mod calibrate;
mod imatrix;

mod costs;
mod prediction;

mod size;

mod job;

pub use costs::{TensorCost, tensor_costs};
pub use imatrix::Imatrix;
pub use job::{Options, Outcome, Target, Weighting, quantize};
pub use overrides::TensorType;
pub use progress::{Phase, Progress};
pub use size::Allocation;
pub use text::Calibration;
