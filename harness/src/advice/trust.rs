//! Which measured speeds may support a recommendation.

use std::collections::HashMap;

use crate::bench::limit::Resource;
use crate::bench::results::{OURS, Row};

/// A machine's ceilings are measured too, and err by this much.
const CEILING_ERROR: f64 = 1.1;
/// Smaller weights may lie in the CPU's caches, where the bandwidth does not bind them.
const CACHED_BYTES: usize = 64 << 20;

/// A board, a device, a thread count, and whether it is that of arithmetic.
type Ceiling<'a> = (&'a str, tokscope_engine::Device, usize, bool);

/// For each ceiling, the two files that came nearest to it, or furthest past.
pub struct Trust<'a>(HashMap<Ceiling<'a>, Vec<(f64, &'a Row)>>);

fn key(row: &Row) -> Ceiling<'_> {
    let is_arithmetic = row.figures.limited_by == Some(Resource::Arithmetic);
    (&row.board, row.variant.device(), row.threads, is_arithmetic)
}

fn share_of_limit(row: &Row) -> Option<f64> {
    let may_be_cached = row.origin.weight_bytes.is_some_and(|bytes| bytes < CACHED_BYTES);
    let binds = !may_be_cached || row.figures.limited_by == Some(Resource::Arithmetic);
    Some(row.speed()? / row.figures.limit_tok_s.filter(|_| binds)?)
}

fn is_same_file(a: &Row, b: &Row) -> bool {
    (&a.model, &a.quant) == (&b.model, &b.quant)
}

impl<'a> Trust<'a> {
    pub fn of(rows: &[&'a Row]) -> Self {
        let mut nearest = HashMap::<_, Vec<(f64, &Row)>>::new();
        for &row in rows.iter().filter(|row| row.engine == OURS && !row.figures.doubtful) {
            let share = share_of_limit(row).filter(|share| *share <= CEILING_ERROR * CEILING_ERROR);
            let Some(share) = share else { continue };
            let known = nearest.entry(key(row)).or_default();
            known.push((share, row));
            known.sort_by(|a, b| b.0.total_cmp(&a.0));
            known.dedup_by(|a, b| is_same_file(a.1, b.1));
            known.truncate(2);
        }
        Self(nearest)
    }

    /// Why a row's speed is not to be believed.
    pub fn doubt(&self, row: &Row) -> Option<String> {
        let figures = &row.figures;
        if figures.doubtful || figures.conditions.iter().any(|it| !it.doubts.is_empty()) {
            // As in "throttled in 2 of 5 samples".
            let is_cause = |it: &&String| it.ends_with(" samples") && it.contains(" of ");
            let causes = figures.warnings.iter().filter(is_cause);
            let causes = Vec::from_iter(causes.map(String::as_str)).join(", ");
            return Some(if causes.is_empty() {
                "its samples were disturbed".into()
            } else {
                causes
            });
        }
        // If another file passes the ceiling too, it is the ceiling that was measured too low.
        let others =
            self.0.get(&key(row)).into_iter().flatten().filter(|it| !is_same_file(it.1, row));
        let ceiling = others.map(|it| it.0).fold(1.0, f64::max);
        let share = share_of_limit(row).filter(|share| *share > CEILING_ERROR * ceiling)?;
        Some(format!("{:.0}% of the machine's limit", 100.0 * share))
    }
}
