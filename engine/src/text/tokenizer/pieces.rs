//! SentencePiece's BPE, as GGUF stores it: the best-scoring pair of neighbours is joined first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use aho_corasick::{AhoCorasick, MatchKind};

use super::keys::{Framing, architecture, damaged, kind_of};
use super::token_type::{BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED};
use crate::format::gguf::value::Metadata;

pub(super) const SPACE: &str = "\u{2581}";
/// A token of its own only in Mistral's vocabularies from v0.3 on.
pub(super) const MISTRAL_MARKER: &str = "[INST]";
/// They tell Phi-3 where it was converted as a Llama.
const PHI_3_MARKERS: [&str; 3] = ["<|assistant|>", "<|end|>", "<|placeholder1|>"];

#[derive(Clone)]
struct Piece {
    text: Box<str>,
    /// Ordered as the scores are.
    merit: i32,
    kind: i32,
}

#[derive(Clone)]
pub(super) struct Pieces {
    pieces: Vec<Piece>,
    ids: HashMap<Box<str>, u32>,
    /// Finds the tokens that are never cut or joined.
    whole: AhoCorasick,
    /// Each stretch of ordinary text gets a space before it.
    adds_space: bool,
    /// Mistral's templates write that space after a marker themselves.
    reuses_space: bool,
    /// Phi-3's markers take the white space after them.
    markers_strip: bool,
    pub framing: Framing,
}

impl Pieces {
    pub fn read(metadata: &Metadata) -> Result<Self, String> {
        let tokens = metadata.need("tokenizer.ggml.tokens", Metadata::strings)?;
        let scores = metadata.numbers("tokenizer.ggml.scores")?;
        let scores = scores.unwrap_or_else(|| vec![0.0; tokens.len()]);
        let kinds = metadata.numbers("tokenizer.ggml.token_type")?;
        let kinds =
            kinds.unwrap_or_else(|| tokens.iter().map(|text| guessed_kind(text).into()).collect());
        if scores.len() < tokens.len() || kinds.len() < tokens.len() {
            return Err(damaged("some tokens have no score or no type"));
        }
        if metadata.flag("tokenizer.ggml.remove_extra_whitespaces")? == Some(true) {
            return Err("the tokenizer removes white space, which is not implemented".into());
        }
        let piece = |((&text, score), kind): ((&&str, f64), f64)| {
            // Adding zero turns -0 into 0.
            let bits = (score as f32 + 0.0).to_bits() as i32;
            Piece {
                text: text.into(),
                merit: if bits < 0 { bits ^ i32::MAX } else { bits },
                kind: kind_of(text, kind),
            }
        };
        let pieces: Vec<_> = tokens.iter().zip(scores).zip(kinds).map(piece).collect();
        let whole = pieces.iter().filter(|it| {
            matches!(it.kind, UNKNOWN | CONTROL | USER_DEFINED) && !it.text.is_empty()
        });
        let whole = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(whole.map(|it| it.text.as_bytes()));
        let architecture = architecture(metadata)?;
        let adds_space = metadata.flag("tokenizer.ggml.add_space_prefix")?;
        Ok(Self {
            ids: tokens.iter().map(|&text| text.into()).zip(0..).collect(),
            whole: whole.map_err(damaged)?,
            adds_space: adds_space.unwrap_or(!architecture.starts_with("gemma")),
            reuses_space: pieces.iter().any(|it| &*it.text == MISTRAL_MARKER && it.kind != NORMAL),
            markers_strip: architecture == "phi3"
                || PHI_3_MARKERS.iter().all(|marker| tokens.contains(marker)),
            framing: Framing::read(metadata, true)?,
            pieces,
        })
    }

    pub fn len(&self) -> usize {
        self.pieces.len()
    }

    pub fn id(&self, text: &str) -> Option<u32> {
        self.ids.get(text).copied()
    }

    pub fn spelling(&self, token: u32) -> Option<&str> {
        self.pieces.get(token as usize).map(|piece| &*piece.text)
    }

