//! Speculative decoding: draft the next few tokens, and verify all of them in one pass.
//!
//! The sequence's own sampler picks every token, from the logits that plain decoding would give,
//! and a draft token only saves a pass when it equals the pick. So the output is the same, token
//! for token, whatever is drafted.

mod draft_model;
mod length_controller;
mod lookup;

use std::time::Instant;

use tokscope_base::Result;

use super::request::RequestId;
use super::sequence::Sequence;
use crate::engine::Engine;
use crate::model::Model;
use crate::text::tokenizer::Tokenizer;
use draft_model::DraftModel;
use length_controller::LengthController;
use lookup::Lookup;

/// The most tokens in a draft whose length adapts.
const MAX_DRAFT_TOKENS: usize = 15;
/// A state-space model feeds accepted tokens again after a rejected draft. With more than this many
/// waiting, a plain step catches up.
const MOST_PENDING: usize = 4;

/// What drafts a request's next tokens.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Draft {
    /// What followed the same words earlier in the prompt or the answer.
    Lookup,
    /// A much smaller model with the same vocabulary.
    Model(Model),
}

enum Drafter {
    Lookup(Lookup),
    Model(Box<DraftModel>),
}

pub(super) struct Speculator {
    drafter: Drafter,
    /// A length that does not adapt.
    fixed: Option<usize>,
    controller: LengthController,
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
        let (drafter, drafting_cost) = match draft {
            Draft::Lookup => (Drafter::Lookup(Lookup::default()), 0.0),
            Draft::Model(model) => {
                let draft = DraftModel::new(model, engine, tokenizer)?;
                let cost = draft.relative_size;
                (Drafter::Model(draft.into()), cost)
            }
        };
        Ok(Self { drafter, fixed, controller: LengthController::new(drafting_cost), current: None })
    }

    /// Begins a step of a sequence that runs alone and feeds `count` tokens. Returns the tokens to
    /// feed after those.
    pub fn propose(&mut self, sequence: &Sequence, count: usize, engine: &Engine) -> Vec<u32> {
        if self.current.is_none_or(|(id, _)| id != sequence.id) {
            self.controller.begin_request(sequence.room());
            if let Drafter::Model(model) = &mut self.drafter {
                model.begin_request();
            }
        }
        if let (Drafter::Model(model), 0) = (&mut self.drafter, sequence.generated()) {
            model.read(&sequence.tokens[..sequence.cache.len() + count], usize::MAX);
        }
        self.current = Some((sequence.id, Instant::now()));
        if sequence.generated() == 0 || count < sequence.pending() || count > MOST_PENDING {
            return Vec::new();
        }
        let tokens = &sequence.tokens;
        let rope = &engine.model().config().rope;
        // The last pick needs no draft, and LongRoPE must not change in the middle of a pass.
        let lengths =
            1..sequence.room().min(self.fixed.unwrap_or(MAX_DRAFT_TOKENS).saturating_add(1));
        let most = lengths
            .take_while(|more| rope.is_long(tokens.len() + more) == sequence.cache.is_long)
            .count();
        let length = |acceptances: &[f64], backlog| match self.fixed {
            Some(_) => acceptances.len(),
            None => self.controller.length(acceptances, backlog),
        };
        match &mut self.drafter {
            Drafter::Lookup(lookup) => {
                let (mut draft, acceptances) = lookup.propose(tokens, most);
                draft.truncate(length(&acceptances, 0));
                draft
            }
            Drafter::Model(model) => {
                let length = length(&vec![model.acceptance; most], model.backlog(tokens));
                model.propose(tokens, length, &sequence.sampler, self.fixed.is_none())
            }
        }
    }

    /// Ends that step, which proposed `drafted` tokens and sampled `picked`.
    pub fn update(&mut self, sequence: &Sequence, count: usize, drafted: usize, picked: usize) {
        let Some((_, started)) =
            self.current.filter(|_| picked > 0 && sequence.generated() > picked)
        else {
            return;
        };
        let caught_up = match &mut self.drafter {
            Drafter::Lookup(lookup) => {
                lookup.update(&sequence.tokens[sequence.tokens.len() - picked..]);
                0
            }
            Drafter::Model(model) => model.update(drafted, picked - 1),
        };
        self.controller.record(
            count - 1 + drafted,
            picked,
            started.elapsed().as_secs_f64(),
            caught_up,
        );
    }
}
