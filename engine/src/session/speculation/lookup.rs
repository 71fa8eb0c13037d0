//! Guesses that the text goes on as it did the last time that it ended the same way.

/// Longer matches count as this long.
const LONGEST_MATCH: usize = 16;
/// How far one outcome moves a chance.
const LEARNING_RATE: f64 = 0.08;

pub(super) struct Lookup {
    /// For a match of 1, 2, 3 to 4, 5 to 8, and more tokens: how often the next one matched too.
    chances: [f64; 5],
    /// The last match's length and its whole guess, fed or not. Checking one costs nothing.
    last: (usize, Vec<u32>),
}

impl Default for Lookup {
    fn default() -> Self {
        Self { chances: [0.2, 0.4, 0.55, 0.7, 0.85], last: Default::default() }
    }
}

fn class(matched: usize) -> usize {
    matched.min(LONGEST_MATCH).next_power_of_two().ilog2() as usize
}

/// The length and the end of the longest earlier copy of the text's end; of equals, the latest.
fn longest_match(tokens: &[u32]) -> (usize, usize) {
    let (mut best, last) = ((0, 0), tokens[tokens.len() - 1]);
    for end in (1..tokens.len()).rev().filter(|&end| tokens[end - 1] == last) {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        best = best.max((pairs.take_while(|(a, b)| a == b).count(), end));
        if best.0 == LONGEST_MATCH {
            break;
        }
    }
    best
}

impl Lookup {
    /// Up to `most` tokens, each with its chance of being right if those before it are.
    pub fn guess(&mut self, tokens: &[u32], most: usize) -> (Vec<u32>, Vec<f64>) {
        let (matched, end) = longest_match(tokens);
        // A copy that reaches the end of the text goes on with itself.
        let guess: Vec<u32> = tokens[end..]
            .iter()
            .copied()
            .cycle()
            .take(if matched > 0 { most } else { 0 })
            .collect();
        let chances =
            (matched..).take(guess.len()).map(|matched| self.chances[class(matched)]).collect();
        self.last = (matched, guess.clone());
        (guess, chances)
    }

    pub fn learn(&mut self, picked: &[u32]) {
        let (first, guess) = std::mem::take(&mut self.last);
        for (matched, (guessed, picked)) in (first..).zip(guess.iter().zip(picked)) {
            let chance = &mut self.chances[class(matched)];
            *chance += LEARNING_RATE * (f64::from(guessed == picked) - *chance);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_and_then_the_latest_match_is_continued() {
        let guess = |tokens: &[u32]| Lookup::default().guess(tokens, 3).0;
        assert_eq!(guess(&[1, 2, 3, 4, 5, 9, 2, 6, 1, 2]), [3, 4, 5]);
        assert_eq!(guess(&[2, 3, 2, 4, 2]), [4, 2, 4]);
        assert!(guess(&[1, 2, 3]).is_empty() && guess(&[1]).is_empty());
    }
}
