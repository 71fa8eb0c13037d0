//! The gate's findings for the terminal, a pull request, a test viewer and two dashboards.

use std::path::Path;

use anyhow::Result;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};
use serde_json::{Value, json};
use tokscope_verify::verdict::text::counted;

use crate::console::printable;
use crate::gate::RISK;
use crate::gate::outcome::{Findings, Interval, Kernel, Measure, Verdict};
use crate::outputs::folder::{self, Kind, entry};
use crate::statistics::median;
use crate::table::{Table, markdown_text};

/// So many of the other kernels are shown, those with the largest ratios.
const RUNNERS_UP: usize = 5;

pub fn terminal(findings: &Findings, all: bool) -> String {
    let shown = if all { findings.kernels.iter().collect() } else { notable(findings) };
    let rest = findings.kernels.len() - shown.len();
    let mut lines = vec![printable(&setting(findings)), String::new()];
    lines.push(table(findings.measure, shown).to_terminal());
    lines.extend((rest > 0).then(|| format!("and {rest} more that passed; --all lists them")));
    lines.push(String::new());
    lines.extend(remarks(findings).iter().chain([&headline(findings)]).map(|it| printable(it)));
    lines.join("\n")
}

pub fn write(findings: &Findings, folder: &Path) -> Result<()> {
    let pretty = |value: Value| anyhow::Ok(serde_json::to_string_pretty(&value)? + "\n");
    let files = [
        ("report.json", pretty(serde_json::to_value(findings)?)?),
        ("report.md", markdown(findings)),
        ("junit.xml", junit(findings)?),
        ("github-action-benchmark.json", pretty(action_benchmark(findings))?),
        ("bencher.json", pretty(bencher(findings))?),
    ];
    folder::write(folder, Kind::Gate, &files.map(|(name, text)| entry(name, text)))
}

fn notable(findings: &Findings) -> Vec<&Kernel> {
    let mut kernels: Vec<_> = findings.kernels.iter().collect();
    kernels.sort_by(|a, b| b.change.ratio.total_cmp(&a.change.ratio));
    kernels.sort_by_key(|it| std::cmp::Reverse((it.verdict, it.note.is_some())));
    kernels.truncate(kernels.iter().filter(|it| it.note.is_some()).count() + RUNNERS_UP);
    kernels
}

fn setting(Findings { base, head, machine, seconds, .. }: &Findings) -> String {
    format!("Compared {head} with {base} on {machine}, in {seconds:.0} s")
}

fn headline(findings: &Findings) -> String {
    let total = counted(findings.kernels.len(), "kernel");
    let worst: Vec<_> =
        findings.kernels.iter().filter(|it| it.verdict == findings.verdict).collect();
    let names: Vec<_> = worst.iter().take(3).map(|it| it.name.as_str()).collect();
    let names = names.join(", ") + if worst.len() > names.len() { ", …" } else { "" };
    match findings.verdict {
        Verdict::Pass => format!("PASS: none of {total} is over its limit"),
        Verdict::Fail => format!("FAIL: {} of {total} ({names})", worst.len()),
        Verdict::Inconclusive => format!(
            "INCONCLUSIVE: {} of {total} could not be judged ({names}); raise --time-limit, \
             {}",
            worst.len(),
            match findings.device.starts_with("gpu") {
                true => "or use a quieter machine",
                false => "use a quieter machine, or try --instructions in its place",
            }
        ),
    }
}

