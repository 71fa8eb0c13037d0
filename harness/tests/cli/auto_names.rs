//! `--names auto`, on PyTorch's traces under other names, and on faults that later hooks inherit.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokscope::engine::{Engine, EngineOptions, Feed, Logits, Model};

use crate::support::{Edited, Sandbox, fixture};

const MODEL: &str = "llama-biased";
const TRACE: &str = "traces/llama-biased.safetensors";
const PORT: &str = "dumps/llama-biased.npz";

/// A run in which `fault` changes the output of the hooks that end in `at`.
fn faulty(at: &str, fault: impl Fn(&mut [f32], usize)) -> Edited {
    let mut trace = Edited::of(TRACE);
    let mut options = EngineOptions::default();
    (options.exact, options.threads) = (true, 1);
    let mut engine = Engine::new(&Model::open(fixture(MODEL)).unwrap(), &options).unwrap();
    let ids: Vec<_> = trace.tokens.iter().map(|&id| id as u32).collect();
    let mut cache = engine.new_cache();
    let feed = Feed::new(&mut cache, &ids).logits(Logits::All);
    let outcome = engine.step_with_taps(&mut [feed], &["*"], |mut tap| {
        let (name, width) = (tap.node().name.clone(), tap.node().width);
        if name.ends_with(at) {
            fault(tap.values_mut(), width);
        }
        trace.hooks.insert(name, tap.values_mut().to_vec());
        Ok(())
    });
    outcome.unwrap();
    trace.metadata.clear();
    trace
}

/// Names that tell neither the hook nor its layer, nor the order.
fn opaque(hook: &str) -> String {
    let hash =
        hook.bytes().fold(7u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100000001b3));
    (0..8).map(|place| char::from(b'a' + (hash >> (8 * place)) as u8 % 26)).collect()
}

fn save_as(trace: &Edited, sandbox: &Sandbox, rename: impl Fn(&str) -> String) {
    let hooks = trace.hooks.iter().map(|(name, values)| (rename(name), values.clone()));
    Edited { hooks: hooks.collect(), metadata: Default::default(), ..trace.clone() }
        .save(sandbox, "dump");
}

fn verify(sandbox: &Sandbox, dump: &str, more: &[&str], status: i32) -> Value {
    let model = fixture(MODEL);
    sandbox
        .json(&[&["verify", "-m", &model, "-t", "1", "--reference", dump], more].concat(), status)
}

fn matches(report: &Value) -> BTreeMap<&str, String> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let all = report["names"].as_array().unwrap().iter();
    all.map(|it| (it["hook"].as_str().unwrap(), text(&it["tensor"]) + &text(&it["view"]))).collect()
}

#[test]
fn every_layout_is_recognised_and_the_saved_map_reads_the_dump_alike() {
    let sandbox = Sandbox::new();
    let found = verify(&sandbox, &fixture(PORT), &["--save-names", "map.json"], 0);
    let names = matches(&found);
    assert_eq!(names.len(), 24);
    for (hook, source) in [
        ("layers.1.attn_norm", "blk1_a"),
        ("layers.1.k", "blk1_b[:, 144:192].deinterleave(24)"),
        ("layers.1.k_rope", "blk1_d.transpose(1, 0, 2)[:11].deinterleave(24)"),
        ("layers.0.attn", "blk0_e.reshape(11, -1)"),
        ("layers.0.attn_out", "blk0_f.transpose(1, 0)"),
        ("layers.0.ffn_up", "blk0_g.reshape(11, 160, -1)[:, :, 1:2]"),
    ] {
        assert_eq!(names[hook], source);
    }
    assert!(names["layers.0.q_rope"].contains(" / 0.2041") && names["logits"].starts_with("out"));

    assert!(sandbox.read("map.json").contains("\"blk{N}_h\": \"layers.{N}.resid_post\""));
    let mapped = verify(&sandbox, &fixture(PORT), &["--names", "map.json"], 0);
    assert_eq!(mapped["hooks"], found["hooks"]);
    let again = [
        "verify",
        "-m",
        &fixture(MODEL),
        "--reference",
        &fixture(PORT),
        "--save-names",
        "map.json",
    ];
    sandbox.run(&again).refused_for("it exists");
}

