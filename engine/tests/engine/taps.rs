use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use tokscope_engine::{
    Draft, Error, Event, Feed, GenerateOptions, Kernels, Logits, Sampling, Session, Tap, TapResult,
};

use crate::{engine, open, session};

fn zero(mut tap: Tap<'_>) -> TapResult {
    tap.values_mut().fill(0.0);
    Ok(())
}

fn greedy(max_tokens: usize) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    options.sampling = Sampling::greedy();
    options.max_tokens = max_tokens;
    options.ignore_eos = true;
    options
}

fn tokens_of(session: &mut Session, prompt: &[u32]) -> Vec<u32> {
    session.generate(prompt, &greedy(12), |_| ControlFlow::Continue(())).unwrap().tokens
}

#[test]
fn a_tap_names_each_row_and_reaches_hooks_without_a_point() {
    let mut engine = engine(&open("gpt2"), Kernels::default(), 2, false);
    let [mut first, mut second] = [(); 2].map(|()| engine.new_cache());
    engine.forward(&mut second, &[9]).unwrap();
    let mut feeds = [
        Feed::new(&mut first, &[3, 4]).logits(Logits::None),
        Feed::new(&mut second, &[5, 6]).positions(&[40, 41]),
    ];
    let mut seen = Vec::new();
    let record = |mut tap: Tap<'_>| {
        let rows = tap.rows_mut().map(|(row, _)| (row.feed, row.index, row.token, row.position));
        let rows: Vec<_> = rows.collect();
        assert_eq!(tap.values().len(), rows.len() * tap.node().width);
        seen.push((tap.name().to_owned(), rows));
        Ok(())
    };
    engine.step_with_taps(&mut feeds, &["logits", "position_*"], record).unwrap();
    let all = vec![(0, 0, 3, 0), (0, 1, 4, 1), (1, 1, 5, 40), (1, 2, 6, 41)];
    assert_eq!(seen, [("position_embed".into(), all), ("logits".into(), vec![(1, 2, 6, 41)])]);
}

#[test]
fn listening_changes_no_bit_and_a_name_that_fits_nothing_is_refused() {
    let mut engine = engine(&open("gpt-neox"), Kernels::default(), 2, false);
    let plain = engine.forward(&mut engine.new_cache(), &[3, 1, 4]).unwrap().to_vec();
    let mut tapped = |names: &[&str], hook: fn(Tap<'_>) -> TapResult| {
        let mut cache = engine.new_cache();
        engine
            .step_with_taps(&mut [Feed::new(&mut cache, &[3, 1, 4])], names, hook)
            .map(<[f32]>::to_vec)
    };
    assert_eq!(tapped(&["*"], |_| Ok(())).unwrap(), plain);
    assert_eq!(tapped(&[], zero).unwrap(), plain);
    assert_ne!(tapped(&["layers.0.{attn,ffn_act}"], zero).unwrap(), plain);
    let refused = tapped(&["embed", "layers.0.resid_mid"], zero).unwrap_err().to_string();
    assert!(
        refused.contains("\"layers.0.resid_mid\" matches no hook") && refused.contains("q_rope"),
        "{refused}"
    );
    assert!(tapped(&["layers.{0"], zero).is_err());
}

#[test]
fn a_failing_hook_ends_the_step_and_leaves_the_cache_as_it_was() {
    for name in ["gpt2", "jamba"] {
        let model = open(name);
        let mut engine = engine(&model, Kernels::default(), 2, false);
        let expected = engine.forward(&mut engine.new_cache(), &[3, 1, 4]).unwrap().to_vec();
        for failing in model.graph().nodes() {
            let mut cache = engine.new_cache();
            engine.forward(&mut cache, &[3, 1]).unwrap();
            let hook = |mut tap: Tap<'_>| {
                assert!(tap.node().id <= failing.id);
                tap.values_mut().fill(f32::NAN);
                if tap.node().id == failing.id { Err(std::fmt::Error.into()) } else { Ok(()) }
            };
            let error = engine
                .step_with_taps(&mut [Feed::new(&mut cache, &[7; 70])], &["*"], hook)
                .unwrap_err();
            assert!(
                matches!(error, Error::Hook { name, cause } if name == failing.name && cause.is::<std::fmt::Error>())
            );
            assert_eq!(engine.forward(&mut cache, &[4]).unwrap(), expected, "{name} {failing}");
        }
    }
}

#[test]
fn a_replacement_survives_when_the_cache_is_computed_again() {
    let mut engine = engine(&open("mamba"), Kernels::default(), 1, false);
    let mut step = |cache: &mut _, tokens: &[u32]| {
        engine
            .step_with_taps(&mut [Feed::new(cache, tokens)], &["layers.0.ssm_gate"], zero)
            .unwrap()
            .to_vec()
    };
    let mut cache = crate::engine(&open("mamba"), Kernels::default(), 1, false).new_cache();
    let expected = step(&mut cache, &[3, 1, 4]);
    cache.truncate(2);
    assert_eq!(step(&mut cache, &[4]), expected);
}

