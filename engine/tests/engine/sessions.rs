use std::collections::HashMap;
use std::ops::ControlFlow::Continue;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use tokscope_engine::{Event, Finish, GenerateOptions, Kernels, Model, Sampler, Sampling, Session};

use crate::{engine, fixture, open, session};

fn options(max_tokens: usize, seed: u64) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.sampling.seed, options.ignore_eos) = (max_tokens, seed, true);
    options
}

/// Without a session: one sequence, one cache, token by token.
fn alone(model: &Model, prompt: &[u32], options: &GenerateOptions) -> Vec<u32> {
    let mut engine = engine(model, Kernels::default(), 1, false);
    let (mut cache, mut tokens) = (engine.new_cache().with_limit(9999), prompt.to_vec());
    let mut sampler = Sampler::new(&options.sampling).unwrap();
    for _ in 0..options.max_tokens {
        let unseen = &tokens[cache.len()..];
        tokens.push(sampler.sample(engine.forward(&mut cache, unseen).unwrap()).unwrap());
    }
    tokens.split_off(prompt.len())
}

fn tokens_in_step(session: &mut Session) -> usize {
    session.step().iter().filter(|(_, event)| matches!(event, Event::Token(_))).count()
}

#[test]
fn requests_get_their_own_tokens_through_sharing_preemption_and_cancelling() {
    // Phi-3's sequences change their rotation at 512 tokens.
    for (name, longest, pages) in [
        ("builtin/model.gguf", 150, 6),
        ("gemma2", 150, 5),
        ("gemma3", 540, 12),
        ("mistral", 540, 9),
        ("phi3", 540, 9),
        ("mamba", 150, 3),
        ("jamba", 150, 12),
        ("gemma4", 150, 6),
        ("deepseek3", 150, 6),
        ("deepseek4", 150, 12),
        ("qwen35", 150, 18),
    ] {
        let (model, mut random) = (open(name), Pcg64::seed_from_u64(1));
        let page_bytes = session(&model, false, |_| {}).usage().page_bytes;
        let mut session = session(&model, false, |it| {
            (it.cache_bytes, it.context) = (Some(pages * page_bytes), Some(9999));
            (it.max_batch, it.step_tokens) = (5, Some(50));
        });
        let stem: Vec<u32> = (0..longest).map(|_| random.random_range(0..100)).collect();
        let (mut open, mut left, mut cached) = (HashMap::new(), 40, 0);
        while left > 0 || !session.is_idle() {
            if left > 0 && random.random_ratio(1, 4) {
                let mut prompt = stem[..random.random_range(longest - 149..longest)].to_vec();
                let changed = random.random_range(0..2 * prompt.len());
                prompt.iter_mut().skip(changed).take(1).for_each(|token| *token = 100);
                let options = options(random.random_range(1..90), left);
                let id = session.submit(&prompt[..], &options).unwrap();
                open.insert(id, alone(&model, &prompt, &options));
                left -= 1;
            }
            if let Some(&id) = open.keys().min().filter(|_| random.random_ratio(1, 200)) {
                assert!(open.remove(&id).unwrap().starts_with(&session.cancel(id).unwrap().tokens));
            }
            for (id, event) in session.step() {
                if let Event::Finished(generation) = event {
                    let generation = generation.unwrap();
                    assert_eq!(generation.tokens, open.remove(&id).unwrap(), "{name}");
                    cached += generation.cached_tokens;
                }
            }
            assert!(session.usage().used_pages + session.usage().cached_pages <= pages, "{name}");
        }
        let usage = session.usage();
        assert!(open.is_empty() && usage.used_pages == 0, "{name} {usage:?}");
        // A state does not grow, and these budgets leave little room for copies of it.
        let (grows, shares) = (name != "mamba", model.config().state_bytes() == 0);
        assert!((usage.preemptions > 0 || !grows) && (cached > 0 || !shares), "{name} {usage:?}");
    }
}

