//! What a GGUF file's name says: its type, its part, and whether it is a model at all.

/// Heads for speculative decoding, which lie beside the model that they serve.
const DRAFT_HEADS: [&str; 4] = ["MTP", "EAGLE3", "DFLASH", "DSPARK"];
/// Spellings of one type.
const FLOATS: [&[&str]; 3] =
    [&["F16", "FP16", "FLOAT16"], &["F32", "FP32", "FLOAT32"], &["BF16", "BFLOAT16"]];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Model,
    /// Named like a side file, though some whole models are too, as in `x-MTP-Q4_0.gguf`.
    Doubtful,
    Side,
}

/// `None` unless it is a GGUF file.
pub fn role(path: &str) -> Option<Role> {
    let name = file_name(path);
    let path = path.to_ascii_uppercase();
    let stem = name.strip_suffix(".GGUF")?;
    let has = |word: &str| path.split(['/', '-', '.', '_']).any(|it| it == word);
    let leads = |head: &&str| stem.split(['-', '.', '_']).next() == Some(head);
    let is_side = stem.starts_with("._")
        || stem.starts_with("GGML-VOCAB-")
        || path.contains("MMPROJ")
        // A model that was quantized with an importance matrix may say so, beside its type.
        || (stem.contains("IMATRIX") && !words(stem).any(is_quantized))
        || DRAFT_HEADS.iter().any(leads);
    let is_doubtful = DRAFT_HEADS.into_iter().any(has) || has("DRAFT") || stem.ends_with("IMATRIX");
    Some(match (is_side, is_doubtful) {
        (true, _) => Role::Side,
        (false, true) => Role::Doubtful,
        (false, false) => Role::Model,
    })
}

/// In capitals.
fn file_name(path: &str) -> String {
    path.rsplit(['/', '\\']).next().unwrap_or(path).to_ascii_uppercase()
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(['-', '.'])
}

fn is_quantized(word: &str) -> bool {
    let starts = |part: &str| {
        let rest = ["Q", "IQ", "TQ", "MXFP", "NVFP"].iter().find_map(|it| part.strip_prefix(it));
        rest.is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    word.split('_').any(starts)
}

fn float_spellings(word: &str) -> Option<&'static [&'static str]> {
    FLOATS.into_iter().find(|spellings| spellings.contains(&word))
}

/// What follows `quant` in the file's name, if that holds it as a whole word in any spelling.
fn after_label(path: &str, quant: &str) -> Option<String> {
    let name = file_name(path);
    let joined = quant.replace('_', "");
    let usual = [quant, &joined];
    let spellings = float_spellings(quant).unwrap_or(&usual);
    let found = spellings.iter().flat_map(|spelling| name.rmatch_indices(spelling));
    let sides = found.map(|(at, label)| (&name[..at], &name[at + label.len()..]));
    let mut whole = sides.filter(|(before, after)| {
        (before.is_empty() || before.ends_with(['-', '.', '_'])) && after.starts_with(['-', '.'])
    });
    whole.next().map(|(_, after)| after.to_owned())
}

/// `F16` labels `x-fp16.gguf`, but neither `x-BF16.gguf` nor `x-fp16.Q4_0.gguf`, made from it.
pub fn is_labelled(path: &str, quant: &str) -> bool {
    after_label(path, quant)
        .is_some_and(|after| float_spellings(quant).is_none() || !words(&after).any(is_quantized))
}

/// False for `Q4_0` in `x-qat-q4_0-f16.gguf`, where it is part of the model's name.
pub fn is_last_label(path: &str, quant: &str) -> bool {
    let is_type = |word| is_quantized(word) || float_spellings(word).is_some();
    after_label(path, quant).as_deref().is_some_and(|after| !words(after).any(is_type))
}

/// The type that a name ends with, if the engine cannot run it.
pub fn unsupported_label(path: &str) -> Option<String> {
    let name = file_name(split(path).map_or(path, |(stem, ..)| stem));
    let last = words(name.trim_end_matches(".GGUF")).next_back()?;
    let is_unsupported = last == "NVFP4"
        || ["IQ1_", "TQ1_", "TQ2_", "Q1_0", "Q4_0_4_", "Q4_0_8_"]
            .iter()
            .any(|start| last.starts_with(start));
    is_unsupported.then(|| last.to_owned())
}

/// The stem, part number and part count of `STEM-00001-of-00003.gguf`.
pub fn split(name: &str) -> Option<(&str, u16, u16)> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    Some((stem, part.parse().ok()?, count.parse().ok()?))
}

pub fn parts(first: &str) -> Vec<String> {
    match split(first) {
        Some((stem, _, count @ 1..)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        _ => vec![first.to_owned()],
    }
}
