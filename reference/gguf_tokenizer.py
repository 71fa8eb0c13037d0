"""Encodes text from GGUF metadata, for files that come without their tokenizer.json."""

import re
from collections.abc import Callable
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
}
# These take a word whole if it is a token, and begin each text with a token.
WHOLE_WORDS = ("llama-bpe", "tekken")


def encoder(path: Path, get: Getter) -> Encoder:
    if embedded := get("tokenizer.huggingface.json"):
        return lambda text: list(Tokenizer.from_str(embedded).encode(text).ids)
    kind, family = get("tokenizer.ggml.model"), str(get("tokenizer.ggml.pre"))
    family = ALIASES.get(family, family)
    if kind != "llama" and (kind != "gpt2" or family not in PATTERNS):
        raise InputError(
            f"{path}: the tokenizer ({kind}, {family}) is not implemented; "
            "pass --tokenizer tokenizer.json, or --tokens"
        )
    encode = sentence_pieces(get) if kind == "llama" else byte_level(get, family)
    first, last = (
        [get(f"tokenizer.ggml.{end}_token_id", usual)]
        * get(f"tokenizer.ggml.add_{end}_token", adds)
        for end, usual, adds in [
            ("bos", 1, kind == "llama" or family in WHOLE_WORDS),
            ("eos", 2, 0),
        ]
    )
    return lambda text: [*first, *encode(text), *last]


def markers(get: Getter) -> list[str]:
    whole = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    typed = zip(get("tokenizer.ggml.tokens"), get("tokenizer.ggml.token_type", []), strict=False)
    return [token for token, kind in typed if kind in whole]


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
    scores, prefix = get("tokenizer.ggml.scores"), " " * get("tokenizer.ggml.add_space_prefix", 1)
    any_marker = "|".join(map(re.escape, sorted(markers(get), key=len, reverse=True))) or "(?!)"
    strips = re.search("phi-?3", get("general.name", "").lower())

    def stretch(text: str) -> list[int]:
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
        tokens = stretch(first)
        for marker, after in zip(rest[::2], rest[1::2], strict=True):
            is_stripped = strips and marker not in ("<unk>", "<s>", "<|endoftext|>")
            tokens += [ids[marker], *stretch(after.lstrip(" \t\n\v\f\r") if is_stripped else after)]
        return tokens

    return encode
