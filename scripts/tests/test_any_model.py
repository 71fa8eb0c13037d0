"""`dump` and `verify` on models that the engine lacks, with faults planted in transformers."""

import json
import subprocess

import numpy as np
import pytest
import torch
import transformers

from scripts.common import FIXTURES, build, listed, run, run_json

TOKENS = [(index * 37 + 5) % 90 + 3 for index in range(20)]
IDS = listed(TOKENS)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    torch.manual_seed(0)
    shape = dict(vocab_size=100, hidden_size=32, intermediate_size=48, num_attention_heads=4)
    model = transformers.PhiForCausalLM(transformers.PhiConfig(num_hidden_layers=3, **shape))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    folder = tmp_path_factory.mktemp("phi")
    model.save_pretrained(folder)
    return folder


def dump_leaves(model, path):
    """Each innermost module's output under a name that tells nothing. Returns those names."""
    leaves = [name for name, it in model.named_modules() if not list(it.children())]
    names = {name: f"t{index * 7919 % 1009}" for index, name in enumerate(leaves)}
    arrays = {}

    def keep(name, output):
        if torch.is_tensor(output) and output.shape[:2] == (1, len(TOKENS)):
            arrays[names[name]] = output[0].float().numpy().copy()

    for name in leaves:
        if not isinstance(module := model.get_submodule(name), torch.nn.Dropout):
            module.register_forward_hook(lambda _, __, out, name=name: keep(name, out))
    with torch.no_grad():
        model(torch.tensor([TOKENS]))
    np.savez(path, tokens=TOKENS, **dict(sorted(arrays.items())))
    return names


def test_a_dump_passes_and_diff_finds_the_first_difference_in_execution_order(phi, tmp_path):
    paths = [tmp_path / name for name in ["f32", "bf16"]]
    for path in paths:
        run(build(), "dump", "-m", phi, "--tokens", IDS, "--precision", path.name, "-o", path)
    report = run_json(build(), "verify", "-m", phi, "--reference", paths[1])
    assert (report["verdict"], report["partial"], report["precision"]) == ("pass", False, "bf16")
    differing = run_json(build(), "diff", *paths, "--limit", "1e-5")["failures"]
    assert differing[0] == "model.embed_tokens" and differing[-1] == "logits"


def test_two_faults_get_two_names_and_their_causes(phi, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(phi).eval()
    model.model.layers[0].self_attn.v_proj.bias.data.zero_()
    model.model.layers[2].mlp.activation_fn = torch.nn.GELU()
    names = dump_leaves(model, tmp_path / "dump.npz")
    report = run_json(build(), "verify", "-m", phi, "--reference", tmp_path / "dump.npz")
    bias, activation = report["failure_details"]
    assert bias["tensor"] == names["model.layers.0.self_attn.v_proj"]
    assert activation["tensor"] == names["model.layers.2.mlp.activation_fn"]
    assert "bias is dropped" in bias["cause"] and "exact GELU" in activation["cause"]


@pytest.mark.parametrize("flags", [[], ["--pytorch"]])
def test_a_dropped_bias_in_a_bf16_gpt2_fails(flags, tmp_path):
    folder = FIXTURES / "gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()
    model.transformer.h[1].mlp.c_fc.bias.data.zero_()
    names = dump_leaves(model, tmp_path / "dump.npz")
    report = run_json(build(), "verify", "-m", folder, "--reference", tmp_path / "dump.npz", *flags)
    assert report["precision"] == "bf16"
    assert [it["tensor"] for it in report["failure_details"]] == [names["transformer.h.1.mlp.c_fc"]]
    assert "bias is dropped" in report["first_failure"]["cause"]


def test_a_models_own_code_runs_only_with_the_flag(phi, tmp_path, monkeypatch):
    folder, mark = tmp_path / "model", tmp_path / "ran"
    folder.mkdir()
    (folder / "model.safetensors").write_bytes((phi / "model.safetensors").read_bytes())
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    config = json.loads((phi / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "mine", "auto_map": classes})
    )
    (folder / "mine.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.PhiConfig):\n    model_type = 'mine'\n"
        "class Model(transformers.PhiForCausalLM):\n    config_class = Config\n"
    )
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    command = [build(), "dump", "-m", folder, "--tokens", IDS, "-o", tmp_path / "trace"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 2 and "--trust-remote-code" in refused.stderr
    assert not mark.exists()
    run(*command, "--trust-remote-code")
    assert mark.exists() and (tmp_path / "trace").exists()
