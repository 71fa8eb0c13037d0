//! Measures one cell on several engines, taking turns so that all meet the same noise.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use itertools::Itertools;

use super::measurement::{Measurement, Method};
use super::peer::{self, Setting};
use crate::board::timed_out;
use crate::statistics::median;

/// A setting is dropped once another is this many times as fast, after the first turn, the second
/// and so on. One turn can be off by tens of percent.
const LEADS: [f64; 5] = [1.5, 1.15, 1.05, 1.05, 1.0];
/// An engine may take doubtful samples again this often, for each turn that was asked for.
const RETAKES_PER_TURN: usize = 3;

pub struct Contest {
    pub ours: Result<Measurement>,
    /// Each peer at its fastest setting. Its samples pair up with our first ones.
    pub theirs: Vec<(Setting, Result<Measurement>)>,
}

/// Asks for one sample.
pub struct Turn<'a> {
    /// The peer's number, or `None` for ours.
    pub peer: Option<usize>,
    pub setting: &'a Setting,
    pub method: Method,
    pub is_first: bool,
}

type Take<'a> = &'a dyn Fn(Turn<'_>) -> Result<Measurement>;

/// One engine. It has the cell's time limit, for all its turns together.
struct Side<'a> {
    peer: Option<usize>,
    method: Method,
    take: Take<'a>,
    /// The settings that are still in the running.
    trials: Vec<(Setting, Measurement)>,
    failures: Vec<(Setting, anyhow::Error)>,
    spent: Duration,
    /// Samples asked for, retakes included.
    attempts: usize,
    retakes: usize,
    is_out_of_time: bool,
    has_failed: bool,
}

/// `peers` has the settings of each.
pub fn run(method: Method, peers: &[&[Setting]], take: Take<'_>) -> Contest {
    let side =
        |(peer, settings): (usize, &&[Setting])| Side::new(Some(peer), settings, method, take);
    let mut sides = peers.iter().enumerate().map(side).collect_vec();
    // Ours runs in the middle, and the order is reversed every turn.
    let middle = sides.len() / 2;
    sides.insert(middle, Side::new(None, &[Setting::new()], method, take));
    let has_time = |side: &Side<'_>| side.spent <= method.time_limit() / 2;
    for turn in 0..method.repetitions {
        // A peer's sample is of no use without ours.
        let goes_on = sides[middle].trials.is_empty() || has_time(&sides[middle]);
        let mut order = sides.iter_mut().collect_vec();
        if turn % 2 == 1 {
            order.reverse();
        }
        for side in order {
            side.is_out_of_time |= !goes_on || !has_time(side);
            if !side.is_out_of_time && !side.has_failed {
                side.take_turn(turn);
                side.drop_slow_settings(turn);
            }
        }
    }
    let (_, ours) = sides.remove(middle).finish();
    Contest { ours, theirs: sides.into_iter().map(Side::finish).collect() }
}

impl<'a> Side<'a> {
    fn new(peer: Option<usize>, settings: &[Setting], method: Method, take: Take<'a>) -> Self {
        Self {
            peer,
            method,
            take,
            trials: settings.iter().map(|it| (it.clone(), Measurement::default())).collect(),
            failures: Vec::new(),
            spent: Duration::ZERO,
            attempts: 0,
            retakes: 0,
            is_out_of_time: false,
            has_failed: false,
        }
    }

    fn take_turn(&mut self, turn: usize) {
        // So that no setting is always the first.
        if turn > 0 {
            self.trials.reverse();
        }
        let settings = self.trials.len();
        let is_settled = self.peer.is_some() && turn > 0 && settings == 1;
        for (setting, mut so_far) in std::mem::take(&mut self.trials) {
            match self.clean_sample(&setting, turn, settings) {
                Ok(sample) => {
                    so_far.absorb(sample);
                    self.trials.push((setting, so_far));
                }
                // A peer's earlier samples still count.
                Err(cause) if is_settled => {
                    so_far.warnings.push(format!("it failed after {turn} samples: {cause:#}"));
                    self.trials.push((setting, so_far));
                    self.has_failed = true;
                }
                Err(cause) => self.failures.push((setting, cause)),
            }
        }
    }

    /// It stays doubtful if the retakes are used up, or would cost a later turn its time.
    fn clean_sample(
        &mut self,
        setting: &Setting,
        turn: usize,
        settings: usize,
    ) -> Result<Measurement> {
        let repetitions = self.method.repetitions;
        let mut sample = self.sample(setting, turn == 0)?;
        loop {
            let samples_left = (repetitions - turn) * settings;
            let needed = self.spent.mul_f64(samples_left as f64 / self.attempts as f64);
            let has_time = self.spent + needed <= self.method.time_limit() / 2;
            let may_retake = has_time && self.retakes < RETAKES_PER_TURN * repetitions;
            if !sample.is_doubtful() || sample.io_bound || !may_retake {
                return Ok(sample);
            }
            self.retakes += 1;
            let retried = sample.retried + 1;
            sample = self.sample(setting, false)?;
            sample.retried += retried;
        }
    }

    /// The worker itself tries once more if it has doubts, which spares ours loading again.
    fn sample(&mut self, setting: &Setting, is_first: bool) -> Result<Measurement> {
        let limit = self.method.time_limit();
        if self.spent >= limit {
            return Err(anyhow!(timed_out(limit)));
        }
        let time_limit_seconds = limit.as_secs() - self.spent.as_secs();
        let method = Method { repetitions: 1, time_limit_seconds, ..self.method };
        let started = Instant::now();
        let outcome = (self.take)(Turn { peer: self.peer, setting, method, is_first });
        self.spent += started.elapsed();
        let sample = outcome?;
        self.attempts += 1;
        self.retakes += sample.retried;
        Ok(sample)
    }

