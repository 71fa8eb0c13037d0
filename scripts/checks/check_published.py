"""Holds the engine against transformers on published config.json files, shrunk only in size."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from near_ties import smallest_margin
from published_form import published_tensors, random_text_model, write_checkpoint
from scripts.common import FIXTURES, build, listed, run
from text_model import text_settings

PUBLISHED = sorted((FIXTURES / "published").glob("*.json"))
LIMIT = 1e-4
LEAST_MARGIN = 2e-5
VOCABULARY = 128
# Enough for every kind of layer in each published pattern. Nemotron-H's blocks are half layers.
LAYERS, NEMOTRON_BLOCKS = 6, 14
# Weights as large as the fixtures' would multiply rounding errors to the limit in so many layers.
DAMPING = 0.6
# The most that each size may be. Heads keep their size, and with it their RoPE.
SIZES = {
    64: "hidden_size d_model block_dim conv_dim conv_dim_out",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    48: "intermediate_size d_intermediate block_ff_dim shared_intermediate_size",
    24: "num_experts num_local_experts n_routed_experts q_lora_rank kv_lora_rank moe_latent_size",
    20: "shared_expert_intermediate_size moe_shared_expert_intermediate_size o_lora_rank",
    16: "state_size ssm_state_size mamba_d_state mamba_d_head mamba_head_dim index_n_heads",
    12: "moe_intermediate_size hidden_size_per_layer_input",
    8: "sliding_window mamba_n_heads mamba_num_heads",
    4: "num_attention_heads num_heads num_experts_per_tok top_k_experts index_topk",
    2: "num_key_value_heads num_global_key_value_heads o_groups linear_num_key_heads",
}
MOST = {key: size for size, keys in SIZES.items() for key in keys.split()}
BY_LAYER = ["layer_types", "layers_block_type", "hybrid_override_pattern", "compress_ratios"]


def shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    small = {key: it for key, it in settings.items() if key != "quantization_config"}
    for key, value in small.items():
        if key.endswith("_token_id") and value is not None:
            is_list = isinstance(value, list)
            small[key] = [it % VOCABULARY for it in value] if is_list else value % VOCABULARY
    if "text_config" in small:
        return small | {"text_config": shrunk(small["text_config"])}
    small |= {key: min(it, MOST[key]) for key, it in small.items() if key in MOST and it}
    # Sizes that follow from others.
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "linear_num_value_heads" in small:
        share = settings["linear_num_value_heads"] // settings["linear_num_key_heads"]
        small["linear_num_value_heads"] = share * small["linear_num_key_heads"]
    if small.get("model_type") == "mamba2":
        small |= {"num_heads": 8, "head_dim": 16, "intermediate_size": 128}
    return with_fewer_layers(small)


def with_fewer_layers(settings: dict[str, Any]) -> dict[str, Any]:
    layers = NEMOTRON_BLOCKS if settings.get("model_type") == "nemotron_h" else LAYERS
    if "num_kv_shared_layers" in settings:
        period = settings["layer_types"].index("full_attention") + 1
        layers = 2 * period
        settings["num_kv_shared_layers"] = min(settings["num_kv_shared_layers"], period)
    settings |= {key: layers for key in ["num_hidden_layers", "n_layer"] if key in settings}
    settings |= {key: settings[key][:layers] for key in BY_LAYER if settings.get(key)}
    if settings.get("full_attn_idxs"):
        settings["full_attn_idxs"] = [it for it in settings["full_attn_idxs"] if it < layers]
    return settings


def run_of(settings: dict[str, Any]) -> tuple[list[int], list[int]]:
    """The tokens and their positions. DeepSeek V4's longest groups have 128 tokens."""
    count = 133 if "compress_ratios" in settings else 24
    last = min(9000, text_settings(settings).get("max_position_embeddings", 9000) - 1)
    tokens = [(index * index * 7 + index) % 101 for index in range(count)]
    return tokens, [*range(count - 1), last]


def write_model(settings: dict[str, Any], folder: Path) -> torch.Tensor:
    """Returns transformers' logits, for weights with which no choice is nearly a tie."""
    tokens, positions = run_of(settings)
    for seed in range(100):
        torch.manual_seed(seed)
        model = random_text_model(settings)
        for name, weight in model.named_parameters():
            # Gemma 4 shrinks its router's input, which would leave all scores nearly equal.
            if name.endswith("router.proj.weight"):
                weight.data *= weight.shape[1] ** 0.5
            elif weight.ndim > 1 or name.endswith("q_norm.weight"):
                weight.data *= DAMPING
        if smallest_margin(model, tokens, positions) >= LEAST_MARGIN:
            break
    write_checkpoint(settings, published_tensors(model, settings), folder)
    ids = torch.tensor([tokens])
    inputs = {"position_ids": torch.tensor([positions]), "attention_mask": torch.ones_like(ids)}
    with torch.no_grad():
        logits: torch.Tensor = model(ids, use_cache=False, **inputs).logits[0]
    return logits


def error_of(tokscope: Path, config: Path, scratch: Path) -> float:
    """The largest relative error in a token's logits."""
    settings = shrunk(json.loads(config.read_text()))
    folder, trace = scratch / "model", scratch / "trace.safetensors"
    expected = write_model(settings, folder)
    tokens, positions = run_of(settings)
    options = ["--tokens", listed(tokens), "--last-positions", positions[-1]]
    run(tokscope, "trace", "-m", folder, *options, "--exact", "-t", 1, "-o", trace)
    gap = load_file(trace)["logits"] - expected
    return float((gap.norm(dim=1) / expected.norm(dim=1)).max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, nargs="*", help="(default: fixtures/published)")
    arguments = parser.parse_args()
    tokscope, failures = build(), 0
    torch.set_num_threads(1)
    for config in arguments.configs or PUBLISHED:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                error = error_of(tokscope, config, Path(scratch))
                passed, outcome = error <= LIMIT, f"{error:.1e}"
            except (SystemExit, Exception) as problem:
                passed, outcome = False, repr(problem)
        failures += not passed
        print(f"{'ok  ' if passed else 'FAIL'} {config.stem}: {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
