//! Models wide enough for the int16 kernels, which no fixture is.

use half::bf16;
use rand::{RngExt, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::{Edited, Sandbox};

const WIDTH: usize = 576;

fn write_model(sandbox: &Sandbox) {
    let config = json!({
        "model_type": "llama", "hidden_size": WIDTH, "intermediate_size": 64, "vocab_size": 100,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
        "max_position_embeddings": 512, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
    });
    sandbox.write("wide/config.json", config.to_string());
    let shapes: [(_, &[usize]); _] = [
        ("embed_tokens", &[100, WIDTH]),
        ("norm", &[WIDTH]),
        ("layers.0.input_layernorm", &[WIDTH]),
        ("layers.0.post_attention_layernorm", &[WIDTH]),
        ("layers.0.self_attn.q_proj", &[128, WIDTH]),
        ("layers.0.self_attn.k_proj", &[64, WIDTH]),
        ("layers.0.self_attn.v_proj", &[64, WIDTH]),
        ("layers.0.self_attn.o_proj", &[WIDTH, 128]),
        ("layers.0.mlp.gate_proj", &[64, WIDTH]),
        ("layers.0.mlp.up_proj", &[64, WIDTH]),
        ("layers.0.mlp.down_proj", &[WIDTH, 64]),
    ];
    let mut random = rand_pcg::Pcg64::seed_from_u64(0);
    let values = shapes.map(|(_, shape)| {
        let value = |_| bf16::from_f32(random.random_range(-0.7f32..0.7).powi(3)).to_le_bytes();
        Vec::from_iter((0..shape.iter().product()).flat_map(value))
    });
    let tensors = shapes.iter().zip(&values).map(|((name, shape), bytes)| {
        (
            format!("model.{name}.weight"),
            TensorView::new(Dtype::BF16, shape.to_vec(), bytes).unwrap(),
        )
    });
    sandbox.write("wide/model.safetensors", safetensors::serialize(tensors, None).unwrap());
}

fn trace(sandbox: &Sandbox, flags: &str) {
    // Over two pages of the cache.
    let tokens = Vec::from_iter((0..140).map(|at| (at * at % 97).to_string())).join(",");
    sandbox.run_line(&format!("trace -m wide --tokens {tokens} {flags} -o t")).with_status(0);
}

fn verify(sandbox: &Sandbox, kv_type: &str, status: i32) -> Value {
    sandbox.json(&["verify", "-m", "wide", "--reference", "t", "--kv-type", kv_type], status)
}

#[test]
fn the_kernel_check_stays_at_the_floor_of_f32() {
    let sandbox = Sandbox::new();
    write_model(&sandbox);
    trace(&sandbox, "--exact");
    for kv_type in ["f16", "q8_0", "tq4"] {
        for hook in verify(&sandbox, kv_type, 0)["hooks"].as_array().unwrap() {
            // Unless it is emulated, rounding to int16 errs by about 1e-4. In attention a weight
            // near a tie may be rounded the other way.
            let floor = match hook["hook"].as_str().unwrap() {
                "layers.0.attn" => 2e-5,
                "layers.0.q" | "layers.0.ffn_up" | "logits" => 1e-6,
                _ => continue,
            };
            assert!(hook["kernel"]["largest_error"].as_f64().unwrap() < floor, "{hook}");
        }
    }
}

#[test]
fn a_trace_declares_int16_and_fails_without_that() {
    let sandbox = Sandbox::new();
    write_model(&sandbox);
    trace(&sandbox, "--kv-type tq4");
    verify(&sandbox, "f32", 0);
    let mut edited = Edited::of(sandbox.path("t"));
    let declared = edited.metadata.insert("precision".into(), "f16-cache".into()).unwrap();
    assert_eq!(declared == "int16", tokscope_engine::Kernels::default().name().starts_with("avx"));
    if declared == "int16" {
        edited.save(&sandbox, "t");
        let failures = verify(&sandbox, "f32", 1)["failures"].clone();
        for hook in ["layers.0.q", "layers.0.attn"] {
            assert!(failures.as_array().unwrap().contains(&json!(hook)), "{failures}");
        }
    }
}
