"""Plants porting mistakes in the newer families, and runs each of their fixtures healthy.

verify is given a model and a trace, and is never told which fault was planted.
"""

import argparse
import copy
import random
import re
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from recording import record
from scripts.common import FIXTURES, build, markdown_table, publish, run_json
from scripts.faults.newer_fault_list import FAULTS, PortingFault
from scripts.faults.plant_faults import FAR_POSITIONS, load
from trace_file import describe, write_trace

NEWER_FIXTURES = [
    *["qwen35", "qwen35-moe", "qwen3-next", "gemma4", "gemma4-moe", "lfm2", "lfm2-moe"],
    *["ministral3", "mamba2", "granite", "granite-moe", "granite-hybrid", "nemotron-h"],
    *["nemotron-h-moe", "mamba3", "mamba3-hybrid"],
    *["deepseek2", "deepseek2-lite", "deepseek3", "deepseek4"],
]
PRECISIONS = ["f32", "f16", "bf16"]
TOKENS = random.Random(0).choices(range(101), k=300)
POSITIONS = [*range(len(TOKENS) - len(FAR_POSITIONS)), *FAR_POSITIONS]
# The hooks of a Llama. Attention, RoPE and the residual stream are left out: they have new forms.
USUAL_HOOKS = re.compile(r"embed|logits|(attn|ffn|final)_norm|[qkv]|attn_out|ffn_(gate|up|act|out)")
FIRST_RUN = (
    "In the first run, of 61 faults, 59 were detected, all at the right hook, and verify crashed "
    "on the other two, both in DeepSeek V4's RoPE. It gave 51 causes. The same model judged one "
    "of them false, since it named the wrong width, and four true but misleading."
)


def hooks_of(fixture: str, precision: str, fault: PortingFault | None) -> dict[str, torch.Tensor]:
    model = copy.deepcopy(load(FIXTURES / fixture)[1])
    with (fault and fault.plant(model)) or nullcontext():
        return record(model, TOKENS, POSITIONS, precision)


@cache
def healthy_logits(fixture: str) -> torch.Tensor:
    return hooks_of(fixture, "f32", None)["logits"]


def verify(tokscope: Path, fixture: str, precision: str, hooks: dict[str, torch.Tensor]) -> Any:
    path = FIXTURES / fixture
    # From the healthy model, so that the metadata gives nothing away.
    metadata = describe(load(path)[1], fixture, None, precision)
    with tempfile.TemporaryDirectory() as folder:
        write_trace(trace := Path(folder, "trace.safetensors"), TOKENS, POSITIONS, hooks, metadata)
        return run_json(tokscope, "verify", "-m", path, "--reference", trace)


@dataclass
class Outcome:
    fault: PortingFault
    blamed: list[str]
    cause: str | None
    crashed: bool = False

    @classmethod
    def of(cls, tokscope: Path, fault: PortingFault) -> "Outcome":
        hooks = hooks_of(fault.fixture, "f32", fault)
        if torch.equal(hooks["logits"], healthy_logits(fault.fixture)):
            raise SystemExit(f"this fault changes nothing: {fault.name}")
        try:
            report = verify(tokscope, fault.fixture, "f32", hooks)
        except SystemExit as crash:
            print(f"{fault.name}: {crash}", file=sys.stderr)
            return cls(fault, [], None, crashed=True)
        return cls(fault, report["failures"], (report["first_failure"] or {}).get("cause"))

    def is_placed(self) -> bool:
        return self.blamed[:1] == [self.fault.hook]

    def row(self) -> list[str]:
        blamed = "NO VERDICT: verify crashed" if self.crashed else "NOT DETECTED"
        if self.blamed:
            more = f" and {len(self.blamed) - 1} more" if len(self.blamed) > 1 else ""
            blamed = f"{'' if self.is_placed() else 'WRONG: '}`{self.blamed[0]}`{more}"
        fault = self.fault
        return [fault.name, fault.fixture, f"`{fault.hook}`", blamed, self.cause or "none"]


