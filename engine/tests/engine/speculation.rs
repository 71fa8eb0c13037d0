use std::collections::HashMap;
use std::ops::ControlFlow::{Break, Continue};

use tokscope_engine::{
    Draft, Engine, EngineOptions, Finish, GenerateOptions, Kernels, Model, Quant, Sampling,
    Session, SessionOptions, Tokenizer,
};

use crate::{converted, engine, fixture, json_fixture, open, session};

fn guessing(model: &Model, draft: &Draft, tokens: Option<usize>) -> Session {
    session(model, false, |it| (it.draft, it.draft_tokens) = (Some(draft.clone()), tokens))
}

fn options(max_tokens: usize, sampling: Sampling) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.sampling, options.ignore_eos) = (max_tokens, sampling, true);
    options
}

#[test]
fn greedy_output_is_that_of_transformers() {
    let (model, expected) =
        (open("builtin/model.gguf"), &json_fixture("builtin/expected.json")["greedy"]);
    for draft in [Draft::Lookup, Draft::Model(converted(&model, Quant::Q2_K))] {
        let mut session =
            session(&model, true, |it| (it.draft, it.draft_tokens) = (Some(draft), Some(4)));
        let mut options = options(80, Sampling::greedy());
        options.ignore_eos = false;
        let found = session
            .generate(expected["prompt"].as_str().unwrap(), &options, |_| Continue(()))
            .unwrap();
        assert_eq!(serde_json::json!(found.tokens), expected["tokens"]);
        assert!((1..found.drafted_tokens).contains(&found.accepted_tokens), "{found:?}");
    }
}

#[test]
fn no_draft_changes_a_token_in_any_family() {
    let mut penalised = Sampling::default();
    (penalised.top_k, penalised.repetition_penalty, penalised.seed) = (3, 1.1, 5);
    // Phi-3 changes its rotation at 512 tokens.
    for (name, len) in [
        ("mistral", 50),
        ("phi3", 490),
        ("mixtral", 50),
        ("mamba", 50),
        ("jamba", 50),
        ("qwen35", 50),
        ("gemma4", 50),
        ("deepseek4", 50),
    ] {
        let (model, prompt) = (open(name), Vec::from_iter((0..len).map(|i| i * i % 101)));
        let drafts = [
            Draft::Lookup,
            Draft::Model(converted(&model, Quant::BF16)),
            Draft::Model(open("jamba")),
        ];
        for options in [Sampling::greedy(), penalised.clone()].map(|it| options(60, it)) {
            let write = |session: &mut Session| {
                session.generate(&prompt[..], &options, |_| Continue(())).unwrap()
            };
            let plain = write(&mut session(&model, false, |_| {}));
            for (draft, tokens) in
                drafts.iter().flat_map(|it| [None, Some(1), Some(7)].map(|tokens| (it, tokens)))
            {
                let mut session = guessing(&model, draft, tokens);
                for found in [write(&mut session), write(&mut session)] {
                    assert_eq!(
                        (&found.tokens, &found.text),
                        (&plain.tokens, &plain.text),
                        "{name}"
                    );
                    assert!(tokens.is_none() || found.drafted_tokens > 0);
                }
                assert_eq!(session.usage().used_pages, 0);
            }
        }
    }
}

#[test]
fn a_guess_stops_at_a_stop_string_a_cancelling_and_the_end_of_the_context() {
    let model = open("builtin/model.gguf");
    for (stop, cancel_at, finish) in
        [(".", 99, Finish::StopString), ("#", 5, Finish::Cancelled), ("#", 99, Finish::ContextFull)]
    {
        let mut options = options(90, Sampling::greedy());
        options.stop = vec![stop.into()];
        let [plain, guessed] = [None, Some(Draft::Model(model.clone()))].map(|draft| {
            let mut session = session(&model, false, |it| {
                (it.draft, it.draft_tokens, it.context) = (draft, Some(9), Some(64))
            });
            let mut seen = 0;
            let count = |_: &_| {
                seen += 1;
                if seen < cancel_at { Continue(()) } else { Break(()) }
            };
            let found = session.generate("Once upon a time", &options, count).unwrap();
            (found.finish, found.tokens, found.text, seen)
        });
        assert_eq!((guessed.0, &guessed), (finish, &plain));
    }
}

/// A chi-squared test of three tokens together, against probabilities from the target's logits.
#[test]
fn sampled_output_keeps_the_targets_distribution() {
    const DRAWS: u64 = 4000;
    const TEMPERATURE: f32 = 8.0;
    let model = open("builtin/model.gguf");
    let prompt = model
        .tokenizer()
        .unwrap()
        .encode("Once upon a time, a clever fox lived by the river. Once upon a time, a clever fox")
        .unwrap();
    let mut engine = engine(&model, Kernels::default(), 1, false);
    let mut expected = HashMap::from([(Vec::new(), DRAWS as f64)]);
    for _ in 0..3 {
        let mut longer = HashMap::new();
        for (start, count) in expected {
            let logits =
                engine.forward(&mut engine.new_cache(), &[&prompt[..], &start].concat()).unwrap();
            let mut best =
                Vec::from_iter(logits.iter().map(|&it| f64::from(it / TEMPERATURE).exp()).zip(0..));
            best.sort_by(|a, b| b.0.total_cmp(&a.0));
            let total: f64 = best[..3].iter().map(|it| it.0).sum();
            longer.extend(
                best[..3].iter().map(|&(weight, token)| {
                    ([&start[..], &[token]].concat(), count * weight / total)
                }),
            );
        }
        expected = longer;
    }
    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.top_k, sampling.top_p) = (TEMPERATURE, 3, 1.0);
    for draft in [Draft::Lookup, Draft::Model(converted(&model, Quant::Q2_K))] {
        let (mut session, mut counts, mut guesses) =
            (guessing(&model, &draft, Some(2)), HashMap::<_, f64>::new(), [0, 0]);
        for seed in 0..DRAWS {
            sampling.seed = seed;
            let found = session
                .generate(&prompt[..], &options(3, sampling.clone()), |_| Continue(()))
                .unwrap();
            guesses = [guesses[0] + found.accepted_tokens, guesses[1] + found.drafted_tokens];
            *counts.entry(found.tokens).or_default() += 1.0;
        }
        assert!(counts.keys().all(|tokens| expected.contains_key(tokens)));
        let term = |(tokens, count): (_, &f64)| {
            (counts.get(tokens).unwrap_or(&0.0) - count).powi(2) / count
        };
        let statistic: f64 = expected.iter().map(term).sum();
        // With 26 degrees of freedom, chance exceeds this once in a thousand.
        assert!(statistic < 54.05, "{statistic}");
        assert!(guesses[0] > 100 && guesses[1] - guesses[0] > 100, "{guesses:?}");
    }
}

#[test]
fn a_draft_with_another_vocabulary_is_refused() {
    let mut options = SessionOptions::default();
    options.draft = Some(Draft::Model(open("llama3")));
    let engine = Engine::new(&open("builtin/model.gguf"), &EngineOptions::default()).unwrap();
    let error =
        Session::new(engine, Tokenizer::open(fixture("builtin")).unwrap(), &options).unwrap_err();
    assert!(error.to_string().contains("(101 tokens, not"), "{error}");
}
