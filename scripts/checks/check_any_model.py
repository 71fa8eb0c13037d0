"""Records and replays a tiny random model of every causal architecture in transformers."""

import argparse
import re
import signal
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from replaying import Replay
from scripts.common import markdown_table, publish
from steps import find_steps

TOKENS = [(index * 37 + 5) % 250 + 3 for index in range(12)]
SECONDS = 60
MOST_PARAMETERS = 30_000_000
# Each is set if the configuration has it.
SIZES = {
    2: "num_hidden_layers decoder_layers encoder_layers num_layers n_layers num_experts_per_tok",
    4: "num_attention_heads num_key_value_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    16: "head_dim v_head_dim q_lora_rank kv_lora_rank",
    64: "hidden_size word_embed_proj_dim embedding_size moe_intermediate_size",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size",
    320: "vocab_size",
    1: "pad_token_id bos_token_id eos_token_id n_group topk_group first_k_dense_replace",
}


def tiny(kind: str) -> Any:
    default = transformers.AutoConfig.for_model(kind)
    known = {*default.to_dict(), *default.attribute_map}
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in known}
    # Latent attention derives its head size.
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
    config = transformers.AutoConfig.for_model(kind, **sizes | {"is_decoder": True})
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        shell = transformers.AutoModelForCausalLM.from_config(config, **options)
    if shell.num_parameters() > MOST_PARAMETERS:
        raise ValueError("too large")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, **options).float().eval()
    with torch.no_grad():
        # A matrix that starts at zero hides its input, and in a router makes every choice a tie.
        for weight in model.parameters():
            if weight.ndim > 1 and not weight.any():
                weight.normal_(std=0.02)
        model(torch.tensor([TOKENS]), use_cache=False)
    return model


def problem_with(model: Any) -> str | None:
    steps = find_steps(model)
    recorded = Replay(model, steps, "f32").record(TOKENS, None)
    with torch.no_grad():
        logits = model(torch.tensor([TOKENS]), use_cache=False).logits[0]
    if "logits" not in recorded or not torch.allclose(recorded["logits"], logits, atol=1e-6):
        return "the recorded logits are not the model's"
    exact = Replay(model, steps, "f64", recorded, seed=1).record(TOKENS, None)
    for name, rows in recorded.items():
        if not torch.allclose(exact[name], rows, rtol=1e-3, atol=1e-3 * float(rows.abs().max())):
            return f"{name} differs in f64"
    Replay(model, steps, "bf16", recorded).record(TOKENS, None)
    return None


def out_of_time(*_: Any) -> None:
    raise TimeoutError(f"over {SECONDS} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", metavar="REGEX", default="", help="only model types that match")
    parser.add_argument("-o", metavar="FILE", type=Path, help="write the Markdown report here")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    signal.signal(signal.SIGALRM, out_of_time)
    passed, unbuilt, failed = [], [], []
    for kind in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        if not re.search(arguments.k, kind):
            continue
        model = None
        signal.alarm(SECONDS)
        try:
            model = tiny(kind)
            problem = problem_with(model)
        except Exception as cause:
            problem = " ".join(str(cause).split())[:160]
        signal.alarm(0)
        if model is None:
            unbuilt.append(kind)
        elif problem:
            failed.append([kind, problem.replace("|", "/")])
        else:
            passed.append(kind)
    text = (
        "# Architectures that are recorded and replayed\n\n"
        "`python -m scripts.checks.check_any_model`, with transformers "
        f"{transformers.__version__}. "
        "Each model has two layers and random weights. It passes if the recorded logits are those "
        "of a plain run, if every step comes out the same when replayed in f64, and if the replay "
        "runs in bf16.\n\n"
        f"**{len(passed)} of {len(passed) + len(failed)} pass:** {', '.join(passed)}.\n\n"
        + (markdown_table(["Fails", "Why"], failed) + "\n" if failed else "")
        + f"**{len(unbuilt)} are untested,** since the script cannot make a tiny one that "
        f"transformers itself runs: {', '.join(unbuilt)}.\n"
    )
    publish(arguments.o, text)
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    main()
