"""Runs a real model on 2, 3 and 4 ranks, each in a network namespace, and then loses a rank.

It needs root, Open MPI and iproute2.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from scripts.common import ROOT, SAMPLE_TEXT, SMOLLM, build, markdown_table, model_file, run
from scripts.hosts import Hosts, address, hosts
from scripts.server import KEY, Server

LAYOUTS = [(2, 1), (1, 2), (3, 1), (1, 3), (4, 1), (2, 2)]
POOLS = [(1, 1, "turn"), (1, 2, "load"), (2, 2, "prefix")]
PROMPT = "The keeper's log, 14 March 1907: wind NW, and the lamp lit at six."
# What docs/cluster.md states for the default --rank-timeout.
ANSWER_SECONDS = 11
END_SECONDS = 15
# Open MPI's own daemons notice a cut link with these, if they do so before the ranks.
KEEPALIVE = [
    word
    for name, value in [("time", 2), ("intvl", 1), ("probes", 5)]
    for word in ["--mca", f"oob_tcp_keepalive_{name}", str(value)]
]


@contextmanager
def serving(launcher: list[str], tokscope: Path, *options: object) -> Iterator[Server]:
    words = [*launcher, tokscope, "serve", "--port", 0, "--api-key", KEY, "-q", "-t", 1, *options]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([str(word) for word in words], stderr=log, text=True)
        try:
            while not (found := re.search(r"at http://([^/]+)", said := read(log.fileno()))):
                if process.poll() is not None:
                    raise SystemExit(f"the server did not start:\n{said}")
                time.sleep(0.05)
            yield Server(process, found[1])
        except BaseException:
            print(read(log.fileno()))
            raise
        finally:
            process.terminate()
            process.wait(END_SECONDS)


def read(descriptor: int) -> str:
    return os.pread(descriptor, 1 << 16, 0).decode(errors="replace")


def answers(server: Server) -> list[object]:
    """Requests at once that share their starts, twice."""

    def ask(index: int) -> object:
        prompt = SAMPLE_TEXT.read_text()[: 300 * (1 + index % 4)] + f" {index}"
        body = {"prompt": prompt, "max_tokens": 16, "seed": index, "logprobs": 2}
        return json.loads(server.post("/v1/completions", body)[1])["choices"]

    with ThreadPoolExecutor(6) as clients:
        return list(clients.map(ask, range(12)))


def check_results(network: Hosts, tokscope: Path, model: Path, reference: Path) -> None:
    with serving([], tokscope, model) as server:
        expected = answers(server)
    for stages, tensor in LAYOUTS:
        flags = ["--pipeline-parallel", str(stages), "--tensor-parallel", str(tensor)]
        mpirun = network.mpirun(stages * tensor)
        said = run(*mpirun, tokscope, "verify", model, "--reference", reference, "-t", 1, *flags)
        if f"rank {stages * tensor - 1} on host{stages * tensor - 1}" not in said:
            raise SystemExit(f"the ranks were not on their hosts:\n{said}")
        print(*flags, said.splitlines()[-1], flush=True)
    pipelines = [(stages, f"--pipeline-parallel {stages}") for stages in (2, 3, 4)]
    pools = [
        (
            prefill + decode,
            f"--prefill-workers {prefill} --decode-workers {decode} --placement {by}",
        )
        for prefill, decode, by in POOLS
    ]
    for ranks, line in pipelines + pools:
        with serving(network.mpirun(ranks), tokscope, model, *line.split()) as server:
            if answers(server) != expected:
                raise SystemExit(f"{line}: the answers differ from one server's")
        print(line, "gives one server's answers", flush=True)


def check_division(network: Hosts, tokscope: Path, model: Path) -> None:
    """Of 30 layers, equal ranks take 15 each."""
    job = [tokscope, "run", model, "-p", PROMPT, "-n", 1, "-t", 1, "--pipeline-parallel", 2]
    for handicap in [["--kernels", "scalar"], ["--rank-memory", "60"]]:
        second = ["-n", 1, "--host", address(1), *job, *handicap]
        words = [str(word) for word in [*network.mpirun(1), *job, ":", *second]]
        said = subprocess.run(words, capture_output=True, text=True, check=True).stderr
        found = re.search(r"rank 1 on host1: layers? (\d+)", said)
        if not found or int(found[1]) < 20:
            raise SystemExit(f"with {handicap}, rank 1 should have few layers:\n{said}")
        print(*handicap, f"leaves rank 1 with {30 - int(found[1])} of 30 layers", flush=True)


def wait_until(is_so: Callable[[], object], seconds: float, problem: Callable[[], str]) -> None:
    deadline = time.monotonic() + seconds
    while not is_so():
        if time.monotonic() > deadline:
            raise SystemExit(problem())
        time.sleep(0.02)


def lose(network: Hosts, server: Server, accident: Callable[[], None], all_end: bool) -> list[str]:
    """The seconds until a stream and a plain request have their errors, and until the ranks end.

    With `all_end`, mpirun and its daemons must end too.
    """
    body = {"prompt": "Once", "ignore_eos": True, "max_tokens": 8000}
    with ThreadPoolExecutor(2) as clients:
        replies = [
            clients.submit(server.post, "/v1/completions", body | {"stream": stream})
            for stream in (True, False)
        ]
        wait_until(lambda: server.metrics()["sequences_running"] == 2, 60, lambda: "nothing runs")
        started = time.monotonic()
        accident()
        for reply, expected in zip(replies, (200, 503), strict=True):
            status, text = reply.result(ANSWER_SECONDS)
            if status != expected or "device_error" not in text[-500:]:
                raise SystemExit(f"an open request got {status}: {text[-500:]}")
    answered = time.monotonic() - started

    def left() -> list[tuple[int, str]]:
        return [it for it in network.processes().values() if all_end or it[1] == "tokscope"]

    wait_until(lambda: not left(), END_SECONDS - answered, lambda: f"left: {left()}")
    if all_end and not server.process.wait():
        raise SystemExit("mpirun's status was 0")
    return [f"{answered:.1f}", f"{time.monotonic() - started:.1f}"]


def check_losses(network: Hosts, tokscope: Path, model: Path) -> None:
    def kill() -> None:
        ranks = {it: process for process, it in network.processes().items()}
        os.kill(ranks[1, "tokscope"], signal.SIGKILL)

    def cut() -> None:
        network.cut(1)

    rows = []
    jobs = [(2, "--pipeline-parallel 2"), (3, "--tensor-parallel 3"), (4, "--decode-workers 4")]
    accidents: list[tuple[str, Callable[[], None], list[str], bool]] = [
        ("killed", kill, [], True),
        ("cut off, with keepalive", cut, KEEPALIVE, True),
        ("cut off, without", cut, [], False),
    ]
    for ranks, line in jobs:
        for name, accident, options, all_end in accidents:
            with serving(network.mpirun(ranks, *options), tokscope, model, *line.split()) as server:
                rows.append([f"`{line}`", name, *lose(network, server, accident, all_end)])
                network.end_processes()
            network.mend(1)
    print(markdown_table(["job", "rank 1", "errors after, s", "ended after, s"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["results", "losses"])
    only = parser.parse_args().only
    given = os.environ.get("TOKSCOPE")
    tokscope = Path(given) if given else build(ROOT, "--features", "mpi")
    model = model_file(tokscope, f"{SMOLLM}:Q4_K_M")
    with tempfile.TemporaryDirectory() as folder:
        reference = Path(folder, "pytorch.safetensors")
        if only != "losses":
            run(tokscope, "dump", "-m", f"{SMOLLM}:Q4_K_M", "-p", PROMPT, "-o", reference)
        with hosts(4) as network:
            if only != "losses":
                check_results(network, tokscope, model, reference)
                check_division(network, tokscope, model)
            if only != "results":
                check_losses(network, tokscope, model)


if __name__ == "__main__":
    main()
