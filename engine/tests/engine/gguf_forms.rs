//! GGUF files with the keys and tensors of other converters, made by changing ours.

use std::fs;

use serde_json::{Value, json};
use tokscope_engine::{Model, Quant, RopeScaling};

use crate::{exact_logits, open, patched};

/// Edits a file's header. The data stays aligned, and so where the header says.
struct File {
    bytes: Vec<u8>,
    family: String,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// The type's number and the bytes.
fn encoded(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let head = [&encoded(&items[0]).0.to_le_bytes()[..], &items.len().to_le_bytes()];
            (
                9,
                head.concat()
                    .into_iter()
                    .chain(items.iter().flat_map(|it| encoded(it).1))
                    .collect(),
            )
        }
        _ => match value.as_i64() {
            Some(whole) => (11, whole.to_le_bytes().into()),
            None => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
    }
}

impl File {
    fn of(model: &Model) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.gguf");
        model.write_gguf(Quant::F32, &path, |_, _| {}).unwrap();
        Self { bytes: fs::read(path).unwrap(), family: model.config().family.name() }
    }

    fn find(&self, name: &str) -> Option<usize> {
        let name = string(name);
        self.bytes.windows(name.len()).position(|window| window == name)
    }

    /// Null removes a key. Those outside `general.` go under the architecture's name.
    fn with(mut self, keys: Value) -> Self {
        for (key, value) in keys.as_object().unwrap() {
            let is_general = key.starts_with("general.");
            let key = if is_general { key.clone() } else { format!("{}.{key}", self.family) };
            if self.find(&key).is_some() {
                self.bytes = patched(self.bytes, &string(&key), &string(&key.to_uppercase()));
            }
            if !value.is_null() {
                let added = self.insert_key(&key, value);
                self.realign(added);
            }
        }
        self
    }

    fn with_vector(mut self, name: &str, len: u64) -> Self {
        let (dimensions, f32_at_start) = (1u32.to_le_bytes(), [0; 12]);
        let entry = [&string(name)[..], &dimensions, &len.to_le_bytes(), &f32_at_start].concat();
        let at = self.find("token_embd.weight").unwrap();
        self.bytes.splice(at..at, entry.iter().copied());
        self.bytes[8] += 1;
        self.realign(entry.len());
        self
    }

    fn insert_key(&mut self, key: &str, value: &Value) -> usize {
        let (kind, bytes) = encoded(value);
        let entry = [&string(key)[..], &kind.to_le_bytes(), &bytes].concat();
        self.bytes.splice(24..24, entry.iter().copied());
        self.bytes[16] += 1;
        entry.len()
    }

    /// A key of 12 bytes with an empty text takes 32.
    fn realign(&mut self, added: usize) {
        let key = format!("padding.{:04}", self.bytes[16]);
        self.insert_key(&key, &json!(" ".repeat(added.wrapping_neg() % 32)));
    }

    fn open(self) -> tokscope_engine::Result<Model> {
        Model::from_gguf_bytes("theirs.gguf", self.bytes)
    }
}

#[track_caller]
fn assert_is(file: File, model: &Model) {
    let found = file.open().unwrap();
    assert_eq!(found.config(), model.config());
    assert!(exact_logits(&found) == exact_logits(&File::of(model).open().unwrap()));
}

#[test]
fn keys_that_other_converters_add_or_omit_change_nothing() {
    let bare_yarn = json!({"rope.scaling.attn_factor": null, "rope.scaling.yarn_attn_factor": null,
        "rope.scaling.yarn_beta_fast": null, "rope.scaling.yarn_beta_slow": null,
        "rope.scaling.yarn_truncate": null, "context_length": 1024});
    for (name, keys) in [
        ("qwen2", bare_yarn),
        ("qwen2", json!({"use_parallel_residual": true, "attention.key_length": null})),
        ("llama3", json!({"attention.head_dim": 12, "attention.layer_norm_epsilon": 1e-5})),
        ("llama3", json!({"attention.head_count": [6, 6], "attention.max_alibi_bias": 0.0})),
        ("gemma3", json!({"mm.tokens_per_image": 256, "vision.block_count": 27})),
        (
            "gemma3",
            json!({"rope.freq_base": null, "rope.global.freq_base": 3e4,
            "rope.freq_base_swa": null, "rope.local.freq_base": 300.0}),
        ),
        (
            "qwen3-moe",
            json!({"expert_feed_forward_length": null, "expert_shared_feed_forward_length": 0}),
        ),
        ("qwen3-moe-mixed", json!({"expert_weights_norm": null, "norm_top_k_prob": false})),
        ("mamba", json!({"ssm.group_count": 1, "ssm.dt_b_c_rms": false})),
        ("jamba", json!({"rope.freq_base": 1e4})),
    ] {
        let model = open(name);
        assert_is(File::of(&model).with(keys), &model);
    }
}

