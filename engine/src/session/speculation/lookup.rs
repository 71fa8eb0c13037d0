//! Prompt lookup: drafts on the assumption that the text goes on as it did the last time that it
//! ended the same way.

/// Longer matches count as this long.
const LONGEST_MATCH: usize = 16;
/// How far one outcome moves an acceptance rate.
const LEARNING_RATE: f64 = 0.08;

pub(super) struct Lookup {
    /// For a match of 1, 2, 3 to 4, 5 to 8, and more tokens: how often the next one matched too.
    acceptances: [f64; 5],
    last_match_len: usize,
    /// All of the last draft, fed or not. Comparing it with the picks costs nothing.
    last_draft: Vec<u32>,
}

impl Default for Lookup {
    fn default() -> Self {
        Self { acceptances: [0.2, 0.4, 0.55, 0.7, 0.85], last_match_len: 0, last_draft: Vec::new() }
    }
}

fn class(matched: usize) -> usize {
    matched.min(LONGEST_MATCH).next_power_of_two().ilog2() as usize
}

/// An earlier copy of the text's end. Ordered by length, and then by lateness.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Match {
    len: usize,
    end: usize,
}

fn longest_match(tokens: &[u32]) -> Match {
    let mut best = Match::default();
    let last = tokens[tokens.len() - 1];
    for end in (1..tokens.len()).rev().filter(|&end| tokens[end - 1] == last) {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        best = best.max(Match { len: pairs.take_while(|(a, b)| a == b).count(), end });
        if best.len == LONGEST_MATCH {
            break;
        }
    }
    best
}

impl Lookup {
    /// Up to `most` tokens, each with its probability of being accepted if those before it are.
    pub fn propose(&mut self, tokens: &[u32], most: usize) -> (Vec<u32>, Vec<f64>) {
        let Match { len: matched, end } = longest_match(tokens);
        // A copy that reaches the end of the text goes on with itself.
        let draft: Vec<u32> = tokens[end..]
            .iter()
            .copied()
            .cycle()
            .take(if matched > 0 { most } else { 0 })
            .collect();
        let acceptances =
            (matched..).take(draft.len()).map(|matched| self.acceptances[class(matched)]).collect();
        self.last_match_len = matched;
        self.last_draft = draft.clone();
        (draft, acceptances)
    }

    pub fn update(&mut self, picked: &[u32]) {
        let draft = std::mem::take(&mut self.last_draft);
        for (matched, (drafted, picked)) in (self.last_match_len..).zip(draft.iter().zip(picked)) {
            let acceptance = &mut self.acceptances[class(matched)];
            *acceptance += LEARNING_RATE * (f64::from(drafted == picked) - *acceptance);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_and_then_the_latest_match_is_continued() {
        let draft = |tokens: &[u32]| Lookup::default().propose(tokens, 3).0;
        assert_eq!(draft(&[1, 2, 3, 4, 5, 9, 2, 6, 1, 2]), [3, 4, 5]);
        assert_eq!(draft(&[2, 3, 2, 4, 2]), [4, 2, 4]);
        assert!(draft(&[1, 2, 3]).is_empty() && draft(&[1]).is_empty());
    }
}
