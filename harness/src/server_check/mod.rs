//! Asks an OpenAI-compatible server for the greedy answers that `verify --url` judges.

mod probes;
mod reply;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokscope_verify::logprobs::server::{Answer, Route, Transcript};

use crate::api::{Api, Refused};
use crate::console;
use probes::Probe;
pub use probes::Prompter;

/// How many of the likeliest tokens to ask for, until the server agrees. OpenAI's completions allow 5.
const TOP_COUNTS: [Option<usize>; 4] = [Some(10), Some(5), Some(0), None];
const ANSWER_TOKENS: usize = 32;

/// One model on one server.
pub struct Client {
    api: Api,
    /// Its entry in `/models`.
    listed: Value,
    model: String,
}

impl Client {
    /// Without a name for the served model, the one called like `ours` is taken, or else the first.
    pub fn connect(api: Api, served: Option<&str>, ours: &str) -> Result<Self> {
        let models = match api.models() {
            Ok(models) => models,
            // Not every server lists its models, and a real problem shows at the first request.
            Err(error) if !matches!(error.downcast_ref(), Some(Refused(401 | 403, _))) => {
                Vec::new()
            }
            Err(error) => return Err(error),
        };
        let named = models.iter().find(|it| it["id"] == served.unwrap_or(ours));
        let listed = named.or(models.first().filter(|_| served.is_none()));
        let listed = listed.cloned().unwrap_or_default();
        let model = served.or(listed["id"].as_str()).unwrap_or(ours).to_owned();
        if named.is_none() && served.is_none() && models.len() > 1 {
            console::warn(format_args!(
                "the server has {} models, and {model:.80?} is taken; choose with --served-model",
                models.len()
            ));
        }
        Ok(Self { api, listed, model })
    }

    pub fn name(&self) -> String {
        self.api.name()
    }

    pub fn is_tokscope(&self) -> bool {
        self.listed["owned_by"] == "tokscope"
    }

    /// As vLLM and llama-server state it.
    fn context_length(&self) -> Option<usize> {
        let stated =
            self.listed["max_model_len"].as_u64().or(self.listed["meta"]["n_ctx"].as_u64());
        stated.filter(|tokens| *tokens > 0).map(|tokens| tokens as usize)
    }

    /// `text` replaces the fixed prompts.
    pub fn ask(&self, prompter: &Prompter<'_>, text: Option<&str>) -> Result<Transcript> {
        let context = prompter.context_length.min(self.context_length().unwrap_or(usize::MAX));
        let answer_tokens = ANSWER_TOKENS.min(context / 3).max(1);
        let room = context.saturating_sub(answer_tokens + 1);
        let mut transcript = Transcript::default();
        let mut refusals = Vec::new();
        for (route, name) in [(Route::Completions, "plain completions"), (Route::Chat, "chat")] {
            let asked = match route == Route::Completions && self.api.is_chat {
                true => Err("the URL names the chat route".into()),
                false => match prompter.probes(route, text, room) {
                    Ok(probes) => self.ask_all(route, &probes, answer_tokens, &mut transcript)?,
                    Err(error) => Err(format!("{error:#}")),
                },
            };
            if let Err(reason) = asked {
                transcript.unchecked.push(format!("{name} could not be tried: {reason}"));
                refusals.push(format!("{name}: {reason}"));
            }
        }
        ensure!(!transcript.answers.is_empty(), "{}: {}", self.name(), refusals.join("; "));
        Ok(transcript)
    }

    /// The inner error says why the route cannot be used. Probes come shortest first.
    fn ask_all(
        &self,
        route: Route,
        probes: &[Probe],
        answer_tokens: usize,
        transcript: &mut Transcript,
    ) -> Result<Result<(), String>> {
        let bar = console::step_progress("asking", probes.len());
        let mut top_counts = &TOP_COUNTS[..];
        for (index, probe) in probes.iter().enumerate() {
            let answer = loop {
                let error = match self.ask_one(route, probe, answer_tokens, top_counts[0]) {
                    Ok(answer) => break answer,
                    Err(error) => error,
                };
                match (error.downcast_ref().map(|Refused(status, _)| *status), index) {
                    (Some(400 | 422 | 500 | 501), 0) if top_counts.len() > 1 => {
                        top_counts = &top_counts[1..]
                    }
                    (Some(400 | 404 | 405 | 422 | 500 | 501), 0) => {
                        return Ok(Err(error.to_string()));
                    }
                    (Some(400 | 413 | 422), _) => {
                        transcript.unchecked.push(format!(
                            "a prompt of {} tokens was refused, so faults that far in cannot show: {error}",
                            probe.tokens.len()
                        ));
                        return Ok(Ok(()));
                    }
                    _ => bail!("{}, {}: {error:#}", self.name(), probe.label),
                }
            };
            transcript.answers.push(answer);
            bar.inc(1);
        }
        Ok(Ok(()))
    }

    /// Sends only OpenAI's own fields, since strict servers refuse any other.
    fn ask_one(
        &self,
        route: Route,
        probe: &Probe,
        answer_tokens: usize,
        top_count: Option<usize>,
    ) -> Result<Answer> {
        let mut body = json!({"model": self.model, "temperature": 0, "max_tokens": answer_tokens});
        let path = match route {
            Route::Completions => {
                body["prompt"] = json!(probe.turns[0].content);
                if let Some(count) = top_count {
                    body["logprobs"] = json!(count.max(1));
                }
                "completions"
            }
            Route::Chat => {
                body["messages"] = json!(probe.turns);
                if let Some(count) = top_count {
                    body["logprobs"] = json!(true);
                    if count > 0 {
                        body["top_logprobs"] = json!(count);
                    }
                }
                "chat/completions"
            }
        };
        let reply = self.api.post(path, &body)?;
        reply::read(&reply, route, probe, answer_tokens).with_context(|| {
            format!("found {:.200}, expected a completion with `choices`", reply.to_string())
        })
    }
}
