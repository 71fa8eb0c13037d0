//! Recursive calls (after arXiv 2512.24601): the input stays in a variable, and the model works on
//! it in steps.

mod language;
mod prompt;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;
use tokscope_base::{Error, Result};
use tokscope_engine::{
    Constraint, ConstraintCompiler, Finish, GenerateOptions, Grammar, Tokenizer,
};

use crate::confidence::Step;
use crate::prompter::Prompter;
use crate::question::Question;
use crate::sample::Sample;
use crate::solution::{Call, Solution};
use crate::steps;
use crate::wording::without_reasoning;
use crate::work::Work;
use language::{Effect, Variables};

/// Enough for the longest step that the grammar allows in usual text.
const STEP_TOKENS: usize = 96;
/// The most bytes that one request reads. Small models lose facts in more.
const PIECE_BYTES: usize = 2000;
/// The most in the answer about one of several pieces, so that the first leave tokens for the rest.
const PIECE_ANSWER_TOKENS: usize = 64;
const LINE_BYTES: usize = 400;

/// Each grammar, compiled once for all questions.
pub struct Grammars {
    compiler: ConstraintCompiler,
    compiled: RefCell<HashMap<String, Constraint>>,
}

impl Grammars {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        Ok(Self { compiler: ConstraintCompiler::new(tokenizer)?, compiled: RefCell::default() })
    }

    fn get(&self, pattern: String) -> Result<Constraint> {
        if let Some(known) = self.compiled.borrow().get(&pattern) {
            return Ok(known.clone());
        }
        let constraint = self.compiler.compile(&Grammar::Regex(pattern.clone()))?;
        self.compiled.borrow_mut().insert(pattern, constraint.clone());
        Ok(constraint)
    }
}

struct Run<'a, 'g, 'r> {
    work: &'a Work<'a, 'g, 'r>,
    grammars: &'a Grammars,
    deepest: usize,
    /// The tokens of the pieces that were asked about.
    piece_tokens: Cell<usize>,
    met_limit: Cell<bool>,
    calls: RefCell<Vec<Call>>,
    steps: RefCell<Vec<Step>>,
}

/// The solution, and the steps that the model wrote for it.
pub async fn solve(
    work: &Work<'_, '_, '_>,
    grammars: &Grammars,
    deepest: usize,
) -> Result<(Solution, Vec<Step>)> {
    let run = Run {
        work,
        grammars,
        deepest,
        piece_tokens: Cell::default(),
        met_limit: Cell::default(),
        calls: RefCell::default(),
        steps: RefCell::default(),
    };
    let asked = work.question.asked();
    let text = run.call(&asked, input_of(work.question), 0).await?;
    let finish = if run.met_limit.get() { Finish::MaxTokens } else { Finish::EndToken };
    Ok((
        Solution { calls: run.calls.take(), ..Solution::of_text(text.to_string(), finish) },
        run.steps.take(),
    ))
}

pub fn first_prompt(prompter: &Prompter, question: &Question) -> Result<Vec<u32>> {
    opening(prompter, question, &question.asked(), &input_of(question))
}

/// Steps work on lines, so long ones are broken into sentences, and those at spaces.
fn input_of(question: &Question) -> Arc<str> {
    let text = question.document.clone().unwrap_or_else(|| question.asked().into());
    if text.len() <= PIECE_BYTES || text.lines().all(|line| line.len() <= LINE_BYTES) {
        return text;
    }
    let broken = |line: &str| {
        let sentences = steps::split(line).into_iter().map(move |it| line[it].trim_start());
        sentences.flat_map(|sentence| pieces(sentence, LINE_BYTES)).join("\n")
    };
    text.lines()
        .map(|line: &str| if line.len() > LINE_BYTES { broken(line) } else { line.into() })
        .join("\n")
        .into()
}

/// A call's tokens before its first step. `outer` says whether this is a chat.
fn opening(prompter: &Prompter, outer: &Question, question: &str, input: &str) -> Result<Vec<u32>> {
    let turns = prompt::turns(question, input);
    prompter.encode_turns(outer, &turns.iter().map(|it| &**it).collect_vec())
}

