//! Guesses with a smaller model.

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::files::Model;
use crate::model::cache::KvCache;
use crate::sampler::Sampler;
use crate::session::common_start;
use crate::tokenizer::Tokenizer;

/// Models of one family pad their vocabularies differently, by up to this much.
const PADDING: usize = 512;
/// What is assumed at first, and again after a long pause.
const USUAL_CHANCE: f64 = 0.75;
const LEARNING_RATE: f64 = 0.05;
const FORGETTING_RATE: f64 = 0.01;

pub(super) struct DraftModel {
    engine: Engine,
    cache: KvCache,
    /// Of the tokens that both models have.
    vocab_size: usize,
    /// Its weights' bytes over the target's.
    pub relative_size: f64,
    /// That a guess is right if those before it are.
    pub chance: f64,
    /// Skipped tokens that the last guess had to read first.
    caught_up: usize,
}

fn check_vocabulary(draft: &Model, sizes: [usize; 2], tokenizer: &Tokenizer) -> Result<()> {
    let [theirs, ours] = sizes;
    // Special tokens, which are few, may differ between a base model and a tuned one.
    let differing = draft.tokenizer().map_or(0, |other| {
        let sample = (0..100).map(|step| (step * theirs.min(ours) / 100) as u32);
        sample.filter(|&token| other.bytes_of(token) != tokenizer.bytes_of(token)).count()
    });
    if theirs.abs_diff(ours) <= PADDING.min(ours / 8) && differing <= 10 {
        return Ok(());
    }
    let problem = format!(
        "this draft model has another vocabulary ({theirs} tokens) than the model ({ours}), so its \
         guesses would be wrong; choose a smaller model of the same family"
    );
    Err(Error::file(draft.files().next().expect("a model has a file"), problem))
}

impl DraftModel {
    pub fn new(model: &Model, target: &Engine, tokenizer: &Tokenizer) -> Result<Self> {
        let models = [model, target.model()];
        let sizes = models.map(|model| model.config().vocab_size);
        check_vocabulary(model, sizes, tokenizer)?;
        let [bytes, target_bytes] =
            models.map(|model| model.tensors().map(|it| it.size_bytes() as f64).sum::<f64>());
        let engine = Engine::new(model, target.options())?;
        Ok(Self {
            cache: engine.new_cache().with_limit(usize::MAX),
            engine,
            vocab_size: sizes[0].min(sizes[1]),
            relative_size: bytes / target_bytes,
            chance: USUAL_CHANCE,
            caught_up: 0,
        })
    }

    /// Brings the cache to just these tokens, and leaves their logits in the engine.
    pub fn read(&mut self, tokens: &[u32]) {
        let known: Vec<u32> =
            tokens.iter().map(|&token| token.min(self.vocab_size as u32 - 1)).collect();
        self.cache.truncate(common_start(self.cache.tokens(), &known[..known.len() - 1]));
        let unread = &known[self.cache.len()..];
        self.engine.forward(&mut self.cache, unread).expect("the tokens are valid");
    }

    /// Tokens that were picked without it, beyond the two that any guess may have to read.
    pub fn backlog(&self, tokens: &[u32]) -> usize {
        (tokens.len() - common_start(self.cache.tokens(), tokens)).saturating_sub(2)
    }

    /// A copy of the sequence's sampler has its penalties and its random numbers, and so tends to
    /// pick as it will.
    pub fn guess(&mut self, tokens: &[u32], length: usize, sampler: &Sampler) -> Vec<u32> {
        let mut guess = Vec::new();
        if length == 0 {
            return guess;
        }
        self.caught_up = self.backlog(tokens);
        self.read(tokens);
        let (mut sampler, before) =
            (sampler.clone(), (!self.cache.can_go_back()).then(|| self.cache.clone()));
        while let Ok(token) = sampler.sample(&self.engine.logits()[..self.vocab_size]) {
            guess.push(token);
            if guess.len() == length {
                break;
            }
            self.engine.forward(&mut self.cache, &[token]).expect("it has the token");
        }
        if let Some(before) = before {
            self.cache = before;
        }
        guess
    }

    /// Returns the backlog that the step cleared.
    pub fn learn(&mut self, guessed: usize, accepted: usize) -> usize {
        for place in 0..guessed.min(accepted + 1) {
            self.chance += LEARNING_RATE * (f64::from(place < accepted) - self.chance);
        }
        if guessed == 0 {
            self.chance += FORGETTING_RATE * (USUAL_CHANCE - self.chance).max(0.0);
        }
        std::mem::take(&mut self.caught_up)
    }
}
