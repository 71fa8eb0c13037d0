"""A dump of every module's output, as people write one, passes under `--names transformers`."""

import pytest
import torch
from safetensors.torch import save_file

from family_fixtures import FAMILIES
from loading import open_model
from scripts.common import FIXTURES, build, run_json

BLOCKS = {
    f"layers.1.{it}" for it in ["attn", "attn_out", "ffn_norm", "ffn_up", "ffn_act", "ffn_out"]
}
LAYER_NORM_HOOKS = {
    "gpt2": BLOCKS | {"token_embed", "position_embed", "embed", "layers.1.resid_mid", "logits"},
    "gpt-neox": BLOCKS | {"embed", "logits"},
    "gpt-neox-sequential": BLOCKS | {"layers.1.resid_mid"},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_healthy_dump_passes_and_reaches_every_operation(family, tmp_path):
    model, ids = open_model(str(FIXTURES / family)).load(), torch.arange(3, 15)[None]
    dump = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def keep(name, value):
        value = value[0] if isinstance(value, tuple) and value else value
        if isinstance(value, torch.Tensor):
            dump[name] = value.clone().contiguous()

    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
        module.register_forward_pre_hook(lambda _, inputs, name=name: keep(f"{name}.input", inputs))
    with torch.no_grad():
        model(ids, use_cache=False)
    save_file(dump, path := tmp_path / "dump.safetensors")
    options = ["--reference", path, "--names", "transformers"]
    report = run_json(build(), "verify", "-m", FIXTURES / family, *options)
    assert report["failures"] == []
    assert not any("no hook" in sentence for sentence in report["unchecked"])
    judged = {hook["hook"] for hook in report["hooks"]}
    assert judged >= {"layers.1.attn_norm", "layers.1.resid_post", "final_norm"}
    assert judged >= LAYER_NORM_HOOKS.get(family, set())