impl Run<'_, '_, '_> {
    fn tokens_left(&self) -> usize {
        self.work
            .tools
            .options
            .limits
            .tokens
            .saturating_sub(self.work.cost.generated.get() + self.piece_tokens.get())
    }

    /// Without an `answer` step, the latest value stands for it.
    async fn call(&self, question: &str, input: Arc<str>, depth: usize) -> Result<Arc<str>> {
        let start = opening(&self.work.tools.prompter, self.work.question, question, &input)?;
        let (mut variables, mut transcript, mut previous) =
            (Variables::new(input), String::new(), String::new());
        for _ in 0..self.work.tools.options.limits.steps {
            let Some(sample) = self.write_step(&start, &transcript, &variables).await? else {
                break;
            };
            let step = sample.text.trim();
            let effect = variables.run(step);
            let has_held = !matches!(effect, Err(_) | Ok(Effect::Checked(false)));
            self.steps.borrow_mut().push(Step::new(step, &sample.tokens, Some(has_held)));
            let note = |result: &str| {
                self.calls.borrow_mut().push(Call {
                    depth,
                    step: step.into(),
                    result: result.into(),
                })
            };
            let result = match effect {
                Ok(Effect::Answer(value)) => {
                    note(&prompt::preview(&value));
                    return Ok(value);
                }
                Ok(Effect::Set(value)) => set(&mut variables, value),
                Ok(Effect::Ask { text, question }) => {
                    match self.ask(text, &question, depth + 1).await? {
                        answer if answer.is_empty() => "error: there was no answer".into(),
                        answer => set(&mut variables, answer),
                    }
                }
                Ok(Effect::Checked(holds)) => holds.to_string(),
                Err(problem) => format!("error: {problem}"),
            };
            note(&result);
            // A model that repeats itself will not get further.
            let operand = step.split_once(" = ").map_or(step, |(_, operand)| operand);
            if std::mem::replace(&mut previous, operand.into()) == operand {
                return Ok(variables.latest().cloned().unwrap_or_default());
            }
            transcript += &format!("{step}\n# {result}\n");
        }
        self.met_limit.set(true);
        Ok(variables.latest().cloned().unwrap_or_default())
    }

    /// `None` if the tokens or the context are used up.
    async fn write_step(
        &self,
        start: &[u32],
        transcript: &str,
        variables: &Variables,
    ) -> Result<Option<Sample>> {
        let prompter = &self.work.tools.prompter;
        let prompt = [start, &prompter.tokenizer.encode_plain(transcript)?].concat();
        let mut options = GenerateOptions::default();
        options.sampling = self.work.tools.options.generate.sampling.clone();
        options.max_tokens = STEP_TOKENS.min(self.tokens_left());
        options.constraint = Some(self.grammars.get(variables.grammar())?);
        if options.max_tokens == 0 || prompt.len() >= prompter.context {
            return Ok(None);
        }
        let sample = self.work.generate(&prompt, options).await?;
        // A step that was cut short could mean something else.
        Ok(Some(sample).filter(|it| it.finish == Finish::EndToken))
    }

    /// A long text gets a call of its own while the depth allows. Otherwise its pieces are read
    /// side by side, and their answers are lines of the result.
    async fn ask(&self, text: Arc<str>, question: &str, depth: usize) -> Result<Arc<str>> {
        if text.len() > PIECE_BYTES && depth < self.deepest {
            return Box::pin(self.call(question, text, depth)).await;
        }
        let (work, mut group, mut left) = (self.work, self.work.group(), self.tokens_left());
        // A byte is at most a token.
        for piece in pieces(&text, PIECE_BYTES.min(work.tools.prompter.context / 2)) {
            let prompt = match work
                .tools
                .prompter
                .encode_turns(work.question, &[&format!("{piece}\n\n{question}")])
            {
                Err(Error::ContextFull { .. }) => None,
                other => Some(other?).filter(|prompt| prompt.len() < left),
            };
            let Some(prompt) = prompt else {
                self.met_limit.set(true);
                break;
            };
            let mut options = work.options();
            let most =
                if piece.len() < text.trim_end().len() { PIECE_ANSWER_TOKENS } else { usize::MAX };
            options.max_tokens = options.max_tokens.min(most).min(left - prompt.len());
            left -= prompt.len() + options.max_tokens;
            self.piece_tokens.update(|sum| sum + prompt.len());
            work.submit(&mut group, &prompt, options, 1)?;
        }
        let answers = group.all().await?;
        self.met_limit.update(|met| met || answers.iter().any(|it| it.finish == Finish::MaxTokens));
        self.steps.borrow_mut().extend(answers.iter().flat_map(Step::all_of));
        Ok(answers.iter().map(|it| without_reasoning(&it.text).trim()).join("\n").into())
    }
}

/// What the model is told.
fn set(variables: &mut Variables, value: Arc<str>) -> String {
    let result = format!("{} = {}", variables.next_name(), prompt::preview(&value));
    variables.push(value);
    result
}

/// Each ends at a line's end if it has one, or else at a space.
fn pieces(mut text: &str, most_bytes: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let head = &text[..text.ceil_char_boundary(most_bytes.max(1))];
        let gap = head.rfind('\n').or(head.rfind(' ')).filter(|_| head.len() < text.len());
        let piece;
        (piece, text) = text.split_at(gap.map_or(head.len(), |at| at + 1));
        (!piece.is_empty()).then(|| piece.trim_end())
    })
}
