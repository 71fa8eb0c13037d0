//! Spends compute on better answers, and judges them.
//!
//! ```
//! use tokscope_engine::{Engine, EngineOptions, Model, Session, SessionOptions};
//! use tokscope_reason::{Method, Prompter, Question, SolveOptions, Solver};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/builtin/model.gguf");
//! let model = Model::open(path)?;
//! let engine = Engine::new(&model, &EngineOptions::default())?;
//! let mut session = Session::new(engine, model.tokenizer()?, &SessionOptions::default())?;
//!
//! let mut options = SolveOptions::default();
//! options.method = Method::SelfConsistency(8);
//! options.generate.max_tokens = 2;
//! let mut solver = Solver::new(Prompter::of(&model)?, options)?;
//! let solution = solver.solve(&mut session, &Question::new("Once upon"))?;
//! assert_eq!(solution.votes[0].answer, "a time");
//! # Ok::<(), tokscope_engine::Error>(())
//! ```
//!
//! A [`Task`] is a question with its right answer. [`Rewards`] score answers, both for
//! [`Method::BestOfN`] and for training. The crate prints nothing.

// Each module uses only those above it.
mod calculator;
mod pattern;
mod question;
mod sample;
mod wording;

mod number;
mod steps;

mod arithmetic;
mod extract;
mod prompter;

mod task;

mod generators;
mod requests;
mod scorer;

mod confidence;
mod rewards;

mod options;
mod solution;

mod work;

mod methods;
mod recursive;

mod solver;

mod settings;

pub use confidence::{Confidence, Step};
pub use extract::Extractor;
pub use generators::{Split, TaskKind};
pub use options::{Action, Limits, Method, SolveOptions, Verification};
pub use prompter::Prompter;
pub use question::{Matching, Question};
pub use requests::{Generator, sample_each};
pub use rewards::{Attempt, Resources, Reward, RewardSpec, Rewards, Scores};
pub use sample::{Sample, SampledToken};
pub use scorer::{Labelled, SCORER_FILE, Scorer, ScorerFormat, Unit};
pub use settings::Settings;
pub use solution::{Call, Candidate, Round, Solution, Vote};
pub use solver::Solver;
pub use steps::Combine;
pub use task::Task;