@dataclass
class HealthyRun:
    fixture: str
    precision: str
    report: Any

    def largest_share(self) -> tuple[float, str]:
        """Of a limit in the reference check, at the new kinds of operation."""
        return max(
            (it["error"] / it["limit"], it["hook"])
            for it in self.report["hooks"]
            if it.get("limit") and not USUAL_HOOKS.fullmatch(it["hook"].rpartition(".")[2])
        )

    def cell(self) -> str:
        share, hook = self.largest_share()
        unjudged = sum(it["status"] == "unjudged" for it in self.report["hooks"])
        verdict = "" if self.report["verdict"] == "pass" else "FAILS: "
        return f"{verdict}{share:.2f} `{hook}`" + (f", {unjudged} unjudged" if unjudged else "")

    def failures(self) -> list[str]:
        return [
            f"- {self.fixture}, {self.precision}: `{it['hook']}` at token {it['token']} has an "
            f"error of {it['error']} and a limit of {it['limit']}; cause: {it['cause']}\n"
            for it in self.report["failure_details"]
        ]


def faults_section(outcomes: list[Outcome]) -> str:
    summary = (
        f"Of {len(outcomes)} faults, verify detected {sum(bool(it.blamed) for it in outcomes)}, "
        f"blamed the right hook first for {sum(it.is_placed() for it in outcomes)}, and gave a "
        f"cause for {sum(bool(it.cause) for it in outcomes)}. The script does not check that a "
        f"cause is true. {FIRST_RUN}"
    )
    header = ["fault", "fixture", "expected", "blamed", "cause"]
    return f"## Faults\n\n{summary}\n\n{markdown_table(header, [it.row() for it in outcomes])}"


def healthy_section(runs: list[HealthyRun]) -> str:
    summary = (
        f"Of {len(runs)} healthy runs, {sum(it.report['verdict'] != 'pass' for it in runs)} "
        "failed. Each cell has the largest share of a limit that was used, at attention, RoPE, "
        "the residual stream or a hook that a Llama lacks. The largest of all is "
        f"{max((it.largest_share()[0] for it in runs), default=0):.2f}."
    )
    rows = [
        [fixture, *(it.cell() for it in runs if it.fixture == fixture)]
        for fixture in dict.fromkeys(it.fixture for it in runs)
    ]
    table = markdown_table(["fixture", *PRECISIONS], rows)
    failures = "".join(line for it in runs for line in it.failures())
    return f"## Healthy runs\n\n{summary}\n\n{table}" + (failures and f"\n{failures}")


def page(outcomes: list[Outcome], runs: list[HealthyRun]) -> str:
    introduction = (
        "`python -m scripts.faults.newer_faults` plants porting mistakes in PyTorch, in f32. They "
        "were written by a model that had not read the verifier or its list of causes, and each "
        f"expected hook was chosen before the first run. Every trace has {len(TOKENS)} random "
        f"tokens, the last at positions {' and '.join(map(str, FAR_POSITIONS))}."
    )
    sections = f"{faults_section(outcomes)}\n{healthy_section(runs)}"
    return f"# Faults in the newer families\n\n{introduction}\n\n{sections}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="a pattern for a fixture's or a fault's name")
    parser.add_argument("-o", "--output", type=Path, help="also write the tables here")
    arguments = parser.parse_args()
    tokscope, chosen = build(), re.compile(arguments.k).search
    outcomes = [Outcome.of(tokscope, it) for it in FAULTS if chosen(f"{it.fixture}: {it.name}")]
    runs = [
        HealthyRun(
            fixture,
            precision,
            verify(tokscope, fixture, precision, hooks_of(fixture, precision, None)),
        )
        for fixture in filter(chosen, NEWER_FIXTURES)
        for precision in PRECISIONS
    ]
    publish(arguments.output, page(outcomes, runs))
    passed = [it.is_placed() for it in outcomes] + [it.report["verdict"] == "pass" for it in runs]
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
