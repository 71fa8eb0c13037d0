//! What the gate found.

use serde::{Deserialize, Serialize};

use super::policy::Policy;

/// Ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    Inconclusive,
    Fail,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Nanoseconds,
    Instructions,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Interval {
    pub ratio: f64,
    pub low: f64,
    pub high: f64,
}

impl Interval {
    pub fn exactly(ratio: f64) -> Self {
        Self { ratio, low: ratio, high: ratio }
    }
}

/// One kernel's speed.
pub struct Measured {
    pub change: Interval,
    pub control: Interval,
    pub verdict: Verdict,
    /// The cost of one run.
    pub base: f64,
    pub rounds: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Kernel {
    pub name: String,
    /// The head over the base.
    #[serde(flatten)]
    pub change: Interval,
    pub verdict: Verdict,
    pub note: Option<String>,
    /// The ratio above which it fails.
    pub limit: f64,
    /// The least change, as a share, that the interval could have told from none.
    pub smallest_change: f64,
    /// The base over itself.
    pub control: Interval,
    pub base: f64,
    pub head: f64,
    pub rounds: usize,
    /// Also true where outputs are not compared.
    pub same_output: bool,
    /// Counted for a kernel that was too slow.
    pub instructions: Option<Counts>,
}

/// The instructions of one run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Counts {
    pub base: f64,
    pub head: f64,
    pub ratio: f64,
    /// The two agree as closely as two counts of one build do.
    pub unchanged: bool,
    /// Where most of the added instructions are.
    pub function: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Findings {
    pub verdict: Verdict,
    pub base: String,
    pub head: String,
    pub machine: String,
    pub device: String,
    pub measure: Measure,
    pub seconds: f64,
    /// The largest of the kernels'.
    pub smallest_change: f64,
    pub kernels: Vec<Kernel>,
    pub added: Vec<String>,
    pub removed: Vec<String>,
    pub notes: Vec<String>,
}

impl Kernel {
    /// `difference` says how the two builds' outputs differ, if they do.
    pub fn of(
        name: &str,
        measured: &Measured,
        difference: Option<String>,
        policy: &Policy,
    ) -> Self {
        let &Measured { change, control, base, rounds, .. } = measured;
        let name = name.to_owned();
        let same_output = difference.is_none();
        let threshold = policy.threshold(&name);
        let (limit, raised) = policy.limit(&name);
        let excuse = policy.accepted_output(&name);
        let verdict =
            if same_output || excuse.is_some() { measured.verdict } else { Verdict::Fail };
        let allowed = format!("{:.1}%", 100.0 * (limit - 1.0)).replace(".0%", "%");
        let speed = match (measured.verdict, raised) {
            (Verdict::Fail, _) => Some(format!("slower by more than {allowed}")),
            (Verdict::Inconclusive, _) if control.low > 1.0 || control.high < 1.0 => {
                Some("the base differs from itself".into())
            }
            (Verdict::Inconclusive, _) if change.low > limit => Some("suspect, unconfirmed".into()),
            (Verdict::Inconclusive, _) => Some("too noisy".into()),
            _ if change.high > limit => Some(format!("at its limit of {allowed}")),
            (_, Some(entry)) if change.ratio > threshold => {
                Some(format!("accepted: {}", entry.reason))
            }
            _ => (change.high < threshold.recip()).then(|| "faster".into()),
        };
        let output = difference.map(|difference| match excuse {
            Some(entry) => format!("changed output accepted: {}", entry.reason),
            None => difference,
        });
        let note = output.into_iter().chain(speed).reduce(|first, second| first + "; " + &second);
        let head = base * change.ratio;
        let smallest_change = change.high / change.ratio - 1.0;
        Self {
            name,
            change,
            verdict,
            note,
            limit,
            smallest_change,
            control,
            base,
            head,
            rounds,
            same_output,
            instructions: None,
        }
    }

    /// Adds what the counts say about a slowdown to the note.
    pub fn explain(&mut self, counts: Counts) {
        let percent = 100.0 * (counts.ratio - 1.0);
        let finding = match percent > 0.0 {
            _ if counts.unchanged => {
                "its instruction count is unchanged: suspect memory or layout".into()
            }
            true => format!("{percent:.1}% more instructions"),
            false => format!("{:.1}% fewer instructions", -percent),
        };
        let place = counts.function.as_ref().map(|name| format!(", most in {}", short_name(name)));
        let finding = finding + &place.unwrap_or_default();
        self.note = Some(itertools::join(self.note.iter().chain([&finding]), "; "));
        self.instructions = Some(counts);
    }
}

/// The end of a long path, which says the most.
fn short_name(function: &str) -> &str {
    const LONGEST: usize = 40;
    let tails = function.match_indices("::").map(|(at, _)| &function[at + 2..]);
    [function].into_iter().chain(tails).find(|it| it.len() <= LONGEST).unwrap_or(function)
}
