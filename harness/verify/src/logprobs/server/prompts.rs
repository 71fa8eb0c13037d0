//! Whether the server read the prompts that the model's tokenizer and template make.

use anyhow::Result;
use itertools::Itertools;

use super::answer::{Answer, Route};
use super::{ServerCheck, TEMPLATE};
use crate::logprobs::judge::Judged;
use crate::verdict::Failure;
use crate::verdict::text::counted;

/// How many more tokens the server read than it should have.
fn surplus(answer: &Answer) -> Option<i64> {
    Some(answer.prompt_tokens? as i64 - answer.prompt.len() as i64)
}

pub fn is_miscounted(answer: &Answer) -> bool {
    surplus(answer).is_some_and(|surplus| surplus != 0)
}

impl ServerCheck<'_> {
    /// What is wrong with one route's prompts, by their counts.
    pub(super) fn judge_counts(
        &mut self,
        answers: &[Answer],
        route: Route,
    ) -> Result<Option<Failure>> {
        let surplus_on = |route| {
            let on_route = answers.iter().filter(|answer| answer.route == route);
            on_route.filter_map(surplus).all_equal_value().ok()
        };
        let Some(answer) = answers.iter().find(|it| it.route == route && is_miscounted(it)) else {
            return Ok(None);
        };
        let (constant, first) = (surplus_on(route), self.tokenizer.first_token());
        let is_chat = route == Route::Chat;
        let (hook, reason) = match (constant, first) {
            (Some(1 | -1), _) if is_chat => self.one_token_in_chat(answer, surplus_on(Route::Completions))?,
            (Some(1), Some(first)) => ("tokens", doubled(first)),
            (Some(1), None) => ("tokens", ADDED.into()),
            (Some(-1), Some(first)) => ("tokens", lost(first)),
            (Some(_), _) if is_chat => (TEMPLATE, OTHER_TEMPLATE.into()),
            (Some(_), _) => ("tokens", "the server puts the same number of tokens more or less around every text, as when it applies a template to plain completions".into()),
            (None, _) if answer.prompt_tokens < Some(answer.prompt.len() * 3 / 4) && !is_chat => {
                ("tokens", "the server cuts long prompts short, or has another tokenizer".into())
            }
            (None, _) if is_chat => (TEMPLATE, OTHER_TEMPLATE.into()),
            (None, _) => ("tokens", "the same text is cut differently, as by another tokenizer or pre-tokenizer".into()),
        };
        let cause = format!(
            "the server read {} for {}, where the model's {} gives {}; {reason}",
            counted(answer.prompt_tokens.unwrap_or(0), "token"),
            answer.label,
            if is_chat { "template" } else { "tokenizer" },
            answer.prompt.len(),
        );
        let error = surplus(answer).unwrap_or(0).abs() as f64;
        Ok(Some(Failure::evident(hook, error, 0.0, cause)))
    }

    /// One token more or less may be the first, or one of the template's. A replay tells which.
    fn one_token_in_chat(
        &mut self,
        answer: &Answer,
        in_completions: Option<i64>,
    ) -> Result<(&'static str, String)> {
        let (first, is_extra) = (answer.prompt[0], surplus(answer) == Some(1));
        let (prompt, reason) = match is_extra {
            true => ([&[first], &answer.prompt[..]].concat(), doubled(first)),
            false => (answer.prompt[1..].to_vec(), lost(first)),
        };
        let run = answer.run(&prompt, &self.vocabulary);
        let has_values = run.observations.iter().any(|seen| seen.values.is_some());
        let fits = !run.observations.is_empty()
            && !Judged::new(self.source, vec![run], self.precision)?.fails();
        let is_beginning = self.tokenizer.first_token() == Some(first);
        Ok(match (fits, has_values) {
            (true, true) => {
                ("tokens", format!("{reason}, and a replay with that fits its log-probabilities"))
            }
            (true, false) if is_beginning => ("tokens", reason),
            _ if in_completions == surplus(answer) => {
                ("tokens", "it is off by the same token in plain completions".into())
            }
            _ => (TEMPLATE, OTHER_TEMPLATE.into()),
        })
    }
}

const ADDED: &str =
    "the server adds a beginning token, or an end token, that the model does not use";
const OTHER_TEMPLATE: &str = "the server uses another chat template, or another system message";

fn doubled(first: u32) -> String {
    format!("the first token, {first}, is doubled: the server has the beginning token twice")
}

fn lost(first: u32) -> String {
    format!("the server leaves out the beginning token, {first}")
}
