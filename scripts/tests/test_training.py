"""`train`, adapters and `verify --gradients`, against PyTorch, transformers and PEFT."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from scripts.common import FIXTURES, build, listed, run, run_json
from scripts.training import curves, dates
from scripts.training.gradients import LIMIT, own_drift, verify_fixture, worst
from scripts.training.pytorch import (
    TRAINABLE,
    load,
    mean_loss,
    token_rows,
    with_new_adapter,
    write_rows,
)

TOKENS = [3, 14, 15, 9, 26, 5, 3, 14, 8, 9]


def logits_of(folder, *model):
    run(build(), "trace", *model, "--tokens", listed(TOKENS), "--exact", "-o", folder / "trace")
    return load_file(folder / "trace")["logits"]


def assert_same_logits(ours, model):
    with torch.no_grad():
        theirs = model.eval()(input_ids=torch.tensor([TOKENS])).logits[0]
    assert (ours - theirs).norm() < LIMIT * theirs.norm()


@pytest.mark.parametrize("adapted", [False, True], ids=["all", "lora"])
@pytest.mark.parametrize("name", TRAINABLE)
def test_every_gradient_is_pytorchs(name, adapted, tmp_path):
    report = verify_fixture(name, tmp_path, adapted)
    assert report["verdict"] == "pass", report["first_failure"]
    assert not any("gradient" in it for it in report["unchecked"])
    assert not any("unread" in it for it in report["notes"])
    drift = worst(report, "exact_drift")
    assert 0 < drift < LIMIT or drift < 2 * own_drift(name)


@pytest.mark.parametrize("precision", ["bf16", "f16", "f64"])
@pytest.mark.parametrize("name", ["llama-biased", "gpt2", "qwen3-moe", "gemma2"])
def test_pytorch_at_another_precision_is_no_false_alarm(name, precision, tmp_path):
    report = verify_fixture(name, tmp_path, False, precision)
    assert report["verdict"] == "pass", report["first_failure"]


def test_the_command_has_pytorch_record_the_gradients_of_a_quantized_model_with_an_adapter():
    model = f"{FIXTURES / 'gradients/adapter'}:Q8_0"
    report = run_json(build(), "verify", model, "--gradients", "--tokens", "3,1,4,1,5,9")
    assert report["verdict"] == "pass" and 0 < worst(report, "exact_drift") < LIMIT


@pytest.mark.parametrize("case", curves.ON_FIXTURES, ids=str)
def test_fifty_steps_follow_pytorch(case, tmp_path):
    losses, (exact, _) = curves.compare(case, tmp_path)
    assert losses[0] - losses[-1] > 100 * curves.LIMIT and exact < curves.LIMIT


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("name", TRAINABLE)
def test_what_is_written_loads_in_transformers_with_the_trained_loss(name, method, tmp_path):
    rows, out = token_rows(FIXTURES / name, 2, 12), tmp_path / "out"
    flags = [*write_rows(rows, tmp_path)[:-2], "--validation-data", tmp_path / "rows.jsonl"]
    flags += ["--method", method, "--steps", 3, "--lr", 3e-3, "--exact", "-o", out]
    flags += ["--targets", "all-linear,lm_head"] if method == "lora" else []
    first, *_, last = run_json(build(), "train", FIXTURES / name, *flags)["validations"]
    is_lora = method == "lora"
    model = peft.PeftModel.from_pretrained(load(FIXTURES / name), out) if is_lora else load(out)
    with torch.no_grad():
        assert mean_loss(model.eval(), rows).item() == pytest.approx(last["loss"], abs=1e-4)
    assert abs(first["loss"] - last["loss"]) > 1e-2
    assert_same_logits(logits_of(tmp_path, out), model)


@pytest.mark.parametrize("name", ["llama-biased", "qwen35", "lfm2", "jamba"])
def test_pefts_own_settings_are_honoured_and_merged(name, tmp_path):
    base, settings = load(FIXTURES / name), {"use_rslora": True, "init_lora_weights": False}
    settings |= {
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {r"layers\.\d\.self_attn.q_proj": 3},
    }
    targets = ["q_proj", "v_proj", "lm_head", "in_proj_qkv", "in_proj_b"]
    model = with_new_adapter(base, targets + ["out_proj"] * (name != "jamba"), 4, **settings)
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(logits_of(tmp_path, tmp_path / "adapter"), model)
    run(build(), "quantize", tmp_path / "adapter", "-q", "F32", "-o", tmp_path / "merged.gguf")
    assert_same_logits(logits_of(tmp_path, tmp_path / "merged.gguf"), model)
    # The same adapter on the GGUF file, whose rows and columns may lie in another order.
    run(build(), "quantize", FIXTURES / name, "-q", "F32", "-o", tmp_path / "base.gguf")
    adapted = logits_of(tmp_path, tmp_path / "base.gguf", "--lora", tmp_path / "adapter")
    assert_same_logits(adapted, model)


def test_the_task_is_what_its_generator_writes():
    assert dates.PATH.read_text() == "".join(dates.lines())
    assert len({json.loads(line)["completion"] for line in dates.lines()}) == dates.COUNT
