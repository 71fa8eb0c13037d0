"""Runs `tokscope verify --names auto` on NumPy ports with planted faults, and scores it.

python -m scripts.porters.study -o reports/porters.md

The exit status is 1 if a share of the cases run misses its target in report.py.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from scripts.common import build, machine, publish
from scripts.porters.cases import recipes
from scripts.porters.report import Result, measures, report

TIME_LIMIT = 600


def prepare(pattern: str, folder: Path) -> list[dict[str, Any]]:
    """Writes the chosen cases that `folder` lacks."""
    chosen = [recipe for recipe in recipes() if re.search(pattern, recipe.id)]
    if not chosen:
        raise SystemExit(f"no case's id matches {pattern}; ids look like {recipes()[0].id}")
    folder.mkdir(parents=True, exist_ok=True)
    index = folder / "cases.json"
    known = {case["id"]: case for case in json.loads(index.read_text())} if index.exists() else {}
    for recipe in chosen:
        case = known.get(recipe.id)
        if case is None or not all(Path(case[key]).exists() for key in ["model", "dump"]):
            # PyTorch takes seconds to import, and kept cases do not need it.
            from scripts.porters.produce import produce

            known[recipe.id] = produce(recipe, folder)
            unfinished = index.with_name(".partial-cases.json")
            unfinished.write_text(json.dumps(list(known.values()), indent=1))
            unfinished.replace(index)
    return [known[recipe.id] for recipe in chosen]


def verify(tokscope: Path, case: dict[str, Any]) -> Result:
    command = [str(tokscope), "verify", "-m", case["model"], "--reference", case["dump"]]
    command += ["--names", "auto", "--json"]
    if case["precision"] != "f32":
        command += ["--precision", case["precision"]]
    start = time.perf_counter()
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        return Result(case, TIME_LIMIT, "error", error=f"no answer in {TIME_LIMIT} s")
    seconds = time.perf_counter() - start
    if done.returncode not in (0, 1):
        return Result(case, seconds, "error", error=done.stderr.strip()[-300:])
    try:
        answer = json.loads(done.stdout)
    except json.JSONDecodeError:
        return Result(case, seconds, "error", error="the output is not JSON")
    failure = answer.get("first_failure") or {}
    blamed, cause = failure.get("tensor"), failure.get("cause")
    return Result(case, seconds, answer["verdict"], bool(answer.get("partial")), blamed, cause)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", metavar="REGEX", default="", help="only cases whose id matches")
    parser.add_argument("--keep", metavar="FOLDER", type=Path, help="write and reuse cases here")
    parser.add_argument("--no-run", action="store_true", help="only write the cases")
    parser.add_argument("-j", metavar="N", type=int, default=1, help="runs at a time")
    parser.add_argument("-o", metavar="FILE", type=Path, help="write the Markdown report here")
    args = parser.parse_args()
    if args.no_run and args.keep is None:
        parser.error("--no-run needs --keep FOLDER")
    if args.j < 1:
        parser.error(f"-j is {args.j}; give 1 or more")
    try:
        re.compile(args.k)
    except re.error as error:
        parser.error(f"-k {args.k} is not a regular expression: {error}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        cases = prepare(args.k, folder)
        if args.no_run:
            print(f"{len(cases)} cases are in {folder}")
            return
        tokscope = build()
        run = partial(verify, tokscope)
        with ThreadPoolExecutor(args.j) as pool:
            results = list(pool.map(run, [case for case in cases if case["part"] != "timed"]))
        # Timed cases have the machine to themselves.
        timed = [run(case) for case in cases if case["part"] == "timed"]
    publish(args.o, report(results + timed, machine(tokscope) if timed else None))
    missed = [
        f"{m.title}: {m.hits} of {m.cases}, outside {m.least:.0%} to {m.most:.0%}"
        for m in measures(results)
        if not m.met
    ]
    if missed:
        raise SystemExit("\n".join(missed))


if __name__ == "__main__":
    main()
