//! The cases of a program that speaks the sampling protocol.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::Itertools;
use tokscope_gate::protocol::{CaseInfo, Catalogue, GPU_SET, Setup};

use super::speaker::Speaker;
use super::{Counter, Names, Pace, Side, Suite};
use crate::gate::callgrind::{self, Profile};
use crate::gate::launch::Launch;
use crate::gate::options::Options;
use crate::gate::outcome::Measure;
use crate::storage;

/// Far shorter than a time slice or a neighbour's burst, so both builds meet the same machine.
const SAMPLE_NANOSECONDS: f64 = 1e5;
/// Long enough to hide the waking of the helpers.
const THREADED_SAMPLE_NANOSECONDS: f64 = 1e6;
/// A round gives a kernel this many samples' time on each side.
const TURNS: usize = 5;
const FEWEST_TURNS: usize = 3;
/// Callgrind counts the instructions inside a function with such a name.
const SAMPLED_FUNCTIONS: [&str; 2] = ["*::sampled_runs", "tokscope_sampled_runs"];
const COUNTED_RUNS: u64 = 2;

#[derive(Clone)]
pub struct Case {
    /// Such as `avx2/Q4_0/decode/hot`.
    pub name: String,
    pub set: String,
    pub info: CaseInfo,
}

pub struct Program {
    builds: [Launch; 2],
    setup: Setup,
    names: Names,
    cases: Vec<Case>,
    /// As each build states it.
    pub commits: [Option<String>; 2],
}

impl Program {
    pub fn open(builds: [Launch; 2], options: &Options, notes: &mut Vec<String>) -> Result<Self> {
        let [base, head] = builds.each_ref().map(|it| Speaker::start(it, &options.setup));
        let [base, head] = [base?.1, head?.1];
        if options.setup.device.is_some() {
            for (build, catalogue) in builds.iter().zip([&base, &head]) {
                let has_gpu = catalogue.sets.iter().all(|set| set.starts_with(GPU_SET));
                ensure!(has_gpu, "{} has no kernels for a GPU; leave out --device", build.title);
                notes.extend(catalogue.adapter.iter().map(|it| format!("{}: {it}", build.title)));
            }
        }
        let (mut names, mut cases) = matched([&base, &head], options)?;
        if options.measure == Measure::Instructions {
            let [base, head] = catalogues_under_valgrind(&builds, &options.setup)?;
            let (counted, counted_cases) = matched([&base, &head], options)?;
            let is_counted = |set: &str| counted_cases.iter().any(|it| it.set == set);
            notes.extend(hidden_sets(cases.iter().filter(|case| !is_counted(&case.set))));
            (names.shared, cases) = (counted.shared, counted_cases);
        }
        let setup = options.setup.clone();
        Ok(Self { builds, setup, names, cases, commits: [base.commit, head.commit] })
    }

    /// Waiting threads spin, for no fixed number of instructions.
    fn counting_setup(&self) -> Setup {
        Setup { threads: 1, ..self.setup.clone() }
    }
}

/// Cases that use several threads run only on the fastest set that both builds have.
fn matched([base, head]: [&Catalogue; 2], options: &Options) -> Result<(Names, Vec<Case>)> {
    let chosen_set = options.kernels.as_deref();
    let is_chosen = |set: &&String| chosen_set.is_none_or(|name| name.eq_ignore_ascii_case(set));
    let common = || head.sets.iter().filter(|set| base.sets.contains(set));
    let fastest = common().find(is_chosen);
    ensure!(
        common().next().is_some(),
        "the two builds share no kernel set: the base has {:?}, and the head {:?}",
        base.sets,
        head.sets
    );
    ensure!(
        fastest.is_some(),
        "the two builds share no kernel set `{}` here; choose from: {}",
        chosen_set.unwrap_or_default(),
        common().join(", ")
    );
    let all = [base, head].map(|catalogue| {
        let cases = catalogue.sets.iter().filter(is_chosen).flat_map(|set| {
            let infos =
                catalogue.cases.iter().filter(move |info| !info.threaded || Some(set) == fastest);
            infos.map(move |info| Case {
                name: format!("{set}/{}", info.name),
                set: set.clone(),
                info: info.clone(),
            })
        });
        cases.collect_vec()
    });
    let names = all.each_ref().map(|cases| cases.iter().map(|it| it.name.clone()).collect());
    let names = Names::of(names, &options.only);
    // The base's tolerance holds, so that a change cannot excuse itself.
    let of_base: HashMap<_, _> = all[0].iter().map(|case| (&case.name, case)).collect();
    let cases = names.shared.iter().map(|name| of_base[name].clone()).collect();
    Ok((names, cases))
}

fn catalogues_under_valgrind(builds: &[Launch; 2], setup: &Setup) -> Result<[Catalogue; 2]> {
    let folder = storage::temporary_folder()?;
    let [base, head] = builds.each_ref().map(|build| {
        Speaker::start(&callgrind::around(build, &[], folder.path(), None), setup).map(|it| it.1)
    });
    Ok([base?, head?])
}

/// An interpreter has none, and would take a minute under valgrind to show it. A shell may start one that has.
fn may_have_sampled_function(Launch { program, .. }: &Launch) -> bool {
    let bytes = std::fs::read(program).unwrap_or_default();
    let is_shell =
        program.ends_with("sh") || program.ends_with("bash") || bytes.starts_with(b"#!/bin/");
    is_shell || memchr::memmem::find(&bytes, b"sampled_runs").is_some()
}

