"""Plants faults in PyTorch and in the engine, and tabulates what `tokscope verify` makes of them.

verify is given a model and a trace, and is never told which fault was planted.
"""

import argparse
import copy
import re
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from loading import open_model
from problems import InputError
from recording import record
from scripts.common import (
    SAMPLE_TEXT,
    build,
    listed,
    markdown_table,
    model_file,
    publish,
    run,
    run_json,
)
from scripts.faults.block_faults import BLOCK_FAULTS
from scripts.faults.engine_faults import ENGINE_FAULTS, EngineFault, build_faulty_engine
from scripts.faults.family_faults import FAMILY_FAULTS
from scripts.faults.fault import MODELS, Fault
from scripts.faults.llama_faults import LLAMA_FAULTS
from scripts.faults.planters import TorchFault
from trace_file import describe, write_trace

NMSE_LIMIT = 1e-2
FAR_POSITIONS = [1000, 4000]
# Within the table of a model that has learned positions.
LEARNED_POSITIONS = [300, 500]


@dataclass
class Outcome:
    fault: Fault
    side: str
    report: Any
    nmse: float

    def cause(self) -> str:
        found = self.report["first_failure"] and self.report["first_failure"]["cause"]
        if not found:
            return "none"
        return "right" if self.fault.cause and re.search(self.fault.cause, found) else "WRONG"

    def is_blamed_rightly(self) -> bool:
        return self.fault.is_blamed_rightly(self.report["failures"])

    def nmse_notices(self) -> bool:
        return not self.nmse <= NMSE_LIMIT

    def row(self) -> list[str]:
        blamed, first = self.report["failures"], self.report["first_failure"] or {}
        more = f" and {len(blamed) - 1} more" if len(blamed) > 1 else ""
        return [
            self.fault.name,
            f"{self.side}, {self.fault.model}",
            f"`{blamed[0]}`{more}" if blamed else "NOT DETECTED",
            "right" if self.is_blamed_rightly() else "WRONG",
            f"{self.cause()}: {first['cause']}" if first.get("cause") else "none",
            f"{'yes' if self.nmse_notices() else 'no'} ({self.nmse:.0e})",
        ]


@cache
def load(path: Path) -> tuple[Any, Any]:
    source = open_model(str(path))
    return source, source.load()


