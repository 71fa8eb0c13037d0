"""The steps found for models without code of ours, against plain hooks on their modules."""

import sys

import pytest
import torch
import transformers

from replaying import Replay
from steps import find_steps

# As many as there are heads, so that the token axis cannot be told by its size.
TOKENS = [5, 90, 17, 33]
SHAPE = dict(vocab_size=100, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
KINDS = {
    "bloom": {},
    "falcon": {},
    "gptj": {"rotary_dim": 4},
    "mamba": {},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "phi": {},
}


def tiny(kind):
    torch.manual_seed(0)
    ids = dict(pad_token_id=0, bos_token_id=0, eos_token_id=0)
    config = transformers.AutoConfig.for_model(
        kind, num_attention_heads=4, **SHAPE, **ids, **KINDS[kind]
    )
    options = dict(attn_implementation="eager", experts_implementation="eager")
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def holds(recorded, tensor):
    rows = tensor.reshape(len(TOKENS), -1)
    return any(it.shape == rows.shape and torch.equal(it, rows) for it in recorded.values())


@pytest.mark.parametrize("kind", KINDS)
def test_every_modules_input_and_output_is_recorded(kind):
    model, seen = tiny(kind), {}
    recorded = Replay(model, find_steps(model), "f32").record(TOKENS, None)

    def keep(name, inputs, output):
        for side, value in [("input", inputs), ("output", output)]:
            first = value[0] if isinstance(value, tuple) and value else value
            if torch.is_tensor(first) and first.is_floating_point() and first.ndim == 3:
                seen[name, side] = first.clone()

    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, x, y, name=name: keep(name, x, y))
    with torch.no_grad():
        logits = model(torch.tensor([TOKENS]), use_cache=False).logits
    by_token = {key: it for key, it in seen.items() if it.shape[:2] == (1, len(TOKENS))}
    assert len(by_token) > 15
    assert [key for key, it in by_token.items() if not holds(recorded, it)] == []
    assert torch.equal(recorded["logits"], logits[0]) and list(recorded)[-1] == "logits"


def test_rotated_queries_and_keys_are_recorded_with_the_tokens_first(monkeypatch):
    model, rotated = tiny("olmoe"), []
    recorded = Replay(model, find_steps(model), "f32").record(TOKENS, None)
    modeling = sys.modules[type(model).__module__]
    rotate = modeling.apply_rotary_pos_emb
    monkeypatch.setattr(
        modeling, "apply_rotary_pos_emb", lambda *it: rotated.append(rotate(*it)) or rotated[-1]
    )
    with torch.no_grad():
        model(torch.tensor([TOKENS]))
    for name, heads in zip(["queries", "keys"], rotated[1], strict=True):
        assert torch.equal(
            recorded[f"model.layers.1.self_attn.{name}"], heads[0].transpose(0, 1).flatten(1)
        )


def test_a_value_put_in_place_reaches_later_steps_and_leaves_the_model_as_it_was():
    model, name = tiny("phi"), "model.layers.0.mlp.fc1"
    steps = find_steps(model)
    healthy = Replay(model, steps, "f32").record(TOKENS, None)
    replayed = Replay(model, steps, "bf16", {name: healthy[name] * 0}).record(TOKENS, None)
    assert replayed[name].any() and not replayed["model.layers.0.mlp.activation_fn"].any()
    assert torch.equal(
        Replay(model, steps, "f32").record(TOKENS, None)["logits"], healthy["logits"]
    )