#[test]
fn a_tapped_request_sees_each_token_once_and_shares_no_cache() {
    let prompt: Vec<u32> = (0..80).map(|index| 300 + index % 7).collect();
    let mut session =
        session(&open("builtin/model.gguf"), false, |it| it.draft = Some(Draft::Lookup));
    let plain = tokens_of(&mut session, &prompt);
    let mut seen = Vec::new();
    let ablate = |tap: Tap<'_>| {
        seen.extend(tap.rows().iter().map(|row| row.token));
        zero(tap)
    };
    let ablated = session
        .generate_with_taps(&prompt[..], &greedy(12), &["layers.0.v"], ablate, |_| {
            ControlFlow::Continue(())
        })
        .unwrap();
    assert_eq!(seen, [&prompt, &ablated.tokens[..11]].concat());
    assert_ne!(ablated.tokens, plain);

    let longer = [prompt, ablated.tokens].concat();
    let mut fresh = crate::session(&open("builtin/model.gguf"), false, |_| {});
    let mut logprobs = greedy(3);
    logprobs.log_probabilities = Some(2);
    let [found, expected] = [&mut session, &mut fresh].map(|session| {
        let mut tokens = Vec::new();
        let keep = |token: &tokscope_engine::Token| {
            tokens.push(token.clone());
            ControlFlow::Continue(())
        };
        session.generate(&longer[..], &logprobs, keep).unwrap();
        tokens
    });
    assert_eq!(found, expected);
}

#[test]
fn in_a_batch_a_hook_gets_its_own_rows_and_fails_alone() {
    let mut session = session(&open("builtin/model.gguf"), false, |_| {});
    let prompt: Vec<u32> = (300..340).collect();
    let plain = tokens_of(&mut session, &prompt);
    let names = ["layers.*.attn"];
    let alone = session
        .generate_with_taps(&prompt[..], &greedy(12), &names, zero, |_| ControlFlow::Continue(()))
        .unwrap();

    let calls = Arc::new(Mutex::new(0));
    let counter = calls.clone();
    let fail_in_decode = move |tap: Tap<'_>| {
        *counter.lock().unwrap() += 1;
        if tap.rows()[0].index == 42 { Err("enough".into()) } else { Ok(()) }
    };
    let ids = [
        session.submit_with_taps(&prompt[..], &greedy(12), &["embed"], fail_in_decode).unwrap(),
        session.submit_with_taps(&prompt[..], &greedy(12), &names, zero).unwrap(),
        session.submit(&prompt[..], &greedy(12)).unwrap(),
    ];
    let mut outcomes = std::collections::BTreeMap::new();
    while !session.is_idle() {
        for (id, event) in session.step() {
            if let Event::Finished(outcome) = event {
                outcomes.insert(id, outcome.map(|it| it.tokens).map_err(|error| error.to_string()));
            }
        }
    }
    let expected = [Err("the hook at embed failed: enough".into()), Ok(alone.tokens), Ok(plain)];
    assert_eq!(ids.map(|id| outcomes[&id].clone()), expected);
    assert_eq!(*calls.lock().unwrap(), 4);
    assert_eq!(Arc::strong_count(&calls), 1, "the session has dropped the hook");
}

#[test]
fn a_hook_that_panics_leaves_the_session_usable() {
    let mut session = session(&open("builtin/model.gguf"), false, |_| {});
    let prompt = [300, 301, 302];
    let plain = tokens_of(&mut session, &prompt);
    let panics = |_: Tap<'_>| -> TapResult { std::panic::resume_unwind(Box::new("mine")) };
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        session.generate_with_taps(&prompt[..], &greedy(3), &["logits"], panics, |_| {
            ControlFlow::Continue(())
        })
    }));
    assert!(outcome.is_err() && session.is_idle());

    session.submit_with_taps(&prompt[..], &greedy(3), &["logits"], panics).unwrap();
    assert!(matches!(&session.step()[..],
        [(_, Event::Finished(Err(error @ Error::Hook { .. })))] if error.to_string().contains("mine")));
    assert_eq!(tokens_of(&mut session, &prompt), plain);
}

#[test]
fn a_refused_name_is_listed_only_with_the_layers_that_have_it() {
    let refused = open("smollm3").graph().matching(&["layers.*.rope"]).unwrap_err().to_string();
    let (everywhere, somewhere) = refused.split_once("in layers.{").expect(&refused);
    assert!(everywhere.contains("attn_norm") && !everywhere.contains("q_rope"), "{refused}");
    assert!(somewhere.ends_with("}: q_rope, k_rope"), "{refused}");
}