@dataclass
class Probe:
    tokens: list[int]
    prompt: str | None
    last_positions: list[int]

    @classmethod
    def of(cls, path: Path, length: int) -> "Probe":
        source, _ = load(path)
        prompt = SAMPLE_TEXT.read_text()[:length]
        last = LEARNED_POSITIONS if hasattr(source.config, "n_positions") else FAR_POSITIONS
        try:
            return cls(source.encode(prompt, None), prompt, last)
        except InputError:
            tokens = [index**2 % source.config.vocab_size for index in range(length // 4)]
            return cls(tokens, None, last)

    def positions(self) -> list[int]:
        return [*range(len(self.tokens) - len(self.last_positions)), *self.last_positions]

    def record(self, model: Any, precision: str = "f32") -> dict[str, torch.Tensor]:
        return record(model, self.tokens, self.positions(), precision)


def nmse(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found[-1] - expected[-1]).square().sum() / expected[-1].square().sum())


def amplified_copy(path: Path, factors: dict[str, float], folder: Path) -> Path:
    model = copy.deepcopy(load(path)[1])
    for name, factor in factors.items():
        model.model.layers.get_submodule(name).weight.data *= factor
    model.save_pretrained(saved := Path(tempfile.mkdtemp(dir=folder)))
    return saved


def in_pytorch(fault: TorchFault, tokscope: Path, folder: Path) -> Outcome:
    path, trace = model_file(tokscope, MODELS[fault.model]), folder / "trace.safetensors"
    path = amplified_copy(path, fault.amplified, folder) if fault.amplified else path
    probe, model = Probe.of(path, 280), copy.deepcopy(load(path)[1])
    healthy, model.source_file = probe.record(model)["logits"], path
    # Taken before planting, so that the metadata gives nothing away.
    metadata = describe(model, fault.model, probe.prompt, fault.precision)
    probe.tokens = fault.retokenize(probe.tokens)
    with fault.plant(model) or nullcontext():
        hooks = probe.record(model, fault.precision)
    kept = {name: rows for name, rows in hooks.items() if fnmatch(name, fault.recorded)}
    write_trace(trace, probe.tokens, probe.positions(), kept, metadata)
    report = run_json(tokscope, "verify", "-m", path, "--reference", trace)
    return Outcome(fault, "PyTorch", report, nmse(hooks["logits"], healthy))


def in_engine(fault: EngineFault, tokscope: Path, faulty: Path, folder: Path) -> Outcome:
    path, trace = model_file(tokscope, MODELS[fault.model]), folder / "trace.safetensors"
    probe, model = Probe.of(path, 320), load(path)[1]
    hooks, metadata = probe.record(model), describe(model, fault.model, probe.prompt, "f32")
    write_trace(trace, probe.tokens, probe.positions(), hooks, metadata)
    options = ["-m", path]
    switch = fault.switch
    report = run_json(faulty, "verify", *options, "--reference", trace, PLANTED_FAULT=switch)
    if fault.fails_a_sweep:
        sweep = ["bench", *options, "-p", 0, "-n", 1, "-r", 1, "-o", folder / "sweep", "--fresh"]
        if "failed the numerical check" not in run(
            faulty, *sweep, allowed=(1,), PLANTED_FAULT=switch
        ):
            raise SystemExit(f"a sweep did not notice: {fault.name}")
    options += ["--tokens", listed(probe.tokens), "--hooks", "logits"]
    options += ["--last-positions", listed(probe.last_positions)]
    run(faulty, "trace", *options, "--chunk", 1, "-o", trace, PLANTED_FAULT=switch)
    return Outcome(fault, "engine", report, nmse(load_file(trace)["logits"], hooks["logits"]))


def page(outcomes: list[Outcome]) -> str:
    causes = [outcome.cause() for outcome in outcomes]
    summary = (
        f"`python -m scripts.faults.plant_faults` planted {len(outcomes)} faults. verify detected "
        f"{sum(outcome.report['verdict'] == 'fail' for outcome in outcomes)}, blamed the right "
        f"hooks and no others for {sum(outcome.is_blamed_rightly() for outcome in outcomes)}, and "
        f"gave the right cause for {causes.count('right')} and a wrong one for "
        f"{causes.count('WRONG')}. A limit of {NMSE_LIMIT} on the NMSE of the last token's logits "
        f"against healthy PyTorch would have noticed "
        f"{sum(outcome.nmse_notices() for outcome in outcomes)}; for faults in the engine, that "
        "NMSE includes the fast path's healthy rounding."
    )
    header = ["fault", "planted in", "blamed", "blame", "cause", "NMSE notices"]
    table = markdown_table(header, [outcome.row() for outcome in outcomes])
    return f"# Planted faults\n\n{summary}\n\n{table}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="a pattern for the faults' side, model or name")
    parser.add_argument("-o", "--output", type=Path, help="also write the table here")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    def is_chosen(side: str, fault: Fault) -> bool:
        return bool(re.search(arguments.k, f"{side}, {fault.model}: {fault.name}"))

    tokscope, faulty = build(), cache(build_faulty_engine)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        chosen = (f for f in LLAMA_FAULTS + FAMILY_FAULTS + BLOCK_FAULTS if is_chosen("PyTorch", f))
        outcomes = [in_pytorch(fault, tokscope, folder) for fault in chosen]
        for fault in ENGINE_FAULTS:
            if is_chosen("engine", fault):
                outcomes.append(in_engine(fault, tokscope, faulty(), folder))
    publish(arguments.output, page(outcomes))
    expected = (
        it.is_blamed_rightly() and it.cause() == ("right" if it.fault.cause else "none")
        for it in outcomes
    )
    return 0 if outcomes and all(expected) else 1


if __name__ == "__main__":
    sys.exit(main())
