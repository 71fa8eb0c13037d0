"""Twelve architectures that tokscope's engine does not run."""

import numpy as np

from scripts.porters import ops
from scripts.porters.ops import Array, Ids
from scripts.porters.port import Port, setting


class Opt(Port):
    def forward(self, ids: Ids) -> None:
        x = self.embed(ids, "model.decoder.embed_tokens")
        rows = np.arange(len(ids)) + (0 if self.bug("no_position_offset") else 2)
        places = self.out("places", self.weights["model.decoder.embed_positions.weight"][rows])
        x = self.add("placed", x, places)
        for _ in self.layers("model.decoder.layers"):
            q, k, v = self.qkv(self.norm("attn_norm", x, "self_attn_layer_norm"), "self_attn")
            x = self.add(
                "middle", x, self.linear("attn_out", self.attend(q, k, v), "self_attn.out_proj")
            )
            name = "self_attn_layer_norm" if self.bug("wrong_norm") else "final_layer_norm"
            x = self.add("end", x, self.mlp(self.norm("ffn_norm", x, name), "fc1", "relu", "fc2"))
        x = self.norm("final_norm", x, "model.decoder.final_layer_norm")
        self.logits(x, "model.decoder.embed_tokens")


class Bloom(Port):
    def forward(self, ids: Ids) -> None:
        x = self.embed(ids, "transformer.word_embeddings")
        x = self.norm("embedding_norm", x, "transformer.word_embeddings_layernorm")
        for _ in self.layers("transformer.h"):
            h = self.norm("attn_norm", x, "input_layernorm")
            fused = self.linear("qkv", h, "self_attention.query_key_value")
            # Each head's Q, K and V lie together.
            parts = fused.reshape(len(x), self.heads, 3, self.size)
            q, k, v = (parts[:, :, part].reshape(x.shape) for part in range(3))
            if self.bug("qkv_in_thirds"):
                q, k, v = np.split(fused, 3, 1)
            y = self.linear("attn_out", self.attend(q, k, v, alibi=True), "self_attention.dense")
            x = self.add("middle", h if self.bug("residual_from_norm") else x, y)
            h = self.norm("ffn_norm", x, "post_attention_layernorm")
            y = self.mlp(h, "mlp.dense_h_to_4h", "gelu_tanh", "mlp.dense_4h_to_h")
            x = self.add("end", x, y)
        self.logits(self.norm("final_norm", x, "transformer.ln_f"), "transformer.word_embeddings")


class GptJ(Port):
    def forward(self, ids: Ids) -> None:
        x = self.embed(ids, "transformer.wte")
        for _ in self.layers("transformer.h"):
            h = self.norm("attn_norm", x, "ln_1")
            q, k, v = self.qkv(h, "attn")
            q, k = self.rope_both(q, k, self.config["rotary_dim"], neighbours=True)
            y = self.linear("attn_out", self.attend(q, k, v), "attn.out_proj")
            h = x if self.bug("mlp_without_norm") else h
            z = self.mlp(h, "mlp.fc_in", "gelu_tanh", "mlp.fc_out")
            x = self.add("end", x, self.inner(y + z))
        self.logits(self.norm("final_norm", x, "transformer.ln_f"), "transformer.wte")


class Falcon(Port):
    def forward(self, ids: Ids) -> None:
        x = self.embed(ids, "transformer.word_embeddings")
        for _ in self.layers("transformer.h"):
            h = self.norm("attn_norm", x, "input_layernorm")
            fused = self.linear("qkv", h, "self_attention.query_key_value")
            q, k, v = np.split(fused, [self.width, self.width + self.size], 1)
            if self.bug("kv_swapped"):
                k, v = v, k
            q, k = self.rope_both(q, k)
            y = self.linear("attn_out", self.attend(q, k, v), "self_attention.dense")
            z = self.mlp(h, "mlp.dense_h_to_4h", "gelu", "mlp.dense_4h_to_h")
            x = self.add("end", x, z if self.bug("attention_not_added") else y + z)
        self.logits(self.norm("final_norm", x, "transformer.ln_f"), "transformer.word_embeddings")


