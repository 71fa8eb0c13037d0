//! What opens or closes a part of an answer, matched while the text is still arriving.

use std::sync::Arc;

use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::util::primitives::StateID;
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, MatchKind};

use crate::text::markers::{self, Markers};

const LARGEST_AUTOMATON: usize = 8 << 20;

#[derive(Clone, Debug)]
pub(crate) enum Delimiter {
    /// Marked texts.
    Literals(Vec<Vec<u8>>),
    Pattern(Arc<dense::DFA<Vec<u32>>>, Arc<Markers>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Match {
    No,
    /// More text will tell.
    Maybe,
    /// The longest, with its length.
    Yes(usize),
}

impl Delimiter {
    pub fn literals<'a>(texts: impl IntoIterator<Item = &'a str>, markers: &Markers) -> Self {
        Self::Literals(texts.into_iter().map(|text| markers.mark(text)).collect())
    }

    /// From a Python pattern in which `.` matches a newline too.
    pub fn pattern(pattern: &str, markers: &Arc<Markers>) -> Result<Self, String> {
        let settings = dense::Config::new()
            .start_kind(StartKind::Anchored)
            .match_kind(MatchKind::LeftmostFirst)
            .dfa_size_limit(Some(LARGEST_AUTOMATON))
            .determinize_size_limit(Some(LARGEST_AUTOMATON));
        let automaton = dense::Builder::new()
            .configure(settings)
            .syntax(syntax::Config::new().dot_matches_new_line(true))
            .build(&pattern.replace(r"\Z", r"\z"))
            .map_err(|_| {
                format!(
                    "cannot use the pattern `{pattern:.80}`, which is too large or looks around"
                )
            })?;
        Ok(Self::Pattern(automaton.into(), markers.clone()))
    }

    /// Whether marked text starts with it. An empty match is none.
    pub fn starts(&self, text: &[u8], is_end: bool) -> Match {
        match self {
            Self::Literals(literals) => {
                longest_start(literals.iter().map(|it| &it[..]), text, is_end)
            }
            Self::Pattern(automaton, markers) => match run(automaton, text, is_end) {
                Match::Yes(len) if len == 0 || !markers.are_genuine(&text[..len]) => Match::No,
                outcome => outcome,
            },
        }
    }
}

pub(super) fn longest_start<'a>(
    literals: impl Iterator<Item = &'a [u8]>,
    text: &[u8],
    is_end: bool,
) -> Match {
    let mut longest = 0;
    for literal in literals {
        if text.starts_with(literal) {
            longest = longest.max(literal.len());
        } else if !is_end && literal.starts_with(text) {
            return Match::Maybe;
        }
    }
    if longest > 0 { Match::Yes(longest) } else { Match::No }
}

fn run(automaton: &dense::DFA<Vec<u32>>, text: &[u8], is_end: bool) -> Match {
    let Ok(mut state) = automaton.start_state(&start::Config::new().anchored(Anchored::Yes)) else {
        return Match::No;
    };
    let mut found = Match::No;
    let mut len = 0;
    for unit in markers::units(text) {
        for (index, &byte) in unit.iter().filter(|&&byte| !markers::is_bracket(byte)).enumerate() {
            state = automaton.next_state(state, byte);
            // An automaton reports a match one byte late. It counts only between units.
            if automaton.is_match_state(state) && index == 0 {
                found = Match::Yes(len);
            } else if automaton.is_dead_state(state) {
                return found;
            }
        }
        len += unit.len();
    }
    if !is_end && may_go_on(automaton, state) {
        Match::Maybe
    } else if automaton.is_match_state(automaton.next_eoi_state(state)) {
        Match::Yes(len)
    } else {
        found
    }
}

/// Whether further text could change the outcome.
fn may_go_on(automaton: &dense::DFA<Vec<u32>>, state: StateID) -> bool {
    let ends = |state| automaton.is_match_state(automaton.next_eoi_state(state));
    let after = |state| (0..=u8::MAX).map(move |byte| automaton.next_state(state, byte));
    let is_alive = |state| ends(state) || after(state).any(|next| !automaton.is_dead_state(next));
    let mut next: Vec<_> = after(state).collect();
    next.dedup();
    next.into_iter().any(|next| is_alive(next) || automaton.is_match_state(next) != ends(state))
}
