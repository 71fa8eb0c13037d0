//! Drafts tokens with a smaller model.

use tokscope_base::{Error, Result};

use crate::backend::cache::KvCache;
use crate::engine::Engine;
use crate::kernels::kv::REWIND_TOKENS;
use crate::model::Model;
use crate::sampler::{Sampler, ranking};
use crate::session::common_prefix_len;
use crate::text::tokenizer::Tokenizer;

/// Models of one family pad their vocabularies differently, by up to this much.
const PADDING: usize = 512;
/// The acceptance rate that is assumed at first, and again after a long pause.
const PRIOR_ACCEPTANCE: f64 = 0.75;
const LEARNING_RATE: f64 = 0.05;
const FORGETTING_RATE: f64 = 0.02;
/// After a pause, only this many of the tokens that it missed are read. Reading all would cost more
/// than the pause saved.
const LONGEST_BACKLOG: usize = 8;
/// A draft of adapting length ends at a token that is less likely than this.
const LEAST_CONFIDENCE: f64 = 0.4;

pub(super) struct DraftModel {
    engine: Engine,
    cache: KvCache,
    /// The sequence as of the last draft. The cache holds it, but for what was skipped.
    seen: Vec<u32>,
    skipped: Option<Skipped>,
    /// The smaller of the two vocabularies.
    vocab_size: usize,
    /// Its weights' bytes over the target's.
    pub relative_size: f64,
    /// The probability that a draft token is accepted if those before it are.
    pub acceptance: f64,
    /// Skipped tokens that the last draft had to read first.
    caught_up: usize,
}

/// Tokens of the sequence that the draft model never read.
#[derive(Clone, Copy)]
struct Skipped {
    first_position: usize,
    count: usize,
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
    let how = if theirs == ours {
        "as many tokens, but other ones".into()
    } else {
        format!("{theirs} tokens, not {ours}")
    };
    let problem = format!(
        "this draft model has another vocabulary than the model ({how}), so its guesses would be \
         wrong; choose a smaller model of the same family"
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
        let mut engine = Engine::new(model, target.options())?;
        engine.is_draft = true;
        Ok(Self {
            cache: engine.new_cache().with_limit(usize::MAX),
            engine,
            seen: Vec::new(),
            skipped: None,
            vocab_size: sizes[0].min(sizes[1]),
            relative_size: bytes / target_bytes,
            acceptance: PRIOR_ACCEPTANCE,
            caught_up: 0,
        })
    }

    /// Reads up to `most` of the latest tokens, and leaves their logits in the engine. If a GPU
    /// cannot, it forgets them all, and the request goes on without a draft.
    pub fn read(&mut self, tokens: &[u32], most: usize) -> bool {
        let known = common_prefix_len(&self.seen, &tokens[..tokens.len() - 1]);
        self.cache.truncate(known - self.skipped.map_or(0, |skipped| skipped.count));
        let start = known.max(tokens.len().saturating_sub(most));
        if start > known {
            let skipped = self.skipped.get_or_insert(Skipped { first_position: known, count: 0 });
            skipped.count += start - known;
        }
        let last_token = self.vocab_size as u32 - 1;
        let unread = Vec::from_iter(tokens[start..].iter().map(|&token| token.min(last_token)));
        if self.engine.forward(&mut self.cache, &unread).is_err() {
            self.cache.truncate(0);
            (self.seen, self.skipped) = (Vec::new(), None);
            return false;
        }
        self.seen = tokens.into();
        true
    }

    /// Forgets a request's skips, which mean nothing to the next one.
    pub fn begin_request(&mut self) {
        if let Some(skipped) = self.skipped.take() {
            self.seen.truncate(skipped.first_position);
        }
    }

    /// Tokens to read that were picked without it, beyond the two that any draft may have to.
    pub fn backlog(&self, tokens: &[u32]) -> usize {
        (tokens.len() - common_prefix_len(&self.seen, tokens))
            .min(LONGEST_BACKLOG)
            .saturating_sub(2)
    }

    /// A copy of the sequence's sampler has its penalties and its random numbers, and so tends to
    /// pick as it will.
    pub fn propose(
        &mut self,
        tokens: &[u32],
        length: usize,
        sampler: &Sampler,
        adapts: bool,
    ) -> Vec<u32> {
        if length == 0 {
            return Vec::new();
        }
        self.caught_up = self.backlog(tokens);
        if !self.read(tokens, if adapts { LONGEST_BACKLOG } else { usize::MAX }) {
            return Vec::new();
        }
        let mut sampler = sampler.clone();
        let mut draft = Vec::new();
        let can_rewind = self.cache.can_go_back() && length <= REWIND_TOKENS;
        let before = (!can_rewind).then(|| self.cache.clone());
        loop {
            let logits = &self.engine.logits()[..self.vocab_size];
            let Ok(token) = sampler.sample(logits) else { break };
            draft.push(token);
            let confidence =
                || (f64::from(logits[token as usize]) - ranking::log_sum_exp(logits)).exp();
            if draft.len() == length || (adapts && confidence() < LEAST_CONFIDENCE) {
                break;
            }
            if self.engine.forward(&mut self.cache, &[token]).is_err() {
                break;
            }
            self.seen.push(token);
        }
        if let Some(before) = before {
            self.cache = before;
            self.seen.truncate(tokens.len());
        }
        draft
    }

    /// Returns the backlog that the step cleared.
    pub fn update(&mut self, drafted: usize, accepted: usize) -> usize {
        for place in 0..drafted.min(accepted + 1) {
            self.acceptance += LEARNING_RATE * (f64::from(place < accepted) - self.acceptance);
        }
        if drafted == 0 {
            self.acceptance += FORGETTING_RATE * (PRIOR_ACCEPTANCE - self.acceptance).max(0.0);
        }
        std::mem::take(&mut self.caught_up)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{EngineOptions, Sampling};

    #[test]
    fn a_pause_is_skipped_and_the_next_request_reads_it() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/builtin/model.gguf");
        let model = Model::open(path).unwrap();
        let engine = Engine::new(&model, &EngineOptions::default()).unwrap();
        let mut draft = DraftModel::new(&model, &engine, &model.tokenizer().unwrap()).unwrap();
        let tokens = Vec::from_iter(0..60);
        let sampler = Sampler::new(&Sampling::greedy()).unwrap();
        draft.read(&tokens[..10], usize::MAX);
        for len in [30, 32, 50] {
            draft.propose(&tokens[..len], 1, &sampler, true);
        }
        assert_eq!(draft.cache.tokens(), Vec::from_iter((0..10).chain(22..32).chain(42..50)));
        draft.begin_request();
        draft.read(&tokens, usize::MAX);
        assert_eq!(draft.cache.tokens(), tokens);
    }
}
