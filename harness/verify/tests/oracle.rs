//! The oracle runs a graph alone. PyTorch judges the wiring, and the oracle judges the back end.

use std::path::Path;

use tokscope_verify::engine::internal::{Attention, Builder, Function};
use tokscope_verify::engine::measure::random_model;
use tokscope_verify::engine::{EngineOptions, KvType, Model};
use tokscope_verify::trace::{Precision, Trace, TraceBuilder};
use tokscope_verify::{Verifier, oracle_trace};

fn first_tokens(trace: &Trace, count: usize) -> Trace {
    let mut builder = TraceBuilder::new(&trace.tokens()[..count], Precision::F32).unwrap();
    for name in trace.names() {
        let width = trace.width(name).unwrap();
        builder.insert(name, &[count, width], &trace.rows(name).unwrap()[..count * width]).unwrap();
    }
    builder.build()
}

#[test]
fn the_oracle_gives_pytorchs_values_at_every_hook_of_every_fixture() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures");
    let mut compared = 0;
    for entry in fixtures.join("traces").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let folder = fixtures.join(path.file_stem().unwrap());
        if !folder.is_dir() {
            continue;
        }
        let expected = Trace::open(&path).unwrap();
        let model = Model::open(folder).unwrap();
        let found = oracle_trace(&model, expected.tokens(), Some(expected.positions())).unwrap();
        assert!(found.names().eq(expected.names()), "{path:?}");
        // PyTorch rounds its angles to f32, which a whole run magnifies at far positions. Those
        // tokens come last, and are judged one operation at a time.
        let near =
            expected.positions().iter().zip(0..).take_while(|(at, index)| *at == index).count();
        assert!(near >= 4);
        let [expected_start, found_start] =
            [&expected, &found].map(|trace| first_tokens(trace, near));
        let report = tokscope_verify::diff(&expected_start, &found_start, None).unwrap();
        assert!(report.passed(), "{path:?}: {report}");
        Verifier::new(&model).assert_passes(&found);
        compared += 1;
    }
    assert!(compared >= 23);
}

/// No family has these layers, nor reads a value again after an operation that works in place.
fn model_of_unlike_layers() -> Model {
    let rope = Model::open(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/builtin/model.gguf"),
    );
    let rope = rope.unwrap().config().rope.clone();
    let wide = rope.channels;
    let mut g = Builder::default();
    let mut x = g.embedding("embed", 64, 32, 1.0);
    let shapes =
        [(4, 2, wide, 8, None), (2, 1, wide + 16, 32, Some(5)), (3, 3, wide, wide, Some(70))];
    for (layer, (heads, kv_heads, key_dim, value_dim, window)) in shapes.into_iter().enumerate() {
        g.begin_layer(layer);
        let normed = g.layer_norm("attn_norm", x, 1e-5);
        let q = g.matmul("q", normed, heads * key_dim);
        let k = g.matmul("k", normed, kv_heads * key_dim);
        let v = g.matmul("v", normed, kv_heads * value_dim);
        let side = g.matmul("side", normed, 32);
        let turned = g.rope("q_rope", q, &rope, key_dim);
        let both = g.add("q_sum", &[turned, q, turned]);
        let settings = Attention {
            heads,
            kv_heads,
            key_dim,
            value_dim,
            scale: 40.0,
            window,
            score_cap: None,
            is_latent: false,
        };
        let attended = g.attention("attn", [both, k, v], settings);
        let attended = g.matmul("attn_out", attended, 32);
        let convolved = g.conv("conv", side, layer + 2, Function::Silu);
        let gated = g.gated("gated", Function::GeluErf, convolved, side);
        x = g.add("resid_post", &[x, attended, gated]);
    }
    g.begin_logits();
    let normed = g.rms_norm("final_norm", x, 1e-5);
    g.logits(normed, 64, None);
    random_model(g.finish())
}

#[test]
fn layers_may_differ_in_their_kv_widths_windows_and_state() {
    let model = model_of_unlike_layers();
    let tokens: Vec<u32> = (0..140).map(|index| (index * index + 3) % 64).collect();
    let trace = oracle_trace(&model, &tokens, None).unwrap();
    for kv_type in [KvType::F16, KvType::Q8_0, KvType::Tq3Ip] {
        let mut options = EngineOptions::default();
        options.kv_type = kv_type;
        let report = Verifier::new(&model).options(options).check(&trace).unwrap();
        assert!(report.passed(), "{kv_type}: {report}");
        assert_eq!(report.hooks().len(), model.graph().nodes().len());
    }
}

#[test]
fn the_last_node_may_work_in_place() {
    let mut g = Builder::default();
    let x = g.embedding("embed", 32, 32, 1.0);
    g.begin_logits();
    let normed = g.rms_norm("final_norm", x, 1e-5);
    g.add("logits", &[normed, x]);
    let model = random_model(g.finish());
    Verifier::new(&model).assert_passes(&oracle_trace(&model, &[3, 1, 4], None).unwrap());
}

#[test]
fn a_setting_of_the_familys_own_is_blamed_where_the_graphs_part() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/gpt2");
    let changed = tempfile::tempdir().unwrap();
    std::fs::copy(fixture.join("model.safetensors"), changed.path().join("model.safetensors"))
        .unwrap();
    let key = "\"scale_attn_by_inverse_layer_idx\"";
    let settings = std::fs::read_to_string(fixture.join("config.json")).unwrap();
    let settings = settings.replace(&format!("{key}: false"), &format!("{key}: true"));
    std::fs::write(changed.path().join("config.json"), settings).unwrap();
    let [model, base] = [changed.path(), &fixture].map(|path| Model::open(path).unwrap());
    let trace = oracle_trace(&model, &[3, 1, 4], None).unwrap();
    let report = Verifier::new(&model).base(&base).check(&trace).unwrap();
    assert!(matches!(report.failures(), [only] if only.hook == "layers.1.attn"), "{report}");
}
