//! How each family cuts text into words before byte-level BPE. GGUF stores only the family's name.

use serde_json::{Value, json};

const LLAMA_3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub(super) struct Splitter {
    /// Values of `tokenizer.ggml.pre`. The first is the one that we write.
    pub names: &'static [&'static str],
    /// The steps, as `tokenizer.json` spells them.
    pub steps: Vec<Value>,
    /// A word that is in the vocabulary is taken whole.
    pub ignore_merges: bool,
    /// What to do if the file does not say whether texts begin with a token.
    pub adds_bos: bool,
}

pub(super) fn known() -> Vec<Splitter> {
    let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex});
    let words = |pattern: &str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let digits = json!({"type": "Digits", "individual_digits": true});
    let plain = |names, steps| Splitter { names, steps, ignore_merges: false, adds_bos: false };
    vec![
        plain(&["gpt-2", "phi-2"], vec![bytes(true)]),
        plain(&["smollm", "starcoder", "refact"], vec![digits, bytes(true)]),
        Splitter {
            names: &["llama-bpe", "llama3", "llama-v3"],
            steps: vec![words(LLAMA_3_WORDS), bytes(false)],
            ignore_merges: true,
            adds_bos: true,
        },
    ]
}
