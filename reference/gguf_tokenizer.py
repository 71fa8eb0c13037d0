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
}
# For files that name no family: the architecture if it matters, tokens that tell, and the family.
SIGNS: list[tuple[str | None, set[str], str]] = [
    *((architecture, set(), "qwen2") for architecture in ("qwen2", "qwen3", "qwen3moe")),
    ("gpt2", {"<|endoftext|>"}, "gpt-2"),
    ("gptneox", {"<|padding|>"}, "olmo"),
    ("mamba", {"<|padding|>"}, "olmo"),
    ("phi3", {"<|endofprompt|>", "<|tool_call|>"}, "gpt-4o"),
    (None, {"<|im_sep|>", "<|dummy_0|>"}, "dbrx"),
    (None, {"<|begin_of_text|>", "<|start_header_id|>"}, "llama-bpe"),
    (None, {"[INST]", "[TOOL_CALLS]"}, "tekken"),
    (None, {"<jupyter_start>", "<empty_output>"}, "smollm"),
]
# These are special whatever type the file gives them.
ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
ENDS |= {"<end_of_turn>", "<eos>", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
PHI_3 = {"<|assistant|>", "<|end|>", "<|placeholder1|>"}
# These take a word whole if it is a token, and begin each text with a token.
WHOLE_WORDS = ("llama-bpe", "tekken")


def encoder(path: Path, get: Getter) -> Encoder:
    if embedded := get("tokenizer.huggingface.json"):
        return lambda text: list(Tokenizer.from_str(embedded).encode(text).ids)
    kind, family = get("tokenizer.ggml.model"), family_of(get)
    if kind != "llama" and (kind != "gpt2" or family not in PATTERNS):
        raise InputError(
            f"{path}: the tokenizer ({kind}, {family}) is not implemented; "
            "pass --tokenizer tokenizer.json, or --tokens"
        )
    encode = sentence_pieces(get) if kind == "llama" else byte_level(get, family)
    adds_bos = get("tokenizer.ggml.add_bos_token", kind == "llama" or family in WHOLE_WORDS)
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


def byte_level(get: Getter, family: str) -> Encoder:
    vocabulary = {token: index for index, token in enumerate(get("tokenizer.ggml.tokens"))}
    merges = [tuple(merge.split(" ")) for merge in get("tokenizer.ggml.merges", [])]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=family in WHOLE_WORDS))
    steps: list[Any] = [pre_tokenizers.Split(Regex(it), "isolated") for it in PATTERNS[family]]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if family in ("qwen2", "olmo"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in markers(get)])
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