class Phi(Port):
    def forward(self, ids: Ids) -> None:
        x = self.embed(ids, "model.embed_tokens")
        rotated = int(self.size * setting(self.config, "partial_rotary_factor"))
        for _ in self.layers("model.layers"):
            h = self.norm("attn_norm", x, "input_layernorm")
            q, k, v = self.qkv(h, "self_attn")
            q, k = self.rope_both(q, k, rotated)
            y = self.linear("attn_out", self.attend(q, k, v), "self_attn.dense")
            x = self.add("end", x, y + self.mlp(h, "mlp.fc1", "gelu_tanh", "mlp.fc2"))
        self.logits(self.norm("final_norm", x, "model.final_layernorm"), "model.embed_tokens")


class Olmo2(Port):
    def attention(self, x: Array) -> Array:
        q, k, v = self.qkv(x, "self_attn")
        q = self.norm("q_norm", q, "self_attn.q_norm", False, self.size)
        k = self.norm("k_norm", k, "self_attn.k_norm", False, self.size)
        q, k = self.rope_both(q, k)
        return self.linear("attn_out", self.attend(q, k, v), "self_attn.o_proj")

    def forward(self, ids: Ids) -> None:
        x = self.embed(ids, "model.embed_tokens")
        for _ in self.layers("model.layers"):
            y = self.norm("attn_post", self.attention(x), "post_attention_layernorm", False)
            x = self.add("middle", x, y)
            name = "attention" if self.bug("wrong_norm") else "feedforward"
            y = self.norm("ffn_post", self.gated_mlp(x), f"post_{name}_layernorm", False)
            x = self.add("end", x, y)
        self.logits(self.norm("final_norm", x, "model.norm", False), "model.embed_tokens")


class Cohere(Port):
    def forward(self, ids: Ids) -> None:
        x = self.embed(ids, "model.embed_tokens")
        for _ in self.layers("model.layers"):
            h = self.norm("attn_norm", x, "input_layernorm")
            q, k, v = self.qkv(h, "self_attn")
            q = self.norm("q_norm", q, "self_attn.q_norm", head=self.size)
            k = self.norm("k_norm", k, "self_attn.k_norm", head=self.size)
            q, k = self.rope_both(q, k, neighbours=True)
            y = self.linear("attn_out", self.attend(q, k, v), "self_attn.o_proj")
            x = self.add("end", x, y + self.gated_mlp(h))
        x = self.norm("final_norm", x, "model.norm")
        self.logits(x, "model.embed_tokens", self.config["logit_scale"])


class Starcoder2(Port):
    def forward(self, ids: Ids) -> None:
        x = self.embed(ids, "model.embed_tokens")
        for _ in self.layers("model.layers"):
            q, k, v = self.qkv(self.norm("attn_norm", x, "input_layernorm"), "self_attn")
            q, k = self.rope_both(q, k)
            y = self.attend(q, k, v, window=self.config["sliding_window"])
            x = self.add("middle", x, self.linear("attn_out", y, "self_attn.o_proj"))
            h = self.norm("ffn_norm", x, "post_attention_layernorm")
            x = self.add("end", x, self.mlp(h, "mlp.c_fc", "gelu_tanh", "mlp.c_proj"))
        self.logits(self.norm("final_norm", x, "model.norm"), "model.embed_tokens")


class StableLm(Port):
    def forward(self, ids: Ids) -> None:
        x = self.embed(ids, "model.embed_tokens")
        rotated = int(self.size * setting(self.config, "partial_rotary_factor"))
        for _ in self.layers("model.layers"):
            q, k, v = self.qkv(self.norm("attn_norm", x, "input_layernorm"), "self_attn")
            q, k = self.rope_both(q, k, rotated)
            y = self.linear("attn_out", self.attend(q, k, v), "self_attn.o_proj")
            before, x = x, self.add("middle", x, y)
            source = before if self.bug("parallel_residual") else x
            h = self.norm("ffn_norm", source, "post_attention_layernorm")
            x = self.add("end", x, self.gated_mlp(h))
        self.logits(self.norm("final_norm", x, "model.norm"), "model.embed_tokens")


