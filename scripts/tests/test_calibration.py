"""Calibration on a random model of every family, wide enough to be quantized."""

import pytest
import torch

from family_fixtures import FAMILIES, WIDE, wide_model
from scripts.common import FIXTURES, build, run, run_json

TEXT = FIXTURES / "held-out"
TOKENIZER = ["--tokenizer", FIXTURES / "builtin/tokenizer.json"]
CALIBRATE = ["--calibrate", TEXT / "chat.txt", "--only-text", "--chunks", 4, *TOKENIZER]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_file_is_a_sound_conversion_and_nearer_than_the_plain_one(
    family, tmp_path, monkeypatch
):
    monkeypatch.setitem(WIDE, "vocab_size", 445)
    torch.manual_seed(0)
    tokscope, base = build(), wide_model(family, tmp_path)

    def divergence(name, *options):
        run(tokscope, "quantize", "-m", base, "-o", tmp_path / name, *options)
        text = ["-f", TEXT / "prose.txt", "-c", 32, "--chunks", 32, *TOKENIZER]
        return run_json(tokscope, "eval", "-m", tmp_path / name, "--base", base, *text)["kl_mean"]

    plain = divergence("plain.gguf", "-q", "Q4_0")
    assert divergence("m.gguf", "-q", "Q4_0", *CALIBRATE) < plain
    size = (tmp_path / "plain.gguf").stat().st_size
    assert divergence("sized.gguf", "--size", size / 2**20, *CALIBRATE) < plain
    assert (tmp_path / "sized.gguf").stat().st_size <= size

    for model in [tmp_path / "m.gguf", tmp_path / "sized.gguf"]:
        run(tokscope, "trace", "-m", model, "--exact", "--tokens", "1,2,3", "-o", tmp_path / "t")
        options = ["--base", base, "--reference", tmp_path / "t"]
        assert run_json(tokscope, "verify", "-m", model, *options)["failures"] == []
