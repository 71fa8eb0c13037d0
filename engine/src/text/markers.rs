//! Control tokens, and text that keeps them apart from the same characters spelt out.
//!
//! In *marked* text, each control token's name lies between two bytes that UTF-8 never has. So a
//! model that writes `<tool_call>` letter by letter has not called a tool.

use std::collections::HashMap;

use aho_corasick::{AhoCorasick, MatchKind};
use tokscope_base::{Error, Result};

use super::tokenizer::Tokenizer;

/// Opens a special token, which an answer's text leaves out.
const HIDDEN: u8 = 0xff;
/// Opens any other control token.
const SHOWN: u8 = 0xfe;
const END: u8 = 0xfd;

/// A tokenizer's special tokens, and its added tokens that look like tags.
#[derive(Debug)]
pub(crate) struct Markers {
    /// Each one's marked text.
    marked: HashMap<u32, Vec<u8>>,
    /// In the order of the finder's patterns.
    ids: Vec<u32>,
    finder: AhoCorasick,
}

/// A part of a literal text.
#[derive(Debug, PartialEq)]
pub(crate) enum Segment<'a> {
    Text(&'a str),
    Marker(u32, &'a str),
}

impl Markers {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let is_tag = |name: &str| name.starts_with(['<', '[']) && name.ends_with(['>', ']']);
        let mut tokens = tokenizer.added_tokens();
        tokens.retain(|(_, name, is_special)| (*is_special && !name.is_empty()) || is_tag(name));
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(tokens.iter().map(|(_, name, _)| name))
            .map_err(|cause| {
                Error::Argument(format!("cannot index the special tokens: {cause}"))
            })?;
        let marked = tokens.iter().map(|(id, name, is_special)| {
            (*id, [&[if *is_special { HIDDEN } else { SHOWN }], name.as_bytes(), &[END]].concat())
        });
        Ok(Self { marked: marked.collect(), ids: tokens.iter().map(|it| it.0).collect(), finder })
    }

    /// The marked text of a control token.
    pub fn of(&self, token: u32) -> Option<&[u8]> {
        self.marked.get(&token).map(Vec::as_slice)
    }

    /// A text as the tokenizer reads it, in which every name is its token.
    pub fn segments<'a>(&self, text: &'a str) -> Vec<Segment<'a>> {
        let mut segments = Vec::new();
        let mut done = 0;
        for found in self.finder.find_iter(text) {
            segments.push(Segment::Text(&text[done..found.start()]));
            segments
                .push(Segment::Marker(self.ids[found.pattern().as_usize()], &text[found.range()]));
            done = found.end();
        }
        segments.push(Segment::Text(&text[done..]));
        segments.retain(|segment| *segment != Segment::Text(""));
        segments
    }

    pub fn mark(&self, text: &str) -> Vec<u8> {
        let bytes = self.segments(text).into_iter().flat_map(|segment| match segment {
            Segment::Text(text) => text.as_bytes(),
            Segment::Marker(id, _) => &self.marked[&id],
        });
        bytes.copied().collect()
    }

    /// Whether marked text has no name that is only spelt out.
    pub fn are_genuine(&self, marked: &[u8]) -> bool {
        self.mark(&String::from_utf8_lossy(&unmarked(marked))) == marked
    }

    /// The token that a [unit](units) stands for, if it is a control token.
    pub fn id(&self, unit: &[u8]) -> Option<u32> {
        let found = self.finder.find(unit.get(1..)?)?;
        Some(self.ids[found.pattern().as_usize()])
    }
}

pub(crate) fn is_bracket(byte: u8) -> bool {
    byte >= END
}

/// Cuts marked text into control tokens and single bytes.
pub(crate) fn units(mut marked: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = match *marked.first()? {
            HIDDEN | SHOWN => marked.iter().position(|&byte| byte == END)? + 1,
            _ => 1,
        };
        marked.split_off(..len)
    })
}

/// What a unit adds to an answer's text.
pub(crate) fn shown(unit: &[u8]) -> &[u8] {
    match unit {
        [HIDDEN, ..] => &[],
        [SHOWN, name @ .., END] => name,
        byte => byte,
    }
}

/// What marked text adds to an answer's text.
pub(crate) fn shown_text(marked: &[u8]) -> String {
    let bytes: Vec<_> = units(marked).flat_map(shown).copied().collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

fn unmarked(marked: &[u8]) -> Vec<u8> {
    marked.iter().copied().filter(|&byte| !is_bracket(byte)).collect()
}