class Granite(Port):
    def join(self, role: str, x: Array, branch: Array) -> Array:
        factor = 1 if self.bug(f"no_multiplier:{role}") else self.config["residual_multiplier"]
        return self.add(role, x, branch * factor)

    def forward(self, ids: Ids) -> None:
        if self.bug("usual_scale"):
            self.scale = self.size**-0.5
        factor = 1 if self.bug("no_multiplier:embedding") else self.config["embedding_multiplier"]
        x = self.out("embedding", self.weights["model.embed_tokens.weight"][ids] * factor)
        for _ in self.layers("model.layers"):
            q, k, v = self.qkv(self.norm("attn_norm", x, "input_layernorm", False), "self_attn")
            q, k = self.rope_both(q, k)
            y = self.linear("attn_out", self.attend(q, k, v), "self_attn.o_proj")
            x = self.join("middle", x, y)
            h = self.norm("ffn_norm", x, "post_attention_layernorm", False)
            x = self.join("end", x, self.gated_mlp(h))
        divisor = self.config["logits_scaling"]
        scale = divisor if self.bug("logits_multiplied") else 1 / divisor
        self.logits(self.norm("final_norm", x, "model.norm", False), "model.embed_tokens", scale)


class Mpt(Port):
    def forward(self, ids: Ids) -> None:
        x = self.embed(ids, "transformer.wte")
        limit = np.inf if self.bug("no_clip") else self.config["attn_config"]["clip_qkv"]
        for _ in self.layers("transformer.blocks"):
            fused = self.project("qkv", self.norm("attn_norm", x, "norm_1"), "attn.Wqkv")
            q, k, v = np.split(self.out("qkv", fused.clip(-limit, limit)), 3, 1)
            y = self.linear("attn_out", self.attend(q, k, v, alibi=True), "attn.out_proj")
            x = self.add("middle", x, y)
            h = self.norm("ffn_norm", x, "norm_2")
            x = self.add("end", x, self.mlp(h, "ffn.up_proj", "gelu", "ffn.down_proj"))
        self.logits(self.norm("final_norm", x, "transformer.norm_f"), "transformer.wte")


class Olmoe(Olmo2):
    def expert(self, x: Array, number: int) -> Array:
        name = f"mlp.experts.{number}"
        gate = self.rounded(self.project("gate", x, f"{name}.gate_proj"))
        up = self.rounded(self.project("up", x, f"{name}.up_proj"))
        if self.bug("gate_up_swapped"):
            gate, up = up, gate
        return self.rounded(
            self.project("down", self.activate("silu", gate) * up, f"{name}.down_proj")
        )

    def experts(self, x: Array) -> Array:
        router = self.linear("router", x, "mlp.gate")
        shares = ops.sigmoid(router) if self.bug("router_sigmoid") else ops.softmax(router)
        chosen = np.argsort(-shares, 1, kind="stable")[:, : self.config["num_experts_per_tok"]]
        self.dump("expert_ids", ops.f32(chosen))
        weights = np.take_along_axis(shares, chosen, 1)
        if self.bug("router_renormalised"):
            weights = weights / weights.sum(1, keepdims=True)
        weights = self.rounded(weights)
        total = np.zeros_like(x)
        for number in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == number)
            y = self.expert(x[rows], number) * weights[rows, ranks, None]
            total[rows] = y if self.bug("experts_overwrite") else total[rows] + y
        return self.out("ffn_out", total)

    def forward(self, ids: Ids) -> None:
        x = self.embed(ids, "model.embed_tokens")
        for _ in self.layers("model.layers"):
            h = self.norm("attn_norm", x, "input_layernorm", False)
            x = self.add("middle", x, self.attention(h))
            h = self.norm("ffn_norm", x, "post_attention_layernorm", False)
            x = self.add("end", x, self.experts(h))
        self.logits(self.norm("final_norm", x, "model.norm", False), "model.embed_tokens")


PORTS: dict[str, type[Port]] = {
    "opt": Opt,
    "bloom": Bloom,
    "gptj": GptJ,
    "falcon": Falcon,
    "phi": Phi,
    "olmo2": Olmo2,
    "cohere": Cohere,
    "starcoder2": Starcoder2,
    "stablelm": StableLm,
    "granite": Granite,
    "mpt": Mpt,
    "olmoe": Olmoe,
}
