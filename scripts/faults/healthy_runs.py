"""Runs `tokscope verify` on healthy traces of every kind, and counts the false alarms."""

import argparse
import copy
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from family_fixtures import wide_model
from loading import open_model
from problems import InputError
from recording import record
from scripts.common import (
    FIXTURES,
    SAMPLE_TEXT,
    SMOLLM,
    build,
    listed,
    markdown_table,
    model_file,
    publish,
    run,
    run_json,
)
from trace_file import describe, write_trace

SMALL_MODELS = ["builtin/model.gguf", "llama-biased", "llama-odd"]
# Widened, so that their matrices can be quantized.
WIDE_MODELS = ["mixtral", "qwen3-moe", "mamba", "jamba", "qwen3-moe-mixed"]
WIDE_MODELS += ["gpt2", "gpt2-scaled", "gpt-neox", "gpt-neox-sequential"]
WIDE_MODELS += ["smollm3", "smollm3-window"]
# Real models with LayerNorm, whose outliers and attention scores are large. Pythia has no
# healthy run in f16: its scores overflow in transformers' eager attention, which then gives NaN.
WITH_OUTLIERS = [("openai-community/gpt2", "f16"), ("openai-community/gpt2", "bf16")]
WITH_OUTLIERS += [("EleutherAI/pythia-70m", "bf16")]
QUANTS = ["F16", "BF16", "Q8_0", "Q6_K", "Q5_0", "Q4_K_M", "Q4_0"]
LENGTHS = [1, 2, 3, 7, 20, 47, 64, 65, 129, 300, 700, 2048]
PRODUCERS = ["f32", "f32", "f32", "f64", "f16", "bf16", "tokscope"]
SUBSETS = ["*", "*", "*", "*", "*.resid_post", "*_norm", "logits", "*.[qk]*"]
SUBSETS += ["*.ffn_*"]


@dataclass
class Case:
    model: str
    length: int
    producer: str
    recorded: str
    threads: int
    kernels: str
    seed: int


def kernel_sets(tokscope: Path) -> list[str]:
    """A wrong name makes tokscope list the right ones."""
    refusal = subprocess.run([tokscope, "demo", "--kernels", "?"], capture_output=True, text=True)
    return refusal.stderr.partition("choose from: ")[2].splitlines()[0].split(", ")


