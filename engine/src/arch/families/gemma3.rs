//! Gemma 3: Gemma 2 with norms on Q and K, and a rotary embedding of its own in sliding layers.

use serde_json::{Value, json};

use super::gemma2::{self, LOGIT_CAP};
use super::{gemma, llama};
use crate::arch::config::Config;
use crate::arch::gguf::{GgufReader, GgufWriter, Keys, RMS_EPSILON, RopeFactors, SLIDING_BASE};
use crate::arch::hf::{HfReader, RopeReader, overriding};
use crate::arch::tensors::HfForm::LessOne;
use crate::arch::tensors::{Stored, Tensors, tensor};
use crate::arch::{Architecture, Result, layers};
use crate::format::gguf::value::Value as GgufValue;
use crate::format::stored::StoredTensors;
use crate::graph::{Builder, Rope};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "gemma3",
    model_types: &["gemma3_text"],
    hf_defaults,
    read_hf,
    complete_gguf,
    read_gguf,
    write_gguf,
    tensors: Tensors {
        tables: &[TENSORS, gemma2::TENSORS, gemma::TENSORS, llama::TENSORS],
        ..llama::NAMING
    },
    build,
    ..gemma2::ARCHITECTURE
};

/// The last layer of each such period has no window.
const PERIOD: usize = 6;

fn build(g: &mut Builder, c: &Config) {
    gemma2::build(g, c, |g, c, x| {
        let qkv = layers::project_qkv(g, c, x);
        layers::norm_qk(g, c, qkv)
    });
}

const TENSORS: &[Stored] = &[
    tensor("q_norm", "attn_q_norm.weight", "self_attn.q_norm.weight").in_hf(LessOne),
    tensor("k_norm", "attn_k_norm.weight", "self_attn.k_norm.weight").in_hf(LessOne),
];

fn hf_defaults(_: &str) -> Value {
    let own = json!({
        "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6,
        "sliding_window_pattern": PERIOD, LOGIT_CAP: null,
    });
    overriding(gemma2::shared_hf_defaults(), own)
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = gemma2::read_hf_sizes(hf)?;
    let [global, local] = RopeReader::new(&hf.all, config.head_dim).read_by_layer_type()?;
    config.rope = global;
    let period = hf.own.count("sliding_window_pattern")?.unwrap_or(0);
    config.window = gemma2::read_hf_window(hf, &config, &local, period)?;
    Ok(config)
}

/// Ollama's engine supplies these itself, and knows the published sizes by their layer counts.
fn complete_gguf(keys: &mut Keys<'_>, _: &StoredTensors) -> Result<()> {
    if !keys.is_ollamas {
        return Ok(());
    }
    keys.set_if_missing(RMS_EPSILON, GgufValue::f32(1e-6));
    keys.set_if_missing("rope.freq_base", GgufValue::f32(1e6));
    match keys.count("block_count")? {
        // The file of the 1B has Gemma 2's cap by mistake.
        Some(26) => drop(keys.remove(LOGIT_CAP)),
        Some(34 | 48 | 62) if !keys.has("rope.scaling.type") => {
            keys.set_if_missing("rope.scaling.type", GgufValue::string("linear"));
            keys.set_if_missing("rope.scaling.factor", GgufValue::f32(8.0));
        }
        _ => {}
    }
    Ok(())
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = gguf.transformer(RMS_EPSILON)?;
    config.attention_scale = gguf.attention_scale(gemma2::implied_scale(&config, 62))?;
    config.rope = gguf.rope(&config)?;
    let base = gguf.settings.factor(SLIDING_BASE)?.unwrap_or(1e4);
    let local = Rope::plain(base, config.head_dim);
    config.window = gguf.periodic_window(&config, &local, PERIOD, None)?;
    config.logit_cap = gguf.settings.factor(LOGIT_CAP)?;
    Ok(config)
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    gguf.outline(RMS_EPSILON);
    gguf.attention(gemma2::implied_scale(config, 62));
    gguf.rope(RopeFactors::None);
    if let Some(window) = &config.window {
        gguf.periodic_window(PERIOD);
        gguf.number(SLIDING_BASE, window.rope.base);
    }
    if let Some(cap) = config.logit_cap {
        gguf.number(LOGIT_CAP, cap);
    }
}
