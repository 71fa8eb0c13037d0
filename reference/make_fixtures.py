"""Makes the test fixtures, or with --check confirms that they still match PyTorch and gguf."""

import argparse
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from converter import convert
from family_fixtures import CONVERTED, FAMILIES, family_model, random_model, save
from fixture_configs import CONFIGS, VARIANTS
from gguf_export import Type, export
from gguf_file import dequantize
from loading import open_model, read_tokenizer
from near_ties import smallest_margin
from recording import record
from text_fixtures import expected_chats, expected_tokens, make_tokenizers
from trace_file import describe, write_trace

FIXTURES = Path(__file__).parent.parent / "fixtures"
# PyTorch sums in another order on another CPU. Two f32 runs of these models differ by about 1e-6.
CHECK_LIMIT = 2e-5

UNSEARCHED = ["F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
STORY = "Once upon a time, a clever fox lived by the river. One day the fox found a golden key."
TOKENS = [3, 77, 12, 12, 0, 96, 41, 5, 60, 23, 88]
FAR_POSITIONS = [0, 1, 2, 3, 64, 65, 66, 1000, 1001, 4000, 4001]
# GPT-2 has learned positions, and the fixtures have 512 of them.
LEARNED_POSITIONS = [0, 1, 2, 3, 64, 65, 66, 300, 301, 510, 511]
# Enough tokens to cross the chunks of a scan, and the groups of a compressor.
LONG_TOKENS = TOKENS + [(index * index * 7 + 3) % 101 for index in range(26)]
LONG_POSITIONS = [*range(30), *FAR_POSITIONS[4:]]
LONG = (
    "qwen35",
    "qwen3-next",
    "lfm2",
    "mamba2",
    "mamba3",
    "granite-hybrid",
    "nemotron",
    "deepseek4",
)
# Of the scores by which experts and entries are chosen. Rounding in f32 moves them by about 1e-6.
LEAST_MARGIN = 1e-3
TEXTS = [
    STORY,
    "",
    "  two  spaces,\ta tab\r\nand 12345.678 digits ",
    "It's naïve: 東京 🦊🦊<|end|>The end.<|end",
]


@dataclass
class TraceSpec:
    model: str
    trace: str
    prompt: str | None = None
    positions: list[int] | None = None
    tokens: list[int] = field(default_factory=TOKENS.copy)


def family_trace(name: str) -> TraceSpec:
    trace = f"traces/{name}.safetensors"
    if name.startswith(LONG):
        return TraceSpec(name, trace, positions=LONG_POSITIONS, tokens=LONG_TOKENS)
    positions = LEARNED_POSITIONS if FAMILIES[name][0] == "gpt2" else FAR_POSITIONS
    return TraceSpec(name, trace, positions=positions)


def variant_trace(name: str) -> TraceSpec:
    spec = TraceSpec(f"gguf/{name}.gguf", f"traces/{name}-gguf.safetensors", None, FAR_POSITIONS)
    # Its indexer has a choice to make only after three groups of four.
    return (
        replace(spec, positions=[*range(22)], tokens=LONG_TOKENS[:22])
        if name == "deepseek4"
        else spec
    )


TRACES = [
    TraceSpec("builtin/model.gguf", "builtin/trace.safetensors", prompt=STORY),
    TraceSpec("llama-biased", "traces/llama-biased.safetensors"),
    TraceSpec("llama-mixed.gguf", "traces/llama-mixed.safetensors"),
    TraceSpec("llama-odd", "traces/llama-odd.safetensors", positions=FAR_POSITIONS),
    *map(family_trace, FAMILIES),
    TraceSpec("phi3", "traces/phi3-short.safetensors"),
    TraceSpec("gguf/smollm3.gguf", "traces/smollm3-gguf.safetensors", positions=FAR_POSITIONS),
    *map(variant_trace, VARIANTS),
]


def make_without_ties(spec: TraceSpec, write: Callable[[], None]) -> None:
    """From a seed of its own: the first with which no choice in its trace is nearly a tie."""
    first = zlib.crc32(spec.model.encode())
    for seed in range(first, first + 500):
        torch.manual_seed(seed)
        write()
        model = open_model(str(FIXTURES / spec.model)).load()
        if smallest_margin(model, spec.tokens, spec.positions) >= LEAST_MARGIN:
            return
    raise SystemExit(f"every seed gives {spec.model} a near tie; give it fewer choices")


def make_family(name: str) -> None:
    def write() -> None:
        save(family_model(name).to(torch.bfloat16), name, FIXTURES / name)

    shutil.rmtree(FIXTURES / name, ignore_errors=True)
    make_without_ties(family_trace(name), write)


def make_converted(name: str) -> None:
    source, file = CONVERTED[name][0], FIXTURES / f"gguf/{name}.gguf"

    def write_variant() -> None:
        changes = VARIANTS[name][1]
        with tempfile.TemporaryDirectory() as folder:
            model = family_model(source, **changes).to(torch.bfloat16)
            save(model, source, Path(folder), **changes)
            convert(Path(folder), file, Type.BF16, is_old=name.endswith("-old"))

    if name in VARIANTS:
        make_without_ties(variant_trace(name), write_variant)
    elif source in CONFIGS:
        convert(FIXTURES / source, file, Type.BF16)
    else:
        export(open_model(str(FIXTURES / source)).load(), None, file, lambda _: Type.BF16)


def make_named(names: list[str]) -> None:
    """These fixtures, their converted files and their traces, and nothing else."""
    converted = [name for name, (source, _) in CONVERTED.items() if source in names]
    for name in names:
        make_family(name)
    for name in converted:
        make_converted(name)
    for spec in TRACES:
        if spec.model in [*names, *(f"gguf/{name}.gguf" for name in converted)]:
            make_trace(spec, FIXTURES)


def make_models() -> None:
    torch.manual_seed(0)
    for name in ["llama-biased", "llama-odd", *FAMILIES]:
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
    two_layers = {"num_hidden_layers": 2, "max_position_embeddings": 4096}
    biased = random_model(
        "llama",
        **two_layers,
        vocab_size=131,
        hidden_size=96,
        intermediate_size=160,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=24,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=False,
        rope_theta=500.0,
        rms_norm_eps=1e-4,
    ).to(torch.bfloat16)
    biased.save_pretrained(FIXTURES / "llama-biased")
    types = {"attn_q": Type.Q5_0, "attn_k": Type.BF16, "attn_output": Type.F16, "ffn_up": Type.Q4_0}
    for folder, tensors_per_part in [(FIXTURES, 0), (FIXTURES / "split", 20)]:
        folder.mkdir(exist_ok=True)
        mixed = folder / "llama-mixed.gguf"
        export(
            biased,
            None,
            mixed,
            lambda name: types.get(name.split(".")[-2], Type.Q8_0),
            tensors_per_part,
        )
    odd = random_model(
        "llama",
        **two_layers,
        vocab_size=97,
        hidden_size=50,
        intermediate_size=77,
        num_attention_heads=5,
        num_key_value_heads=1,
        tie_word_embeddings=True,
    )
    odd.save_pretrained(FIXTURES / "llama-odd", max_shard_size="100KB")
    for name in FAMILIES:
        if name in CONFIGS:
            make_family(name)
        else:
            save(family_model(name).to(torch.bfloat16), name, FIXTURES / name)
    (FIXTURES / "gguf").mkdir(exist_ok=True)
    for name in CONVERTED:
        make_converted(name)
    make_tokenizers(FIXTURES / "tokenizers")


def make_trace(spec: TraceSpec, folder: Path) -> None:
    source = open_model(str(FIXTURES / spec.model))
    tokens = source.encode(spec.prompt, None) if spec.prompt else spec.tokens
    model = source.load()
    metadata = describe(model, spec.model, spec.prompt, "f32")
    hooks = record(model, tokens, spec.positions)
    write_trace(folder / spec.trace, tokens, spec.positions, hooks, metadata)


def make_blocks(folder: Path) -> None:
    """Random bytes with what the gguf package decodes them to, and the reverse where it can."""
    chance = np.random.default_rng(0)
    # Where each format keeps floats, which must be finite.
    floats = {"Q4_K": (0, "<f2", 2), "Q6_K": (208, "<f2", 1), "Q8_K": (0, "<f4", 1)}
    floats |= dict.fromkeys(["Q4_1", "Q5_1", "Q5_K"], (0, "<f2", 2))
    floats |= {"Q2_K": (80, "<f2", 2), "Q3_K": (108, "<f2", 1)}
    tensors: dict[str, Any] = {}
    for name in [*UNSEARCHED, "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K", "IQ4_NL", "IQ4_XS"]:
        length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        blocks = chance.integers(0, 256, (2048 // length, size), dtype=np.uint8)
        start, kind, count = floats.get(name, (0, "<f2", 1))
        scales = chance.normal(size=(len(blocks), count)).astype(kind).view(np.uint8)
        blocks[:, start : start + scales.shape[1]] = scales
        tensors[f"{name}.bytes"] = blocks
        tensors[f"{name}.values"] = dequantize(blocks, gguf.GGMLQuantizationType[name])
    plain = chance.standard_t(3, (64, 32)).astype(np.float32)
    plain[0], plain[1], plain[2] = 0.0, -1.5, np.arange(32) - 15.5
    tensors["plain"] = plain
    for name in UNSEARCHED:
        tensors[f"{name}.plain"] = gguf.quants.quantize(
            plain, gguf.GGMLQuantizationType[name]
        ).view(np.uint8)
    save_file(tensors, folder / "blocks.safetensors")


def make_text(folder: Path) -> None:
    tokenizer = read_tokenizer(FIXTURES / "builtin/tokenizer.json")
    model = open_model(str(FIXTURES / "builtin/model.gguf")).load()
    prompt = tokenizer.encode(STORY).ids
    written = model.generate(
        torch.tensor([prompt]), max_new_tokens=80, do_sample=False, eos_token_id=0, pad_token_id=0
    )
    tokens = written[0, len(prompt) :].tolist()
    expected = {
        "encodings": [{"text": text, "tokens": tokenizer.encode(text).ids} for text in TEXTS],
        "greedy": {"prompt": STORY, "tokens": tokens, "text": tokenizer.decode(tokens)},
    }
    (folder / "builtin/expected.json").write_text(json.dumps(expected) + "\n")


def make_expectations(folder: Path) -> None:
    for spec in TRACES:
        make_trace(spec, folder)
    make_blocks(folder)
    make_text(folder)
    for name, expected in [("tokenizers", expected_tokens), ("templates", expected_chats)]:
        (folder / name).mkdir(exist_ok=True)
        text = json.dumps(expected(FIXTURES / name), ensure_ascii=False)
        (folder / name / "expected.json").write_text(text + "\n", "utf-8")


def differences(fresh: Path, stored: Path) -> list[str]:
    if fresh.suffix == ".json":
        return [] if fresh.read_bytes() == stored.read_bytes() else ["the contents"]
    new, old = load_file(fresh), load_file(stored)

    def same(name: str) -> bool:
        if name not in new or name not in old or new[name].shape != old[name].shape:
            return False
        if fresh.name == "blocks.safetensors" or new[name].ndim == 1:
            return bool(np.array_equal(new[name], old[name]))
        distance = np.linalg.norm(new[name] - old[name], axis=1)
        return bool((distance <= CHECK_LIMIT * np.linalg.norm(new[name], axis=1)).all())

    return [name for name in sorted(new.keys() | old.keys()) if not same(name)]


def check() -> int:
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        make_expectations(Path(folder))
        for fresh in sorted(Path(folder).rglob("*.*")):
            name = fresh.relative_to(folder)
            found = differences(fresh, FIXTURES / name)
            print(f"{name}: {'differs in ' + ', '.join(found[:5]) if found else 'matches'}")
            failed |= bool(found)
    return int(failed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    parser.add_argument("names", nargs="*", help="make only these families' fixtures")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in FAMILIES]:
        parser.error(f"found {unknown[0]!r}, expected one of {list(FAMILIES)}")
    if arguments.check:
        return check()
    if arguments.names:
        make_named(arguments.names)
        return 0
    make_models()
    make_expectations(FIXTURES)
    return 0


if __name__ == "__main__":
    sys.exit(main())
