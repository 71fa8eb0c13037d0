"""Scores the study's results and writes them as Markdown."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scripts.common import markdown_table

INTRODUCTION = """\
# Faults in other people's ports

The engines and faults were written by a model that had not read tokscope's code.
Each engine is a NumPy port with its own layouts and meaningless tensor names. Its healthy f32
logits are checked against transformers'. The models are small and random, except SmolLM2-135M.
`python -m scripts.porters.study` writes this page.

A fault is located when `tokscope verify --names auto` blames the first dumped tensor that differs
between the healthy and the faulty f32 run. Its size is the relative error of that tensor's worst
row; bf16 rounds a value by up to 0.004. A false alarm is any answer to a healthy run but a pass.
A cause is right when it matches a pattern that was written with the fault.

tokscope was then mended where it missed these cases, so the table flatters it. On the first try,
at commit 8943bc5, it located 74 of the 84 faults in f32 and 67 in bf16, with 1 false alarm in 100.
It located all 53 in Llama, with 44 right causes and 1 that the pattern did not match. A second
model, working from the docs alone, then wrote 20 faults in five architectures, among them latent
attention and Mamba-2. 17 were located on the first try, with no false alarm in 8 healthy runs.
Those cases are not in the repository.
"""


@dataclass(frozen=True)
class Result:
    case: dict[str, Any]
    seconds: float
    verdict: str
    partial: bool = False
    blamed: str | None = None
    cause: str | None = None
    error: str | None = None

    @property
    def healthy(self) -> bool:
        return self.case["truth"] is None

    @property
    def located(self) -> bool:
        return not self.healthy and self.blamed == self.case["truth"]

    @property
    def explanation(self) -> str:
        if self.case["cause"] is None:
            return ""
        if self.cause is None:
            return "absent"
        right = re.search(self.case["cause"], self.cause, re.IGNORECASE | re.DOTALL)
        return "right" if right else "wrong"

    @property
    def outcome(self) -> str:
        if self.located:
            return "located"
        if self.verdict == "fail":
            return f"blamed {self.case['names'].get(self.blamed, self.blamed or 'no tensor')}"
        return "partial pass" if self.partial else self.verdict

    @property
    def said(self) -> str:
        return self.error or self.cause or ""


def table(header: list[str], rows: list[list[str]]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\|<>*`\[\]])", r"\\\1", " ".join(text.split()))

    return markdown_table(header, [[plain(cell) for cell in row] for row in rows])


@dataclass(frozen=True)
class Measure:
    title: str
    hits: int
    cases: int
    # The range in which the share must lie.
    least: float
    most: float

    @property
    def met(self) -> bool:
        return self.least <= self.hits / self.cases <= self.most


def measures(results: list[Result]) -> list[Measure]:
    found = []

    def count(
        title: str,
        group: list[Result],
        test: Callable[[Result], bool],
        least: float = 0,
        most: float = 1,
    ) -> None:
        if group:
            found.append(Measure(title, sum(map(test, group)), len(group), least, most))

    for part, title in [("families", "Other architectures"), ("llama", "Llama")]:
        faulty = [r for r in results if r.case["part"] == part and not r.healthy]
        healthy = [r for r in results if r.case["part"] == part and r.healthy]
        for precision, share in [("f32", 0.95), ("bf16", 0.85)]:
            group = [r for r in faulty if r.case["precision"] == precision]
            least = 1 if part == "llama" else share
            count(f"{title}: faults located in {precision}", group, lambda r: r.located, least)
        judged = [r for r in faulty if r.explanation]
        count(f"{title}: right cause", judged, lambda r: r.explanation == "right", least=0.8)
        count(f"{title}: no cause", judged, lambda r: r.explanation == "absent")
        count(f"{title}: wrong cause", judged, lambda r: r.explanation == "wrong", most=0)
        count(f"{title}: false alarms", healthy, lambda r: r.verdict != "pass", most=0)
        count(f"{title}: partial passes", healthy, lambda r: r.verdict == "pass" and r.partial)
    return found


def summary(results: list[Result]) -> str:
    rows = [
        [m.title, f"{m.hits} of {m.cases}", f"{m.hits / m.cases:.0%}"] for m in measures(results)
    ]
    return table(["Measure", "Cases", "Share"], rows) if rows else ""


def fault_row(result: Result) -> list[str]:
    case = result.case
    size = "not finite" if case["fault_size"] is None else f"{case['fault_size']:.2g}"
    truth = case["names"][case["truth"]]
    judged = [result.explanation] if result.explanation else []
    return [case["id"], case["description"], truth, size, result.outcome, result.said, *judged]


def report(results: list[Result], machine: str | None) -> str:
    parts = [INTRODUCTION, summary(results)]

    def section(title: str, header: list[str], rows: list[list[str]]) -> None:
        if rows:
            parts.extend([f"## {title}\n", table(header, rows)])

    timed = [r for r in results if r.case["part"] == "timed"]
    rows = [[r.case["description"], f"{r.seconds:.1f}", r.outcome, r.said] for r in timed]
    section("SmolLM2-135M on 64 tokens", ["Run", "Seconds", "Result", "Cause given"], rows)
    if machine:
        parts.append(f"Timed on {machine}.\n")
    doubted = [r for r in results if r.healthy and r.outcome != "pass"]
    rows = [[r.case["id"], str(r.case["tokens"]), r.outcome, r.said] for r in doubted]
    section("Healthy runs without a full pass", ["Case", "Tokens", "Result", "Cause given"], rows)
    header = ["Case", "Fault", "First wrong tensor", "Size", "Result", "Cause given"]
    for part, title, more in [
        ("families", "Faults in other architectures", []),
        ("llama", "Faults in the Llama engine", ["Cause is"]),
    ]:
        faulty = [r for r in results if r.case["part"] == part and not r.healthy]
        section(title, header + more, [fault_row(r) for r in faulty])
    return "\n".join(filter(None, parts))