#[test]
fn a_short_request_joins_at_the_next_step_of_a_long_prompt() {
    let mut session = session(&open("llama3"), false, |_| {});
    let long = session.submit(&[7; 1000][..], &options(9, 0)).unwrap();
    assert_eq!(tokens_in_step(&mut session), 0);
    session.submit(&[1, 2, 3][..], &options(3, 0)).unwrap();
    assert_eq!([(); 4].map(|()| tokens_in_step(&mut session)), [1, 1, 1, 0]);
    assert!(session.generate("a", &options(1, 0), |_| Continue(())).is_err());
    assert_eq!(session.cancel(long).unwrap().finish, Finish::Cancelled);
    assert_eq!((session.usage().used_pages, session.usage().cached_pages), (0, 1));
}

#[test]
fn a_short_request_does_not_wait_to_share_with_a_prompt_that_is_held_up() {
    let mut session = session(&open("llama3"), false, |_| {});
    for prompt in [&[7; 900][..], &[8; 1000], &[8; 30]] {
        session.submit(prompt, &options(1, 0)).unwrap();
    }
    assert_eq!(tokens_in_step(&mut session), 1);
}

#[test]
fn copies_of_a_prompt_share_its_pages() {
    let mut session = session(&open("llama3"), false, |_| {});
    for seed in 0..4 {
        session.submit(&[7; 200][..], &options(9, seed)).unwrap();
    }
    assert_eq!([(); 3].map(|()| tokens_in_step(&mut session)), [0, 1, 4]);
    assert_eq!(session.usage().used_pages, 3 + 4);
}

#[test]
fn a_state_is_reused_by_a_prompt_that_continues_it() {
    for model in ["mamba", "jamba"].map(open) {
        let mut session = session(&model, false, |_| {});
        let mut write =
            |prompt: &[u32]| session.generate(prompt, &options(9, 0), |_| Continue(())).unwrap();
        let longer = [vec![7; 30], write(&[7; 30]).tokens, vec![3, 4]].concat();
        for (prompt, cached) in
            [(&longer[..], 38), (&[&longer[..39], &[5]].concat()[..], 38), (&longer[..35], 0)]
        {
            let found = write(prompt);
            assert_eq!(
                (found.tokens, found.cached_tokens),
                (alone(&model, prompt, &options(9, 0)), cached)
            );
        }
    }
}

const RECURRENT: [&str; 6] = ["mamba", "qwen35", "lfm2", "granite-hybrid", "mamba3", "deepseek4"];

/// None of them is a stop token.
fn text(len: usize, seed: u32) -> Vec<u32> {
    (0..len as u32).map(|index| 3 + (index * index * 7 + seed * (index + 1)) % 97).collect()
}

#[test]
fn a_recurrent_model_goes_on_from_a_checkpoint() {
    for model in RECURRENT.map(open) {
        let mut session = session(&model, false, |_| {});
        let mut cached = |prompt: &[u32]| {
            let found = session.generate(prompt, &options(5, 0), |_| Continue(())).unwrap();
            assert_eq!(found.tokens, alone(&model, prompt, &options(5, 0)));
            found.cached_tokens
        };
        let first = text(300, 1);
        assert_eq!(cached(&first), 0);
        assert_eq!(cached(&first), 284, "the same prompt");
        assert_eq!(cached(&[&first[..295], &text(40, 2)].concat()), 284, "a retold turn");
        assert_eq!(cached(&[&first[..200], &text(40, 3)].concat()), 128, "a shared prefix");
        assert_eq!(cached(&[&first[..200], &text(40, 4)].concat()), 200, "its fork");

        let Some(&end) = model.stop_tokens().first() else { continue };
        let system = [text(40, 5), vec![end]].concat();
        assert_eq!(cached(&[&system[..], &text(40, 6)].concat()), 0);
        assert_eq!(cached(&[&system[..], &text(40, 7)].concat()), 41, "a system prompt");
    }
}