#[test]
fn a_fault_in_every_layer_is_placed_by_its_effect_though_names_tell_nothing() {
    type Fault = fn(&mut [f32], usize);
    let faults: [(&str, Fault); 4] = [
        (".attn", |rows, _| rows.reverse()),
        (".v", |rows, width| rows.rotate_left(width / 2 + 1)),
        (".ffn_norm", |rows, _| rows.iter_mut().for_each(|it| *it *= 1.001)),
        (".k_rope", |rows, width| rows[8 * width..].fill(0.0)),
    ];
    for (role, fault) in faults {
        let sandbox = Sandbox::new();
        save_as(&faulty(role, fault), &sandbox, opaque);
        let report = verify(&sandbox, "dump", &["--names", "auto"], 1);
        let hooks = [0, 1].map(|layer| format!("layers.{layer}{role}"));
        assert_eq!(report["failures"], json!(hooks));
        assert_eq!(report["first_failure"]["tensor"], opaque(&hooks[0]));
    }
}

#[test]
fn an_array_that_is_unlike_its_hook_and_has_no_effect_is_placed_by_the_other_layers_name() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    trace.hooks.get_mut("layers.1.ffn_act").unwrap().reverse();
    let rename = |hook: &str| match hook.strip_prefix("layers.") {
        Some(rest) => format!("{}@{}", opaque(&rest[1..]), rest[..1].parse::<u32>().unwrap() + 1),
        None => opaque(hook),
    };
    save_as(&trace, &sandbox, rename);
    let report = verify(&sandbox, "dump", &[], 1);
    assert_eq!(report["first_failure"]["tensor"], rename("layers.1.ffn_act"));
}

#[test]
fn the_last_of_transformers_hidden_states_is_the_final_norm_whatever_its_name() {
    for (at, status) in [("nowhere", 0), ("layers.0.ffn_out", 1)] {
        let (sandbox, mut trace) = (Sandbox::new(), faulty(at, |values, _| values[0] += 1.0));
        let states = ["embed", "layers.0.resid_post", "final_norm"];
        trace.hooks.retain(|name, _| states.contains(&name.as_str()));
        let number = |hook: &str| states.iter().position(|it| *it == hook).unwrap();
        save_as(&trace, &sandbox, |hook| format!("h{}", number(hook)));
        let report = verify(&sandbox, "dump", &[], status);
        assert_eq!(matches(&report)["final_norm"], "h2");
    }
}

#[test]
fn an_array_that_only_resembles_an_unrecorded_hook_is_not_blamed() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    for layer in 0..2 {
        let mut up = trace.hooks.remove(&format!("layers.{layer}.ffn_up")).unwrap();
        up.iter_mut().for_each(|value| *value -= 0.05);
        trace.hooks.insert(format!("before the bias {layer}"), up);
    }
    save_as(&trace, &sandbox, opaque);
    let report = verify(&sandbox, "dump", &[], 0);
    assert!(report["unchecked"][0].as_str().unwrap().contains("like layers.0.ffn_up"), "{report}");
}

#[test]
fn a_skipped_rotation_is_reported_as_an_ambiguous_match() {
    let sandbox = Sandbox::new();
    let healthy = Edited::of(TRACE);
    save_as(
        &faulty("0.q_rope", |rows, _| rows.copy_from_slice(&healthy.hooks["layers.0.q"])),
        &sandbox,
        opaque,
    );
    let mut trace = Edited::of(sandbox.path("dump"));
    trace.hooks.insert(opaque("layers.0.q"), healthy.hooks["layers.0.q"].clone());
    trace.save(&sandbox, "dump");
    let report = verify(&sandbox, "dump", &[], 1);
    assert_eq!(report["failures"], json!(["layers.0.q_rope"]));
    assert!(report["notes"].to_string().contains("is ambiguous"), "{report}");
}

#[test]
fn wrong_logits_fail_however_unlike_they_are_and_another_models_dump_is_refused() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    trace.hooks.get_mut("logits").unwrap().reverse();
    save_as(&trace, &sandbox, opaque);
    assert_eq!(verify(&sandbox, "dump", &[], 1)["first_failure"]["tensor"], opaque("logits"));

    let mut other = Edited::of("traces/qwen2.safetensors");
    other.hooks.remove("logits");
    other.tokens.iter_mut().for_each(|id| *id %= 50);
    save_as(&other, &sandbox, opaque);
    sandbox.run(&["verify", "-m", &fixture(MODEL), "--reference", "dump"]).refused_for("resembles");
}

