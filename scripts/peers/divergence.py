"""An engine's KL divergence from stored logprobs, as `llama-perplexity --kl-divergence` has it.

harness/src/eval/base_file.rs writes the file and describes it.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scripts.peers.adapter import Engine, fail

MAGIC = b"_logits_"
HEADER_BYTES = 20
# Logprobs far below this are stored clipped.
LOWEST_LOGPROB = -16.0
# With fewer of the predictions, its mean could not stand beside the other engines'.
LEAST_SHARE = 0.95


class Base(NamedTuple):
    vocab_size: int
    # Both by window. `predictions` are those of its second half.
    tokens: Any
    predictions: Any


def read_base(path: Path) -> Base:
    try:
        data = path.read_bytes()
    except OSError as cause:
        fail(f"{path}: {cause.strerror}")
    advice = "expected what `llama-perplexity --kl-divergence-base` writes"
    if len(data) < HEADER_BYTES or not data.startswith(MAGIC):
        fail(f"{path}: found no header; {advice}")
    context, vocab_size, windows = np.frombuffer(data, "<u4", 3, len(MAGIC)).tolist()
    scored, padded = context - 1 - context // 2, vocab_size + vocab_size % 2
    start = HEADER_BYTES + 4 * windows * context
    size = start + windows * scored * (8 + 2 * padded)
    if len(data) != size or min(scored, vocab_size, windows) < 1:
        fail(f"{path}: found {len(data)} bytes, and its header describes {size}; {advice}")
    tokens = np.frombuffer(data, "<i4", windows * context, HEADER_BYTES)
    prediction = np.dtype([("step", "<f4"), ("lowest", "<f4"), ("levels", "<u2", padded)])
    predictions = np.frombuffer(data, prediction, offset=start)
    return Base(vocab_size, tokens.reshape(windows, context), predictions.reshape(windows, scored))


def measure(base: Base, engine: Engine) -> tuple[float, float]:
    """The mean in nats, and its standard error."""
    divergences = []
    for tokens, predictions in zip(base.tokens, base.predictions, strict=True):
        rows = engine.logits(tokens[:-1].tolist(), len(tokens) // 2, base.vocab_size)
        for row, stored in zip(rows, predictions, strict=True):
            if row is None:
                continue
            if len(row) != base.vocab_size:
                fail(f"the model has {len(row)} tokens and the base has {base.vocab_size}")
            logits = row.astype(np.float64) - row.max()
            logprobs = logits - np.log(np.exp(logits).sum())
            levels = stored["levels"][: base.vocab_size].astype(np.float64)
            expected = stored["lowest"] + stored["step"] * levels
            terms = np.exp(expected) * (expected - logprobs)
            divergences.append(terms[expected > LOWEST_LOGPROB].sum())
    if len(divergences) < LEAST_SHARE * base.predictions.size:
        fail(f"it could make only {len(divergences)} of {base.predictions.size} predictions")
    error = np.std(divergences) / np.sqrt(max(len(divergences) - 1, 1))
    return float(np.mean(divergences)), float(error)