#[test]
fn image_tensors_and_empty_rope_factors_are_skipped() {
    for (name, tensors, len) in [
        ("gemma3", ["v.blk.0.attn_q.bias", "mm.mm_soft_emb_norm.weight"], 4),
        ("qwen3", ["rope_factors_long.weight", "rope_factors_short.weight"], 0),
    ] {
        let model = open(name);
        assert_is(
            File::of(&model).with_vector(tensors[0], len).with_vector(tensors[1], len),
            &model,
        );
    }
}

/// The values are those of Google's `config.json` files.
#[test]
fn ollamas_gemma_3_gets_the_settings_that_its_file_lacks() {
    let lacking = json!({"attention.layer_norm_rms_epsilon": null, "rope.freq_base": null,
        "rope.freq_base_swa": null, "rope.scaling.type": null, "rope.scaling.factor": null});
    let of_layers = |layers: usize, keys: Value| {
        let folder = crate::scratch_copy("gemma3");
        let path = folder.path().join("model.safetensors");
        let bytes = fs::read(&path).unwrap();
        let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
        for (name, view) in tensors.clone().iter().filter(|(name, _)| name.contains(".0.")) {
            let copy = |layer| (name.replace(".0.", &format!(".{layer}.")), view.clone());
            tensors.extend((2..layers).map(copy));
        }
        fs::write(path, safetensors::serialize(tensors, None).unwrap()).unwrap();
        crate::edit_json(&folder.path().join("config.json"), |config| {
            config["num_hidden_layers"] = json!(layers);
            config["layer_types"] = json!(null);
        });
        let file = File::of(&Model::open(folder).unwrap()).with(lacking.clone()).with(keys);
        file.open().unwrap().config().clone()
    };
    let small = of_layers(26, json!({"final_logit_softcapping": 30.0}));
    assert_eq!((small.logit_cap, small.rope.scaling), (None, RopeScaling::None));
    let large = of_layers(34, json!({}));
    assert_eq!((large.norm_epsilon, large.rope.base), (1e-6, 1e6));
    assert_eq!(large.rope.scaling, RopeScaling::Linear(8.0));
    assert_eq!(large.window.unwrap().rope.base, 1e4);
}

#[test]
fn keys_that_could_change_the_result_are_named() {
    for (name, key, value) in [
        ("llama3", "attention.max_alibi_bias", json!(8.0)),
        ("llama3", "attention.causal", json!(false)),
        ("llama3", "attention.head_dim", json!(8)),
        ("llama3", "logit_scale", json!(0.125)),
        ("llama3", "some_new_feature", json!(1)),
        ("qwen2", "rope.dimension_sections", json!([2, 1, 1, 0])),
        ("qwen2", "rope.scaling.yarn_ext_factor", json!(0.5)),
        ("qwen3-moe", "expert_gating_func", json!(2)),
        ("mamba", "ssm.dt_b_c_rms", json!(true)),
    ] {
        let message =
            File::of(&open(name)).with(json!({key: value})).open().unwrap_err().to_string();
        assert!(message.contains(key) && message.contains("not implemented"), "{message}");
    }
}

#[test]
fn adapters_and_image_encoders_are_named() {
    for (keys, expected) in [
        (json!({"general.type": "adapter"}), "llama-export-lora"),
        (json!({"general.architecture": "clip"}), "image encoder"),
    ] {
        let message = File::of(&open("llama3")).with(keys).open().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
