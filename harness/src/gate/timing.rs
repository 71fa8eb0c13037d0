//! Times the builds in turns.

use std::time::{Duration, Instant};

use anyhow::Result;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64;

use super::Comparison;
use super::cases::Case;
use super::evidence::{Evidence, Round};
use super::outcome::Measured;
use super::pinning::{Pin, current_cpu};
use super::protocol::Setup;
use super::side::Side;
use crate::console;
use crate::statistics::median;

/// Far shorter than a time slice or a neighbour's burst, so both builds meet the same machine.
const SAMPLE_NANOSECONDS: f64 = 1e5;
/// Long enough to hide the waking of the helpers.
const THREADED_SAMPLE_NANOSECONDS: f64 = 1e6;
/// A round gives a kernel this many samples' time on each side.
const TURNS: usize = 5;
const FEWEST_TURNS: usize = 3;

struct Track<'a> {
    case: &'a Case,
    evidence: Evidence,
    pace: Option<Pace>,
}

#[derive(Clone, Copy)]
struct Pace {
    warm: u64,
    times: u64,
    turns: usize,
}

pub fn measure<'a>(
    comparison: &Comparison,
    cases: &'a [Case],
    limit: Duration,
) -> Result<Vec<Measured>> {
    let Comparison { base, head, policy, .. } = comparison;
    let track = |case @ Case { name, .. }: &'a Case| {
        let evidence = Evidence::new(policy.threshold(name), policy.limit(name).0, cases.len());
        Track { case, evidence, pace: None }
    };
    let mut tracks: Vec<_> = cases.iter().map(track).collect();
    let started = Instant::now();
    let bar = console::step_progress("kernels settled", cases.len());
    let mut position = 0;
    let mut random = Pcg64::seed_from_u64(std::process::id().into());
    for round in 0.. {
        let mut open: Vec<_> = tracks.iter_mut().filter(|it| it.evidence.is_open()).collect();
        bar.set_position((cases.len() - open.len()) as u64);
        if open.is_empty() || (round > 0 && started.elapsed() >= limit) {
            break;
        }
        let setup = Setup { cpu: current_cpu(), ..comparison.setup.clone() };
        let mut builds = [(0, base), (1, head), (2, base)];
        builds.shuffle(&mut random);
        let sides = std::thread::scope(|scope| {
            let setup = &setup;
            let starting = builds
                .map(|(role, build)| scope.spawn(move || Ok((role, build.start_afresh(setup)?))));
            starting.map(|thread| thread.join().expect("it does not panic"))
        });
        let mut sides = sides.into_iter().collect::<Result<Vec<_>>>()?;
        let _pin = Pin::to(setup.cpu);
        open.shuffle(&mut random);
        for track in open.into_iter().take_while(|_| round == 0 || started.elapsed() < limit) {
            let found = take_turns(track, &mut sides, &mut position, &mut random)?;
            track.evidence.add(found);
        }
    }
    Ok(tracks.into_iter().map(|track| track.evidence.conclude()).collect())
}

/// Each side comes with its role: 0 is the base, 1 the head and 2 the control.
fn take_turns(
    track: &mut Track<'_>,
    sides: &mut [(usize, Side<'_>)],
    position: &mut usize,
    random: &mut Pcg64,
) -> Result<Round> {
    for (_, side) in sides.iter_mut() {
        side.prepare(track.case, false)?;
    }
    let pace = match track.pace {
        Some(pace) => pace,
        None => *track.pace.insert(find_pace(track.case, &mut sides[0].1, position)?),
    };
    let mut turns = vec![[0.0; 3]; pace.turns];
    for turn in &mut turns {
        sides.shuffle(random);
        for (role, side) in sides.iter_mut() {
            turn[*role] = side.time(pace.warm, pace.times, position)?;
        }
    }
    let middle = |pick: fn(&[f64; 3]) -> f64| {
        median(&turns.iter().map(pick).collect::<Vec<_>>()).expect("there is a turn")
    };
    Ok(Round {
        ratio: middle(|[base, head, _]| head / base),
        control: middle(|[base, _, again]| again / base),
        base_nanoseconds: middle(|[base, ..]| *base),
    })
}

fn find_pace(case: &Case, side: &mut Side<'_>, position: &mut usize) -> Result<Pace> {
    let wanted = if case.info.threaded { THREADED_SAMPLE_NANOSECONDS } else { SAMPLE_NANOSECONDS };
    let mut times = 1;
    let mut each = f64::INFINITY;
    for _ in 0..3 {
        each = each.min(side.time(0, times, position)?);
        times = (wanted / each).ceil() as u64;
    }
    let turns = (TURNS as f64 * wanted / each.max(wanted)).round() as usize;
    // The other builds have just emptied the caches. A long run refills them at no notable cost.
    let warm = if each > wanted { 0 } else { times.div_ceil(4) };
    Ok(Pace { warm, times, turns: turns.max(FEWEST_TURNS) })
}
