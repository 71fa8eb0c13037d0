//! Cases that run a whole model through the public [`Engine`].

use super::cases::PreparedCase;
use super::inputs::random_matrix;
use crate::blocks::DType;
use crate::engine::{Engine, EngineOptions};
use crate::error::Result;
use crate::files::Model;
use crate::kernels::tensor::Tensor;
use crate::model::config::Config;
use crate::model::family::Family;
use crate::model::hook::Point;
use crate::model::network::{Network, Slot, TensorSource};
use crate::model::rope::Rope;

const PREFILL_TOKENS: usize = 64;
const DECODE_DEPTH: usize = 64;

/// Two layers with the mix of types of a small Q4_K_M file.
pub(super) fn small_model() -> Result<Model> {
    let config = Config {
        ffn_size: 1024,
        heads: 6,
        kv_heads: 2,
        head_dim: 64,
        rope: Rope::plain(1e4, 64),
        attention_scale: 0.125,
        ..Config::outline(Family::Llama, [1024, 384, 2, 1024], 1e-5)
    };
    Ok(Model::in_memory("random weights", Network::assemble(config, &mut RandomWeights(0))?))
}

/// Holds the last seed used.
struct RandomWeights(u64);

impl TensorSource for RandomWeights {
    fn has(&self, _: Slot) -> bool {
        false
    }

    fn take(&mut self, Slot { hook, .. }: Slot, shape: &[usize]) -> Result<Tensor> {
        let dtype = match hook.point() {
            _ if shape.len() == 1 => DType::F32,
            Point::Embed | Point::V => DType::Q8_0,
            Point::FfnOut if hook == Point::FfnOut.at(0) => DType::Q6_K,
            Point::FfnOut => DType::Q4_K,
            _ => DType::Q5_0,
        };
        let (&columns, rows) = shape.split_last().expect("shapes are not empty");
        self.0 += 1;
        Ok(random_matrix(dtype, rows.iter().product(), columns, self.0))
    }
}

pub(super) fn prefill(model: &Model, options: &EngineOptions) -> Result<PreparedCase> {
    steps(model, options, 0, PREFILL_TOKENS)
}

pub(super) fn decode(model: &Model, options: &EngineOptions) -> Result<PreparedCase> {
    steps(model, options, DECODE_DEPTH, 1)
}

/// Each run feeds the same `count` tokens after the same `depth`.
fn steps(
    model: &Model,
    options: &EngineOptions,
    depth: usize,
    count: usize,
) -> Result<PreparedCase> {
    let vocabulary = model.config().vocab_size;
    let tokens: Vec<u32> = (0..depth + count).map(|i| ((i * 37 + 5) % vocabulary) as u32).collect();
    let mut engine = Engine::new(model, options)?;
    let mut cache = engine.new_cache().with_limit(tokens.len());
    if depth > 0 {
        engine.forward(&mut cache, &tokens[..depth])?;
    }
    let start = (!cache.can_go_back()).then(|| cache.clone());
    Ok(PreparedCase::new(move |times, out| {
        for left in (0..times).rev() {
            match &start {
                Some(start) => cache.clone_from(start),
                None => cache.truncate(depth),
            }
            let logits =
                engine.forward(&mut cache, &tokens[depth..]).expect("the tokens are valid");
            if left == 0 {
                out.sized(logits.len()).copy_from_slice(logits);
            }
        }
    }))
}
