//! Layers with a sliding window free the pages that have left it.

use std::ops::ControlFlow::Continue;

use tokscope_engine::{
    Draft, Engine, Event, Feed, GenerateOptions, Generation, Kernels, KvCache, KvType, Model,
    Session, Tap, Token,
};

use crate::{all_logits, engine, open, session, with_settings};

fn tokens(len: usize, seed: u32) -> Vec<u32> {
    (0..len as u32).map(|i| (i * i + seed * (i + 1)) % 101).collect()
}

fn with_window(name: &str, window: usize) -> Model {
    Model::open(with_settings(name, serde_json::json!({"sliding_window": window}))).unwrap()
}

/// From one step, in which nothing is freed.
fn last_logits(engine: &mut Engine, tokens: &[u32]) -> Vec<f32> {
    engine.step(&mut [Feed::new(&mut engine.new_cache(), tokens)]).unwrap().to_vec()
}

/// The logits after `token`, and how many tokens were computed for them.
fn continued(engine: &mut Engine, cache: &mut KvCache, token: u32) -> (Vec<f32>, usize) {
    let mut computed = 0;
    let count = |tap: Tap<'_>| {
        computed += tap.rows().len();
        Ok(())
    };
    let logits = engine.step_with_taps(&mut [Feed::new(cache, &[token])], &["embed"], count);
    (logits.unwrap().to_vec(), computed)
}

/// Random models repeat one token unless they are sampled from. Logprobs show a change of any size.
fn options(max_tokens: usize) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.ignore_eos) = (max_tokens, true);
    (options.sampling.seed, options.sampling.temperature) = (1, 5.0);
    options.log_probabilities = Some(0);
    options
}

fn logprob(token: &Token) -> f32 {
    token.log_probabilities.as_ref().unwrap().chosen
}

fn generate(session: &mut Session, prompt: &[u32], max_tokens: usize) -> (Generation, Vec<f32>) {
    let mut logprobs = Vec::new();
    let generation = session.generate(prompt, &options(max_tokens), |token| {
        logprobs.push(logprob(token));
        Continue(())
    });
    (generation.unwrap(), logprobs)
}

#[test]
fn freeing_changes_no_logit_wherever_the_window_starts_in_a_page() {
    let tokens = tokens(450, 3);
    for window in [1, 65, 130] {
        let mut engine = engine(&with_window("gemma2", window), Kernels::default(), 2, false);
        let whole = all_logits(&mut engine, &tokens, usize::MAX);
        for chunk in [1, 129] {
            assert!(whole == all_logits(&mut engine, &tokens, chunk), "{window} {chunk}");
        }
    }
}

#[test]
fn a_short_rewind_computes_nothing_again_and_a_long_one_gives_the_same_logits() {
    let tokens = tokens(501, 3);
    for model in [open("mistral"), open("gemma3"), with_window("gemma2", 100)] {
        let mut engine = engine(&model, Kernels::default(), 1, false);
        let mut cache = engine.new_cache();
        engine.forward(&mut cache, &tokens[..400]).unwrap();
        engine.forward(&mut cache, &tokens[400..500]).unwrap();
        // The original comes last, to show that its clones left it alone.
        for (len, computed) in [(499, 1), (336, 1), (200, 201), (1, 2), (0, 1), (500, 1)] {
            let mut fork = cache.clone();
            fork.truncate(len);
            let expected = last_logits(&mut engine, &tokens[..=len]);
            assert!(
                continued(&mut engine, &mut fork, tokens[len]) == (expected, computed),
                "{len}"
            );
        }
    }
}

#[test]
fn a_failed_step_of_any_length_leaves_replaced_values_in_place() {
    let mut engine = engine(&open("gemma3"), Kernels::default(), 1, false);
    let tokens = tokens(700, 3);
    let mut cache = engine.new_cache();
    for chunk in tokens[..300].chunks(100) {
        let double = |mut tap: Tap<'_>| {
            tap.values_mut().iter_mut().for_each(|value| *value *= 2.0);
            Ok(())
        };
        engine
            .step_with_taps(&mut [Feed::new(&mut cache, chunk)], &["layers.*.v"], double)
            .unwrap();
    }
    // Replaced values outlast a rewind of any length.
    for len in [300, 100] {
        cache.truncate(len);
        let expected = continued(&mut engine, &mut cache.clone(), tokens[len]);
        assert!(expected.0 != last_logits(&mut engine, &tokens[..=len]));
        let feeds = &mut [Feed::new(&mut cache, &tokens[len..])];
        assert!(engine.step_with_taps(feeds, &["layers.1.k"], |_| Err("no".into())).is_err());
        assert!(continued(&mut engine, &mut cache.clone(), tokens[len]) == expected, "{len}");
    }
}

