//! Ministral 3 and Devstral 2: Mistral, with queries that grow with each original context.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::llama;
use crate::arch::config::{Config, check_factor, check_size};
use crate::arch::gguf::{GgufReader, GgufWriter, LOG_MULTIPLIER, YARN_AMPLITUDE};
use crate::arch::hf::{HfReader, RopeReader};
use crate::arch::{Architecture, Result, layers};
use crate::format::json::Fields;
use crate::graph::{Builder, Factor, Rope, RopeScaling};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "mistral3",
    model_types: &["ministral3"],
    hf_defaults,
    read_hf,
    read_gguf,
    write_gguf,
    build,
    ..llama::ARCHITECTURE
};

#[derive(Default, Serialize, Deserialize)]
struct Own {
    /// The strength and the period of [`Factor::ByPosition`].
    query_growth: Option<(f32, usize)>,
}

const HF_STRENGTH: &str = "llama_4_scaling_beta";
const STRENGTH: &str = "attention.temperature_scale";
const PERIOD: &str = "rope.scaling.original_context_length";

fn build(g: &mut Builder, c: &Config) {
    let Own { query_growth } = c.own();
    let embedded = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    layers::decoder(g, c, embedded, |g, layer, normed| {
        let qkv = layers::project_qkv(g, c, normed);
        let [mut q, k, v] = layers::rotate_qk(g, c, layer, qkv);
        if let Some((strength, period)) = query_growth {
            q = g.scale("q_scaled", q, Factor::ByPosition { strength, period });
        }
        layers::attend(g, c, layer, [q, k, v])
    });
}

fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
        "sliding_window": null, "eos_token_id": 2,
        "rope_parameters": {
            "type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
            "original_max_position_embeddings": 16384, HF_STRENGTH: 0.1,
        },
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = hf.transformer("rms_norm_eps")?;
    let rope = RopeReader { known: &[HF_STRENGTH], ..RopeReader::new(&hf.all, config.head_dim) };
    config.rope = rope.read()?;
    config.window = hf.window(config.layers, &config.rope, |_| true)?;
    let parameters = rope.parameters()?;
    let strength = parameters.number(HF_STRENGTH)?.filter(|&it| it != 0.0).map(|it| it as f32);
    with_growth(config, strength, || {
        parameters.need("original_max_position_embeddings", Fields::count)
    })
}

fn with_growth(
    mut config: Config,
    strength: Option<f32>,
    period: impl FnOnce() -> Result<usize>,
) -> Result<Config> {
    if let Some(strength) = strength {
        let period = period()?;
        check_factor("queries' growth (llama_4_scaling_beta)", strength)?;
        check_size("original context length", period, 1 << 31)?;
        config.set_own(Own { query_growth: Some((strength, period)) });
    }
    Ok(config)
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let mut config = llama::read_gguf(gguf)?;
    let is_stated = gguf.settings.factor(YARN_AMPLITUDE)?.is_some();
    let multiplier = gguf.settings.factor(LOG_MULTIPLIER)?.filter(|_| !is_stated);
    if let (Some(multiplier), &RopeScaling::Yarn { factor, .. }) =
        (multiplier, &config.rope.scaling)
    {
        config.rope.amplitude /= Rope::yarn_amplitude(factor.into(), multiplier.into()) as f32;
        config.window.iter_mut().for_each(|window| window.rope = config.rope.clone());
    }
    let strength = gguf.settings.factor(STRENGTH)?;
    with_growth(config, strength, || gguf.count(PERIOD))
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    llama::write_gguf(gguf, config);
    if let Some((strength, period)) = config.own::<Own>().query_growth {
        gguf.number(STRENGTH, strength);
        gguf.count(PERIOD, period);
    }
}
