//! A server's answer, and its tokens in the model's ids.

use tokscope_trace::Sequence;

use super::vocabulary::Vocabulary;
use crate::logprobs::observed::{Choice, Observation, Run, Values};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Completions,
    Chat,
}

/// A token as the server describes it.
#[derive(Clone, Debug, Default)]
pub struct Piece {
    pub id: Option<u32>,
    pub bytes: Option<Vec<u8>>,
    pub text: String,
    pub logprob: Option<f64>,
}

/// One generated token, and the likeliest at its place.
#[derive(Clone, Debug)]
pub struct Step {
    pub chosen: Piece,
    pub top: Vec<Piece>,
}

#[derive(Clone, Debug)]
pub struct Answer {
    pub route: Route,
    /// Such as "chat 2".
    pub label: String,
    /// What the model's own tokenizer and template make of the request.
    pub prompt: Vec<u32>,
    /// How many tokens the server says that it read.
    pub prompt_tokens: Option<usize>,
    pub text: String,
    /// Empty without log-probabilities.
    pub steps: Vec<Step>,
}

/// OpenAI gives -9999 for a token whose log-probability it does not know.
const UNKNOWN_BELOW: f64 = -9000.0;

impl Answer {
    fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.steps.iter().flat_map(|step| step.top.iter().chain([&step.chosen]))
    }

    /// A piece that the model's vocabulary does not have, if there are many.
    pub(super) fn foreign_piece(&self, vocabulary: &Vocabulary<'_>) -> Option<&Piece> {
        let foreign: Vec<_> = self.pieces().filter(|it| vocabulary.contradicts(it)).collect();
        foreign.first().copied().filter(|_| foreign.len() > 2 + self.pieces().count() / 5)
    }

    /// After a temperature of 0, the chosen token is certain, which says nothing of the logits.
    fn has_logprobs(&self) -> bool {
        let is_informative = |value: f64| (UNKNOWN_BELOW..0.0).contains(&value) || value > 0.0;
        self.pieces().any(|piece| piece.logprob.is_some_and(is_informative))
    }

    /// The step between log-probabilities, if they were printed with few decimals.
    fn resolution(&self) -> f64 {
        let divides_all = |step: &f64| {
            let mut values = self.pieces().filter_map(|piece| piece.logprob);
            values.all(|value| (value / step - (value / step).round()).abs() < 1e-6)
        };
        [1e-2, 1e-3, 1e-4, 1e-5].into_iter().find(divides_all).unwrap_or(0.0)
    }

    /// As far as its tokens can be told, after `prompt`.
    pub(super) fn run(&self, prompt: &[u32], vocabulary: &Vocabulary<'_>) -> Run {
        let has_logprobs = self.has_logprobs();
        let from_step = |step: &Step| {
            let token = vocabulary.id_of(&step.chosen)?;
            let values = has_logprobs.then(|| values_of(step, vocabulary)).flatten();
            Some((Choice { token, alternatives: Vec::new() }, values))
        };
        let generated: Vec<_> = match self.steps.is_empty() {
            true => vocabulary.cut(&self.text).into_iter().map(|choice| (choice, None)).collect(),
            false => self.steps.iter().map_while(from_step).collect(),
        };
        let tokens = prompt.iter().copied().chain(generated.iter().map(|(choice, _)| choice.token));
        let mut tokens: Vec<_> = tokens.collect();
        // The last token is never read.
        tokens.truncate(prompt.len() + generated.len().saturating_sub(1));
        let observations = generated.into_iter().zip(prompt.len() - 1..);
        let observations = observations.map(|((choice, values), row)| Observation {
            row,
            values,
            choice: Some(choice),
        });
        let run = Run::new(&self.label, Sequence::new(tokens), observations.collect());
        Run { resolution: self.resolution(), ..run }
    }
}

fn values_of(step: &Step, vocabulary: &Vocabulary<'_>) -> Option<Values> {
    let (mut ids, mut values) = (Vec::new(), Vec::new());
    for piece in [&step.chosen].into_iter().chain(&step.top) {
        if let Some(id) = vocabulary.id_of(piece).filter(|id| !ids.contains(id))
            && let Some(logprob) = piece.logprob.filter(|value| *value > UNKNOWN_BELOW)
        {
            ids.push(id);
            values.push(logprob as f32);
        }
    }
    (!ids.is_empty()).then_some(Values { ids: Some(ids), values })
}
