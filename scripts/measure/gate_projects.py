"""Measures the gate on a criterion project and a C project that know nothing of tokscope.

It fails unless a slowdown of 10% is named in 9 runs of 10, and no unchanged head fails. It needs an
otherwise idle machine.
"""

import argparse
import json
import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from scripts.common import FIXTURES, ROOT, Edit, apply_edits, build, markdown_table, publish, run

FOLDER = ROOT / "target/gate-projects"


def unrelated_c(size: int) -> list[Edit]:
    """A function that is never called, and moves all routines by an amount that varies."""
    function = f"void unrelated(volatile int *n) {{ {'*n += 3; ' * size}}}\n\n"
    return [("routines.c", "uint32_t crc32(", function + "uint32_t crc32(")]


def unrelated_rust(size: int) -> list[Edit]:
    """The same. The linker would drop it if nothing could call it."""
    body = "".join(f"std::hint::black_box({number}u32);" for number in range(size))
    function = f"#[inline(never)]\npub fn unrelated() {{ {body} }}\n\n"
    call = 'if std::env::var_os("UNRELATED").is_some() { texts::unrelated() }\n'
    return [
        ("src/lib.rs", "const PASSES", function + "const PASSES"),
        ("benches/texts.rs", "(0..400u32)", call + "(0..400u32)"),
    ]


@dataclass
class Project:
    name: str
    title: str
    # What is copied into it, from the top of this repository.
    extra: tuple[str, str]
    slowed: str
    slower: Edit
    unrelated: Callable[[int], list[Edit]]


PROJECTS = [
    Project(
        "criterion",
        "Criterion",
        ("Cargo.lock", "Cargo.lock"),
        "texts/digest",
        ("src/lib.rs", "usize = 10", "usize = 11"),
        unrelated_rust,
    ),
    Project(
        "c",
        "C",
        ("fixtures/projects/c.toml", "gate.toml"),
        "crc",
        ("main.c", "PASSES = 10", "PASSES = 11"),
        unrelated_c,
    ),
]


def git(folder: Path, *arguments: str) -> None:
    identity = ["-c", "user.name=trial", "-c", "user.email=trial@example.com"]
    run("git", "-C", folder, *identity, *arguments)


def check_out(project: Project) -> Path:
    folder = FOLDER / project.name
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(FIXTURES / "projects" / project.name, folder)
    shutil.copy(ROOT / project.extra[0], folder / project.extra[1])
    git(folder, "init", "--quiet")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "Start")
    return folder


def gate(tokscope: Path, folder: Path, edits: list[Edit]) -> dict[str, Any]:
    git(folder, "checkout", "--quiet", ".")
    apply_edits(folder, edits)
    command = [str(tokscope), "gate", "--base", "HEAD", "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode not in (0, 1, 3):
        raise SystemExit(done.stderr[-2000:])
    found: dict[str, Any] = json.loads(done.stdout)
    ratios = (f"{it['ratio']:.3f} ({it['rounds']})" for it in found["kernels"])
    print(folder.name, found["verdict"], f"{found['seconds']:.0f} s", *ratios, flush=True)
    return found


def failed(found: dict[str, Any]) -> set[str]:
    return {it["name"] for it in found["kernels"] if it["verdict"] == "fail"}


def row(title: str, runs: list[dict[str, Any]], slowed: str | None) -> list[str]:
    kernels = [it for found in runs for it in found["kernels"]]
    ratios = [it["ratio"] for it in kernels if it["name"] == slowed]
    others = [it["ratio"] for it in kernels if it["name"] != slowed]
    seconds = [found["seconds"] for found in runs]
    verdicts = [found["verdict"] for found in runs]
    return [
        title,
        str(len(runs)),
        *(str(verdicts.count(verdict)) for verdict in ["pass", "inconclusive", "fail"]),
        str(sum(slowed in failed(found) for found in runs)) if slowed else "",
        str(sum(bool(failed(found) - {slowed}) for found in runs)),
        f"{median(ratios):.3f}" if ratios else "",
        f"{min(others):.3f} to {max(others):.3f}",
        f"{median(seconds):.0f}, {max(seconds):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="also write the report here")
    parser.add_argument("--runs", type=int, default=10, help="with a slowdown; twice that without")
    arguments = parser.parse_args()
    tokscope, runs = build(), arguments.runs
    # Under this repository, the projects would be built with its .cargo/config.toml.
    if Path(os.environ.get("TOKSCOPE_CACHE", "/")).resolve().is_relative_to(ROOT):
        del os.environ["TOKSCOPE_CACHE"]
    rows, misses = [], []
    for project in PROJECTS:
        folder = check_out(project)
        heads = [project.unrelated(index) if index % 4 else [] for index in range(2 * runs)]
        slower = [gate(tokscope, folder, [project.slower, *edits]) for edits in heads[:runs]]
        unchanged = [gate(tokscope, folder, edits) for edits in heads]
        rows.append(row(f"{project.title}, 10% more work", slower, project.slowed))
        rows.append(row(f"{project.title}, unchanged", unchanged, None))
        if sum(project.slowed in failed(found) for found in slower) < 0.9 * runs:
            misses.append(f"{project.slowed} was named too seldom")
        if any(map(failed, unchanged)):
            misses.append(f"an unchanged head of the {project.name} project failed")
    header = ["Project and head", "Runs", "Pass", "Inconclusive", "Fail", "Named the kernel"]
    header += ["Blamed another", "Its median ratio", "Others' ratios", "Seconds: median, longest"]
    text = f"""# The gate on other projects, measured

`python -m scripts.measure.gate_projects --runs {runs}` on {unchanged[0]["machine"]}.
Each run is `tokscope gate --base HEAD`, at the default threshold of 5%, in one of
[two projects](../fixtures/projects/README.md) that know nothing of tokscope.

{markdown_table(header, rows)}
- The criterion project has four benchmarks and no `gate.toml`. The C project has three commands.
- The seconds leave out the builds.
- More work means 11 passes of a hash in place of 10.
- Three heads in four, slower or not, also have an unrelated function, of another size in each run.
"""
    publish(arguments.output, text)
    if misses:
        raise SystemExit("; ".join(misses))


if __name__ == "__main__":
    main()