def cases(small: int, real: int, kernels: list[str], folder: Path) -> list[Case]:
    chance, found = random.Random(0), []
    models = [FIXTURES / name for name in SMALL_MODELS]
    models += [wide_model(name, folder) for name in WIDE_MODELS]
    for index in range(small + real):
        is_real = index >= small
        model = SMOLLM if is_real else str(models[index % len(models)])
        # Each round starts one type later, or a model could get the same type every time.
        quant = QUANTS[(index % len(models) + index // len(models)) % len(QUANTS)]
        # On the real model a long run takes minutes, so there is one, and it is the last.
        length = chance.choice(LENGTHS[:9] if is_real else LENGTHS)
        case = Case(
            model=f"{model}:{quant}",
            length=length,
            producer=chance.choice(PRODUCERS),
            recorded=chance.choice(SUBSETS),
            threads=chance.choice([1, 2, 3, 5]),
            kernels=chance.choice(kernels[:-1] or kernels if is_real and length > 20 else kernels),
            seed=index,
        )
        found.append(case)
    if real:
        found[-1] = Case(f"{SMOLLM}:Q4_K_M", LENGTHS[-1], "f32", "*", 2, kernels[0], 0)
        for model, producer in WITH_OUTLIERS:
            found.append(Case(model, 129, producer, "*", 2, kernels[0], len(found)))
            found.append(Case(model, 47, producer, "*.resid_post", 2, kernels[0], len(found)))
    return sorted(found, key=lambda case: case.model)


@lru_cache(maxsize=1)
def load(path: Path) -> tuple[Any, list[int]]:
    """A model, and the sample text's tokens if it has a tokenizer."""
    source = open_model(str(path))
    try:
        return source.load(), source.encode(SAMPLE_TEXT.read_text() * 3, None)
    except InputError:
        return source.load(), []


def verify(case: Case, tokscope: Path, trace: Path) -> Any:
    path, chance = model_file(tokscope, case.model), random.Random(case.seed)
    model, text = load(path)
    # Learned positions end with their table.
    case.length = min(case.length, getattr(model.config, "n_positions", case.length))
    if text and case.seed % 3 != 2:
        tokens = text[chance.randrange(500) :][: case.length]
    else:
        tokens = chance.choices(range(model.config.vocab_size), k=case.length)
    context = getattr(model.config, "max_position_embeddings", case.length)
    last = chance.choice([case.length - 1, context - 1])
    # Mamba has neither attention nor a feed-forward block.
    if model.config.model_type == "mamba" and case.recorded in SUBSETS[-2:]:
        case.recorded = "*.ssm_[bc]*"
    if case.producer == "tokscope":
        options = ["--tokens", listed(tokens), "--last-positions", last]
        run(tokscope, "trace", "-m", path, *options, "--hooks", case.recorded, "-o", trace)
    else:
        positions = [*range(case.length - 1), last]
        hooks = record(copy.deepcopy(model), tokens, positions, case.producer)
        kept = {name: rows for name, rows in hooks.items() if fnmatch(name, case.recorded)}
        write_trace(trace, tokens, positions, kept, describe(model, "", None, case.producer))
    options = ["--reference", trace, "-t", case.threads, "--kernels", case.kernels]
    return run_json(tokscope, "verify", "-m", path, *options)


def summary_row(name: str, reports: list[Any]) -> list[str]:
    hooks = [hook for report in reports for hook in report["hooks"] if hook["status"] != "unjudged"]
    loads = [
        max(score["error"] / score["limit"] for score in scores if score["limit"])
        for scores in [hooks, [hook["kernel"] for hook in hooks]]
    ]
    lengths = [report["token_count"] for report in reports]
    alarms = sum(report["verdict"] != "pass" for report in reports)
    partial = sum(report["partial"] for report in reports)
    figures = [len(reports), f"{min(lengths)} to {max(lengths)}", alarms, partial]
    return [name, *map(str, figures), *(f"{load:.0%}" for load in loads)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=300, help="runs on small models")
    parser.add_argument(
        "--real",
        type=int,
        default=28,
        help="runs on SmolLM2-135M; unless 0, GPT-2 and Pythia add six",
    )
    parser.add_argument("-o", "--output", type=Path, help="also write the table here")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    tokscope, groups = build(), defaultdict(list)
    kernels = kernel_sets(tokscope)
    with tempfile.TemporaryDirectory() as folder:
        for case in cases(arguments.small, arguments.real, kernels, Path(folder)):
            report = verify(case, tokscope, Path(folder, "trace.safetensors"))
            if report["verdict"] != "pass":
                print(f"false alarm: {case}: {report['first_failure']}", file=sys.stderr)
            if any(hook["status"] == "unjudged" for hook in report["hooks"]):
                print(f"hooks left unjudged: {case}: {report['unchecked']}", file=sys.stderr)
            side = (
                "tokscope's fast path"
                if case.producer == "tokscope"
                else f"PyTorch, {case.producer}"
            )
            groups[f"{side}, {'every hook' if case.recorded == '*' else 'some hooks'}"].append(
                report
            )
    reports = [report for group in groups.values() for report in group]
    rows = [summary_row(name, groups[name]) for name in sorted(groups)] + [
        summary_row("all", reports)
    ]
    method = (
        f"`python -m scripts.faults.healthy_runs` verified {arguments.small} healthy traces of "
        f"small models, with experts and state-space layers too, and "
        f"{len(reports) - arguments.small} of SmolLM2-135M, GPT-2 and Pythia-70M, "
        f"over {', '.join(QUANTS)}, 1 to 5 threads, and the kernel sets {', '.join(kernels)}. Many "
        "traces are too short or too sparse to show every fault, and pass in part. The last two "
        "columns give how close any row of any judged hook came to its limit."
    )
    header = [
        "trace",
        "runs",
        "tokens",
        "false alarms",
        "in part",
        "reference check",
        "kernel check",
    ]
    publish(arguments.output, f"# Healthy runs\n\n{method}\n\n{markdown_table(header, rows)}")
    return int(any(report["verdict"] != "pass" for report in reports))


if __name__ == "__main__":
    sys.exit(main())
