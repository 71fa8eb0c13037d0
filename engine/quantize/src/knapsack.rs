//! Chooses one option for each item, for the least cost within a size.

use itertools::Itertools;

/// The range of sizes is cut into so many steps. Each item wastes less than one.
const STEPS: usize = 1 << 17;

/// One way to store an item.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub bytes: usize,
    pub cost: f64,
}

/// The best choices for every size.
pub struct Knapsack<'a> {
    items: &'a [Vec<Choice>],
    step: usize,
    /// For each item and each number of steps, its option in the best choice for the items up to it.
    best: Vec<Vec<u8>>,
}

fn smallest(options: &[Choice]) -> usize {
    options.iter().map(|it| it.bytes).min().expect("an item has an option")
}

impl<'a> Knapsack<'a> {
    /// An item has at most 256 options.
    pub fn new(items: &'a [Vec<Choice>]) -> Self {
        let spare = |options: &Vec<Choice>| {
            options.iter().map(|it| it.bytes - smallest(options)).max().unwrap_or(0)
        };
        let step = items.iter().map(spare).sum::<usize>().div_ceil(STEPS).max(1);
        let mut knapsack = Self { items, step, best: Vec::new() };
        let mut costs = vec![0.0; STEPS + items.len() + 1];
        for options in items {
            let mut next = vec![f64::INFINITY; costs.len()];
            let mut best = vec![0; costs.len()];
            // Of equally good options, the smallest wins.
            for (index, option) in options.iter().enumerate().sorted_by_key(|(_, it)| it.bytes) {
                let steps = knapsack.steps_of(options, index);
                for ((next, best), cost) in
                    next[steps..].iter_mut().zip(&mut best[steps..]).zip(&costs)
                {
                    if cost + option.cost < *next {
                        (*next, *best) = (cost + option.cost, index as u8);
                    }
                }
            }
            costs = next;
            knapsack.best.push(best);
        }
        knapsack
    }

    fn steps_of(&self, options: &[Choice], index: usize) -> usize {
        (options[index].bytes - smallest(options)).div_ceil(self.step)
    }

    /// Each item's option. Where nothing fits `bytes`, they are the smallest.
    pub fn choose(&self, bytes: usize) -> Vec<usize> {
        let least: usize = self.items.iter().map(|options| smallest(options)).sum();
        let mut steps = (bytes.saturating_sub(least) / self.step).min(STEPS + self.items.len());
        let mut chosen = vec![0; self.items.len()];
        for (item, options) in self.items.iter().enumerate().rev() {
            chosen[item] = self.best[item][steps].into();
            steps -= self.steps_of(options, chosen[item]);
        }
        chosen
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_choice_fits_and_no_other_is_better_by_more_than_the_rounding_of_sizes() {
        let mut random = rand_pcg::Pcg64::seed_from_u64(0);
        for largest in [50, 1 << 30] {
            let mut choice =
                |_| Choice { bytes: random.random_range(1..largest), cost: random.random() };
            let items: Vec<Vec<_>> =
                (1..=5).map(|count| (0..count).map(&mut choice).collect()).collect();
            let total = |chosen: Vec<&Choice>| {
                chosen.iter().fold((0, 0.0), |sum, it| (sum.0 + it.bytes, sum.1 + it.cost))
            };
            let all: Vec<_> = items.iter().multi_cartesian_product().map(total).collect();
            let knapsack = Knapsack::new(&items);
            let waste = (knapsack.step - 1) * (items.len() + 1);
            for &(limit, _) in &all {
                let chosen = items.iter().zip(knapsack.choose(limit)).map(|(it, at)| &it[at]);
                let (bytes, cost) = total(chosen.collect());
                assert!(bytes <= limit);
                assert!(!all.iter().any(|other| other.0 + waste <= limit && other.1 < cost));
            }
        }
    }
}
