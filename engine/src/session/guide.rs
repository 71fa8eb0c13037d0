//! Holds one sequence to its constraint.
//!
//! A token is drawn as usual and then checked. Only if it is not allowed is the mask of all allowed
//! tokens computed, which may walk the whole vocabulary, and the token drawn again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use llguidance::toktrie::TokEnv;
use tokscope_base::{Error, Result};

use super::request::GenerateOptions;
use crate::sampler::Sampler;
use crate::text::constraint::parse::{Parse, Verdict, failed};
use crate::text::constraint::time_budget::TimeBudget;
use crate::text::markers::{self, Markers};
use crate::text::response::regions::{Region, Regions};

/// Draws that may fail before every token that is left is checked.
const MOST_DRAWS: usize = 16;

pub(super) struct Guide {
    grammar: Parse,
    /// Where an answer may be either content under a grammar or calls, the grammar of the calls.
    or_calls: Option<Parse>,
    vocabulary: TokEnv,
    budget: TimeBudget,
    /// Until the constrained part of a chat's answer begins. Text before that is free.
    preamble: Option<(Regions, Arc<Markers>)>,
    is_in_calls: bool,
    end_tokens: Vec<u32>,
    /// The next tokens, where the grammar leaves no choice.
    forced: VecDeque<u32>,
}

impl Guide {
    /// `None` if nothing constrains the request.
    pub fn new(options: &GenerateOptions) -> Result<Option<Self>> {
        let reading = options.reading.as_ref();
        let calls = reading.and_then(|it| it.calls.as_ref()).map(|(_, constraint)| constraint);
        let mut constraints = options.constraint.iter().chain(calls);
        let Some(first) = constraints.next() else { return Ok(None) };
        let grammar = Parse::new(first);
        let settled = reading.and_then(|it| it.regions.settled());
        let preamble = reading.filter(|_| settled.is_none());
        Ok(Some(Self {
            vocabulary: grammar.matcher.tok_env().map_err(failed)?,
            grammar,
            or_calls: constraints.next().map(Parse::new),
            budget: first.budget.clone(),
            preamble: preamble.map(|it| (it.regions.clone(), it.markers.clone())),
            is_in_calls: settled == Some(Region::Calls),
            end_tokens: options.end_tokens.clone(),
            forced: VecDeque::new(),
        }))
    }

    /// Notes its sequence's share of the time of a step.
    pub fn note_step(&self, model_time: Duration) {
        self.budget.credit(model_time);
    }

    /// Whether the grammar is met, and allows nothing more.
    pub fn is_complete(&self) -> bool {
        self.grammar.matcher.is_stopped() && !self.grammar.matcher.is_error()
    }

    pub fn is_in_calls(&self) -> bool {
        self.is_in_calls
    }

    /// The next token, if it needs no logits.
    pub fn forced_token(&mut self) -> Result<Option<u32>> {
        if self.forced.is_empty() && self.preamble.is_none() {
            self.forced = self.timed(|guide| Ok(guide.grammar.matcher.compute_ff_tokens()))?.into();
        }
        Ok(self.forced.pop_front())
    }

