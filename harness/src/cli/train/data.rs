//! Reads what a model is trained on: examples for a data set, or lines of tasks.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};
use tokscope_engine::Error;
use tokscope_hub::internal::context_warning;
use tokscope_ingest::{Example, ReadOptions};
use tokscope_train::{DataCounts, Dataset, DatasetBuilder};
use tokscope_verify::verdict::text::counted;

use super::Arguments;
use crate::console;
use crate::models::Located;
use crate::tasks::file::TaskFile;

impl Arguments {
    /// What is read for validation, if anything, and how.
    fn validation(&self) -> Result<Option<(Vec<PathBuf>, ReadOptions)>> {
        let mut sources = self.validation_data.clone();
        if sources.is_empty() && self.validation_split.is_some() {
            sources.extend(self.data.iter().filter(|it| !it.exists()).cloned());
        }
        let are_local = sources.iter().all(|it| it.exists());
        ensure!(
            self.validation_split.is_none() || !are_local,
            "--validation-split needs a hub data set; name files with --validation-data alone"
        );
        let mut options = self.reading.options();
        options.split.clone_from(&self.validation_split);
        options.subset.take_if(|_| are_local);
        Ok((!sources.is_empty()).then_some((sources, options)))
    }

    /// The examples, and whether they have conversations in a built-in template.
    pub(super) fn dataset(&self, located: &Located) -> Result<(Dataset, bool)> {
        let tokenizer = self.text.tokenizer(located)?;
        let template = self.text.template_quietly(located, &tokenizer)?;
        let (is_built_in, mut has_messages) = (template.is_built_in(), false);
        let is_chat = !self.raw && (!is_built_in || self.text.names_template());
        let mut builder = DatasetBuilder::new(&located.model, tokenizer, template, &self.output)?
            .prompts_are_messages(is_chat);
        builder.depends_on(&self.text.flags().join(" "));
        if let Some(context) = self.context {
            builder = builder.context(context)?;
            context_warning(&located.model, self.context).into_iter().for_each(console::warn);
        }
        let bar = console::progress("", "tokenizing: {human_pos} examples");
        let parts =
            [(self.data.clone(), self.reading.options())].into_iter().chain(self.validation()?);
        for (index, (sources, options)) in parts.enumerate() {
            if index > 0 {
                builder.begin_validation();
            }
            let summary = tokscope_ingest::read(&sources, &options, &mut |example, origin| {
                bar.inc(1);
                has_messages |= matches!(example, Example::Messages { .. });
                builder
                    .push(&example)
                    .map_err(|cause| Error::Argument(format!("{origin}: {cause}")))
            });
            let summary = summary.map_err(|cause| match index {
                0 => cause.into(),
                _ => anyhow!(cause.to_string().replace("with --split", "with --validation-split")),
            })?;
            bar.suspend(|| self.reading.report(&summary))?;
        }
        bar.finish_and_clear();
        let dataset = builder.finish()?;
        Ok((dataset, is_built_in && has_messages))
    }
}

/// Says what became of the examples.
pub fn show_counts(counts: DataCounts) {
    let DataCounts { examples, truncated, unused, leaked, tokens, counted_tokens, .. } = counts;
    console::note(format_args!(
        "{}: {tokens} tokens, of which {counted_tokens} count in the loss",
        counted(examples, "example")
    ));
    if truncated > 0 {
        console::warn(format_args!(
            "{} ran past the context, and lost the end; raise --context",
            counted(truncated, "example")
        ));
    }
    if unused > 0 {
        console::warn(format_args!(
            "{} had no answer to learn within the context, and went unused",
            counted(unused, "example")
        ));
    }
    if leaked > 0 {
        console::warn(format_args!(
            "the training data has {} for validation too, so its figures will be too good",
            counted(leaked, "example")
        ));
    }
}

/// What `read` makes of the lines of some files, each with its place for messages.
pub fn read_lines<T>(
    arguments: &Arguments,
    paths: &[PathBuf],
    mut read: impl FnMut(Map<String, Value>) -> Result<T, String>,
) -> Result<Vec<(String, T)>> {
    let limit = arguments.reading.limit_alone().filter(|_| arguments.validation_split.is_none());
    let limit = limit.context("this method reads JSON Lines as they are, and of the flags for reading takes only --limit; use `tokscope ingest` first")?;
    let mut all = Vec::new();
    for path in paths {
        let file = TaskFile::read(path)?;
        all.extend(
            file.entries(limit, &mut read)?.into_iter().map(|it| (file.at(it.line), it.value)),
        );
    }
    all.truncate(limit.unwrap_or(usize::MAX));
    Ok(all)
}
