use serde_json::json;

use crate::support::{Edited, Sandbox, fixture};

const TRACE: &str = "traces/llama-biased.safetensors";

fn npy(kind: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': ({shape}), }}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes(), data].concat()
}

#[test]
fn a_folder_with_llama_cpps_names_and_channel_order_is_read() {
    let (sandbox, trace, model) = (Sandbox::new(), Edited::of(TRACE), fixture("llama-biased"));
    for (theirs, ours) in [("attn_norm-0", "attn_norm"), ("Kcur-0", "k"), ("Kcur-0.rope", "k_rope")]
    {
        let values = &trace.hooks[&format!("layers.0.{ours}")];
        let interleaved: Vec<f32> =
            (0..values.len()).map(|i| values[i / 24 * 24 + i % 24 / 2 + i % 2 * 12]).collect();
        let (shape, values) =
            if ours == "attn_norm" { ("1, 11, 96", values) } else { ("11, 2, 24", &interleaved) };
        sandbox
            .write(&format!("dump/{theirs}.npy"), npy("<f4", shape, bytemuck::cast_slice(values)));
    }
    sandbox.write("dump/kq_mask.npy", "never opened");
    let verify = ["verify", "-m", &model, "--reference", "dump", "--names", "llama.cpp"];
    sandbox.run(&verify).refused_for("no token ids");
    sandbox.run(&verify[..5]).refused_for("--names");

    sandbox.write("dump/inp_tokens.npy", npy("<i8", "11,", bytemuck::cast_slice(&trace.tokens)));
    assert_eq!(sandbox.json(&verify, 0)["hooks"].as_array().unwrap().len(), 3);
    sandbox.json(&["diff", &fixture(TRACE), "dump", "--names", "llama.cpp", "--limit", "0"], 0);

    sandbox.write("dump/Kcur-0.npy", npy("<f4", "11, 48", &[0; 100]));
    sandbox.run(&verify).refused_for("Kcur-0.npy: found 100 bytes");
}

#[test]
fn a_safetensors_file_is_read_through_a_preset_or_a_name_map() {
    let (sandbox, mut trace, model) = (Sandbox::new(), Edited::of(TRACE), fixture("llama-biased"));
    trace.row("layers.1.ffn_out", 2)[0] += 0.5;
    let renames = [
        ("model.layers.1.mlp.down_proj.input", "layers.1.ffn_act"),
        ("model.layers.1.mlp", "layers.1.ffn_out"),
    ];
    trace.hooks =
        renames.map(|(theirs, ours)| (theirs.to_owned(), trace.hooks[ours].clone())).into();
    trace.metadata.clear();
    trace.save(&sandbox, "dump");
    let verify = |names| ["verify", "-m", &model, "--reference", "dump", "--names", names];
    sandbox.write("map", "\u{feff}{\"model.layers.{N}.mlp\":\r\n\"layers.{N}.ffn_out\"}");
    for names in ["transformers", "map"] {
        assert_eq!(sandbox.json(&verify(names), 1)["failures"], json!(["layers.1.ffn_out"]));
    }
    for (map, reason) in [
        (r#"{"a.{N}": "layers.{N}.query"}"#, "not a hook"),
        (r#"{"a": "layers.{N}.q"}"#, "in both or in neither"),
        (r#"{"names": {}, "interleave": []}"#, "unknown field"),
        ("[]", "expected UTF-8 JSON"),
    ] {
        sandbox.write("map", map);
        sandbox.run(&verify("map")).refused_for(reason);
    }
}
