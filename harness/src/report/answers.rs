//! A board's answer, for a page, for Markdown and for the terminal.

use itertools::Itertools;
use tokscope_verify::verdict::text::counted;

use super::page::{Answer, Tone};
use crate::advice::reasons::Reasons;
use crate::advice::{Advice, commands, reasons};
use crate::console::printable;
use crate::table::markdown_text;

impl Answer {
    pub fn of(advice: &Advice<'_>) -> Self {
        let board = match advice.is_predicted() {
            true => format!("{} (predicted, not measured)", advice.board),
            false => advice.board.into(),
        };
        let Reasons { main, others, may_change } = reasons::of(advice);
        let (choice, tone) = match advice.winner() {
            Some(it) => {
                let threads = counted(it.threads, "thread");
                (
                    format!("{}, {threads}", it.title()),
                    if advice.is_predicted() || may_change { Tone::Caution } else { Tone::Good },
                )
            }
            None => ("nothing is known to meet the needs".into(), Tone::Bad),
        };
        let commands = advice.winner().map(|it| commands::of(advice, it)).unwrap_or_default();
        let [commands, reasons, others] =
            [commands, main, others].map(|all| all.iter().map(|it| printable(it)).collect());
        Self { headline: printable(&format!("{board}: {choice}")), tone, commands, reasons, others }
    }

    pub fn to_terminal(&self) -> String {
        let reasons = self.reasons.iter().chain(&self.others).map(|reason| format!("  {reason}"));
        let commands = self.commands.iter().map(|command| format!("    {command}"));
        [self.headline.clone()].into_iter().chain(reasons).chain(commands).join("\n")
    }

    pub fn to_markdown(&self) -> String {
        let commands = self.commands.join("\n");
        let block = if commands.is_empty() {
            String::new()
        } else if commands.contains(['<', '&', '`']) {
            format!(
                "<pre>{}</pre>\n\n",
                commands.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
            )
        } else {
            format!("```sh\n{commands}\n```\n\n")
        };
        let reasons = self
            .reasons
            .iter()
            .chain(&self.others)
            .map(|reason| format!("- {}\n", markdown_text(reason)))
            .join("");
        format!("**{}**\n\n{block}{reasons}", markdown_text(&self.headline))
    }
}
