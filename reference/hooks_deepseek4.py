"""The hooks of DeepSeek V4, which has several residual streams and compresses its keys."""

from typing import Any

import torch
from torch import Tensor

from families import Family
from hooks_feed_forward import on_mixture
from recorder import Recorder, source_of


def on_streams(recorder: Recorder, body: Any) -> None:
    recorder.on_output("embed", body.embed_tokens)
    recorder.on_input("streams", body.layers[0])
    on_mixing(recorder, "final_", body.hc_head, body.config.hc_eps)


def on_layer(recorder: Recorder, prefix: str, family: Family, layer: Any) -> None:
    on_mixing(recorder, prefix + "attn_", layer.attn_hc, layer.attn_hc.hc_eps)
    recorder.on_output(prefix + "attn_norm", layer.input_layernorm)
    on_attention(recorder, prefix, layer.self_attn)
    recorder.on_input(prefix + "resid_mid", layer.ffn_hc)
    on_mixing(recorder, prefix + "ffn_", layer.ffn_hc, layer.ffn_hc.hc_eps)
    recorder.on_output(prefix + "ffn_norm", layer.post_attention_layernorm)
    on_mixture(recorder, prefix, family, layer)
    recorder.on_output(prefix + "resid_post", layer)


def on_mixing(recorder: Recorder, stem: str, mixing: Any, epsilon: float) -> None:
    """The weights that collapse the streams are not returned. They follow the first sigmoid."""
    sigmoids: list[Tensor] = []

    def hear_mix(mix: Tensor, *_: Any) -> None:
        recorder.keep(stem + "mix", mix)

    def hear(result: Any, *_: Any) -> None:
        *others, collapsed = result if isinstance(result, tuple) else [result]
        weights = [it.flatten(2) for it in [sigmoids[0] + epsilon, *others]]
        recorder.keep(stem + "mix_weights", torch.cat(weights, -1))
        recorder.keep(stem + "in", collapsed)

    recorder.on_output(stem + "streams_norm", mixing.input_norm)
    recorder.on_calls(mixing, torch.nn.functional, "linear", hear_mix)
    recorder.on_calls(mixing, torch, "sigmoid", lambda result, _: sigmoids.append(result))
    recorder.on_run(mixing, hear)


def on_attention(recorder: Recorder, prefix: str, attention: Any) -> None:
    modules = {"q_low": "q_a_proj", "q_low_norm": "q_a_norm", "q": "q_b_proj", "kv": "kv_proj"}
    modules |= {"kv_norm": "kv_norm", "attn_groups": "o_a_proj", "attn_out": "o_b_proj"}
    for name, path in modules.items():
        recorder.on_output(prefix + name, getattr(attention, path))
    # Each call's input and result: Q, KV, those of the compressor, and last the heads' outputs.
    turns: list[tuple[Tensor, Tensor]] = []

    def hear(*_: Any) -> None:
        (queries, turned), keys, (mixed, unturned) = turns[0], turns[1][1], turns[-1]
        kept = {"q_norm": queries.transpose(1, 2), "q_rope": turned.transpose(1, 2)}
        for name, it in (
            kept | {"kv_rope": keys, "attn": mixed, "attn_unrotated": unturned}
        ).items():
            recorder.keep(prefix + name, it)

    on_turns(recorder, attention, turns)
    recorder.on_run(attention, hear)
    if compressor := attention.compressor:
        recorder.on_output(prefix + "entry_kv", compressor.kv_proj)
        recorder.on_output(prefix + "entry_gate", compressor.gate_proj)
        on_entries(recorder, prefix + "entry", compressor)
        if compressor.indexer:
            on_indexer(recorder, prefix, compressor.indexer)


def on_turns(recorder: Recorder, module: Any, turns: list[tuple[Tensor, Tensor]]) -> None:
    def hear(result: Tensor, given: Tensor, *_: Any) -> None:
        turns.append((given, result))

    recorder.on_calls(module, source_of(module), "apply_rotary_pos_emb", hear)


def on_entries(recorder: Recorder, stem: str, compressor: Any) -> None:
    """An entry goes in the row of its group's last token. That of an unfinished group is unused."""
    rate = compressor.compress_rate
    turns: list[tuple[Tensor, Tensor]] = []

    def place(name: str, entries: Tensor) -> None:
        rows = entries.new_zeros(recorder.tokens, entries.shape[-1])
        rows[rate - 1 :: rate] = entries.flatten(0, -2)[: recorder.tokens // rate]
        recorder.keep(name, rows)

    def hear(normed: Tensor, pooled: Tensor) -> None:
        place(stem, pooled)
        place(stem + "_norm", normed)

    recorder.on_run(compressor.kv_norm, hear)
    on_turns(recorder, compressor, turns)
    recorder.on_run(compressor, lambda *_: place(stem + "_rope", turns[0][1]))


def on_indexer(recorder: Recorder, prefix: str, indexer: Any) -> None:
    def hear(chosen: Tensor, *_: Any) -> None:
        missing = indexer.index_topk - chosen.shape[-1]
        padded = torch.nn.functional.pad(chosen, (0, missing), value=-1)
        order = padded.masked_fill(padded < 0, recorder.tokens).argsort()
        recorder.keep(prefix + "selected", padded.gather(-1, order))

    recorder.on_output(prefix + "index_kv", indexer.kv_proj)
    recorder.on_output(prefix + "index_gate", indexer.gate_proj)
    on_entries(recorder, prefix + "index_entry", indexer)
    recorder.on_output(prefix + "index_q", indexer.q_b_proj)
    recorder.on_input(prefix + "index_q_rope", indexer.scorer)
    recorder.on_output(prefix + "index_weights", indexer.scorer.weights_proj)
    recorder.on_run(indexer, hear)