fn hidden_sets<'a>(cases: impl Iterator<Item = &'a Case>) -> Option<String> {
    let sets = cases.map(|case| &case.set).unique().join(" or ");
    (!sets.is_empty()).then(|| format!("valgrind cannot run {sets}"))
}

impl Suite for Program {
    fn names(&self) -> &Names {
        &self.names
    }

    fn try_out(&mut self, _: &mut Vec<String>) -> Result<Vec<Option<String>>> {
        let [base, head] = self.builds.each_ref().map(|it| Speaker::start(it, &self.setup));
        let [mut base, mut head] = [base?.0, head?.0];
        let difference = |case: &Case| {
            Ok(match distance(&base.prepare(case, true)?, &head.prepare(case, true)?) {
                distance if distance <= case.info.tolerance => None,
                f64::INFINITY => Some("the output has another length, or is not finite".into()),
                distance => Some(format!("the output differs by {distance:.1e}")),
            })
        };
        self.cases.iter().map(difference).collect()
    }

    fn begin_round(&self, _: &mut [usize]) {
        self.builds.iter().for_each(Launch::renew);
    }

    fn start(&self, build: usize, _: &[usize], cpu: Option<usize>) -> Result<Box<dyn Side + '_>> {
        let setup = Setup { cpu, ..self.setup.clone() };
        let speaker = Speaker::start_afresh(&self.builds[build], &setup)?;
        Ok(Box::new(Running { speaker, cases: &self.cases }))
    }

    fn is_pinned(&self) -> bool {
        true
    }

    fn countable(&self, cases: &[usize]) -> Result<(Vec<usize>, Option<String>)> {
        ensure!(
            self.builds.iter().all(may_have_sampled_function),
            "the program has no function named `tokscope_sampled_runs`"
        );
        let catalogues = catalogues_under_valgrind(&self.builds, &self.counting_setup())?;
        let runs =
            |case: &usize| catalogues.iter().all(|it| it.sets.contains(&self.cases[*case].set));
        let (countable, hidden): (Vec<_>, Vec<_>) = cases.iter().copied().partition(runs);
        Ok((countable, hidden_sets(hidden.iter().map(|&case| &self.cases[case]))))
    }

    fn counter(&self, build: usize, limit: Option<Duration>) -> Result<Counter<'_>> {
        let build = &self.builds[build];
        let folder = storage::temporary_folder()?;
        let options = ["toggle-collect", "dump-after"].iter().cartesian_product(SAMPLED_FUNCTIONS);
        let options = options.map(|(option, name)| format!("--{option}={name}")).collect_vec();
        let launch = callgrind::around(build, &options, folder.path(), limit);
        let (mut speaker, _) = Speaker::start(&launch, &self.counting_setup())?;
        Ok(Box::new(move |case| {
            speaker.prepare(&self.cases[case], false)?;
            speaker.time(0, COUNTED_RUNS, &mut 0)?;
            Profile::take(folder.path(), COUNTED_RUNS, build)
        }))
    }
}

struct Running<'a> {
    speaker: Speaker,
    cases: &'a [Case],
}

impl Side for Running<'_> {
    fn prepare(&mut self, case: usize) -> Result<()> {
        self.speaker.prepare(&self.cases[case], false).map(drop)
    }

    fn pace(&mut self, case: usize, position: &mut usize) -> Result<Pace> {
        let is_threaded = self.cases[case].info.threaded;
        let wanted = if is_threaded { THREADED_SAMPLE_NANOSECONDS } else { SAMPLE_NANOSECONDS };
        let mut times = 1;
        let mut each = f64::INFINITY;
        for _ in 0..3 {
            each = each.min(self.speaker.time(0, times, position)?.max(1.0 / times as f64));
            times = (wanted / each).ceil() as u64;
        }
        let turns = (TURNS as f64 * wanted / each.max(wanted)).round() as usize;
        // The other builds have just emptied the caches. A long run refills them at no notable cost.
        let warm = if each > wanted { 0 } else { times.div_ceil(4) };
        Ok(Pace { warm, times, turns: turns.max(FEWEST_TURNS) })
    }

    fn time(&mut self, case: usize, pace: Pace, position: &mut usize) -> Result<f64> {
        let each = self.speaker.time(pace.warm, pace.times, position)?;
        let name = &self.cases[case].name;
        ensure!(
            each > 0.0,
            "{name} measured no time; is its clock fine enough, and its result kept from the optimiser?"
        );
        Ok(each)
    }
}

/// The length of the difference over that of the base's output; infinite for another shape, or for
/// a value that is not finite in one of them.
fn distance(base: &[f32], head: &[f32]) -> f64 {
    let mut difference = 0.0;
    let mut length = f64::MIN_POSITIVE;
    for (&base, &head) in base.iter().zip(head).filter(|(a, b)| !(a.is_nan() && b.is_nan())) {
        difference += (f64::from(base) - f64::from(head)).powi(2);
        length += f64::from(base).powi(2);
    }
    let distance = (difference / length).sqrt();
    if base.len() == head.len() && distance.is_finite() { distance } else { f64::INFINITY }
}