#[test]
fn a_cache_is_refused_by_a_model_with_another_window() {
    let [narrow, mut wide] =
        [8, 300].map(|it| engine(&with_window("mistral", it), Kernels::default(), 1, false));
    assert!(wide.forward(&mut narrow.new_cache(), &[1]).is_err());
}

#[test]
fn a_full_context_runs_in_the_memory_that_cache_bytes_gives() {
    for (name, pages) in [("mistral", 5), ("gemma2", 11), ("phi3", 5)] {
        let model = open(name);
        let bytes = model.config().cache_bytes(KvType::F16, 1024);
        assert_eq!(bytes, pages * 64 * model.config().kv_bytes_per_token(KvType::F16), "{name}");
        let prompt = tokens(1000, 3);
        let expected = generate(&mut session(&model, false, |_| {}), &prompt, 25).1;
        for step_tokens in [None, Some(999)] {
            let mut session = session(&model, false, |it| {
                (it.cache_bytes, it.context) = (Some(bytes), Some(1024));
                it.step_tokens = step_tokens;
            });
            session.submit(&prompt[..], &options(25)).unwrap();
            let mut found = Vec::new();
            while !session.is_idle() {
                for (_, event) in session.step() {
                    if let Event::Token(token) = event {
                        found.push(logprob(&token));
                    }
                }
                let usage = session.usage();
                assert!(usage.used_pages + usage.cached_pages <= pages, "{name} {usage:?}");
            }
            assert_eq!(found, expected, "{name}");
        }
    }
}

#[test]
fn long_requests_run_together_in_less_than_one_would_take_without_its_window() {
    let model = open("mistral");
    let bytes = 3 * model.config().cache_bytes(KvType::F16, 1100);
    assert!(bytes < 1000 * model.config().kv_bytes_per_token(KvType::F16));
    let mut session = session(&model, false, |it| it.cache_bytes = Some(bytes));
    for seed in 1..=4 {
        session.submit(&tokens(1000, seed)[..], &options(20)).unwrap();
    }
    session.step();
    assert_eq!((session.usage().running, session.usage().waiting), (3, 1));
    while !session.is_idle() {
        session.step();
        let usage = session.usage();
        assert!(usage.used_pages + usage.cached_pages <= usage.page_limit, "{usage:?}");
    }
    assert_eq!(session.usage().preemptions, 0);
}

#[test]
fn a_prompt_and_a_shared_start_are_reused_after_the_window_has_passed_them() {
    let model = open("gemma3");
    let mut shared = session(&model, false, |_| {});
    let system = tokens(300, 3);
    let ask = |first: u32| [&system[..], &[first], &tokens(299, 5)].concat();
    let mut check = |prompt: &[u32], cached: usize| {
        let (found, logprobs) = generate(&mut shared, prompt, 250);
        let (_, alone) = generate(&mut session(&model, false, |_| {}), prompt, 250);
        assert_eq!((logprobs, found.cached_tokens), (alone, cached));
        found.tokens
    };
    let answer = check(&ask(1), 0);
    // The next turn; then the same, with the end of its prompt written differently.
    let turn = [ask(1), answer, tokens(20, 7)].concat();
    check(&turn, 849);
    check(&[&turn[..860], &[(turn[860] + 1) % 101; 20]].concat(), 860);
    // The second question shows where prompts part ways, and the third starts from there.
    check(&ask(2), 0);
    check(&ask(3), 300);
}

#[test]
fn rejected_drafts_are_undone_across_pages() {
    let model = open("gemma3");
    let prompt = tokens(200, 3);
    let expected = generate(&mut session(&model, false, |_| {}), &prompt, 70).1;
    for draft_tokens in [5, 69] {
        let mut session = session(&model, false, |it| {
            (it.draft, it.draft_tokens) = (Some(Draft::Model(open("gemma2"))), Some(draft_tokens));
        });
        let (found, logprobs) = generate(&mut session, &prompt, 70);
        assert!(found.accepted_tokens < found.drafted_tokens);
        assert_eq!(logprobs, expected);
    }
}

#[test]
fn a_draft_is_cut_to_what_the_memory_holds() {
    let model = open("mistral");
    let mut session = session(&model, false, |it| {
        it.cache_bytes = Some(model.config().cache_bytes(KvType::F16, 4096));
        (it.draft, it.draft_tokens) = (Some(Draft::Model(model.clone())), Some(999));
    });
    session.submit(&tokens(200, 3)[..], &options(400)).unwrap();
    let mut most_tokens = 0;
    while !session.is_idle() {
        most_tokens = most_tokens.max(session.step().len());
        let usage = session.usage();
        assert!(usage.used_pages + usage.cached_pages <= usage.page_limit, "{usage:?}");
    }
    assert!((128..200).contains(&most_tokens), "{most_tokens}");
}
