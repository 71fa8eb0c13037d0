"""What all adapters share: llama-bench's flags, its order of work and its JSON."""

import argparse
import importlib
import itertools
import json
import os
import random
import statistics
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn


@dataclass
class Test:
    """After `depth` tokens, a prompt with logits for its last token, or tokens one by one."""

    depth: int
    prompt: int
    generated: int

    @property
    def count(self) -> int:
        return self.prompt + self.generated

    def warm_up(self) -> "Test":
        """Several steps of decode, since some engines compile a kernel for each new shape."""
        return Test(0, self.prompt, min(self.generated, 8))


class Engine(ABC):
    """A loaded model, at one thread count."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Its own fields of llama-bench's JSON."""

    @abstractmethod
    def speeds(self, test: Test, repetitions: int) -> list[float]:
        """Tokens a second, after a warm-up. The time to reach the test's depth is left out."""

    @abstractmethod
    def logits(self, tokens: list[int], first: int, width: int) -> Any:
        """A row for each of the tokens from `first` on, or None if it cannot be given them.

        `width` is the size of the base's vocabulary.
        """


def random_tokens(vocab_size: int, count: int) -> list[int]:
    return random.choices(range(vocab_size), k=count)


def fail(message: str) -> NoReturn:
    """tokscope shows the line that starts like this."""
    raise SystemExit(f"error: {message}")


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        fail(f"{sys.executable}: {cause}; the installers in scripts/setup add what a peer needs")


def counts(text: str) -> list[int]:
    values = [int(part) for part in text.split(",")]
    if min(values) < 0:
        raise ValueError(text)
    return values


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """tokscope learns what an adapter can do from the flags that `--help` lists."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("-m", "--model", type=Path, required=True)
    parser.add_argument("-p", "--n-prompt", type=counts, default=[512])
    parser.add_argument("-n", "--n-gen", type=counts, default=[128])
    parser.add_argument("-d", "--n-depth", type=counts, default=[0])
    parser.add_argument("-t", "--threads", type=counts, default=[os.cpu_count() or 1])
    parser.add_argument("-r", "--repetitions", type=int, default=5)
    parser.add_argument("-ngl", "--n-gpu-layers", type=int, choices=[0], default=0)
    parser.add_argument("-o", "--output", choices=["json"], default="json")
    parser.add_argument(
        "--kl-divergence-base",
        type=Path,
        metavar="FILE",
        help="time nothing, and print the KL divergence from these logprobs, which are in "
        "llama-perplexity's format",
    )
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments = parser.parse_args()
    if min(arguments.repetitions, *arguments.threads) < 1:
        parser.error("-r and -t must be at least 1")
    return arguments


def figures(test: Test, speeds: list[float]) -> dict[str, Any]:
    return {
        "n_gpu_layers": 0,
        "n_prompt": test.prompt,
        "n_gen": test.generated,
        "n_depth": test.depth,
        "avg_ts": statistics.mean(speeds),
        "stddev_ts": statistics.stdev(speeds) if len(speeds) > 1 else 0,
        "samples_ts": speeds,
    }


def run(arguments: argparse.Namespace, load: Callable[[int], Engine]) -> None:
    """`load` takes the number of threads."""
    if arguments.kl_divergence_base:
        # It needs NumPy, which timing does not.
        divergence = require("scripts.peers.divergence")
        base = divergence.read_base(arguments.kl_divergence_base)
        mean, error = divergence.measure(base, load(arguments.threads[0]))
        print(f"Mean KLD: {mean:.8f} +/- {error:.8f}")
        return
    prefills = [(count, 0) for count in arguments.n_prompt if count]
    decodes = [(0, count) for count in arguments.n_gen if count]
    rows = []
    for threads in arguments.threads:
        engine = load(threads)
        shared = {"model_filename": str(arguments.model), "n_threads": threads} | engine.describe()
        for depth, work in itertools.product(arguments.n_depth, prefills + decodes):
            test = Test(depth, *work)
            rows.append(shared | figures(test, engine.speeds(test, arguments.repetitions)))
    print(json.dumps(rows, indent=2))
