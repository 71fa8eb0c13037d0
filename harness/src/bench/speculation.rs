//! Measures speculative decoding on real text, taking turns with plain decoding.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokscope_engine::{
    Draft, Engine, GenerateOptions, Generation, Message, Sampling, Session, SessionOptions,
};

use super::cell::Cell;
use super::measurement::{DraftStats, Measurement, Sample};
use super::texts::Text;

/// For a model whose context has no limit.
const LONGEST_CONTEXT: usize = 1 << 21;

/// Every answer is greedy, and comes from a new session, which has learnt nothing yet.
pub fn measure(
    engine: &Engine,
    cell: &Cell,
    draft: &Draft,
    text: &Text,
    found: &mut Measurement,
    started: Instant,
) -> Result<()> {
    let model = engine.model();
    let tokenizer = model.tokenizer().ok().context(
        "the model has no usable tokenizer, and a draft is measured on text; give a model that `tokscope run` takes as it is",
    )?;
    let prompt = [Message::new("user", &text.message)];
    let context = model.config().context_length.min(LONGEST_CONTEXT);
    let answer = |draft: Option<Draft>, max_tokens| -> Result<Generation> {
        let mut settings = SessionOptions::default();
        let mut options = GenerateOptions::default();
        settings.draft = draft;
        settings.context = Some(context);
        options.max_tokens = max_tokens;
        options.sampling = Sampling::greedy();
        let mut session =
            Session::new(Engine::new(model, engine.options())?, tokenizer.clone(), &settings)?;
        Ok(session.generate(&prompt[..], &options, |_| std::ops::ControlFlow::Continue(()))?)
    };
    answer(Some(draft.clone()), cell.tokens.min(8))?;
    let mut plain_first = false;
    found.take_samples(cell.method, started, true, || {
        plain_first = !plain_first;
        let first = answer((!plain_first).then(|| draft.clone()), cell.tokens)?;
        let second = answer(plain_first.then(|| draft.clone()), cell.tokens)?;
        let (plain, drafted) = if plain_first { (first, second) } else { (second, first) };
        ensure!(
            plain.tokens == drafted.tokens,
            "the answer with the draft differs from the plain one"
        );
        ensure!(plain.tokens.len() > 1, "the answer ends at its first token, so it has no speed");
        Ok(Sample {
            tok_s: drafted.decode_tok_s(),
            tokens: drafted.tokens.len(),
            first_token_seconds: vec![drafted.prefill_time.as_secs_f64()],
            draft_stats: Some(DraftStats {
                plain_tok_s: plain.decode_tok_s(),
                drafted: drafted.drafted_tokens,
                accepted: drafted.accepted_tokens,
            }),
            ..Sample::default()
        })
    })?;
    let short = found.samples.first().filter(|sample| sample.tokens < cell.tokens);
    found.warnings.extend(short.map(|it| format!("the answer ends after {} tokens", it.tokens)));
    Ok(())
}
