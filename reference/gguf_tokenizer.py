"""Builds a tokenizer from GGUF metadata, for files that come without their tokenizer.json."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors

from problems import InputError

LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def build_tokenizer(path: Path, get: Callable[..., Any]) -> Tokenizer:
    if embedded := get("tokenizer.huggingface.json"):
        return Tokenizer.from_str(embedded)
    kind, family = get("tokenizer.ggml.model"), get("tokenizer.ggml.pre")
    is_llama_3 = family in ("llama-bpe", "llama3", "llama-v3")
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not is_llama_3)]
    if is_llama_3:
        steps.insert(0, pre_tokenizers.Split(Regex(LLAMA_3_WORDS), "isolated"))
    elif family in ("smollm", "starcoder", "refact"):
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    if kind != "gpt2" or (len(steps) == 1 and family not in ("gpt-2", "phi-2")):
        raise InputError(
            f"{path}: the tokenizer ({kind}, {family}) is not implemented; "
            "pass --tokenizer tokenizer.json, or --tokens"
        )

    tokens = get("tokenizer.ggml.tokens")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in get("tokenizer.ggml.merges", [])]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=is_llama_3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=token_type == TokenType.CONTROL)
            for token, token_type in zip(tokens, get("tokenizer.ggml.token_type", []), strict=False)
            if token_type in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    ends = {
        end: get(f"tokenizer.ggml.{end}_token_id")
        for end, default in [("bos", is_llama_3), ("eos", False)]
        if get(f"tokenizer.ggml.add_{end}_token", default)
    }
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[piece for piece in ["bos", "$A", "eos"] if piece in {*ends, "$A"}],
        special_tokens=list(ends.items()),
    )
    return tokenizer
