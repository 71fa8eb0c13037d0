//! Turns a `tokenizer.model` into the BPE tokenizer that transformers makes of it.

use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use super::keys::damaged;
use super::pieces::{MISTRAL_MARKER, SPACE};
use super::settings::Settings;
use super::token_type::{CONTROL, NORMAL, UNKNOWN, USER_DEFINED};

/// SentencePiece's own limit is 512 characters, and its default 16.
const LONGEST_PIECE: usize = 2048;
const MOST_PIECES: usize = 1 << 20;
const NOT_A_MODEL: &str =
    "expected a SentencePiece model; download it again, or name a tokenizer.json instead";

struct Piece {
    text: String,
    score: f32,
    kind: i32,
}

/// What matters of SentencePiece's `ModelProto`.
struct Model {
    pieces: Vec<Piece>,
    is_bpe: bool,
    byte_fallback: bool,
    normalizes: bool,
    adds_space: bool,
    removes_spaces: bool,
}

/// A field of a protocol buffer.
enum Field<'a> {
    Integer(u64),
    Bytes(&'a [u8]),
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let len = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    let digits = bytes.split_off(..len)?.iter().rev();
    Some(digits.fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

/// Calls `visit` with each field and its number. `None` if the message is damaged.
fn each_field<'a>(
    mut bytes: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>) -> Option<()>,
) -> Option<()> {
    while !bytes.is_empty() {
        let key = varint(&mut bytes)?;
        let field = match key & 7 {
            0 => Field::Integer(varint(&mut bytes)?),
            1 => Field::Bytes(bytes.split_off(..8)?),
            2 => {
                let len = varint(&mut bytes)? as usize;
                Field::Bytes(bytes.split_off(..len)?)
            }
            5 => Field::Bytes(bytes.split_off(..4)?),
            _ => return None,
        };
        visit(key >> 3, field)?;
    }
    Some(())
}

impl Piece {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut piece = Self { text: String::new(), score: 0.0, kind: NORMAL };
        each_field(bytes, |number, field| {
            match (number, field) {
                (1, Field::Bytes(text)) => piece.text = str::from_utf8(text).ok()?.into(),
                (2, Field::Bytes(bits)) => piece.score = f32::from_le_bytes(bits.try_into().ok()?),
                (3, Field::Integer(kind)) => piece.kind = kind as i32,
                _ => {}
            }
            Some(())
        })?;
        (1..=LONGEST_PIECE).contains(&piece.text.len()).then_some(piece)
    }
}

impl Model {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut model = Self {
            pieces: Vec::new(),
            is_bpe: false,
            byte_fallback: false,
            normalizes: false,
            adds_space: true,
            removes_spaces: true,
        };
        each_field(bytes, |part, field| match (part, field) {
            (1, Field::Bytes(piece)) => {
                model.pieces.push(Piece::parse(piece)?);
                (model.pieces.len() <= MOST_PIECES).then_some(())
            }
            // The trainer's settings, and the normalizer's.
            (2 | 3, Field::Bytes(settings)) => each_field(settings, |number, field| {
                match (part, number, field) {
                    (2, 3, Field::Integer(kind)) => model.is_bpe = kind == 2,
                    (2, 35, Field::Integer(flag)) => model.byte_fallback = flag != 0,
                    (3, 2, Field::Bytes(rules)) => model.normalizes = !rules.is_empty(),
                    (3, 3, Field::Integer(flag)) => model.adds_space = flag != 0,
                    (3, 4, Field::Integer(flag)) => model.removes_spaces = flag != 0,
                    _ => {}
                }
                Some(())
            }),
            _ => Some(()),
        })?;
        (!model.pieces.is_empty()).then_some(model)
    }

    /// Every way to make a piece of two others, the best-scoring pieces first.
    fn merges(&self, vocab: &Vocab) -> Vec<(String, String)> {
        let is_text = |piece: &Piece| matches!(piece.kind, NORMAL | USER_DEFINED);
        let is_part = |text| vocab.get(text).is_some_and(|&id| is_text(&self.pieces[id as usize]));
        let mut pieces: Vec<_> = self.pieces.iter().filter(|piece| is_text(piece)).collect();
        pieces.sort_by(|a, b| (b.score + 0.0).total_cmp(&(a.score + 0.0)));
        let halves = pieces.into_iter().flat_map(|Piece { text, .. }| {
            text.char_indices().skip(1).map(|(at, _)| text.split_at(at))
        });
        let merges = halves.filter(|&(left, right)| is_part(left) && is_part(right));
        merges.map(|(left, right)| (left.into(), right.into())).collect()
    }
}

pub(super) fn read(bytes: &[u8], settings: &Settings) -> Result<Tokenizer, String> {
    let mut model = Model::parse(bytes).ok_or(NOT_A_MODEL)?;
    if !model.is_bpe || model.normalizes || model.removes_spaces {
        return Err("only a SentencePiece model of type BPE that leaves text unchanged is implemented; name a tokenizer.json instead".into());
    }
    // Fine-tunes give spare pieces new names.
    for (&id, token) in &settings.added {
        if let Some(piece) = model.pieces.get_mut(id as usize) {
            piece.text.clone_from(&token.content);
        }
    }
    let vocab: Vocab = model.pieces.iter().map(|piece| piece.text.clone()).zip(0..).collect();
    let is_mistral = vocab.contains_key(MISTRAL_MARKER);
    let merges = model.merges(&vocab);
    let mut bpe = BPE::builder().vocab_and_merges(vocab, merges);
    if let Some(unknown) = model.pieces.iter().find(|piece| piece.kind == UNKNOWN) {
        bpe = bpe.unk_token(unknown.text.clone()).fuse_unk(true);
    }
    let mut tokenizer =
        Tokenizer::new(bpe.byte_fallback(model.byte_fallback).build().map_err(damaged)?);

    let replace = |old, new| json!({"type": "Replace", "pattern": {"String": old}, "content": new});
    let mut normalizers = vec![replace(" ", SPACE)];
    let mut decoders =
        vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if model.adds_space && settings.add_prefix_space != Some(false) {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        let is_legacy = settings.legacy != Some(false);
        if is_legacy && !is_mistral {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE}));
        } else {
            let scheme = if is_legacy { "always" } else { "first" };
            let step = json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false});
            tokenizer.with_pre_tokenizer(Some(built::<PreTokenizerWrapper>(step)?));
        }
    }
    let normalizer: NormalizerWrapper =
        built(json!({"type": "Sequence", "normalizers": normalizers}))?;
    let decoder: DecoderWrapper = built(json!({"type": "Sequence", "decoders": decoders}))?;
    tokenizer.with_decoder(Some(decoder)).with_normalizer(Some(normalizer)).map_err(damaged)?;
    let markers =
        model.pieces.iter().filter(|it| matches!(it.kind, UNKNOWN | CONTROL | USER_DEFINED));
    let added =
        markers.map(|it| AddedToken::from(&it.text, it.kind != USER_DEFINED).normalized(false));
    tokenizer.add_tokens(added).map_err(damaged)?;
    Ok(tokenizer)
}

fn built<T: serde::de::DeserializeOwned>(step: Value) -> Result<T, String> {
    serde_json::from_str(&step.to_string()).map_err(damaged)
}