#[test]
fn checkpoints_give_way_to_running_requests() {
    let model = open("mamba");
    let mut session = session(&model, false, |options| {
        options.max_batch = 3;
        options.cache_bytes = Some(3 * model.config().cache_bytes(Default::default(), 99));
    });
    let prompts = (2..14).map(|seed| [text(40, 1), text(40, seed)].concat());
    prompts.for_each(|it| _ = session.submit(&it[..], &options(9, 0)).unwrap());
    let mut most_running = 0;
    while !session.is_idle() {
        session.step();
        let usage = session.usage();
        assert!(usage.used_pages + usage.cached_pages <= usage.page_limit, "{usage:?}");
        most_running = most_running.max(usage.running);
    }
    assert_eq!((most_running, session.usage().preemptions), (3, 0));
}

#[test]
fn new_checkpoints_replace_old_ones() {
    let mut session = session(&open("mamba"), false, |_| {});
    let mut cached = |prompt: &[u32]| {
        session.generate(prompt, &options(2, 0), |_| Continue(())).unwrap().cached_tokens
    };
    (2..30).for_each(|seed| _ = cached(&text(40, seed)));
    cached(&text(300, 1));
    assert_eq!(cached(&[text(200, 1), text(40, 2)].concat()), 128);
}

#[test]
fn prompts_that_arrive_together_compute_a_shared_state_once() {
    let model = open("qwen35");
    let mut session = session(&model, false, |_| {});
    let prompts = [2, 3, 4].map(|seed| [text(90, 1), text(30, seed)].concat());
    prompts.iter().for_each(|it| _ = session.submit(&it[..], &options(5, 0)).unwrap());
    let mut cached = Vec::new();
    while !session.is_idle() {
        for (_, event) in session.step() {
            let Event::Finished(Ok(found)) = event else { continue };
            assert_eq!(found.tokens, alone(&model, &found.prompt_tokens, &options(5, 0)));
            cached.push(found.cached_tokens);
        }
    }
    assert_eq!(cached, [0, 90, 90]);
}

#[test]
fn a_stop_string_is_never_shown_and_its_false_start_is() {
    let mut session = session(&open("builtin/model.gguf"), false, |_| {});
    let mut options = options(30, 0);
    options.sampling = Sampling::greedy();
    let mut write = |stop: String| {
        let mut streamed = String::new();
        options.stop = vec![stop];
        let generation = session.generate("Once upon a time, a clever", &options, |token| {
            streamed += &token.text;
            Continue(())
        });
        assert_eq!(generation.as_ref().unwrap().text, streamed);
        (streamed, generation.unwrap().finish)
    };
    let (whole, _) = write("never said".into());
    assert_eq!(write(whole[14..23].into()), (whole[..14].into(), Finish::StopString));
    assert_eq!(write(format!("{}!", &whole[14..])), (whole, Finish::MaxTokens));
}

#[test]
fn log_probabilities_are_those_of_pytorchs_logits() {
    let bytes = std::fs::read(fixture("builtin/trace.safetensors")).unwrap();
    let trace = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let tokens: Vec<i64> = bytemuck::pod_collect_to_vec(trace.tensor("tokens").unwrap().data());
    let logits: Vec<f32> = bytemuck::pod_collect_to_vec(trace.tensor("logits").unwrap().data());
    let first = &logits[..logits.len() / tokens.len()];
    let expected =
        |token: u32| first[token as usize] - first.iter().map(|it| it.exp()).sum::<f32>().ln();

    let (mut options, mut found) = (options(1, 0), None);
    (options.log_probabilities, options.sampling.temperature) = (Some(5), 5.0);
    let mut session = session(&open("builtin/model.gguf"), true, |_| {});
    let generation = session.generate(&[tokens[0] as u32][..], &options, |token| {
        found = token.log_probabilities.clone();
        Continue(())
    });
    let (id, found) = (generation.unwrap().tokens[0], found.unwrap());
    for &(token, value) in found.likeliest.iter().chain([&(id, found.chosen)]) {
        approx::assert_abs_diff_eq!(value, expected(token), epsilon = 1e-4);
    }
    let better = |token: u32| first.iter().filter(|&&it| it > first[token as usize]).count();
    assert_eq!(Vec::from_iter(found.likeliest.iter().map(|it| better(it.0))), [0, 1, 2, 3, 4]);
}
