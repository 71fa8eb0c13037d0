"""Encodes text from GGUF metadata, for files that come without their tokenizer.json."""

import re
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from problems import InputError

Getter = Callable[..., Any]
Encoder = Callable[[str], list[int]]

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
QWEN_3_5 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The letters that have a case, as DeepSeek V2 lists them.
CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
PUNCTUATION = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
DEEPSEEK_3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
    "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
PATTERNS = {
    "gpt-2": [GPT_2],
    "olmo": [GPT_2],
    "smollm": [r"\p{N}", GPT_2],
    "llama-bpe": [LLAMA_3],
    "dbrx": [LLAMA_3],
    "qwen2": [LLAMA_3.replace("{1,3}", "")],
    "tekken": [GPT_4O.replace("{1,3}", "").replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "")],
    "gpt-4o": [GPT_4O],
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", ASIAN, r"\p{N}"],
    "qwen35": [QWEN_3_5],
    "deepseek-llm": ["[\r\n]", rf"\s?[{CASED}]+", rf"\s?{PUNCTUATION}", r"\s+$", ASIAN, r"\p{N}"],
    "deepseek-v3": [r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", DEEPSEEK_3],
}
ALIASES = {
    "phi-2": "gpt-2",
    "mpt": "olmo",
    "starcoder": "smollm",
    "refact": "smollm",
    "llama3": "llama-bpe",
    "llama-v3": "llama-bpe",
    "smaug-bpe": "dbrx",
    "deepseek-r1-qwen": "qwen2",
    "gigachat": "gpt-2",
    "a.x-4.0": "gpt-2",
    "mellum": "gpt-2",
    "falcon3": "llama-bpe",
    "midm-2.0": "llama-bpe",
    "megrez": "qwen2",
    "kormo": "qwen2",
    "pixtral": "tekken",
    "llama4": "gpt-4o",
    "kanana2": "gpt-4o",
    "granite-docling": "gpt-2",
    "lfm2": "llama-bpe",
    "joyai-llm": "deepseek-v3",
    "hunyuan-dense": "deepseek-v3",
}
# For files that name no family: the architecture if it matters, tokens that tell, and the family.
SIGNS: list[tuple[str | None, set[str], str]] = [
    *((it, set(), "qwen2") for it in ("qwen2", "qwen3", "qwen3moe", "qwen3next")),
    *((it, set(), "qwen35") for it in ("qwen35", "qwen35moe")),
    ("gpt2", {"<|endoftext|>"}, "gpt-2"),
    *((it, {"<|padding|>"}, "olmo") for it in ("gptneox", "mamba", "mamba2")),
    ("phi3", {"<|endofprompt|>", "<|tool_call|>"}, "gpt-4o"),
    (None, {"<|im_sep|>", "<|dummy_0|>"}, "dbrx"),
    (None, {"<|begin_of_text|>", "<|start_header_id|>"}, "llama-bpe"),
    (None, {"[INST]", "[TOOL_CALLS]"}, "tekken"),
    (None, {"<jupyter_start>", "<empty_output>"}, "smollm"),
]
# These are special whatever type the file gives them.
ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
ENDS |= {"<end_of_turn>", "<eos>", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
ENDS |= {"<turn|>", "<|tool_response>"}
PHI_3 = {"<|assistant|>", "<|end|>", "<|placeholder1|>"}
# These take a word whole if it is a token, and begin each text with a token.
WHOLE_WORDS = ("llama-bpe", "tekken")


def encoder(path: Path, get: Getter) -> Encoder:
    if embedded := get("tokenizer.huggingface.json"):
        return lambda text: list(Tokenizer.from_str(embedded).encode(text).ids)
    kind, family = get("tokenizer.ggml.model"), family_of(get)
    has_pieces = kind in ("llama", "gemma4")
    if not has_pieces and (kind != "gpt2" or family not in PATTERNS):
        raise InputError(
            f"{path}: the tokenizer ({kind}, {family}) is not implemented; "
            "pass --tokenizer tokenizer.json, or --tokens"
        )
    read = sentence_pieces if kind == "llama" else merged_pieces
    encode = read(get) if has_pieces else byte_level(get, family)
    adds_bos = get("tokenizer.ggml.add_bos_token", has_pieces or family in WHOLE_WORDS)
    first = [end_id(get, "bos", ["<bos>", "<|begin_of_text|>", "<s>"], 1)] if adds_bos else []
    adds_eos = get("tokenizer.ggml.add_eos_token", False)
    last = [end_id(get, "eos", ["<eos>", "</s>"], 2)] if adds_eos else []
    return lambda text: [*first, *encode(text), *last]


def family_of(get: Getter) -> str:
    name = get("tokenizer.ggml.pre") or "default"
    if name != "default":
        return str(ALIASES.get(name, name))
    tokens, architectures = (
        set(get("tokenizer.ggml.tokens", [])),
        (None, get("general.architecture")),
    )
    fitting = (family for it, signs, family in SIGNS if it in architectures and signs <= tokens)
    return next(fitting, "default")


def end_id(get: Getter, end: str, names: list[str], usual: int) -> int:
    tokens, given = get("tokenizer.ggml.tokens"), get(f"tokenizer.ggml.{end}_token_id", -1)
    if 0 <= given < 2**32 - 1:
        return int(given)
    return next((tokens.index(name) for name in names if name in tokens), usual)


def markers(get: Getter) -> list[str]:
    whole = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    typed = zip_longest(get("tokenizer.ggml.tokens"), get("tokenizer.ggml.token_type", []))
    return [token for token, kind in typed if token and (kind in whole or token in ENDS)]


def merging(get: Getter, **options: Any) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(get("tokenizer.ggml.tokens"))}
    merges = [tuple(merge.split(" ")) for merge in get("tokenizer.ggml.merges", [])]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, **options))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in markers(get)])
    return tokenizer


