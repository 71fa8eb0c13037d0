//! Speculative decoding: guess the next few tokens, and check all of them in one pass.
//!
//! The sequence's own sampler picks every token, from the logits that plain decoding would give,
//! and a guess only saves a pass when it equals the pick. So the output is the same, token for
//! token, whatever is guessed.

mod draft_model;
mod lookup;
mod pacer;

use std::time::Instant;

use super::request::RequestId;
use super::sequence::Sequence;
use crate::engine::Engine;
use crate::error::Result;
use crate::files::Model;
use crate::tokenizer::Tokenizer;
use draft_model::DraftModel;
use lookup::Lookup;
use pacer::Pacer;

/// The most tokens in a guess whose length adapts.
const LONGEST_GUESS: usize = 15;
/// A state-space model feeds accepted tokens again after a wrong guess. With more than this many
/// waiting, a plain step catches up.
const MOST_PENDING: usize = 4;

/// What guesses a request's next tokens.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Draft {
    /// What followed the same words earlier in the prompt or the answer.
    Lookup,
    /// A much smaller model with the same vocabulary.
    Model(Model),
}

enum Guesser {
    Lookup(Lookup),
    Model(Box<DraftModel>),
}

pub(super) struct Speculator {
    guesser: Guesser,
    /// A length that does not adapt.
    fixed: Option<usize>,
    pacer: Pacer,
    /// The request of the last step, and when that step began.
    current: Option<(RequestId, Instant)>,
}

impl Speculator {
    pub fn new(
        draft: &Draft,
        fixed: Option<usize>,
        engine: &Engine,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let (guesser, drafting_cost) = match draft {
            Draft::Lookup => (Guesser::Lookup(Lookup::default()), 0.0),
            Draft::Model(model) => {
                let draft = DraftModel::new(model, engine, tokenizer)?;
                let cost = draft.relative_size;
                (Guesser::Model(draft.into()), cost)
            }
        };
        Ok(Self { guesser, fixed, pacer: Pacer::new(drafting_cost), current: None })
    }

    /// Begins a step of a sequence that runs alone and feeds `count` tokens. Returns the tokens to
    /// feed after those.
    pub fn guess(&mut self, sequence: &Sequence, count: usize, engine: &Engine) -> Vec<u32> {
        if self.current.is_none_or(|(id, _)| id != sequence.id) {
            self.pacer.begin_request(sequence.room());
            if let Guesser::Model(model) = &mut self.guesser {
                model.begin_request();
            }
        }
        if let (Guesser::Model(model), 0) = (&mut self.guesser, sequence.generated()) {
            model.read(&sequence.tokens[..sequence.cache.len() + count], usize::MAX);
        }
        self.current = Some((sequence.id, Instant::now()));
        if sequence.generated() == 0 || count < sequence.pending() || count > MOST_PENDING {
            return Vec::new();
        }
        let (tokens, rope) = (&sequence.tokens, &engine.model().config().rope);
        // The last pick needs no guess, and LongRoPE must not change in the middle of a pass.
        let lengths = 1..sequence.room().min(self.fixed.unwrap_or(LONGEST_GUESS).saturating_add(1));
        let most = lengths
            .take_while(|more| rope.is_long(tokens.len() + more) == sequence.cache.is_long)
            .count();
        let length = |chances: &[f64], backlog| match self.fixed {
            Some(_) => chances.len(),
            None => self.pacer.length(chances, backlog),
        };
        match &mut self.guesser {
            Guesser::Lookup(lookup) => {
                let (mut guess, chances) = lookup.guess(tokens, most);
                guess.truncate(length(&chances, 0));
                guess
            }
            Guesser::Model(model) => {
                let length = length(&vec![model.chance; most], model.backlog(tokens));
                model.guess(tokens, length, &sequence.sampler, self.fixed.is_none())
            }
        }
    }

    /// Ends that step, in which `guessed` tokens were guessed and `picked` were picked.
    pub fn learn(&mut self, sequence: &Sequence, count: usize, guessed: usize, picked: usize) {
        let Some((_, started)) =
            self.current.filter(|_| picked > 0 && sequence.generated() > picked)
        else {
            return;
        };
        let caught_up = match &mut self.guesser {
            Guesser::Lookup(lookup) => {
                lookup.learn(&sequence.tokens[sequence.tokens.len() - picked..]);
                0
            }
            Guesser::Model(model) => model.learn(guessed, picked - 1),
        };
        self.pacer.record(count - 1 + guessed, picked, started.elapsed().as_secs_f64(), caught_up);
    }
}
