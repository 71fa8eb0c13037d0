//! A learned judge: a language model that has been tuned to say yes or no after each step.

mod labelled;

use std::path::Path;

use serde::{Deserialize, Serialize};
use tokscope_base::atomic_file::AtomicFile;
use tokscope_base::bytes::Bytes;
use tokscope_base::{Error, Result};
use tokscope_engine::{Engine, EngineOptions, KvCache, Model};

use crate::prompter::Prompter;
use crate::question::Question;
use crate::steps;
pub use labelled::Labelled;

/// It marks an adapter's folder as a scorer's.
pub const SCORER_FILE: &str = "scorer.json";
const VERSION: u32 = 1;
const CUE: &str = "\nRight?";

/// What a scorer judges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    /// Each step, given that those before it are right.
    Step,
    /// The whole answer: it is a reward model.
    Answer,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    unit: Unit,
}

impl Unit {
    /// Writes [`SCORER_FILE`].
    pub fn write(self, folder: &Path) -> Result<()> {
        let saved = serde_json::json!(Saved { version: VERSION, unit: self });
        AtomicFile::write(&folder.join(SCORER_FILE), format!("{saved:#}\n"))
    }

    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(SCORER_FILE);
        let saved = Bytes::map(&path).ok().and_then(|it| serde_json::from_slice::<Saved>(&it).ok());
        match saved {
            Some(Saved { version: VERSION, unit }) => Ok(unit),
            Some(Saved { version, .. }) => {
                Err(Error::file(&path, format!("found version {version}; use a newer tokscope")))
            }
            None => Err(Error::file(
                folder,
                format!(
                    "found no readable {SCORER_FILE}; expected a folder from `train --method step-scorer` or `--method reward-model`"
                ),
            )),
        }
    }

    fn parts(self, text: &str) -> Vec<&str> {
        match self {
            Self::Step => steps::split(text).into_iter().map(|step| &text[step]).collect(),
            Self::Answer => vec![text],
        }
    }
}

/// The tokens that a scorer reads: the prompt, and each part followed by a cue and a verdict.
#[derive(Clone, Debug)]
pub struct ScorerFormat {
    prompter: Prompter,
    cue: Vec<u32>,
    yes: u32,
    no: u32,
}

impl ScorerFormat {
    /// Always with the model's own tokenizer and template, so that training and use agree.
    pub fn of(model: &Model) -> Result<Self> {
        let prompter = Prompter::of(model)?;
        let with = |word| prompter.tokenizer.encode_plain(&format!("{CUE} {word}"));
        let (yes, no) = (with("Yes")?, with("No")?);
        let Some(fork) = yes.iter().zip(&no).position(|(yes, no)| yes != no) else {
            return Err(Error::Argument(
                "this tokenizer cannot tell Yes from No; choose another model as the scorer".into(),
            ));
        };
        Ok(Self { cue: yes[..fork].into(), yes: yes[fork], no: no[fork], prompter })
    }

    fn cued(&self, part: &str, is_first: bool) -> Result<Vec<u32>> {
        let text = format!("{}{}", if is_first { "" } else { "\n" }, part.trim());
        Ok([self.prompter.tokenizer.encode_plain(&text)?, self.cue.clone()].concat())
    }

    /// To train on: each token, and whether it counts in the loss. It ends at the first wrong part.
    pub fn sequence(&self, example: &Labelled) -> Result<Vec<(u32, bool)>> {
        let mut all: Vec<_> =
            self.prompter.encode(&example.question)?.into_iter().map(|it| (it, false)).collect();
        for (index, (part, is_right)) in example.parts.iter().enumerate() {
            all.extend(self.cued(part, index == 0)?.into_iter().map(|it| (it, false)));
            all.push((if *is_right { self.yes } else { self.no }, true));
            if !is_right {
                break;
            }
        }
        Ok(all)
    }
}

/// A step scorer or a reward model, with an engine of its own.
#[derive(Debug)]
pub struct Scorer {
    engine: Engine,
    format: ScorerFormat,
    unit: Unit,
    /// Of the latest prompt, which the next answer is likely to share.
    prompt: KvCache,
}

impl Scorer {
    /// `model` has the adapter that `train` wrote for a scorer.
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Self> {
        let folder = model.adapter().or(model.folder()).or(model.files().next());
        let unit = Unit::read(folder.unwrap_or(Path::new(".")))?;
        let engine = Engine::new(model, options)?;
        Ok(Self { prompt: engine.new_cache(), format: ScorerFormat::of(model)?, engine, unit })
    }

    /// What it judges.
    pub fn unit(&self) -> Unit {
        self.unit
    }

    /// The chance that each step of `text` is right; or from a reward model, one for all of it.
    pub fn score(&mut self, question: &Question, text: &str) -> Result<Vec<f64>> {
        self.score_parts(question, &self.unit.parts(text))
    }

    pub(crate) fn score_parts(&mut self, question: &Question, parts: &[&str]) -> Result<Vec<f64>> {
        let Self { engine, format, .. } = self;
        let prompt = format.prompter.encode(question)?;
        if self.prompt.tokens() != prompt {
            self.prompt = engine.new_cache();
            engine.forward(&mut self.prompt, &prompt)?;
        }
        let mut cache = self.prompt.clone();
        let score = |(index, part): (usize, &&str)| {
            let verdict = (index > 0).then_some(format.yes);
            let tokens: Vec<_> =
                verdict.into_iter().chain(format.cued(part, index == 0)?).collect();
            let logits = engine.forward(&mut cache, &tokens)?;
            let lead = f64::from(logits[format.yes as usize] - logits[format.no as usize]);
            Ok(1.0 / (1.0 + (-lead).exp()))
        };
        parts.iter().enumerate().map(score).collect()
    }
}
