"""A Llama engine with chunked prefill, decode and a KV cache. Its dump joins the steps' rows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scripts.porters import ops
from scripts.porters.cache import PAGE, SLOTS, Cache
from scripts.porters.ops import Array, Ids, Mask, f32
from scripts.porters.port import Fault, Port, Tensor
from scripts.porters.styles import Style

ROW_TILE = 4
CHANNEL_TILE = 32
KEY_TILE = 8


@dataclass(frozen=True)
class Schedule:
    cache: str
    prompt: int
    chunk: int
    # Whether another request has used the cache and the buffers before.
    used: bool = True


class Llama(Port):
    def __init__(self, folder: Path, style: Style, fault: Fault | None, plan: Schedule) -> None:
        super().__init__(folder, style, False, fault)
        self.plan = plan
        width = self.config["num_key_value_heads"] * self.size
        self.cache = Cache(plan.cache, self.depth, width, self.bug)
        self.buffers: dict[str, Array] = {}
        self.start = 0
        self.decoding = False

    def forward(self, ids: Ids) -> None:
        if self.plan.used:
            # A healthy request fills every slot, so that a stale read finds plausible values.
            fault, self.fault = self.fault, None
            self.cache.begin_request()
            self.step(np.random.default_rng(0).integers(3, self.config["vocab_size"], SLOTS))
            self.fault, self.tensors = fault, {}
        self.cache.begin_request()
        prompt = self.plan.prompt
        starts = [*range(0, prompt, self.plan.chunk), *range(prompt, len(ids))]
        for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
            self.start, self.decoding = start, start >= prompt
            self.step(ids[start:end])
        self.table("positions", np.arange(len(ids)))

    def dump(self, role: str, x: Array, head: int = 0) -> Array:
        buffer = self.buffer(role, x)
        if self.bug(f"not_cleared:{role}"):
            x = x + buffer
        if self.bug(f"stale_rows:{role}") and not self.decoding:
            whole = len(x) // ROW_TILE * ROW_TILE
            x = np.concatenate([x[:whole], buffer[whole:]])
        buffer[:] = x
        earlier = self.tensors.get((self.layer, role))
        replace = role == "logits" and self.style.last_logits
        rows = x if earlier is None or replace else np.concatenate([earlier.values, x])
        self.tensors[self.layer, role] = Tensor(role, self.layer, rows, head)
        return x

    def buffer(self, role: str, x: Array) -> Array:
        """The scratch memory for an operation's output, which all layers and steps share."""
        if role not in self.buffers:
            self.buffers[role] = np.zeros((SLOTS, x.shape[1]), np.float32)
        return self.buffers[role][: len(x)]

    def matmul(self, role: str, x: Array, weight: Array) -> Array:
        y = super().matmul(role, x, weight)
        if self.bug(f"row_tail:{role}") and not self.decoding:
            y[len(y) // ROW_TILE * ROW_TILE :] = 0
        if self.bug(f"channel_tail:{role}"):
            y[:, y.shape[1] // CHANNEL_TILE * CHANNEL_TILE :] = 0
        inner = x.shape[1]
        if self.bug(f"inner_tail:{role}"):
            whole = inner // CHANNEL_TILE * CHANNEL_TILE
            y = x[:, :whole] @ weight[:, :whole].T
        if self.bug(f"split_overwritten:{role}") and self.decoding:
            y = x[:, inner // 2 :] @ weight[:, inner // 2 :].T
        if self.bug(f"bf16_sum:{role}"):
            y = np.zeros_like(y)
            for channel in range(inner):
                y = ops.bf16(y + f32(np.outer(x[:, channel], weight[:, channel])))
        return ops.f16_range(y) if self.bug(f"f16_output:{role}") else y

    def mean_square(self, role: str, x: Array) -> Array:
        total = f32((x * x).sum(-1, keepdims=True))
        return f32((ops.f16_range(total) if self.bug("f16_squares") else total) / x.shape[-1])

    def rope_positions(self, role: str, count: int) -> Ids:
        start = self.start
        if self.decoding:
            if self.bug("decode_stuck"):
                start = self.plan.prompt
            if self.bug("decode_ahead"):
                start += 1
            if self.bug("decode_at_zero"):
                start = 0
        elif self.bug("chunk_restarts") or self.bug(f"chunk_restarts:{role}"):
            start = 0
        elif self.bug("short_chunk_offset"):
            start = start // self.plan.chunk * count
        return start + np.arange(count)

    def visible(self, count: int, keys: int) -> Mask:
        row, key = np.arange(count)[:, None], np.arange(keys)
        query = self.start + row
        seen = key <= query
        if self.decoding:
            if self.bug("decode_top_left"):
                seen = key <= row
            if self.bug("decode_misses_itself"):
                seen = key < query
            if self.bug("decode_reads_beyond") or self.bug("last_page_unmasked"):
                seen[:] = True
            if self.bug("key_tail"):
                seen &= key < keys // KEY_TILE * KEY_TILE
            if self.bug("cache_trimmed"):
                seen &= key > query - 16
        elif self.bug("mask_without_offset"):
            seen = key <= row
        elif self.bug("chunk_unmasked"):
            seen[:] = True
        elif self.bug("chunk_alone"):
            seen &= key >= self.start
        elif self.bug("mask_next"):
            seen = key <= query + 1
        return seen

    def remember(self, layer: int, unrotated: Array, k: Array, v: Array) -> tuple[Array, Array]:
        """Stores a step's keys and values, and returns all that its queries may need."""
        positions = self.start + np.arange(len(k))
        count = self.start + len(k)
        if self.bug("decode_same_slot") and self.decoding:
            positions[:] = self.plan.prompt
        if self.bug("chunk_writes_at_zero") and not self.decoding:
            positions -= self.start
        stored = unrotated if self.bug("cached_before_rope") else k
        self.cache.write(layer, positions, stored, v, self.decoding)
        if self.decoding and self.bug("decode_reads_beyond"):
            count += 1
        if self.decoding and self.bug("last_page_unmasked"):
            count += -count % PAGE
        keys, values = self.cache.read(layer, count)
        if self.bug("cached_before_rope"):
            keys[self.start :] = k
        if self.bug("rotated_again"):
            angles = ops.rope_angles(np.arange(self.start), self.size, self.base)
            if self.start:
                keys[: self.start] = ops.rotate(
                    keys[: self.start],
                    self.size,
                    np.cos(angles),
                    np.sin(angles),
                    self.style.interleaved,
                )
        if self.bug("cache_strides") and self.decoding:
            values = ops.merge_heads(values.reshape(-1, count, self.size))
        return keys, values

    def shares(self, scores: Array) -> Array:
        if self.bug("no_max_subtracted"):
            # Rows in range keep the healthy rounding, so that the first difference is the fault.
            naive = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
            return f32(np.where(np.isfinite(naive).all(-1)[..., None], ops.softmax(scores), naive))
        if self.bug("no_rescale"):
            # Online softmax, in which earlier tiles keep the maximum that they were summed with.
            keys = scores.shape[-1]
            ends = np.minimum((np.arange(keys) // KEY_TILE + 1) * KEY_TILE, keys) - 1
            powers = np.exp(scores - np.maximum.accumulate(scores, -1)[..., ends])
            return f32(powers / powers.sum(-1, keepdims=True))
        return ops.softmax(scores)

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        queries = ops.split_heads(q, self.size)
        if self.bug("split_by_reshape"):
            queries = q.reshape(queries.shape)
        scores = queries @ self.share_heads(k).swapaxes(1, 2)
        if self.bug("f16_scores"):
            scores = ops.f16_range(scores)
        scores = f32(np.where(self.visible(len(q), len(k)), scores * self.score_scale(), -np.inf))
        mixed = self.shares(scores) @ self.share_heads(v)
        if self.bug("head_tail"):
            mixed[self.heads // 4 * 4 :] = 0
        if self.bug("merge_by_group"):
            groups = mixed.reshape(k.shape[1] // self.size, -1, len(q), self.size)
            mixed = groups.swapaxes(0, 1).reshape(mixed.shape)
        merged = mixed.reshape(q.shape) if self.bug("merge_by_reshape") else ops.merge_heads(mixed)
        return self.out("attn", merged, self.size)

    def step(self, ids: Ids) -> None:
        x = self.embed(ids, "model.embed_tokens")
        for layer in self.layers("model.layers"):
            q, k, v = self.qkv(self.norm("attn_norm", x, "input_layernorm", False), "self_attn")
            q = self.rope("q_rope", q, self.rope_positions("q_rope", len(ids)))
            rotated = self.rope("k_rope", k, self.rope_positions("k_rope", len(ids)))
            y = self.attention(q, *self.remember(layer, k, rotated, v))
            y = self.linear("attn_out", y, "self_attn.o_proj")
            x = self.add("middle", x, 2 * y if self.bug("added_twice") and self.decoding else y)
            h = self.norm("ffn_norm", x, "post_attention_layernorm", False)
            x = self.add("end", x, self.gated_mlp(h))
        self.logits(self.norm("final_norm", x, "model.norm", False), "model.embed_tokens")