#[test]
fn nan_that_spreads_to_the_end_of_a_dump_without_logits_fails() {
    let (sandbox, mut trace) = (Sandbox::new(), faulty("1.ffn_out", |rows, _| rows.fill(f32::NAN)));
    trace.hooks.remove("logits");
    save_as(&trace, &sandbox, opaque);
    assert_eq!(verify(&sandbox, "dump", &[], 1)["first_failure"]["hook"], "layers.1.ffn_out");
}

#[test]
fn ignore_skips_an_array_that_holds_something_else_and_a_hook_that_is_known_to_differ() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    trace.hooks.insert("layers.0.q".into(), vec![1.0; trace.tokens.len()]);
    trace.save(&sandbox, "dump");
    assert_eq!(verify(&sandbox, "dump", &["--ignore", "*.0.q"], 0)["partial"], false);

    let known = faulty(".ffn_act", |rows, _| rows.iter_mut().for_each(|it| *it *= 1.01));
    known.save(&sandbox, "dump");
    verify(&sandbox, "dump", &["--ignore", "*.q"], 1);
    assert_eq!(verify(&sandbox, "dump", &["--ignore", "*.ffn_act"], 0)["partial"], true);
}

#[test]
fn diff_matches_by_values_too_and_follows_a_recorded_order() {
    let sandbox = Sandbox::new();
    save_as(&faulty("1.ffn_up", |rows, _| rows[0] += 0.5), &sandbox, opaque);
    let report = sandbox.json(&["diff", &fixture(TRACE), "dump"], 1);
    assert_eq!(report["first_failure"]["tensor"], opaque("layers.1.ffn_up"));

    let names: Vec<_> =
        tokscope::Trace::open(fixture(TRACE)).unwrap().names().map(opaque).collect();
    let mut reference = Edited::of(TRACE);
    reference.hooks = reference.hooks.into_iter().map(|(name, it)| (opaque(&name), it)).collect();
    reference.metadata = [("order".into(), json!(names).to_string())].into();
    reference.save(&sandbox, "reference");
    let report = sandbox.json(&["diff", "reference", "dump"], 1);
    assert_eq!(report["first_failure"]["hook"], opaque("layers.1.ffn_up"));
    assert!(report["names"].is_null());
}

#[test]
fn value_heads_in_the_order_of_gguf_are_a_layout_and_a_fault_in_them_still_shows() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of("traces/qwen35.safetensors"));
    // The later tokens have far positions, which the dump does not keep.
    let (all, tokens) = (trace.tokens.len(), 24);
    trace.tokens.truncate(tokens);
    trace.hooks.retain(|hook, _| !hook.ends_with("ssm_tiled"));
    let roles = ["v", "v_conv", "gate", "beta", "alpha", "scan", "norm", "gated"];
    for (hook, values) in &mut trace.hooks {
        values.truncate(values.len() / all * tokens);
        if hook.split_once("ssm_").is_some_and(|(_, role)| roles.contains(&role)) {
            let heads: Vec<_> = values.chunks(values.len() / tokens / 6).collect();
            let tiled = heads.chunks(6).flat_map(|row| [0, 3, 1, 4, 2, 5].map(|head| row[head]));
            *values = tiled.flatten().copied().collect();
        }
    }
    let command = ["verify", "-m", &fixture("qwen35"), "-t", "1", "--reference", "dump"];
    save_as(&trace, &sandbox, opaque);
    let report = sandbox.json(&command, 0);
    for role in roles {
        let source = &matches(&report)[format!("layers.0.ssm_{role}").as_str()];
        assert!(source.ends_with(".transpose(0, 2, 1, 3)"), "{role}: {source}");
    }

    trace.hooks.get_mut("layers.0.ssm_scan").unwrap().iter_mut().for_each(|it| *it *= 1.01);
    save_as(&trace, &sandbox, opaque);
    assert_eq!(sandbox.json(&command, 1)["first_failure"]["hook"], "layers.0.ssm_scan");
}