    pub fn kind(&self, token: u32) -> Option<i32> {
        self.pieces.get(token as usize).map(|piece| piece.kind)
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>, String> {
        let mut tokens = Vec::new();
        let mut done = 0;
        while let Some(found) = self.whole.find(&text[done..]) {
            self.encode_stretch(&text[done..][..found.start()], &mut tokens)?;
            let marker = &text[done..][found.range()];
            tokens.push(self.ids[marker]);
            done += found.end();
            if self.markers_strip && !["<unk>", "<s>", "<|endoftext|>"].contains(&marker) {
                done += text[done..]
                    .bytes()
                    .take_while(|byte| matches!(byte, b' ' | b'\t'..=b'\r'))
                    .count();
            }
        }
        self.encode_stretch(&text[done..], &mut tokens).map(|()| tokens)
    }

    fn encode_stretch(&self, text: &str, tokens: &mut Vec<u32>) -> Result<(), String> {
        let has_space = self.reuses_space && !tokens.is_empty() && text.starts_with(' ');
        let prefix = if self.adds_space && !text.is_empty() && !has_space { SPACE } else { "" };
        let text = prefix.to_owned() + &text.replace(' ', SPACE);
        for part in self.joined(&text) {
            if let Some(id) = self.id(part) {
                tokens.push(id);
                continue;
            }
            let bytes: Option<Vec<_>> =
                part.bytes().map(|byte| self.id(&format!("<0x{byte:02X}>"))).collect();
            let unknown =
                || self.pieces.iter().position(|it| it.kind == UNKNOWN).map(|id| vec![id as u32]);
            tokens.extend(bytes.or_else(unknown).ok_or_else(|| format!("{part:?} has no token"))?);
        }
        Ok(())
    }

    /// Starts from single characters. Of pairs that score the same, the leftmost goes first.
    fn joined<'a>(&self, text: &'a str) -> Vec<&'a str> {
        // For the byte at which a part starts, where it ends and where the part before it starts.
        let mut ends = vec![0; text.len() + 1];
        let mut befores = vec![None; text.len() + 1];
        for (start, character) in text.char_indices() {
            ends[start] = start + character.len_utf8();
            befores[ends[start]] = Some(start);
        }
        let pair_at = |ends: &[usize], start: usize| {
            let end = Some(ends[ends[start]]).filter(|&end| end > 0)?;
            Some((self.pieces[self.id(&text[start..end])? as usize].merit, Reverse(start), end))
        };
        let mut pairs: BinaryHeap<_> =
            text.char_indices().filter_map(|(start, _)| pair_at(&ends, start)).collect();
        while let Some((_, Reverse(start), end)) = pairs.pop() {
            let middle = ends[start];
            if middle == 0 || ends[middle] != end {
                continue;
            }
            (ends[start], ends[middle], befores[end]) = (end, 0, Some(start));
            pairs.extend(
                [befores[start], Some(start)]
                    .into_iter()
                    .filter_map(|start| pair_at(&ends, start?)),
            );
        }
        (0..text.len())
            .filter(|&start| ends[start] > 0)
            .map(|start| &text[start..ends[start]])
            .collect()
    }

    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut bytes = Vec::new();
        for Piece { text, kind, .. } in tokens.iter().filter_map(|&id| self.pieces.get(id as usize))
        {
            match (*kind, byte_of(text)) {
                (UNKNOWN | CONTROL | UNUSED, _) => {}
                (BYTE, Some(byte)) => bytes.push(byte),
                _ => bytes.extend(text.replace(SPACE, " ").bytes()),
            }
        }
        let start = usize::from(self.adds_space && bytes.starts_with(b" "));
        String::from_utf8_lossy(&bytes[start..]).into_owned()
    }
}

pub(super) fn byte_of(text: &str) -> Option<u8> {
    u8::from_str_radix(text.strip_prefix("<0x")?.strip_suffix('>').filter(|it| it.len() == 2)?, 16)
        .ok()
}

/// For files that give no types.
fn guessed_kind(text: &str) -> i32 {
    match text {
        "<unk>" => UNKNOWN,
        "<s>" | "</s>" | "<bos>" => CONTROL,
        _ if byte_of(text).is_some() => BYTE,
        _ => NORMAL,
    }
}
