//! SmolLM3: Llama with no rotary embedding in some layers.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::llama;
use crate::arch::config::{Config, layers_where, periodic};
use crate::arch::gguf::{GgufReader, GgufWriter};
use crate::arch::hf::HfReader;
use crate::arch::tensors::Tensors;
use crate::arch::{Architecture, Result, layers};
use crate::format::gguf::value::Value as GgufValue;
use crate::graph::Builder;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "smollm3",
    model_types: &["smollm3"],
    hf_defaults,
    read_hf,
    read_gguf,
    write_gguf,
    tensors: Tensors { gguf_interleaves_heads: true, ..llama::NAMING },
    build,
    ..llama::ARCHITECTURE
};

/// A flag for each layer. Despite the name, a layer whose flag is set does have RoPE.
const HAS_ROPE: &str = "no_rope_layers";
/// The last layer of each such period has none. llama.cpp knows no other pattern.
const USUAL_PERIOD: usize = 4;

#[derive(Default, Serialize, Deserialize)]
struct Own {
    layers_without_rope: Vec<usize>,
}

fn build(g: &mut Builder, c: &Config) {
    let Own { layers_without_rope } = c.own();
    let embedded = g.embedding("embed", c.vocab_size, c.hidden_size, 1.0);
    layers::decoder(g, c, embedded, |g, layer, normed| {
        let mut qkv = layers::project_qkv(g, c, normed);
        if !layers_without_rope.contains(&layer) {
            qkv = layers::rotate_qk(g, c, layer, qkv);
        }
        layers::attend(g, c, layer, qkv)
    });
}

fn with_rope_in(mut config: Config, has_rope: &[bool]) -> Config {
    config.set_own(Own {
        layers_without_rope: layers_where(config.layers, |layer| !has_rope[layer]),
    });
    config
}

fn hf_defaults(_: &str) -> Value {
    json!({
        "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008,
        "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
        "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": true,
        "eos_token_id": 128001, "attention_bias": false, "mlp_bias": false,
        "use_sliding_window": false, "sliding_window": null, "layer_types": null,
        "no_rope_layer_interval": USUAL_PERIOD,
    })
}

fn read_hf(hf: &HfReader) -> Result<Config> {
    let mut config = hf.transformer("rms_norm_eps")?;
    config.rope = hf.rope(&config)?;
    let layers = config.layers;
    let has_rope = match listed_rope(hf, layers)? {
        Some(flags) => flags,
        None => match hf.count("no_rope_layer_interval")? {
            0 => return Err("`no_rope_layer_interval` is 0, expected 1 or more".into()),
            period => periodic(period, layers),
        },
    };
    config.window = hf.window(layers, &config.rope, |layer| !has_rope[layer])?;
    if config.window.is_none() && hf.sliding_layers(layers, |_| false)?.contains(&true) {
        return Err("`layer_types` has sliding layers, but the window is off; set \
                    `use_sliding_window` and `sliding_window`, or list full_attention only"
            .into());
    }
    Ok(with_rope_in(config, &has_rope))
}

/// The list has a flag, or a 0 or 1, for each layer. It may go on past the last.
fn listed_rope(hf: &HfReader, layers: usize) -> Result<Option<Vec<bool>>> {
    let Some(value) = hf.all.get(HAS_ROPE) else { return Ok(None) };
    let flag = |item: &Value| item.as_bool().or(item.as_f64().map(|number| number != 0.0));
    let flags = value.as_array().and_then(|items| items.get(..layers)?.iter().map(flag).collect());
    flags.map(Some).ok_or_else(|| {
        let found = value.to_string();
        format!("`{HAS_ROPE}` is {found:.60}, expected a 0 or 1 for each of {layers} layers")
    })
}

fn read_gguf(gguf: &mut GgufReader<'_>) -> Result<Config> {
    let config = llama::read_dense_gguf(gguf)?;
    let listed = gguf.layer_flags(HAS_ROPE, config.layers)?;
    let has_rope = listed.unwrap_or_else(|| periodic(USUAL_PERIOD, config.layers));
    Ok(with_rope_in(config, &has_rope))
}

fn write_gguf(gguf: &mut GgufWriter<'_>, config: &Config) {
    llama::write_dense_gguf(gguf, config);
    let Own { layers_without_rope } = config.own();
    let has_rope: Vec<_> =
        (0..config.layers).map(|layer| !layers_without_rope.contains(&layer)).collect();
    if has_rope != periodic(USUAL_PERIOD, config.layers) {
        gguf.set(HAS_ROPE, GgufValue::bools(&has_rope));
        gguf.llama_cpp_ignores("choice of layers without RoPE", true);
    }
}
