//! What a method has at hand for one question.

use std::cell::{Cell, RefCell};

use tokscope_base::Result;
use tokscope_engine::GenerateOptions;

use crate::confidence::{Confidence, Step};
use crate::options::SolveOptions;
use crate::prompter::Prompter;
use crate::question::Question;
use crate::requests::{Cost, Group, Requests, seeds};
use crate::rewards::Rewards;
use crate::sample::Sample;
use crate::scorer::Scorer;
use crate::solution::Candidate;
use crate::steps::Combine;

/// What all questions share.
pub struct Tools<'r> {
    pub prompter: Prompter,
    pub options: SolveOptions,
    pub scorers: RefCell<Rewards<'r>>,
    pub step_scorer: RefCell<Option<Scorer>>,
}

pub struct Work<'a, 'g, 'r> {
    pub tools: &'a Tools<'r>,
    pub requests: &'a Requests<'g>,
    pub question: &'a Question,
    pub cost: Cost,
    pub seed: u64,
    pub submitted: Cell<usize>,
}

impl<'g> Work<'_, 'g, '_> {
    /// The user's, with the chat's stops.
    pub fn options(&self) -> GenerateOptions {
        self.tools.prompter.with_stops(self.question, self.tools.options.generate.clone())
    }

    pub fn group(&self) -> Group<'_, 'g> {
        Group::new(self.requests, &self.cost)
    }

    /// Adds samples to a group, each with the question's next seed.
    pub fn submit(
        &self,
        group: &mut Group<'_, '_>,
        prompt: &[u32],
        options: GenerateOptions,
        count: usize,
    ) -> Result<()> {
        let before = self.submitted.replace(self.submitted.get() + count);
        group.submit(prompt, options, seeds(self.seed, before..before + count))
    }

    /// So many answers to the question itself.
    pub fn answers(&self, count: usize) -> Result<Group<'_, 'g>> {
        let mut group = self.group();
        self.submit(
            &mut group,
            &self.tools.prompter.encode(self.question)?,
            self.options(),
            count,
        )?;
        Ok(group)
    }

    pub async fn generate(&self, prompt: &[u32], options: GenerateOptions) -> Result<Sample> {
        let mut group = self.group();
        self.submit(&mut group, prompt, options, 1)?;
        Ok(group.all().await?.remove(0))
    }

    pub fn candidate(&self, sample: &Sample, score: Option<f64>) -> Candidate {
        let answer = self.tools.options.extractor.answer(self.question, &sample.text);
        Candidate { text: sample.text.clone(), answer, logprob: sample.logprob(), score }
    }

    pub fn confidence(&self, steps: Vec<Step>, combine: Combine) -> Result<Confidence> {
        Confidence::new(self.question, steps, self.tools.step_scorer.borrow_mut().as_mut(), combine)
    }
}
