"""What the adapters of other engines share. No engine needs to be installed."""

import argparse
import json
import subprocess
import sys

import numpy as np
import pytest

from scripts.common import ROOT
from scripts.peers import adapter, divergence, exports


class Table(adapter.Engine):
    """Its logits depend only on the latest token, and its speed only on the test."""

    def __init__(self, rows):
        self.rows = rows

    def describe(self):
        return {"build_commit": "table"}

    def speeds(self, test, repetitions):
        return [test.depth + test.count + index for index in range(repetitions)]

    def logits(self, tokens, first, width):
        return self.rows[tokens[first:]]


def log_softmax(rows):
    return rows - np.log(np.exp(rows).sum(-1, keepdims=True))


def write_base(path, rows, windows):
    count, context = windows.shape
    parts = [b"_logits_", np.array([context, len(rows), count], "<u4"), windows.astype("<i4")]
    for logprobs in log_softmax(rows[windows[:, context // 2 : -1].ravel()]):
        levels = np.append(np.round((logprobs + 20) / 4e-4), [0] * (len(rows) % 2))
        parts += [np.array([4e-4, -20], "<f4"), levels.astype("<u2")]
    path.write_bytes(b"".join(map(bytes, parts)))


def test_the_divergence_is_over_the_second_half_of_each_window(tmp_path):
    random = np.random.default_rng(0)
    original, changed = random.normal(size=(2, 7, 7))
    windows = random.integers(7, size=(3, 8))
    write_base(tmp_path / "base", original, windows)
    expected, found = log_softmax(original), log_softmax(changed)
    each = (np.exp(expected) * (expected - found)).sum(-1)[windows[:, 4:7]]
    measured = divergence.measure(divergence.read_base(tmp_path / "base"), Table(changed))
    assert measured == pytest.approx((each.mean(), each.std(ddof=1) / 3), abs=1e-3)
    with pytest.raises(SystemExit, match="has 5 tokens and the base has 7"):
        divergence.measure(divergence.read_base(tmp_path / "base"), Table(changed[:, :5]))
    with pytest.raises(SystemExit, match="only 0 of 9"):
        divergence.measure(divergence.read_base(tmp_path / "base"), Table(np.full(7, None)))


@pytest.mark.parametrize(("size", "reason"), [(0, "no header"), (-1, "its header describes")])
def test_a_base_that_is_cut_short_is_refused(tmp_path, size, reason):
    base = tmp_path / "base"
    write_base(base, np.eye(4), np.ones((1, 8), int))
    base.write_bytes(base.read_bytes()[:size])
    with pytest.raises(SystemExit, match=reason):
        divergence.read_base(base)


def test_each_test_gets_a_row_of_llama_benchs_json(capsys):
    flags = ["-m", "m", "-p", "4", "-n", "2", "-d", "0,10", "-t", "3", "-r", "3"]
    adapter.run(adapter.new_parser("").parse_args(flags), lambda threads: Table(None))
    names = ["n_prompt", "n_gen", "n_depth", "n_threads", "avg_ts"]
    rows = [[row[name] for name in names] for row in json.loads(capsys.readouterr().out)]
    assert rows == [[4, 0, 0, 3, 5], [0, 2, 0, 3, 3], [4, 0, 10, 3, 15], [0, 2, 10, 3, 13]]


def test_an_export_is_made_once_and_kept_only_if_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(exports.os, "environ", {})
    (tmp_path / "config.json").write_text("{}")
    arguments = argparse.Namespace(checkpoint=tmp_path, exports=tmp_path / "exports")

    def interrupted(folder):
        folder.mkdir()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        exports.cached(arguments, "int4", interrupted)
    assert not list(arguments.exports.iterdir())
    made = exports.cached(arguments, "int4", lambda folder: folder.mkdir())
    assert list(arguments.exports.iterdir()) == [made]
    assert exports.cached(arguments, "int4", interrupted) == made


@pytest.mark.parametrize(
    ("bits", "named", "chosen"), [(6.2, None, "a"), (8.5, None, "b"), (4, "b", "b")]
)
def test_the_format_is_the_nearest_unless_one_is_named(bits, named, chosen):
    arguments = argparse.Namespace(bits=bits, format=named)
    assert exports.nearest_format(arguments, {"a": 5, "b": 9}) == chosen


@pytest.mark.parametrize("module", ["mistral_rs", "onnx_runtime", "open_vino"])
def test_help_tells_what_an_adapter_can_do_and_a_missing_engine_names_the_fix(module):
    # Without site-packages, no engine is installed.
    command = [sys.executable, "-S", "-m", f"scripts.peers.{module}"]
    flags = subprocess.check_output([*command, "--help"], text=True, cwd=ROOT).split()
    assert "--kl-divergence-base" in flags and "-fa" not in flags
    is_exported = module != "mistral_rs"
    assert ("--export-only" in flags) == is_exported
    command += ["-m", "m", *["--checkpoint", "c", "--exports", "e"] * is_exported]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stderr.startswith("error: ") and "scripts/setup" in done.stderr
