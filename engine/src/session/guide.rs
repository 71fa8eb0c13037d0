//! Holds one sequence to its constraint.
//!
//! A token is drawn as usual and then checked. Only if it is not allowed is the mask of all allowed
//! tokens computed, which takes a hundred times as long, and the token drawn again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use llguidance::Matcher;
use llguidance::toktrie::TokEnv;
use tokscope_base::{Error, Result};

use crate::sampler::Sampler;
use crate::text::constraint::json_scanner::JsonScanner;
use crate::text::constraint::{Constraint, explained};
use crate::text::markers::{self, Markers};
use crate::text::response::parser::Reading;
use crate::text::response::regions::{Region, Regions};

/// Draws that may fail before every token that is left is checked.
const MOST_DRAWS: usize = 16;
/// A grammar is given up once it has taken more than this, and most of its sequence's time. Usual
/// ones take a hundredth of it, but an ambiguous one would slow the whole batch without end.
const ALLOWANCE: Duration = Duration::from_secs(1);
const ALLOWANCE_PER_TOKEN: Duration = Duration::from_millis(10);

pub(super) struct Guide {
    matcher: Matcher,
    vocabulary: TokEnv,
    /// Until the constrained part of a chat's answer begins. Text before that is free.
    preamble: Option<(Regions, Arc<Markers>)>,
    is_in_calls: bool,
    json: Option<JsonScanner>,
    end_tokens: Vec<u32>,
    /// The next tokens, where the grammar leaves no choice.
    forced: VecDeque<u32>,
    /// When it first worked, how long it has worked, and how long it may.
    began: Option<Instant>,
    spent: Duration,
    allowance: Duration,
}

enum Verdict {
    Allowed,
    /// The grammar allows it, but [`JsonScanner`] does not.
    LastResort,
    Forbidden,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::Constraint(format!("it failed during generation: {}", explained(cause)))
}

impl Guide {
    pub fn new(
        constraint: &Constraint,
        reading: Option<&Reading>,
        end_tokens: &[u32],
    ) -> Result<Self> {
        let matcher = constraint.matcher();
        let settled = reading.and_then(|it| it.regions.settled());
        Ok(Self {
            vocabulary: matcher.tok_env().map_err(failed)?,
            preamble: reading
                .filter(|_| settled.is_none())
                .map(|it| (it.regions.clone(), it.markers.clone())),
            is_in_calls: settled == Some(Region::Calls),
            json: constraint.is_json.then(JsonScanner::default),
            end_tokens: end_tokens.into(),
            forced: VecDeque::new(),
            began: None,
            spent: Duration::ZERO,
            allowance: ALLOWANCE,
            matcher,
        })
    }

    /// Whether the grammar is met, and allows nothing more.
    pub fn is_complete(&self) -> bool {
        self.matcher.is_stopped()
    }

    pub fn is_in_calls(&self) -> bool {
        self.is_in_calls
    }

    /// The next token, if it needs no logits.
    pub fn forced_token(&mut self) -> Option<u32> {
        if self.forced.is_empty() && self.preamble.is_none() {
            self.forced = self.matcher.compute_ff_tokens().into();
        }
        self.forced.pop_front()
    }

    fn timed<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let began = *self.began.get_or_insert(start);
        if self.spent > self.allowance && self.spent > (start - began) / 2 {
            return Err(failed("it takes longer than the model; make it less ambiguous"));
        }
        let outcome = work(self);
        // One long pause may be the machine's.
        self.spent += start.elapsed().min(ALLOWANCE / 2);
        outcome
    }

    pub fn draw(&mut self, sampler: &mut Sampler, logits: &[f32]) -> Result<u32> {
        self.timed(|guide| guide.draw_allowed(sampler, logits))
    }

    fn draw_allowed(&mut self, sampler: &mut Sampler, logits: &[f32]) -> Result<u32> {
        if let Some(token) = self.forced_token() {
            return Ok(token);
        }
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
        self.allowance += ALLOWANCE_PER_TOKEN;
        self.timed(|guide| guide.consume(token))
    }

    fn consume(&mut self, token: u32) -> Result<()> {
        if self.end_tokens.contains(&token) {
            return Ok(());
        }
        let (regions, tokens) = self.constrained_part(token);
        if let Some(regions) = regions {
            self.is_in_calls = regions.settled() == Some(Region::Calls);
            let markers = self.preamble.take().map(|(_, markers)| markers);
            self.preamble = regions.settled().is_none().then_some(regions).zip(markers);
        }
        if let Some(json) = &mut self.json {
            scan(json, &self.vocabulary, &tokens);
        }
        if tokens.is_empty() {
            Ok(())
        } else {
            self.matcher.consume_tokens(&tokens).map_err(failed)
        }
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
            _ => self.matcher.is_accepting().map_err(failed),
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
        let (_, tokens) = self.constrained_part(token);
        if tokens.is_empty() {
            return Ok(Verdict::Allowed);
        }
        if self.matcher.validate_tokens(&tokens).map_err(failed)? < tokens.len() {
            return Ok(Verdict::Forbidden);
        }
        let is_sound =
            self.json.clone().is_none_or(|mut json| scan(&mut json, &self.vocabulary, &tokens));
        Ok(if is_sound { Verdict::Allowed } else { Verdict::LastResort })
    }

    /// Bans at once what it can.
    fn apply_mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let may_end = self.may_end()?;
        let logit_of = |&token: &u32| Some((token as usize, *logits.get(token as usize)?));
        let ends: Vec<_> = self.end_tokens.iter().filter_map(logit_of).collect();
        if self.preamble.as_ref().is_none_or(|(regions, _)| regions.awaits_answer()) {
            let mask = self.matcher.compute_mask().map_err(failed)?;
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

/// Whether `json` finds no fault with these tokens.
fn scan(json: &mut JsonScanner, vocabulary: &TokEnv, tokens: &[u32]) -> bool {
    let trie = vocabulary.tok_trie();
    let texts = tokens.iter().filter(|&&token| !trie.is_special_token(token));
    let faults = texts.flat_map(|&token| trie.token(token)).filter(|&&byte| !json.push(byte));
    faults.count() == 0
}
