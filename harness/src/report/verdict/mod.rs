//! Writes the outcome of `diff` or `verify` as a page, Markdown, JUnit XML and JSON.

mod faults;
mod grid;
mod plots;

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};
use tokscope_verify::verdict::text::{Cells, counted, number};
use tokscope_verify::{Quantization, Report, Status};

use crate::console::printable;
use crate::outputs::folder::{self, Kind, entry};
use crate::report::page::{self, Part, Tone};
use crate::table::{Table, markdown_text};

const FAULTS_LISTED: usize = 12;
const FAULTS_DRAWN: usize = 4;

/// A report as text, which is how it comes back from a board.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Rendered {
    pub passed: bool,
    pub partial: bool,
    pub text: String,
    pub json: String,
    pages: Option<[String; 3]>,
}

impl Rendered {
    pub fn of(report: &Report, with_pages: bool) -> Result<Self> {
        let pages =
            with_pages.then(|| anyhow::Ok([markdown(report), junit(report)?, html(report)?]));
        let text = report.to_string();
        let json = serde_json::to_string_pretty(report)?;
        Ok(Self {
            passed: report.passed(),
            partial: report.is_partial(),
            text,
            json,
            pages: pages.transpose()?,
        })
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let mut files = vec![entry("report.json", format!("{}\n", self.json))];
        let pages =
            ["report.md", "junit.xml", "index.html"].iter().zip(self.pages.iter().flatten());
        files.extend(pages.map(|(name, page)| entry(name, page.as_str())));
        folder::write(folder, Kind::Verdict, &files)
    }
}

fn remarks(report: &Report) -> Vec<String> {
    let faults = report.faults();
    let mut failures: Vec<_> = faults.iter().take(FAULTS_LISTED).map(ToString::to_string).collect();
    if let Some(rest @ 1..) = faults.len().checked_sub(FAULTS_LISTED) {
        failures.push(format!("And {}.", counted(rest, "other fault")));
    }
    if report.is_diff() && report.failures().len() > 1 {
        failures.push("Later failures may be effects of this one.".into());
    }
    let unchecked = report.unchecked().iter().map(|sentence| format!("Unchecked: {sentence}."));
    let notes = report.shown_notes().map(|note| format!("Note: {note}."));
    failures.into_iter().chain(unchecked).chain(notes).collect()
}

fn html(report: &Report) -> Result<String> {
    let tone = match (report.passed(), report.is_partial()) {
        (false, _) => Tone::Bad,
        (true, true) => Tone::Caution,
        (true, false) => Tone::Good,
    };
    let mut parts = vec![Part::Text(report.setting()), Part::Banner(report.headline(), tone)];
    parts.extend(remarks(report).into_iter().map(Part::Text));
    let faults = report.faults();
    let sections = faults.iter().take(FAULTS_DRAWN).map(|it| faults::section(report, it));
    let sections: Vec<_> = sections.flatten_ok().try_collect()?;
    if sections.is_empty() {
        parts.extend(faults::tokens(report, None));
    }
    if !report.hooks().is_empty() {
        parts.extend([
            Part::Heading("Each hook's error against its limit".into()),
            Part::Figure(plots::heat_map(report)?),
        ]);
        parts.extend(sections);
        parts.extend([
            Part::Heading("Error by depth".into()),
            Part::Figure(plots::by_depth(report)?),
        ]);
        if report.shows_kernels() {
            parts.push(Part::Text(
                "Error is each operation alone, on the trace's inputs; kernel error is the fast path against exact arithmetic on its \
                 own rounded inputs. Those two decide the verdict. Drift is how far a free run from the tokens strays from the trace."
                    .into(),
            ));
        } else if report.hooks().iter().any(|result| result.exact_drift.is_some()) {
            parts.push(Part::Text(
                "Error is each operation alone, on the trace's inputs, and decides the verdict. Drift is how far the trace strays \
                 from an exact run from the tokens."
                    .into(),
            ));
        }
        parts.extend([
            Part::Heading("Each operation's worst layer".into()),
            Part::Table(table(report.summary())),
        ]);
        parts.push(Part::Folded("All hooks".into(), table(report.table(report.hooks()))));
    }
    if let Some(loss) = report.quantization() {
        let [layers, tensors] = loss_tables(loss);
        parts.extend([Part::Heading("Quantization loss".into()), Part::Text(loss.summary())]);
        parts.extend([
            Part::Folded("By layer".into(), layers),
            Part::Folded("By tensor".into(), tensors),
        ]);
    }
    page::render(report.title(), &parts)
}

fn table(cells: Cells) -> Table {
    let mut table = Table::new(cells.header);
    cells.rows.into_iter().for_each(|row| table.push(row));
    table
}

fn loss_tables(loss: &Quantization) -> [Table; 2] {
    let mut layers = Table::new(["hook", "worst row's distance from the base"]);
    loss.layers.iter().for_each(|it| layers.push([it.hook.clone(), number(it.error)]));
    let mut tensors = Table::new(["hook", "tensor", "type", "distance from the base"]);
    loss.tensors.iter().for_each(|it| {
        tensors.push([it.hook.clone(), it.tensor.clone(), it.dtype.clone(), number(it.error)])
    });
    [layers, tensors]
}

fn markdown(report: &Report) -> String {
    let [title, setting, headline] =
        [report.title(), &report.setting(), &report.headline()].map(markdown_text);
    let remarks =
        remarks(report).into_iter().chain(report.quantization().map(Quantization::summary));
    let remarks: String = remarks.map(|remark| format!("- {}\n", markdown_text(&remark))).collect();
    let table = if report.hooks().is_empty() {
        String::new()
    } else {
        table(report.summary()).to_markdown()
    };
    format!("## {title}\n\n**{headline}** ({setting})\n\n{remarks}\n{table}")
}

fn junit(report: &Report) -> Result<String> {
    let case = |name: &str, status| {
        let mut case = TestCase::new(printable(name), status);
        case.set_classname("tokscope");
        case
    };
    let mut suite = TestSuite::new(printable(report.title()));
    for failure in report.failures() {
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
        status
            .set_message(printable(&failure.to_string()))
            .set_description(printable(&failure.detail));
        suite.add_test_case(case(&failure.hook, status));
    }
    for result in report.hooks() {
        match result.status {
            Status::Pass => suite.add_test_case(case(&result.hook, TestCaseStatus::success())),
            Status::Fail => continue,
            _ => suite.add_test_case(case(&result.hook, TestCaseStatus::skipped())),
        };
    }
    for (index, sentence) in report.unchecked().iter().enumerate() {
        let mut status = TestCaseStatus::skipped();
        status.set_message(printable(sentence));
        suite.add_test_case(case(&format!("unchecked {}", index + 1), status));
    }
    Ok(quick_junit::Report::new("tokscope").add_test_suite(suite).to_string()?)
}
