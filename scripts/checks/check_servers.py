"""Tries `verify --url` on real servers, healthy and faulty, and counts its false alarms."""

import argparse
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from scripts.common import (
    FIXTURES,
    SAMPLE_TEXT,
    SMOLLM,
    build,
    listed,
    markdown_table,
    publish,
    run,
    run_json,
)
from scripts.server import KEY, serving

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
FAMILIES = ["llama3", "qwen2", "gemma2", "gpt2", "gpt-neox", "phi3", "mixtral", "qwen3-moe"]
# Each is a name, the file's type, llama-server's options, and the hook and words to expect.
FAULTS: list[tuple[str, str, list[str], str, str]] = [
    ("RoPE base 10,000 for 100,000", "F16", ["--rope-freq-base", "10000"], "logits", "RoPE"),
    ("Zephyr's template", "F16", ["--no-jinja", "--chat-template", "zephyr"], "chat_template", ""),
    (
        "a beginning token added to every prompt",
        "F16",
        ["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"],
        "tokens",
        "beginning token",
    ),
    ("Q4_0 passed off as F16", "Q4_0", [], "logits", "-bit weights"),
]


def is_ready(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@contextmanager
def llama_server(prefix: Path, model: Path, threads: int, *options: str) -> Iterator[str]:
    """Gives its address."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [prefix / "bin/llama-server", "-m", model, "--host", "127.0.0.1", "--port", port]
    command += ["-t", threads, "-c", 2048, "-np", 1, "--api-key", KEY, *options]
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*map(str, command)], stdout=quiet, stderr=quiet) as process:
        try:
            while not is_ready(port):
                if process.poll() is not None:
                    raise SystemExit(f"llama-server did not start with {options}")
                time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


def error_of(report: Any) -> tuple[float, float]:
    """The median error, in nats and in healthy spreads."""
    found = re.search(r"median error is (\S+) nats, which is (\S+) times", str(report["notes"]))
    return (float(found[1]), float(found[2])) if found else (float("nan"), float("nan"))


def texts(count: int) -> list[str]:
    """Different stretches of the sample text."""
    words = SAMPLE_TEXT.read_text().split()
    starts = numpy.linspace(0, len(words) - 40, count).astype(int)
    return [" ".join(words[start : start + 12 + start % 25]) for start in starts]


class Study:
    def __init__(self, folder: Path, threads: int) -> None:
        self.tokscope, self.folder, self.threads = build(), folder, threads
        self.verdicts: list[list[str]] = []
        self.healthy: list[list[str]] = []
        self.checks = self.alarms = 0
        self.passed = True

    def verify(self, *options: object) -> Any:
        return run_json(self.tokscope, "verify", "-t", self.threads, *options, TOKSCOPE_API_KEY=KEY)

    def judge(self, name: str, report: Any, hook: str | None = None, words: str = "") -> None:
        failure = report["first_failure"] or {"hook": None, "cause": ""}
        cause = failure["cause"] or ""
        self.passed &= failure["hook"] == hook and words in cause
        verdict = "pass in part" if report["partial"] else "pass"
        verdict = verdict if failure["hook"] is None else f"fail at `{failure['hook']}`"
        nats, spreads = error_of(report)
        sizes = ["", ""] if numpy.isnan(nats) else [f"{nats:.2g}", f"{spreads:.2f}"]
        self.verdicts.append([name, report["precision"], verdict, *sizes, cause])
        print(*self.verdicts[-1], file=sys.stderr)

    def count(self, name: str, reports: list[Any]) -> None:
        alarms = sum(report["verdict"] != "pass" for report in reports)
        spreads = [error_of(report)[1] for report in reports]
        loads = [hook["error"] / hook["limit"] for report in reports for hook in report["hooks"]]
        figures = [f"{numpy.median(spreads):.2f}", f"{max(spreads):.2f}", f"{max(loads):.0%}"]
        self.healthy.append(
            [name, reports[0]["precision"], str(len(reports)), str(alarms), *figures]
        )
        self.checks, self.alarms = self.checks + len(reports), self.alarms + alarms
        print(*self.healthy[-1], file=sys.stderr)

    def count_on_server(self, name: str, address: str, count: int, *options: object) -> None:
        url = ["--url", f"http://{address}"]
        self.count(name, [self.verify(*url, "-p", text, *options) for text in texts(count)])

    def pytorch_reports(self, model: str, precision: str, prompts: list[list[int]]) -> list[Any]:
        """What a server on transformers would give: greedy tokens with top-10 lists."""
        network: Any = AutoModelForCausalLM.from_pretrained(
            model, dtype=DTYPES[precision], experts_implementation="eager"
        )
        reports = []
        for prompt in prompts:
            tokens, cache = list(prompt), None
            rows: list[torch.Tensor] = []
            with torch.no_grad():
                for _ in range(24):
                    unread = tokens[-1:] if rows else tokens
                    output = network(torch.tensor([unread]), past_key_values=cache, use_cache=True)
                    rows.append(output.logits[0, -1].float().log_softmax(-1))
                    tokens.append(int(rows[-1].argmax()))
                    cache = output.past_key_values
            values, ids = torch.stack(rows).topk(10)
            dump = self.folder / "outputs.npz"
            numpy.savez(dump, tokens=tokens[:-1], top_ids=ids, top_logprobs=values)
            options = ["--tokens", listed(prompt), "--precision", precision]
            reports.append(self.verify("-m", model, "--reference", dump, *options))
        return reports


def on_llama_server(study: Study, prefix: Path, files: dict[str, Path], count: int) -> None:
    def verify(address: str, quant: str, *options: str) -> Any:
        return study.verify("-m", files[quant], "--url", f"http://{address}", *options)

    with llama_server(prefix, files["F16"], study.threads) as address:
        study.judge("llama-server, healthy", verify(address, "F16"))
        study.judge("llama-server, healthy", verify(address, "F16", "--precision", "f16"))
        options = ["-m", files["F16"], "--precision", "f16"]
        study.count_on_server("llama-server, F16", address, count, *options)
    for name, quant, flags, hook, words in FAULTS:
        with llama_server(prefix, files[quant], study.threads, *flags) as address:
            study.judge(f"llama-server, {name}", verify(address, "F16"), hook, words)
            if quant != "F16":
                study.judge(f"llama-server, {quant} as itself", verify(address, quant))


def on_small_models(study: Study, prefix: Path, count: int) -> None:
    model = FIXTURES / "builtin/model.gguf"
    for name, precision in [(f"{model}", "f16-cache"), (f"{model}:Q4_0", "int8")]:
        with serving(study.tokscope, "-m", name, "-t", study.threads) as server:
            options = ["-m", name, "--precision", precision]
            study.count_on_server("`serve`, built-in model", server.address, count, *options)
    with llama_server(prefix, model, study.threads) as address:
        study.count_on_server("llama-server, built-in model", address, count, "--precision", "f16")
    random = numpy.random.default_rng(0)
    for precision in DTYPES:
        reports = []
        for family in FAMILIES:
            lengths = random.integers(4, 36, max(count // 4, 1))
            prompts = [random.integers(0, 60, length).tolist() for length in lengths]
            reports += study.pytorch_reports(str(FIXTURES / family), precision, prompts)
        study.count(f"transformers, {len(FAMILIES)} tiny families", reports)


def page(study: Study) -> str:
    error = ["median error (nats)", "in healthy spreads"]
    verdicts = ["server", "judged as", "verdict", *error, "cause"]
    healthy = ["engine", "judged as", "checks", "false alarms", "typical error", "largest"]
    bound = f", which bounds the rate at {1 - 0.05 ** (1 / study.checks):.1%} with 95% confidence"
    return (
        f"# Judging servers\n\n`scripts/checks/check_servers.py` on {SMOLLM}, unless a row names "
        "another model. The reference is its F16 file, except where Q4_0 is judged as itself.\n\n"
        f"{markdown_table(verdicts, study.verdicts)}\n## False alarms\n\n"
        "Each check has its own prompt. transformers generates with its KV cache, and is judged by "
        "a dump of its top-10 lists. Errors are each check's median, in healthy spreads; the last "
        "column is the closest that any token came to its limit.\n\n"
        f"{markdown_table([*healthy, 'nearest to a limit'], study.healthy)}\n"
        f"{study.alarms} of {study.checks} healthy checks failed{'' if study.alarms else bound}.\n"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where llama.cpp is: bin/llama-server")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--real", type=int, default=3, help="healthy checks of each real engine")
    parser.add_argument("--small", type=int, default=24, help="the same on the small models")
    parser.add_argument("-o", "--output", type=Path, help="also write the page here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        study = Study(Path(name), arguments.threads)
        files = {quant: Path(name, f"{quant}.gguf") for quant in ["F16", "Q4_0"]}
        for quant, file in files.items():
            run(study.tokscope, "quantize", "-m", SMOLLM, "-q", quant, "-o", file)
        on_small_models(study, arguments.prefix, arguments.small)
        tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM)
        prompts = [tokenizer.encode(text) for text in texts(arguments.real)]
        study.count("transformers", study.pytorch_reports(SMOLLM, "bf16", prompts))
        with serving(study.tokscope, "-m", files["F16"], "-t", study.threads) as server:
            options = ["--url", f"http://{server.address}", "--precision", "f16-cache"]
            study.judge("`serve`, healthy", study.verify("-m", files["F16"], *options))
        on_llama_server(study, arguments.prefix, files, arguments.real)
    publish(arguments.output, page(study))
    return 0 if study.passed and not study.alarms else 1


if __name__ == "__main__":
    sys.exit(main())