fn remarks(findings: &Findings) -> Vec<String> {
    let all = |pick: fn(&Kernel) -> f64| findings.kernels.iter().map(pick).collect::<Vec<_>>();
    let stray = all(|it| (it.control.ratio - 1.0).abs()).into_iter().fold(0.0, f64::max);
    let mut remarks = vec![format!("The base differed from itself by at most {}.", percent(stray))];
    if findings.measure == Measure::Nanoseconds {
        remarks.push(format!(
            "The smallest change that could have been seen is {} in the typical kernel and {} in the \
             noisiest. All intervals hold together with {:.0}% confidence.",
            percent(median(&all(|it| it.smallest_change)).unwrap_or_default()),
            percent(findings.smallest_change),
            100.0 * (1.0 - RISK)
        ));
    }
    for (what, names) in [("Added", &findings.added), ("Removed", &findings.removed)] {
        if !names.is_empty() {
            remarks.push(format!("{what}, so not compared: {}.", names.join(", ")));
        }
    }
    remarks.extend(findings.notes.iter().map(|note| format!("Note: {note}.")));
    remarks
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn cost(measure: Measure, value: f64) -> String {
    match (measure, value) {
        (Measure::Instructions, _) => format!("{value:.0}"),
        (_, ..1e3) => format!("{value:.1} ns"),
        (_, ..1e6) => format!("{:.2} µs", value / 1e3),
        _ => format!("{:.2} ms", value / 1e6),
    }
}

fn range(Interval { low, high, .. }: Interval) -> String {
    if low == high { String::new() } else { format!("{low:.3} to {high:.3}") }
}

fn table<'a>(measure: Measure, kernels: impl IntoIterator<Item = &'a Kernel>) -> Table {
    let mut table = Table::new(["kernel", "base", "head", "ratio", "interval", "verdict", "note"]);
    for it in kernels {
        table.push([
            it.name.clone(),
            cost(measure, it.base),
            cost(measure, it.head),
            format!("{:.3}", it.change.ratio),
            range(it.change),
            format!("{:?}", it.verdict).to_lowercase(),
            it.note.clone().unwrap_or_default(),
        ]);
    }
    table.without_empty_columns()
}

fn markdown(findings: &Findings) -> String {
    let line = |remark: &String| format!("- {}\n", markdown_text(remark));
    format!(
        "## Kernel speed\n\n**{}**\n\n{}.\n\n{}\n{}\n<details><summary>All kernels</summary>\n\n{}\n</details>\n",
        markdown_text(&headline(findings)),
        markdown_text(&setting(findings)),
        table(findings.measure, notable(findings)).to_markdown(),
        remarks(findings).iter().map(line).collect::<String>(),
        table(findings.measure, &findings.kernels).to_markdown(),
    )
}

fn summary(kernel: &Kernel) -> String {
    let Interval { ratio, low, high } = kernel.change;
    let note = kernel.note.as_ref().map(|note| format!(": {note}")).unwrap_or_default();
    printable(&format!("{ratio:.3} of the base ({low:.3} to {high:.3}){note}"))
}

fn junit(findings: &Findings) -> Result<String> {
    let judged = findings.kernels.iter().map(|kernel| {
        let status = match kernel.verdict {
            Verdict::Pass => TestCaseStatus::success(),
            Verdict::Inconclusive => TestCaseStatus::skipped(),
            Verdict::Fail => TestCaseStatus::non_success(NonSuccessKind::Failure),
        };
        (&kernel.name, status, summary(kernel))
    });
    let unmatched = [("added", &findings.added), ("removed", &findings.removed)];
    let unmatched = unmatched.into_iter().flat_map(|(what, names)| {
        names.iter().map(move |name| (name, TestCaseStatus::skipped(), what.to_owned()))
    });
    let mut suite = TestSuite::new("gate");
    for (name, mut status, message) in judged.chain(unmatched) {
        status.set_message(message);
        let mut case = TestCase::new(printable(name), status);
        case.set_classname("tokscope.gate");
        suite.add_test_case(case);
    }
    Ok(quick_junit::Report::new("tokscope").add_test_suite(suite).to_string()?)
}

/// For its `customSmallerIsBetter` tool.
fn action_benchmark(findings: &Findings) -> Value {
    let unit = if findings.measure == Measure::Nanoseconds { "ns" } else { "instructions" };
    let entry = |it: &Kernel| {
        let range = format!("± {:.1}", it.head * it.smallest_change);
        json!({ "name": it.name, "unit": unit, "value": it.head, "range": range, "extra": summary(it) })
    };
    findings.kernels.iter().map(entry).collect()
}

/// The Bencher Metric Format.
fn bencher(findings: &Findings) -> Value {
    let [cost, ratio] = match findings.measure {
        Measure::Nanoseconds => ["latency", "time-ratio"],
        Measure::Instructions => ["instructions", "instruction-ratio"],
    };
    let entry = |it: &Kernel| {
        let Interval { ratio: value, low, high } = it.change;
        let scaled = |by: f64| json!({ "value": by * value, "lower_value": by * low, "upper_value": by * high });
        (it.name.clone(), json!({ cost: scaled(it.base), ratio: scaled(1.0) }))
    };
    findings.kernels.iter().map(entry).collect()
}
