//! How each family cuts text into words before byte-level BPE. GGUF stores only the family's name.

use serde_json::{Value, json};

const CONTRACTIONS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const BEFORE_WORD: &str = r"[^\r\n\p{L}\p{N}]?";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const SYMBOLS: &str = r" ?[^\s\p{L}\p{N}]+";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Default)]
pub(super) struct Splitter {
    /// Values of `tokenizer.ggml.pre`. The first is the one that we write.
    pub names: &'static [&'static str],
    /// The steps, as `tokenizer.json` spells them.
    pub steps: Vec<Value>,
    /// A word that is in the vocabulary is taken whole.
    pub ignore_merges: bool,
    /// What to do if the file does not say whether texts begin with a token.
    pub adds_bos: bool,
    /// Text is first brought to Unicode's composed form.
    pub composes: bool,
}

pub(super) fn named(name: &str) -> Option<Splitter> {
    known().into_iter().find(|splitter| splitter.names.contains(&name))
}

/// The family of a file that names none, as llama.cpp's from before May 2024 and some of Ollama's.
pub(super) fn recognised(architecture: &str, tokens: &[&str]) -> Option<&'static str> {
    let has = |marker| tokens.contains(&marker);
    Some(match architecture {
        "qwen2" | "qwen3" | "qwen3moe" => "qwen2",
        // GPT-NeoX's vocabulary.
        "mamba" | "gptneox" if has("<|padding|>") => "olmo",
        "gpt2" => "gpt-2",
        // Phi-4-mini, and Phi-4.
        "phi3" if has("<|endofprompt|>") && has("<|tool_call|>") => "gpt-4o",
        _ if has("<|im_sep|>") && has("<|dummy_0|>") => "dbrx",
        _ if has("<|begin_of_text|>") && has("<|start_header_id|>") => "llama-bpe",
        _ if has("[INST]") && has("[TOOL_CALLS]") => "tekken",
        _ if has("<jupyter_start>") && has("<empty_output>") => "smollm",
        _ => return None,
    })
}

pub(super) fn known() -> Vec<Splitter> {
    let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex});
    let split = |pattern: &str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let digits = || json!({"type": "Digits", "individual_digits": true});
    let words = |digits: &str| {
        vec![
            split(&format!(
                r"{CONTRACTIONS}|{BEFORE_WORD}\p{{L}}+|{digits}|{SYMBOLS}[\r\n]*|{SPACES}"
            )),
            bytes(false),
        ]
    };
    let cased_words = |end: &str, digits: &str| {
        let word = format!("{BEFORE_WORD}{UPPER}*{LOWER}+{end}|{BEFORE_WORD}{UPPER}+{LOWER}*{end}");
        vec![split(&format!(r"{word}|{digits}|{SYMBOLS}[\r\n/]*|{SPACES}")), bytes(false)]
    };
    let plain = |names, steps| Splitter { names, steps, ..Splitter::default() };
    let whole_words =
        |names, steps| Splitter { ignore_merges: true, adds_bos: true, ..plain(names, steps) };
    let coder = [
        "[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+",
    ];
    let (one, three) = (r"\p{N}", r"\p{N}{1,3}");
    vec![
        plain(&["gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum"], vec![bytes(true)]),
        Splitter { composes: true, ..plain(&["olmo", "mpt"], vec![bytes(true)]) },
        plain(&["smollm", "starcoder", "refact"], vec![digits(), bytes(true)]),
        whole_words(&["llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"], words(three)),
        plain(&["dbrx", "smaug-bpe"], words(three)),
        Splitter {
            composes: true,
            ..plain(&["qwen2", "deepseek-r1-qwen", "megrez", "kormo"], words(one))
        },
        whole_words(&["tekken", "pixtral"], cased_words("", one)),
        plain(&["gpt-4o", "llama4", "kanana2"], cased_words(&format!("{CONTRACTIONS}?"), three)),
        plain(
            &["deepseek-coder"],
            coder.map(split).into_iter().chain([digits(), bytes(false)]).collect(),
        ),
    ]
}
