"""Times mistral.rs on a GGUF file, taking llama-bench's flags and printing its JSON.

It takes text and not tokens, and always samples. The times are those that it reports itself.
"""

import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from scripts.peers import adapter
from scripts.peers.adapter import Test, fail, require

# Prompts are drawn from those of these that are one token each.
WORDS = "the of and to in is that for it as with on be at by this from or an are not but".split()  # noqa: SIM905
# A chat is then only its text. Only chats give logprobs.
PLAIN_TEMPLATE = Path(__file__).with_name("plain_text.jinja")
# On a CPU it keeps every request's KV cache until the process ends, whatever `prefix_cache_n` says.
REQUESTS_PER_PROCESS = 64


class MistralRs(adapter.Engine):
    def __init__(self, model: Path, threads: int) -> None:
        self.model, self.threads = model, threads
        os.environ.update(RAYON_NUM_THREADS=str(threads), CANDLE_NUM_THREADS=str(threads))
        # It logs to standard output, where the JSON goes.
        os.environ.update(RUST_LOG="off", HF_HUB_OFFLINE="1")
        self.mistralrs = require("mistralrs")

    # Loaded at first use, as `logits` leaves that to other processes.
    @cached_property
    def runner(self) -> Any:
        which = self.mistralrs.Which.GGUF(str(self.model.absolute().parent), self.model.name)
        try:
            return self.mistralrs.Runner(
                which, max_seqs=1, token_source="none", jinja_explicit=str(PLAIN_TEMPLATE)
            )
        except ValueError as cause:
            fail(f"mistral.rs cannot load {self.model}: {' '.join(str(cause).split())}")

    @cached_property
    def words(self) -> list[str]:
        words = [f" {word}" for word in WORDS if len(self.tokenize(f" {word}")) == 1]
        if not words:
            fail("no common English word is one token of this model, so no prompt can be made")
        return words

    def describe(self) -> dict[str, Any]:
        return {"build_commit": version("mistralrs")}

    def tokenize(self, text: str, adds_start: bool = False) -> list[int]:
        return list(self.runner.tokenize_text(text, adds_start, None))

    def usage(self, prompt: str, length: int, steps: int) -> Any:
        """Its figures for a request, once they show that it did the work that was meant."""
        request = self.mistralrs.CompletionRequest(
            prompt, "default", max_tokens=steps, temperature=0, top_k=1, ignore_eos=True
        )
        usage = self.runner.send_completion_request(request).usage
        found = (usage.prompt_tokens, usage.completion_tokens)
        if found != (length, steps):
            fail(f"it read and generated {found} tokens, where {(length, steps)} were meant")
        return usage

    def speed(self, test: Test) -> float:
        added = len(self.tokenize("", adds_start=True))
        if test.generated:
            length = max(test.depth, added + 1)
            # The first token comes with the prompt.
            usage = self.usage(
                "".join(random.choices(self.words, k=length - added)), length, test.count + 1
            )
            return test.count / float(usage.total_completion_time_sec)
        length = test.depth + test.count
        words = random.choices(self.words, k=length - added)
        if test.depth:
            self.usage("".join(words[: test.depth - added]), test.depth, 1)
        usage = self.usage("".join(words), length, 1)
        # A prompt may by chance start like an earlier one, so that a few more are reused.
        reused = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
        if reused < test.depth:
            fail(f"its prefix cache held {reused} tokens of a depth of {test.depth}")
        return float((length - reused) / usage.total_prompt_time_sec)

    def speeds(self, test: Test, repetitions: int) -> list[float]:
        self.speed(test.warm_up())
        return [self.speed(test) for _ in range(repetitions)]

    def logprobs(self, tokens: list[int], width: int) -> Any:
        """Those of the next token, or None if no text gives these tokens."""
        text = self.runner.detokenize_text(tokens, False)
        # As when the text ends in two line ends, which then merge.
        if self.tokenize(text) != tokens:
            return None
        request = self.mistralrs.ChatCompletionRequest(
            text, "default", max_tokens=1, temperature=1, logprobs=True, top_logprobs=width
        )
        answer = self.runner.send_chat_completion_request(request)
        if answer.usage.prompt_tokens != len(tokens):
            fail(f"it read {answer.usage.prompt_tokens} tokens where {len(tokens)} were meant")
        numpy = require("numpy")
        row = numpy.full(width, -numpy.inf)
        for choice in answer.choices[0].logprobs.content[0].top_logprobs:
            row[choice.token] = choice.logprob
        return row

    def logits(self, tokens: list[int], first: int, width: int) -> Any:
        """Logprobs, from a request for each position. Its prefix cache holds the one before."""
        prefixes = [tokens[:length] for length in range(first + 1, len(tokens) + 1)]
        for start in range(0, len(prefixes), REQUESTS_PER_PROCESS):
            some = prefixes[start : start + REQUESTS_PER_PROCESS]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(all_logprobs, self.model, self.threads, some, width)
                try:
                    rows = job.result()
                except BrokenProcessPool:
                    fail(f"mistral.rs died on {self.model}, perhaps for lack of memory")
            yield from rows


def all_logprobs(model: Path, threads: int, prefixes: list[list[int]], width: int) -> list[Any]:
    engine = MistralRs(model, threads)
    return [engine.logprobs(tokens, width) for tokens in prefixes]


def main() -> None:
    parser = adapter.new_parser(__doc__)
    # At its own default, one thread pool spins on the cores that its other one needs.
    parser.add_argument(
        "--spin", type=int, default=1000, help="CANDLE_BARRIER_POOL_SPIN_LIMIT (default: 1000)"
    )
    arguments = adapter.parse(parser)
    os.environ["CANDLE_BARRIER_POOL_SPIN_LIMIT"] = str(arguments.spin)
    if len(arguments.threads) > 1:
        parser.error("mistral.rs sets its threads once in a process; give -t one number")
    adapter.run(arguments, lambda threads: MistralRs(arguments.model, threads))


if __name__ == "__main__":
    main()
