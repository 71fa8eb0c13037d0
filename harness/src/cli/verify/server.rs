//! `verify --url`.

use std::time::Duration;

use anyhow::Result;
use tokscope_engine::{ChatTemplate, Tokenizer};
use tokscope_trace::Precision;
use tokscope_verify::Report;
use tokscope_verify::logprobs::LogitSource;
use tokscope_verify::logprobs::server::judge_server;

use crate::api::{self, Api};
use crate::board::Deadlines;
use crate::cli::options::within;
use crate::server_check::{Client, Prompter};
use crate::verdict::with_flags;

#[derive(clap::Args)]
#[group(skip)]
pub struct ServerChoice {
    /// Judge this OpenAI-compatible server by its tokens and log-probabilities. Its key, if any, is
    /// read from TOKSCOPE_API_KEY
    #[arg(long, value_name = "BASE_URL", conflicts_with_all = ["reference", "names", "save_names", "ignore", "base", "tokens", "board"])]
    url: Option<String>,
    /// What the server calls the model [default: as -m does, or else its first]
    #[arg(long, value_name = "NAME", requires = "url")]
    served_model: Option<String>,
    /// The chat template that the server should use: smollm, llama, default, or a Jinja file
    /// [default: the model's]
    #[arg(long, value_name = "NAME_OR_FILE", requires = "url")]
    template: Option<String>,
    /// Seconds that the server may take for all its answers [default: 1800]
    #[arg(long, value_name = "SECONDS", requires = "url", value_parser = within(1..=1 << 24))]
    time_limit: Option<usize>,
}

/// The model that the server should be running.
pub struct Expected<'a> {
    /// As the user named it.
    pub name: &'a str,
    pub title: &'a str,
    pub source: &'a mut dyn LogitSource,
    pub tokenizer: &'a Tokenizer,
    pub template: Result<ChatTemplate>,
}

impl ServerChoice {
    /// `None` without `--url`. It sends nothing, so call it before a model is downloaded.
    pub fn api(&self) -> Result<Option<Api>> {
        let seconds = self.time_limit.map_or(Deadlines::DEFAULT_SECONDS, |it| it as u64);
        let api = |url: &String| Api::new(url, api::key(), Duration::from_secs(seconds));
        self.url.as_ref().map(api).transpose()
    }

    /// `prompt` replaces the fixed prompts.
    pub fn check(
        &self,
        mut api: Api,
        model: Expected<'_>,
        prompt: Option<&str>,
        precision: Option<Precision>,
    ) -> Result<Report> {
        let Expected { name, title, source, tokenizer, mut template } = model;
        if let Some(chosen) = &self.template {
            template = Ok(template?.replaced_by(chosen, tokenizer)?);
        }
        let has_none =
            self.template.is_none() && template.as_ref().is_ok_and(|it| it.is_built_in());
        let (vocab_size, context_length) = (source.vocab_size(), source.context_length());
        let prompter = Prompter { tokenizer, template, vocab_size, context_length };

        api.restart_clock();
        let client = Client::connect(api, self.served_model.as_deref(), name)?;
        let mut transcript = client.ask(&prompter, prompt)?;
        // `serve` has the same default for a model without a template. Other servers have their own.
        transcript.template_is_assumed = has_none && !client.is_tokscope();
        let mut report = with_flags(judge_server(source, tokenizer, transcript, precision)?);
        report.reword("name the server's template", "name the server's with --template");
        Ok(report.with_title(&format!("{title} against the server at {}", client.name())))
    }
}
