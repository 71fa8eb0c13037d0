//! Prompt log-probabilities, embeddings and the logit bias.

use std::ops::ControlFlow;

use approx::assert_abs_diff_eq;
use tokscope_engine::{
    Event, Feed, GenerateOptions, Generation, Kernels, Logits, Pooling, Sampling, Session,
};

use crate::{all_logits, edit_json, engine, open, scratch_copy, session};

fn finish_all(session: &mut Session) -> Vec<Generation> {
    let mut finished = Vec::new();
    while !session.is_idle() {
        for (id, event) in session.step() {
            if let Event::Finished(generation) = event {
                finished.push((id, generation.unwrap()));
            }
        }
    }
    finished.sort_by_key(|(id, _)| *id);
    finished.into_iter().map(|(_, generation)| generation).collect()
}

#[test]
fn a_prompt_is_scored_and_pooled_whole_across_chunks_and_despite_the_cache() {
    for name in ["builtin/model.gguf", "mamba"] {
        let model = open(name);
        let config = model.config();
        let tokens: Vec<u32> = (0..41).map(|it| it * 7 % 50).collect();
        let mut plain = engine(&model, Kernels::default(), 1, true);
        let logits = all_logits(&mut plain, &tokens, 64);
        let mut states = Vec::new();
        let mut cache = plain.new_cache();
        let feed = Feed::new(&mut cache, &tokens).logits(Logits::All);
        let keep = |tap: tokscope_engine::Tap<'_>| {
            states = tap.values().to_vec();
            Ok(())
        };
        plain.step_with_taps(&mut [feed], &["final_norm"], keep).unwrap();

        let mut session = session(&model, true, |it| it.step_tokens = Some(16));
        let mut options = GenerateOptions::default();
        options.max_tokens = 2;
        session.submit(&tokens[..], &options).unwrap();
        finish_all(&mut session);
        session.submit(&tokens[..], &options).unwrap();
        options.prompt_log_probabilities = Some(1);
        session.submit(&tokens[..], &options).unwrap();
        session.submit_embedding(&tokens[..], Pooling::Mean).unwrap();
        session.submit_embedding(&tokens[..], Pooling::Last).unwrap();
        let [unscored, scored, mean, last] = finish_all(&mut session).try_into().unwrap();

        assert_eq!(scored.tokens, unscored.tokens);
        assert_eq!(scored.prompt_log_probabilities.len(), tokens.len() - 1);
        let rows = logits.chunks(config.vocab_size).zip(&tokens[1..]);
        for ((row, &next), found) in rows.zip(&scored.prompt_log_probabilities) {
            let total = row.iter().map(|it| f64::from(*it).exp()).sum::<f64>().ln() as f32;
            assert_abs_diff_eq!(found.chosen, row[next as usize] - total, epsilon = 1e-5);
        }
        let width = config.hidden_size;
        for (found, rows) in [(mean, &states[..]), (last, &states[states.len() - width..])] {
            let sums: Vec<f32> =
                (0..width).map(|at| rows[at..].iter().step_by(width).sum()).collect();
            let length = sums.iter().map(|it| it * it).sum::<f32>().sqrt();
            let expected: Vec<_> = sums.iter().map(|it| it / length).collect();
            assert_abs_diff_eq!(found.embedding.unwrap()[..], expected[..], epsilon = 1e-5);
        }
    }
}

#[test]
fn a_bias_forces_or_bans_its_token() {
    let mut session = session(&open("builtin/model.gguf"), false, |_| ());
    let mut first = |bias: &[(u32, f32)]| {
        let mut options = GenerateOptions::default();
        options.sampling = Sampling::greedy();
        options.sampling.logit_bias = bias.into();
        session.generate("Once upon", &options, |_| ControlFlow::Break(())).map(|it| it.tokens[0])
    };
    let usual = first(&[]).unwrap();
    assert_ne!(first(&[(usual, -100.0)]).unwrap(), usual);
    assert_eq!(first(&[(7, 100.0)]).unwrap(), 7);
    assert!(first(&[(445, 1.0)]).unwrap_err().to_string().contains("below 445"));
}

#[test]
fn a_models_own_sampling_survives_conversion() {
    let folder = scratch_copy("llama-biased");
    let path = folder.path().join("generation_config.json");
    std::fs::write(&path, r#"{"temperature": 0.6, "top_k": 20, "do_sample": true}"#).unwrap();
    let model = tokscope_engine::Model::open(folder.path()).unwrap();
    for model in [crate::converted(&model, "F16".parse().unwrap()), model.clone()] {
        let found = Sampling::default().with_defaults_of(&model).unwrap();
        assert_eq!((found.temperature, found.top_k, found.top_p), (0.6, 20, 0.95));
    }
    edit_json(&path, |config| config["do_sample"] = false.into());
    assert_eq!(Sampling::default().with_defaults_of(&model).unwrap().temperature, 0.0);
}