    /// Goes by each setting's best sample, since noise only slows.
    fn drop_slow_settings(&mut self, turn: usize) {
        let best = |found: &Measurement| found.speeds().into_iter().fold(0.0, f64::max);
        let top = self.trials.iter().map(|(_, found)| best(found)).fold(0.0, f64::max);
        let lead = LEADS[turn.min(LEADS.len() - 1)];
        self.trials
            .retain(|(_, found)| best(found) * lead >= top || (turn == 0 && found.is_doubtful()));
    }

    fn finish(mut self) -> (Setting, Result<Measurement>) {
        let speed = |found: &Measurement| median(&found.speeds()).unwrap_or(0.0);
        let fastest =
            self.trials.into_iter().max_by(|(_, a), (_, b)| speed(a).total_cmp(&speed(b)));
        let Some((setting, mut found)) = fastest else {
            let (setting, cause) = self.failures.swap_remove(0);
            return (setting, Err(cause));
        };
        if self.is_out_of_time {
            found
                .warnings
                .push(format!("the time limit allowed only {} samples", found.samples.len()));
        }
        for (other, cause) in self.failures {
            found
                .warnings
                .push(format!("its setting {} failed: {cause:#}", peer::describe(&other)));
        }
        (setting, Ok(found))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::bench::measurement::Sample;

    /// `script` gives a sample's speed and whether it is doubtful, from the setting's name and the
    /// number of its earlier samples. Also returns the names in the order that they ran.
    fn contest(
        method: Method,
        peers: &[&str],
        script: impl Fn(char, usize) -> Result<(f64, bool)>,
    ) -> (Contest, String) {
        let order = RefCell::new(String::new());
        let settings = |names: &&str| names.chars().map(|name| vec![name.into()]).collect_vec();
        let peers = peers.iter().map(settings).collect_vec();
        let found = run(method, &peers.iter().map(Vec::as_slice).collect_vec(), &|turn| {
            let name = turn.setting.concat().chars().next().unwrap_or('-');
            let earlier = order.borrow().matches(name).count();
            order.borrow_mut().push(name);
            let (tok_s, is_doubtful) = script(name, earlier)?;
            let mut sample = Sample { tok_s, ..Sample::default() };
            sample.conditions.doubts.extend(is_doubtful.then(|| "steal time".into()));
            Ok(Measurement { samples: vec![sample], ..Measurement::default() })
        });
        (found, order.take())
    }

    fn turns(repetitions: usize) -> Method {
        Method { repetitions, ..Method::default() }
    }

    #[test]
    fn ours_runs_in_the_middle_of_an_order_that_reverses() {
        let (_, order) = contest(turns(3), &["a", "bc"], |_, _| Ok((1.0, false)));
        assert_eq!(order, "a-bccb-aa-bc");
    }

    #[test]
    fn the_slower_a_setting_is_the_sooner_it_is_dropped() {
        let (found, order) = contest(turns(9), &["abcde"], |name, earlier| match (name, earlier) {
            ('a', _) => Ok((50.0, false)),
            ('b', _) => Ok((80.0, false)),
            ('c', _) => Ok((99.0, false)),
            // The fastest has a bad first turn.
            ('d', 0) => Ok((70.0, false)),
            ('e', _) => Err(anyhow!("no such flag")),
            _ => Ok((100.0, false)),
        });
        assert_eq!(['a', 'b', 'c', 'd', 'e'].map(|it| order.matches(it).count()), [1, 2, 5, 9, 1]);
        let (setting, fastest) = &found.theirs[0];
        assert_eq!(setting, &["d"]);
        assert_eq!(fastest.as_ref().unwrap().warnings, ["its setting e failed: no such flag"]);
    }

    #[test]
    fn doubtful_samples_are_retaken_until_clean_but_not_for_ever() {
        let (found, order) = contest(turns(9), &["a", "b"], |name, earlier| {
            let is_doubtful = name == 'b' || (name == 'a' && (2..7).contains(&earlier));
            Ok((if is_doubtful { 1.0 } else { 2.0 }, is_doubtful))
        });
        let [a, b] = [0, 1].map(|peer| found.theirs[peer].1.as_ref().unwrap());
        assert_eq!((a.speeds(), a.retried, a.is_doubtful()), (vec![2.0; 9], 5, false));
        assert_eq!((b.samples.len(), b.retried, b.is_doubtful()), (9, 27, true));
        assert_eq!(order.matches('-').count(), 9);
    }

    #[test]
    fn a_peer_that_fails_late_keeps_its_samples_but_we_do_not() {
        let script =
            |_, earlier| if earlier < 2 { Ok((1.0, false)) } else { Err(anyhow!("crash")) };
        let (found, _) = contest(turns(5), &["a"], script);
        let theirs = found.theirs[0].1.as_ref().unwrap();
        assert_eq!(theirs.warnings, ["it failed after 2 samples: crash"]);
        assert!(theirs.samples.len() == 2 && found.ours.is_err());
    }

    #[test]
    fn a_peer_that_runs_out_of_time_stops_alone() {
        let method = Method { time_limit_seconds: 2, ..turns(3) };
        let (found, order) = contest(method, &["a", "b"], |name, _| {
            std::thread::sleep(Duration::from_millis(if name == 'a' { 1100 } else { 0 }));
            Ok((1.0, name == 'a'))
        });
        assert_eq!(order, "a-bb--b");
        let slow = found.theirs[0].1.as_ref().unwrap();
        assert_eq!(slow.warnings, ["the time limit allowed only 1 samples"]);
    }
}
