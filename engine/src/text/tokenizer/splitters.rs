//! How each family cuts text into words before byte-level BPE. GGUF stores only the family's name.

use serde_json::{Value, json};

const CONTRACTIONS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const BEFORE_WORD: &str = r"[^\r\n\p{L}\p{N}]?";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const SYMBOLS: &str = r" ?[^\s\p{L}\p{N}]+";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
/// The letters that have a case, as DeepSeek V2 lists them. Escaped, since NFC would change some.
const CASED: &str = "\
    A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}\
    \u{295}-\u{2af}\u{370}-\u{373}\u{376}\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\
    \u{38c}\u{38e}-\u{3a1}\u{3a3}-\u{3f5}\u{3f7}-\u{481}\u{48a}-\u{52f}\u{531}-\u{556}\
    \u{10a0}-\u{10c5}\u{13a0}-\u{13f5}\u{13f8}-\u{13fd}\u{1c90}-\u{1cba}\u{1cbd}-\u{1cbf}\
    \u{1d00}-\u{1d2b}\u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}\u{1e00}-\u{1f15}\u{1f18}-\u{1f1d}\
    \u{1f20}-\u{1f45}\u{1f48}-\u{1f4d}\u{1f50}-\u{1f57}\u{1f59}\u{1f5b}\u{1f5d}\u{1f5f}-\u{1f7d}\
    \u{1f80}-\u{1fb4}\u{1fb6}-\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\u{1fd0}-\u{1fd3}\
    \u{1fd6}-\u{1fdb}\u{1fe0}-\u{1fec}\u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\u{2102}\u{2107}\
    \u{210a}-\u{2113}\u{2115}\u{2119}-\u{211d}\u{2124}\u{2126}\u{2128}\u{212a}-\u{212d}\
    \u{212f}-\u{2134}\u{2139}\u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}\u{2183}\u{2184}\
    \u{2c00}-\u{2c7b}\u{2c7e}-\u{2ce4}\u{2ceb}-\u{2cee}\u{2cf2}\u{2cf3}\u{a640}-\u{a66d}\
    \u{a680}-\u{a69b}\u{a722}-\u{a76f}\u{a771}-\u{a787}\u{a78b}-\u{a78e}\u{ab70}-\u{abbf}\
    \u{fb00}-\u{fb06}\u{fb13}-\u{fb17}\u{ff21}-\u{ff3a}\u{ff41}-\u{ff5a}\u{10400}-\u{1044f}\
    \u{104b0}-\u{104d3}\u{104d8}-\u{104fb}\u{10c80}-\u{10cb2}\u{10cc0}-\u{10cf2}\
    \u{118a0}-\u{118df}\u{1e900}-\u{1e943}";
/// Llama 3's pattern as LFM2.5-8B-A1B spells it. It cuts every text in the same places.
const TERSE_LLAMA_3: &str = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s";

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
        "qwen2" | "qwen3" | "qwen3moe" | "qwen3next" => "qwen2",
        "qwen35" | "qwen35moe" => "qwen35",
        // GPT-NeoX's vocabulary.
        "mamba" | "mamba2" | "gptneox" if has("<|padding|>") => "olmo",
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

/// Gives a step of a `tokenizer.json` the spelling that [`known`] has for it.
pub(super) fn respell(step: &mut Value) {
    if step["type"] == "ByteLevel" {
        // It only affects offsets.
        step["trim_offsets"] = true.into();
    } else if step["behavior"] == "Removed" && step["invert"] == true {
        // The same for a pattern that matches every character, as those that are spelt so do.
        (step["behavior"], step["invert"]) = ("Isolated".into(), false.into());
    }
    if step["pattern"]["Regex"] == TERSE_LLAMA_3 {
        step["pattern"]["Regex"] = word_pattern(r"\p{N}{1,3}").into();
    }
}

fn word_pattern(digits: &str) -> String {
    format!(r"{CONTRACTIONS}|{BEFORE_WORD}\p{{L}}+|{digits}|{SYMBOLS}[\r\n]*|{SPACES}")
}

pub(super) fn known() -> Vec<Splitter> {
    let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex});
    let split = |pattern: &str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let digits = || json!({"type": "Digits", "individual_digits": true});
    let words = |digits: &str| vec![split(&word_pattern(digits)), bytes(false)];
    let marked_words = format!(
        r"{CONTRACTIONS}|{BEFORE_WORD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
    );
    let cased_words = |end: &str, digits: &str| {
        let word = format!("{BEFORE_WORD}{UPPER}*{LOWER}+{end}|{BEFORE_WORD}{UPPER}+{LOWER}*{end}");
        vec![split(&format!(r"{word}|{digits}|{SYMBOLS}[\r\n/]*|{SPACES}")), bytes(false)]
    };
    let plain = |names, steps| Splitter { names, steps, ..Splitter::default() };
    let whole_words =
        |names, steps| Splitter { ignore_merges: true, adds_bos: true, ..plain(names, steps) };
    let (one, three) = (r"\p{N}", r"\p{N}{1,3}");
    let asian = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";
    let coder = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", asian];
    let deepseek_2 = [
        "[\r\n]",
        &format!(r"\s?[{CASED}]+"),
        "\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+",
        r"\s+$",
        asian,
    ];
    // Its line ends are the characters themselves, and not escapes.
    let deepseek_3 = [
        three,
        "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
        concat!(
            r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"##,
            "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*",
            "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
        ),
    ];
    vec![
        plain(
            &["gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "granite-docling"],
            vec![bytes(true)],
        ),
        Splitter { composes: true, ..plain(&["olmo", "mpt"], vec![bytes(true)]) },
        plain(&["smollm", "starcoder", "refact"], vec![digits(), bytes(true)]),
        whole_words(
            &["llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0", "lfm2"],
            words(three),
        ),
        plain(&["dbrx", "smaug-bpe"], words(three)),
        Splitter {
            composes: true,
            ..plain(&["qwen2", "deepseek-r1-qwen", "megrez", "kormo"], words(one))
        },
        Splitter { composes: true, ..plain(&["qwen35"], vec![split(&marked_words), bytes(false)]) },
        whole_words(&["tekken", "pixtral"], cased_words("", one)),
        plain(&["gpt-4o", "llama4", "kanana2"], cased_words(&format!("{CONTRACTIONS}?"), three)),
        plain(
            &["deepseek-coder"],
            coder.map(split).into_iter().chain([digits(), bytes(false)]).collect(),
        ),
        plain(
            &["deepseek-llm"],
            deepseek_2.map(split).into_iter().chain([digits(), bytes(false)]).collect(),
        ),
        plain(
            &["deepseek-v3", "joyai-llm", "hunyuan-dense"],
            deepseek_3.map(split).into_iter().chain([bytes(false)]).collect(),
        ),
    ]
}
