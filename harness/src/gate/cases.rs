//! Which cases two builds are compared on.

use anyhow::{Result, ensure};

use super::policy::Pattern;
use super::protocol::{CaseInfo, Catalogue};

#[derive(Clone)]
pub struct Case {
    /// Such as `avx2/Q4_0/decode/hot`.
    pub name: String,
    pub set: String,
    pub info: CaseInfo,
}

pub struct Matched {
    pub shared: Vec<Case>,
    pub added: Vec<String>,
    pub removed: Vec<String>,
}

/// Cases that use several threads run only on the fastest set that both builds have.
pub fn matched(
    [base, head]: [&Catalogue; 2],
    chosen_set: Option<&str>,
    only: &[Pattern],
) -> Result<Matched> {
    let is_chosen = |set: &&String| chosen_set.is_none_or(|name| name.eq_ignore_ascii_case(set));
    let common = || head.sets.iter().filter(|set| base.sets.contains(set));
    let fastest = common().find(is_chosen);
    ensure!(
        fastest.is_some(),
        "the two builds share no kernel set `{}` here; choose from: {}",
        chosen_set.unwrap_or_default(),
        common().map(String::as_str).collect::<Vec<_>>().join(", ")
    );
    let [base, head] = [base, head].map(|catalogue| {
        let cases = catalogue.sets.iter().filter(is_chosen).flat_map(|set| {
            let infos =
                catalogue.cases.iter().filter(move |info| !info.threaded || Some(set) == fastest);
            infos.map(move |info| Case {
                name: format!("{set}/{}", info.name),
                set: set.clone(),
                info: info.clone(),
            })
        });
        let is_wanted = |name: &str| only.is_empty() || only.iter().any(|it| it.matches(name));
        cases.filter(|case| is_wanted(&case.name)).collect::<Vec<_>>()
    });
    let has = |cases: &[Case], case: &Case| cases.iter().any(|other| other.name == case.name);
    let lacking = |from: &[Case], other: &[Case]| {
        from.iter().filter(|case| !has(other, case)).map(|case| case.name.clone()).collect()
    };
    let (added, removed) = (lacking(&head, &base), lacking(&base, &head));
    // The base's tolerance holds, so that a change cannot excuse itself.
    let shared: Vec<_> = base.into_iter().filter(|case| has(&head, case)).collect();
    ensure!(
        !shared.is_empty(),
        "the two builds share no kernel to compare; --only takes patterns such as '*/Q4_0/*' or '*/rms_norm'"
    );
    Ok(Matched { shared, added, removed })
}

/// The length of the difference over that of the base's output; infinite for another shape, or for
/// a value that is not finite in one of them.
pub fn distance(base: &[f32], head: &[f32]) -> f64 {
    let mut difference = 0.0;
    let mut length = f64::MIN_POSITIVE;
    for (&base, &head) in base.iter().zip(head).filter(|(a, b)| !(a.is_nan() && b.is_nan())) {
        difference += (f64::from(base) - f64::from(head)).powi(2);
        length += f64::from(base).powi(2);
    }
    let distance = (difference / length).sqrt();
    if base.len() == head.len() && distance.is_finite() { distance } else { f64::INFINITY }
}