def merged_pieces(get: Getter) -> Encoder:
    """Gemma 4's: SentencePiece's spelling, with merges in place of scores."""
    tokenizer = merging(get, byte_fallback=True, unk_token="<unk>", fuse_unk=True)
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    return lambda text: list(tokenizer.encode(text).ids)


def byte_level(get: Getter, family: str) -> Encoder:
    tokenizer = merging(get, ignore_merges=family in WHOLE_WORDS)
    steps: list[Any] = [pre_tokenizers.Split(Regex(it), "isolated") for it in PATTERNS[family]]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if family in ("qwen2", "qwen35", "olmo"):
        tokenizer.normalizer = normalizers.NFC()
    return lambda text: list(tokenizer.encode(text).ids)


def sentence_pieces(get: Getter) -> Encoder:
    ids = {token: index for index, token in enumerate(get("tokenizer.ggml.tokens"))}
    scores, architecture = get("tokenizer.ggml.scores", [0] * len(ids)), get("general.architecture")
    prefix = " " * get("tokenizer.ggml.add_space_prefix", not architecture.startswith("gemma"))
    any_marker = "|".join(map(re.escape, sorted(markers(get), key=len, reverse=True))) or "(?!)"
    strips = architecture == "phi3" or ids.keys() >= PHI_3
    # Mistral's templates write the space after a marker themselves.
    reuses_space = "[INST]" in markers(get)

    def stretch(text: str, prefix: str) -> list[int]:
        parts = list((prefix + text).replace(" ", "\u2581")) if text else []
        while True:
            pairs = enumerate(map("".join, zip(parts, parts[1:], strict=False)))
            if not (known := [(-scores[ids[pair]], at) for at, pair in pairs if pair in ids]):
                break
            at = min(known)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        spelt = ([it] if it in ids else [f"<0x{byte:02X}>" for byte in it.encode()] for it in parts)
        return [ids[token] for tokens in spelt for token in tokens]

    def encode(text: str) -> list[int]:
        first, *rest = re.split(f"({any_marker})", text)
        tokens = stretch(first, prefix)
        for marker, after in zip(rest[::2], rest[1::2], strict=True):
            is_stripped = strips and marker not in ("<unk>", "<s>", "<|endoftext|>")
            kept = after.lstrip(" \t\n\v\f\r") if is_stripped else after
            has_space = reuses_space and kept.startswith(" ")
            tokens += [ids[marker], *stretch(kept, "" if has_space else prefix)]
        return tokens

    return encode
