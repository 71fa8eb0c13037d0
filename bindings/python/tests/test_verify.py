"""`verify`, `diff` and sweeps, on what PyTorch computes."""

import copy
import html
import json
import subprocess
import sys

import numpy as np
import pandas
import pytest
import torch
from safetensors.numpy import load_file

import tokscope
from tokscope import LLM, diff, verify

IDS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]


@pytest.fixture(scope="module")
def model(fixtures):
    return fixtures / "llama-biased"


@pytest.fixture
def arrays(fixtures):
    return load_file(fixtures / "traces/llama-biased.safetensors")


def test_pytorchs_arrays_pass_and_a_changed_one_is_named(model, arrays):
    report = verify(model, arrays)
    report.assert_passes(strict=True)
    assert report and (report.verdict, report.first_failure) == ("pass", None)

    arrays["logits"] = arrays["logits"] * 1.01
    report = verify(model, {name: torch.from_numpy(array) for name, array in arrays.items()})
    assert not report and [it.hook for it in report.failures] == ["logits"]
    assert report.first_failure.error > report.first_failure.limit
    with pytest.raises(AssertionError, match="(?s)at logits.*FAIL"):
        report.assert_passes()
    assert pandas.DataFrame(report.hooks).set_index("hook").status["logits"] == "fail"


def test_a_partial_pass_fails_only_a_strict_assertion(model, arrays):
    report = verify(model, {name: it for name, it in arrays.items() if name != "logits"})
    report.assert_passes()
    assert report.partial and report.unchecked
    with pytest.raises(AssertionError, match="partial"):
        report.assert_passes(strict=True)


def test_a_module_is_run_and_its_fault_named(model, torch_model):
    verify(model, torch_model, tokens=torch.tensor([IDS])).assert_passes()
    faulty = copy.deepcopy(torch_model).train()
    faulty.model.layers[1].mlp.act_fn = torch.nn.GELU()
    failure = verify(LLM(model), faulty, tokens=IDS).first_failure
    assert failure.hook == "layers.1.ffn_act" and "GELU" in failure.cause
    assert "layers.1.mlp" in failure.tensor
    assert faulty.training and not faulty._forward_hooks
    assert "layers.1.mlp" in diff(torch_model, faulty, tokens=IDS).first_failure.hook


def test_a_module_in_bf16_is_judged_as_such(model, torch_model):
    report = verify(model, copy.deepcopy(torch_model).bfloat16(), tokens=IDS)
    assert report.passed and report.data["precision"] == "bf16"


def test_a_trace_keeps_its_precision_and_shows_a_hooks_change(builtin):
    fast = LLM(f"{builtin}:Q4_0")
    trace = fast.trace("Once upon a time there was a fox")
    report = verify(fast, trace)
    assert report.passed and report.data["precision"] == "int8"
    changed = fast.trace(trace.tokens, hooks={"layers.1.ffn_out": lambda name, x: -x})
    assert [it.hook for it in verify(fast, changed).failures] == ["layers.1.ffn_out"]
    assert diff(trace, changed).first_failure.hook == "layers.1.ffn_out"


def test_diff_takes_plain_dicts_under_any_names():
    first = {name: np.random.default_rng(1).normal(size=(5, 8)) for name in ["file", "<b>x</b>"]}
    assert diff(first, first)
    second = first | {"<b>x</b>": first["<b>x</b>"] * 1.1}
    report = diff(first, second)
    assert report.first_failure.hook == "<b>x</b>"
    assert diff(first, second, limit=0.5) and diff(first, second, ignore="<b>*")
    assert "<b>x" not in report.html
    frame = report._repr_html_()
    assert html.unescape(frame.split('srcdoc="')[1].split('"')[0]) == report.html
    assert "tokscope-" not in report.text + report.html + json.dumps(report.data)


def test_the_report_is_the_commands(model, arrays, fixtures, environment):
    dump = fixtures / "traces/llama-biased.safetensors"
    command = [sys.executable, "-m", "tokscope", "verify", "-m", model, "--reference", dump]
    assert (
        verify(model, dump).text
        == subprocess.check_output(command, env=environment, text=True).rstrip()
    )


def test_a_model_is_found_again_after_a_change_of_folder(model, arrays, monkeypatch, tmp_path):
    monkeypatch.chdir(model.parent)
    llm = LLM(model.name)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokscope.py").write_text("raise SystemExit('the wrong one')")
    assert verify(llm, arrays)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda model: verify(model, {"x": np.ones((3, 96))}), tokscope.VerifyError, "tokens="),
        (lambda model: verify("no/such/file.gguf", {"x": [1.0]}), tokscope.VerifyError, "no/such"),
        (lambda model: verify(model, {"x": [1.0]}, precision="f7"), tokscope.VerifyError, "f7"),
        (lambda model: verify(model, {}), tokscope.ArgumentError, "empty"),
        (lambda model: verify(model, {"x": "text"}), tokscope.ArgumentError, "'x'"),
        (lambda model: verify(model, np.ones(3)), tokscope.ArgumentError, "ndarray"),
        (lambda model: verify({"x": np.ones(3)}), tokscope.ArgumentError, "model's name"),
        (
            lambda model: tokscope.load_sweep(model / "config.json"),
            tokscope.ArgumentError,
            "config.json",
        ),
    ],
)
def test_a_job_that_cannot_be_done_says_why(model, call, error, words):
    with pytest.raises(error, match=words):
        call(model)


def test_a_sweep_loads_as_its_csv_does(fixtures):
    folder = fixtures.parent / "reports/local"
    ours, theirs = (
        pandas.DataFrame(tokscope.load_sweep(folder)),
        pandas.read_csv(folder / "results.csv"),
    )
    columns = ["model", "quant", "threads", "phase", "tok_s"]
    pandas.testing.assert_frame_equal(ours[columns], theirs[columns])
    assert tokscope.load_sweep(
        fixtures / "results/version-1.json", fixtures / "results/llama-bench.csv"
    )


@pytest.mark.parametrize("faulty_layer", [None, 1])
def test_transformers_last_hidden_state_is_taken_for_the_final_norm(
    model, torch_model, faulty_layer, tmp_path
):
    config = copy.deepcopy(torch_model.config)
    config.num_hidden_layers = 5
    torch.manual_seed(0)
    port = type(torch_model)(config).eval()
    torch.nn.init.uniform_(port.model.norm.weight, 0.5, 2)
    port.save_pretrained(tmp_path)
    if faulty_layer is not None:
        port.model.layers[faulty_layer].mlp.act_fn = torch.nn.GELU()
    states = port(torch.tensor([IDS]), output_hidden_states=True).hidden_states
    named = {f"h{n}": state for n, state in enumerate(states)}
    report = verify(tmp_path, named, tokens=IDS)
    assert {it["tensor"]: it["hook"] for it in report.data["names"]}["h5"] == "final_norm"
    assert [it.tensor for it in report.failures] == ([] if faulty_layer is None else ["h2"])
    assert diff(LLM(tmp_path, exact=True).trace(IDS), named).passed == (faulty_layer is None)