    fn timed<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.budget.is_spent() {
            return Err(failed("it takes longer than the model; make it less ambiguous"));
        }
        let start = Instant::now();
        let outcome = work(self);
        self.budget.charge(start);
        outcome
    }

    pub fn draw(&mut self, sampler: &mut Sampler, logits: &[f32]) -> Result<u32> {
        match self.forced_token()? {
            Some(token) => Ok(token),
            None => self.timed(|guide| guide.draw_allowed(sampler, logits)),
        }
    }

    fn draw_allowed(&mut self, sampler: &mut Sampler, logits: &[f32]) -> Result<u32> {
        let mut logits = sampler.adjusted(logits);
        let mut last_resort = None;
        let mut allows = |guide: &mut Self, token| {
            let verdict = guide.judge(token)?;
            last_resort = last_resort.or(matches!(verdict, Verdict::LastResort).then_some(token));
            Ok::<_, Error>(matches!(verdict, Verdict::Allowed))
        };
        for draws in 1.. {
            let token = sampler.pick(&logits)?;
            if allows(self, token)? {
                return Ok(token);
            }
            // A model that goes on with something else after its calls does not want another call.
            if let Some(&end) = self.end_tokens.first().filter(|_| self.is_in_calls)
                && self.may_end()?
            {
                return Ok(end);
            }
            let logits = logits.to_mut();
            logits[token as usize] = f32::NEG_INFINITY;
            if draws == 1 {
                self.apply_mask(logits)?;
            } else if draws == MOST_DRAWS {
                for (logit, token) in logits.iter_mut().zip(0..) {
                    if logit.is_finite() && !allows(self, token)? {
                        *logit = f32::NEG_INFINITY;
                    }
                }
            }
            if logits.iter().all(|&logit| logit == f32::NEG_INFINITY) {
                break;
            }
        }
        last_resort.ok_or_else(|| failed("no token of this model can come next"))
    }

    /// Takes the token that was picked.
    pub fn advance(&mut self, token: u32) -> Result<()> {
        self.timed(|guide| guide.consume(token))
    }

    fn consume(&mut self, token: u32) -> Result<()> {
        if self.end_tokens.contains(&token) {
            return Ok(());
        }
        let (regions, tokens) = self.constrained_part(token);
        if let Some(regions) = regions {
            self.is_in_calls = regions.settled() == Some(Region::Calls);
            if let Some(calls) = self.or_calls.take_if(|_| self.is_in_calls) {
                self.grammar = calls;
            }
            let markers = self.preamble.take().map(|(_, markers)| markers);
            self.preamble = regions.settled().is_none().then_some(regions).zip(markers);
        }
        self.grammar.consume(&tokens, self.vocabulary.tok_trie())
    }

    /// The regions after a token of the preamble, and the tokens that the grammar sees of it.
    fn constrained_part(&self, token: u32) -> (Option<Regions>, Vec<u32>) {
        let Some((regions, markers)) = &self.preamble else { return (None, vec![token]) };
        let trie = self.vocabulary.tok_trie();
        let own = markers.of(token).unwrap_or(trie.token(token));
        let (mut regions, mut text) = (regions.clone(), Vec::new());
        let is_forced = regions.is_forced();
        regions.push(own, &mut |region, part| {
            if region == Region::Calls || (region == Region::Content && is_forced) {
                text.extend(part);
            }
        });
        let is_whole = text == own && !own.is_empty();
        let units = markers::units(&text).filter(|_| !is_whole);
        let tokens = units.flat_map(|unit| match markers.id(unit) {
            Some(id) => vec![id],
            None => trie.greedy_tokenize(unit),
        });
        (Some(regions), tokens.chain(is_whole.then_some(token)).collect())
    }

    fn may_end(&mut self) -> Result<bool> {
        match &self.preamble {
            Some((regions, _)) if !regions.is_forced() => Ok(true),
            Some((regions, _)) if !regions.awaits_answer() => Ok(false),
            _ => self.grammar.matcher.is_accepting().map_err(failed),
        }
    }

    fn judge(&mut self, token: u32) -> Result<Verdict> {
        if self.end_tokens.contains(&token) {
            return Ok(if self.may_end()? { Verdict::Allowed } else { Verdict::Forbidden });
        }
        // The last is a stand-in for the end tokens, and a model may have rows beyond it.
        let trie = self.vocabulary.tok_trie();
        if token >= trie.eos_token() || trie.token(token).is_empty() {
            return Ok(Verdict::Forbidden);
        }
        let (regions, tokens) = self.constrained_part(token);
        if tokens.is_empty() {
            return Ok(Verdict::Allowed);
        }
        let starts_calls = regions.is_some_and(|it| it.settled() == Some(Region::Calls));
        let grammar = self.or_calls.as_mut().filter(|_| starts_calls).unwrap_or(&mut self.grammar);
        grammar.judge(tokens, trie)
    }

    /// Bans at once what it can.
    fn apply_mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let may_end = self.may_end()?;
        let logit_of = |&token: &u32| Some((token as usize, *logits.get(token as usize)?));
        let ends: Vec<_> = self.end_tokens.iter().filter_map(logit_of).collect();
        if self.preamble.as_ref().is_none_or(|(regions, _)| regions.awaits_answer()) {
            let mask = self.grammar.matcher.compute_mask().map_err(failed)?;
            let words = mask.as_slice().iter().chain(std::iter::repeat(&0));
            for (logits, word) in logits.chunks_mut(32).zip(words) {
                for (bit, logit) in logits.iter_mut().enumerate() {
                    *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
                }
            }
        }
        for (token, logit) in ends {
            logits[token] = if may_end { logit } else { f32::NEG_INFINITY };
        }
        Ok(())
    }
}
