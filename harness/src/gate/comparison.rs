//! Takes the suites of two builds from their first run to the verdict.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use itertools::{Itertools, izip};
use tokscope_verify::verdict::text::counted;

use super::options::Options;
use super::outcome::{Findings, Kernel, Measure, Verdict};
use super::policy::Policy;
use super::suites::{Names, Suite};
use super::{instructions, timing};
use crate::board::machine;
use crate::console;

pub struct Comparison {
    /// The base's and the head's.
    pub titles: [String; 2],
    pub suites: Vec<Box<dyn Suite>>,
    pub notes: Vec<String>,
    /// When the builds were ready.
    pub started: Instant,
}

impl Comparison {
    pub fn run(self, options: &Options) -> Result<Findings> {
        let Self { titles: [base, head], mut suites, mut notes, started } = self;
        let Options { policy, measure, .. } = options;
        let all = |pick: fn(&Names) -> &Vec<String>| {
            suites.iter().flat_map(|suite| pick(suite.names())).cloned().collect_vec()
        };
        let names = Names {
            shared: all(|it| &it.shared),
            added: all(|it| &it.added),
            removed: all(|it| &it.removed),
        };
        if names.shared.is_empty() {
            bail!("the two builds share no kernel to compare{}", why_none(&names, options, &notes));
        }
        notes.extend(idle_patterns(&names.shared, options));
        console::note(format_args!("comparing {}", counted(names.shared.len(), "kernel")));
        suites.retain(|suite| !suite.names().shared.is_empty());
        let outputs: Vec<_> = suites.iter_mut().map(|it| it.try_out(&mut notes)).try_collect()?;

        let left =
            Duration::from_secs(options.time_limit_seconds).saturating_sub(started.elapsed());
        let measured = match measure {
            Measure::Nanoseconds => timing::measure(&suites, policy, left)?,
            Measure::Instructions => {
                suites.iter().map(|suite| instructions::measure(&**suite, policy)).try_collect()?
            }
        };
        let mut kernels = Vec::new();
        for (suite, measured, outputs) in izip!(&suites, measured, outputs) {
            let mut judged = izip!(&suite.names().shared, &measured, outputs)
                .map(|(name, measured, output)| Kernel::of(name, measured, output, policy))
                .collect_vec();
            if *measure == Measure::Nanoseconds && options.setup.device.is_none() {
                let slower = measured.iter().positions(|it| it.verdict == Verdict::Fail);
                notes.extend(instructions::explain(&**suite, &mut judged, &slower.collect_vec()));
            }
            kernels.extend(judged);
        }
        notes.extend(needless_acceptances(&kernels, policy));
        Ok(Findings {
            verdict: kernels.iter().map(|it| it.verdict).max().unwrap_or(Verdict::Inconclusive),
            base,
            head,
            machine: machine::describe(),
            device: options.setup.device.clone().unwrap_or("cpu".into()),
            measure: *measure,
            seconds: started.elapsed().as_secs_f64(),
            smallest_change: kernels.iter().map(|it| it.smallest_change).fold(0.0, f64::max),
            kernels,
            added: names.added,
            removed: names.removed,
            notes: notes.into_iter().unique().collect(),
        })
    }
}

fn why_none(names: &Names, options: &Options, notes: &[String]) -> String {
    let lone = [("head", &names.added), ("base", &names.removed)];
    let lone = lone.into_iter().filter(|(_, names)| !names.is_empty());
    let lone = lone
        .map(|(role, names)| format!("only the {role} has {}", names.iter().take(3).join(", ")));
    let pattern = "--only takes patterns for a whole name, such as '*sort*' or '*/Q4_0/*'";
    let pattern = (!options.only.is_empty()).then(|| pattern.to_owned());
    lone.chain(pattern).chain(notes.iter().unique().cloned()).map(|it| format!("; {it}")).collect()
}

/// A misspelt name would otherwise go unnoticed. It may also be meant for another CPU.
fn idle_patterns(names: &[String], options: &Options) -> Vec<String> {
    let is_whole =
        options.only.is_empty() && options.kernels.is_none() && options.setup.device.is_none();
    let patterns = options.only.iter().chain(options.policy.patterns().filter(|_| is_whole));
    let idle = patterns.filter(|it| !names.iter().any(|name| it.matches(name)));
    idle.map(|pattern| format!("{pattern} matches no kernel here")).collect()
}

fn needless_acceptances(kernels: &[Kernel], policy: &Policy) -> Vec<String> {
    let is_unchanged =
        |it: &Kernel| it.same_output && it.change.ratio <= policy.threshold(&it.name);
    let needless = policy.accept.iter().filter(|entry| {
        let mut matching = kernels.iter().filter(|it| entry.name.matches(&it.name)).peekable();
        matching.peek().is_some() && matching.all(is_unchanged)
    });
    let advice = "was not needed; remove it once the base has the change";
    needless.map(|entry| format!("the [[accept]] of {} {advice}", entry.name)).collect()
}
