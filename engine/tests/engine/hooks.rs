use std::collections::BTreeMap;

use safetensors::SafeTensors;
use tokscope_engine::{Feed, Hook, Kernels, Logits, Point};

use crate::{all_logits, distance, engine, fixture, open};

#[test]
fn exact_mode_matches_pytorch_at_every_hook_in_prefill_and_decode() {
    for (model, trace) in [
        ("builtin/model.gguf", "builtin/trace.safetensors"),
        ("llama-biased", "traces/llama-biased.safetensors"),
        ("llama-mixed.gguf", "traces/llama-mixed.safetensors"),
        ("llama-odd", "traces/llama-odd.safetensors"),
    ] {
        let (model, file) = (open(model), std::fs::read(fixture(trace)).unwrap());
        let reference = SafeTensors::deserialize(&file).unwrap();
        let integers = |name| {
            let wide: Vec<i64> = bytemuck::pod_collect_to_vec(reference.tensor(name).ok()?.data());
            Some(wide.into_iter().map(|value| value as u32).collect::<Vec<_>>())
        };
        let tokens = integers("tokens").unwrap();
        let positions = integers("positions").unwrap_or_else(|| (0..).take(tokens.len()).collect());
        for (kernels, chunk) in Kernels::available().into_iter().flat_map(|k| [(k, 1), (k, 99)]) {
            let mut engine = engine(&model, kernels, 2, true);
            let (mut cache, mut seen) = (engine.new_cache(), BTreeMap::<Hook, Vec<f32>>::new());
            for (tokens, positions) in tokens.chunks(chunk).zip(positions.chunks(chunk)) {
                let feed = Feed::new(&mut cache, tokens).positions(positions).logits(Logits::All);
                engine
                    .step_with_hooks(&mut [feed], |hook, rows| {
                        seen.entry(hook).or_default().extend(&*rows)
                    })
                    .unwrap();
            }
            assert_eq!(seen.keys().copied().collect::<Vec<_>>(), model.config().hooks());
            for (hook, found) in seen {
                let expected: Vec<f32> = bytemuck::pod_collect_to_vec(
                    reference.tensor(&hook.to_string()).unwrap().data(),
                );
                assert_eq!(found.len(), expected.len());
                let width = model.config().width(hook.point());
                for (found, expected) in found.chunks(width).zip(expected.chunks(width)) {
                    let error = distance(expected, found);
                    assert!(error < 1e-4, "{trace} {hook} {kernels:?}: {error}");
                }
            }
        }
    }
}

#[test]
fn reading_changes_nothing_and_every_replacement_reaches_the_logits() {
    let (model, tokens) = (open("llama-mixed.gguf"), [9, 8, 7]);
    let mut engine = engine(&model, Kernels::default(), 2, false);
    let plain = all_logits(&mut engine, &tokens, 3);
    let mut with_negated = |target: Option<Hook>| {
        let (mut cache, mut order) = (engine.new_cache(), Vec::new());
        let feeds = &mut [Feed::new(&mut cache, &tokens).logits(Logits::All)];
        let logits = engine.step_with_hooks(feeds, |hook, rows| {
            order.push(hook);
            if Some(hook) == target {
                rows.iter_mut().for_each(|value| *value = -*value);
            }
        });
        assert_eq!(order, model.config().hooks());
        logits.unwrap().to_vec()
    };
    assert_eq!(with_negated(None), plain);
    for hook in model.config().hooks() {
        assert!(distance(&plain, &with_negated(Some(hook))) > 0.01, "{hook}");
    }
}

#[test]
fn hook_names_parse_back_and_near_misses_do_not() {
    for hook in open("llama-odd").config().hooks() {
        assert_eq!(hook.to_string().parse::<Hook>().unwrap(), hook);
    }
    for name in ["", "q", "layers.0", "layers.01.q", "layers.0.logits", "layers.-1.q", "x.0.q"] {
        assert!(name.parse::<Hook>().is_err(), "{name}");
    }
}

#[test]
fn a_hook_can_choose_the_experts_and_cannot_break_the_pass() {
    let mut engine = engine(&open("mixtral"), Kernels::default(), 2, false);
    let mut with_choice = |choice: [f32; 2]| {
        let force = |hook: Hook, rows: &mut [f32]| {
            if hook.point() == Point::Experts {
                rows.as_chunks_mut().0.fill(choice);
            }
        };
        engine
            .step_with_hooks(&mut [Feed::new(&mut engine.new_cache(), &[5, 6, 7])], force)
            .unwrap()
            .to_vec()
    };
    assert_ne!(with_choice([0.0, 4.0]), with_choice([1.0, 4.0]));
    assert_eq!(with_choice([0.0, 4.0]), with_choice([f32::NAN, 1e9]));
}
