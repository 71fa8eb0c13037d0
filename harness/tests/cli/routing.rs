//! A near-tie between experts is no fault, and a clearly wrong choice is.

use serde_json::json;
use tokscope::engine::{Engine, EngineOptions, Feed, Hook, Logits, Model, Point};
use tokscope::{Precision, TraceWriter};

use crate::support::{Edited, Sandbox, fixture};

/// A Mixtral whose second router scores its first two experts alike.
fn with_twin_experts() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture("mixtral", "m");
    let mut bytes = std::fs::read(fixture("mixtral/model.safetensors")).unwrap();
    let (header_len, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let router = header.info("model.layers.1.block_sparse_moe.gate.weight").unwrap();
    let matrix = &mut bytes[8 + header_len..][router.data_offsets.0..router.data_offsets.1];
    let row_bytes = matrix.len() / router.shape[0];
    matrix.copy_within(..row_bytes, row_bytes);
    sandbox.write("m/model.safetensors", bytes);
    sandbox
}

/// The trace of an engine that takes the second of a pair of experts wherever it should take only
/// the first.
fn record(sandbox: &Sandbox, name: &str, pair: [f32; 2], recorded: fn(Hook) -> bool) {
    let (model, mut options) = (Model::open(sandbox.path("m")).unwrap(), EngineOptions::default());
    options.exact = true;
    let (mut engine, tokens) = (Engine::new(&model, &options).unwrap(), Vec::from_iter(1..60));
    let mut writer = TraceWriter::create(sandbox.path(name), &tokens, Precision::F32).unwrap();
    let hooks = |hook: Hook, rows: &mut [f32]| {
        let width = rows.len() / tokens.len();
        for row in rows.chunks_mut(width).filter(|_| hook == Point::Experts.at(1)) {
            if row[0] == pair[0] && !row.contains(&pair[1]) {
                row[0] = pair[1];
                row.sort_by(f32::total_cmp);
            }
        }
        if recorded(hook) {
            writer.append(hook, width, rows).unwrap();
        }
    };
    let mut cache = engine.new_cache();
    engine
        .step_with_hooks(&mut [Feed::new(&mut cache, &tokens).logits(Logits::All)], hooks)
        .unwrap();
    writer.finish().unwrap();
}

#[test]
fn the_other_side_of_a_tie_passes_with_a_note() {
    let sandbox = with_twin_experts();
    record(&sandbox, "plain", [0.0, 0.0], |_| true);
    record(&sandbox, "tipped", [0.0, 1.0], |_| true);
    record(&sandbox, "bare", [0.0, 1.0], |hook| hook.point() == Point::ResidPost);
    for line in
        ["verify -m m --reference tipped", "verify -m m --reference bare", "diff plain tipped"]
    {
        assert!(sandbox.run_line(line).with_status(0).out.contains("near-tie"), "{line}");
    }
}

#[test]
fn a_worse_expert_is_blamed_on_the_choice_alone() {
    let sandbox = with_twin_experts();
    record(&sandbox, "plain", [0.0, 0.0], |_| true);
    record(&sandbox, "wrong", [0.0, 2.0], |_| true);
    record(&sandbox, "bare", [0.0, 2.0], |hook| hook.point() == Point::ResidPost);
    let report = sandbox.json(&["verify", "-m", "m", "--reference", "wrong"], 1);
    assert_eq!(report["failures"], json!(["layers.1.experts"]));
    assert!(report["first_failure"]["detail"].as_str().unwrap().contains("no near-tie"));
    let report = sandbox.json(&["verify", "-m", "m", "--reference", "bare"], 1);
    assert_eq!(report["failures"], json!(["layers.1.resid_post"]));
    let report = sandbox.json(&["diff", "plain", "wrong"], 1);
    assert_eq!(report["first_failure"]["hook"], "layers.1.experts");
}

#[test]
fn diff_excuses_neither_another_order_nor_nan_as_a_near_tie() {
    let sandbox = with_twin_experts();
    record(&sandbox, "plain", [0.0, 0.0], |_| true);
    record(&sandbox, "tipped", [0.0, 1.0], |_| true);
    let mut reordered = Edited::of(sandbox.path("plain"));
    reordered.row("layers.0.experts", 0).reverse();
    let mut broken = Edited::of(sandbox.path("tipped"));
    broken.row("logits", 58)[0] = f32::NAN;
    for (trace, hook) in [(reordered, "layers.0.experts"), (broken, "logits")] {
        trace.save(&sandbox, "edited");
        assert_eq!(sandbox.json(&["diff", "plain", "edited"], 1)["first_failure"]["hook"], hook);
    }
}
