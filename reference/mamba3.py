"""Mamba-3 as a transformers model, which importing this module registers.

The keys of config.json and the tensors' names are those of the authors' checkpoints. `moe_cfg` and
`moe_layer_idx` are ours: they put Nemotron-H's latent experts in the place of a layer's MLP.
"""

import math
from dataclasses import dataclass, fields
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron

from mamba3_mixer import EPSILON, Mamba3Mixer, MixerSettings

# For training, or for the choice of a kernel.
IDLE_SSM_KEYS = ["dt_min", "dt_max", "dt_init_floor", "dropout"]
IDLE_SSM_KEYS += ["chunk_size", "fuse_pregate_headwise_norm"]
MLP_MULTIPLE = 128


@dataclass(frozen=True)
class AttentionSettings:
    num_heads: int = 0
    num_heads_kv: int | None = None
    head_dim: int | None = None
    qkv_proj_bias: bool = True
    out_proj_bias: bool = True
    softmax_scale: float | None = None
    causal: bool = False
    rotary_emb_dim: int = 0
    rotary_emb_base: float = 10000.0


@dataclass(frozen=True)
class ExpertSettings:
    n_routed_experts: int = 8
    num_experts_per_tok: int = 2
    moe_intermediate_size: int = 7688
    moe_shared_expert_intermediate_size: int = 7688
    moe_latent_size: int | None = None
    n_group: int = 1
    topk_group: int = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0


def require(condition: object, expected: str) -> None:
    if not condition:
        raise ValueError(f"Mamba-3's reference needs {expected}")


def known(name: str, given: dict[str, Any], kind: Any, fixed: dict[str, Any]) -> dict[str, Any]:
    """The settings that `kind` has. Any other must have the value that `fixed` gives it."""
    keys = {it.name for it in fields(kind)}
    for key, value in given.items():
        if key not in keys and (key not in fixed or value != fixed[key]):
            raise ValueError(f"Mamba-3's reference does not implement {name}.{key} = {value!r}")
    return {key: value for key, value in given.items() if key in keys}


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


class Mamba3Config(transformers.PreTrainedConfig):
    model_type = "mamba3"
    attribute_map = {
        "hidden_size": "d_model",
        "num_hidden_layers": "n_layer",
        "tie_word_embeddings": "tie_embeddings",
    }

    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    ssm_cfg: dict[str, Any] | None = None
    attn_layer_idx: list[int] | None = None
    attn_cfg: dict[str, Any] | None = None
    moe_layer_idx: list[int] | None = None
    moe_cfg: dict[str, Any] | None = None
    initializer_range: float = 0.02
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **others: Any) -> None:
        super().__post_init__(**others)
        require(self.rms_norm, "rms_norm to be true")
        require(self.pad_vocab_size_multiple > 0, "a positive pad_vocab_size_multiple")
        self.vocab_size = round_up(self.vocab_size, self.pad_vocab_size_multiple)
        for name in ["attn_layer_idx", "moe_layer_idx"]:
            layers = set(getattr(self, name) or [])
            require(layers <= set(range(self.n_layer)), f"{name} within 0 to n_layer - 1")
        self.mixer_settings()
        if self.attn_layer_idx:
            self.attention_settings()
        if self.moe_layer_idx:
            self.expert_settings()

    def mixer_settings(self) -> MixerSettings:
        given = {key: it for key, it in (self.ssm_cfg or {}).items() if key not in IDLE_SSM_KEYS}
        it = MixerSettings(**known("ssm_cfg", given, MixerSettings, {"layer": "Mamba3"}))
        inner = it.inner(self.d_model)
        require(min(inner, it.headdim, it.ngroups, it.rank) > 0, "positive sizes in ssm_cfg")
        require(it.rope_fraction in (0.5, 1), "ssm_cfg.rope_fraction to be 0.5 or 1")
        require(it.d_state % 2 == 0 and it.angles > 0, "an even d_state, with a pair that turns")
        require(
            inner % (it.headdim * it.ngroups) == 0, "headdim * ngroups to divide expand * d_model"
        )
        return it

    def attention_settings(self) -> AttentionSettings:
        fixed = {"d_conv": 0, "mlp_dim": 0, "rotary_emb_interleaved": False}
        it = AttentionSettings(**known("attn_cfg", self.attn_cfg or {}, AttentionSettings, fixed))
        require(it.causal, "attn_cfg.causal to be true")
        require(it.num_heads > 0, "a positive attn_cfg.num_heads")
        require(it.num_heads % (it.num_heads_kv or 1) == 0, "num_heads_kv to divide num_heads")
        require(it.head_dim or self.d_model % it.num_heads == 0, "num_heads to divide d_model")
        widths = range(0, (it.head_dim or self.d_model // it.num_heads) + 1, 2)
        require(it.rotary_emb_dim in widths, "an even rotary_emb_dim of at most head_dim")
        return it

    def expert_settings(self) -> ExpertSettings:
        fixed = {"mlp_hidden_act": "relu2", "mlp_bias": False, "n_shared_experts": 1}
        it = ExpertSettings(**known("moe_cfg", self.moe_cfg or {}, ExpertSettings, fixed))
        require(0 < it.topk_group <= it.n_group, "topk_group within 1 to n_group")
        size, rest = divmod(it.n_routed_experts, it.n_group)
        require(size > 1 and not rest, "n_group to make equal groups of two experts or more")
        require(
            0 < it.num_experts_per_tok <= size * it.topk_group,
            "num_experts_per_tok within 1 to the number of experts in topk_group groups",
        )
        # Nemotron-H takes a shared expert of size 0 for one of its default size.
        require(
            min(it.moe_intermediate_size, it.moe_shared_expert_intermediate_size) > 0,
            "positive sizes in moe_cfg",
        )
        return it


class Mamba3Attention(nn.Module):
    def __init__(self, d_model: int, settings: AttentionSettings) -> None:
        super().__init__()
        self.settings = settings
        self.head_dim = settings.head_dim or d_model // settings.num_heads
        queries = settings.num_heads * self.head_dim
        keys = (settings.num_heads_kv or settings.num_heads) * self.head_dim
        self.parts = {"q": queries, "k": keys, "v": keys}
        self.in_proj = nn.Linear(d_model, queries + 2 * keys, settings.qkv_proj_bias)
        self.out_proj = nn.Linear(queries, d_model, settings.out_proj_bias)

    def forward(self, hidden: Tensor, positions: Tensor) -> Tensor:
        q, k, v = (
            it.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for it in self.in_proj(hidden).split([*self.parts.values()], -1)
        )
        if width := self.settings.rotary_emb_dim:
            # The angles are f32 whatever the model is, as in transformers' own families.
            exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
            angles = positions[..., None].float() * (1 / self.settings.rotary_emb_base**exponents)
            angles = torch.cat([angles, angles], -1)
            q, k = apply_rotary_pos_emb(q, k, angles.cos().to(q.dtype), angles.sin().to(q.dtype))
        k, v = (it.repeat_interleave(q.shape[1] // it.shape[1], 1) for it in (k, v))
        scale = self.settings.softmax_scale
        scores = q @ k.mT * (self.head_dim**-0.5 if scale is None else scale)
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(future, -math.inf).softmax(-1) @ v
        output: Tensor = self.out_proj(mixed.transpose(1, 2).flatten(2))
        return output


class Mamba3Mlp(nn.Module):
    def __init__(self, d_model: int, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(d_model, 2 * width, bias=False)
        self.fc2 = nn.Linear(width, d_model, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        up, gate = self.fc1(hidden).chunk(2, -1)
        output: Tensor = self.fc2(up * nn.functional.silu(gate))
        return output


class Mamba3Layer(nn.Module):
    def __init__(self, config: Mamba3Config, index: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(config.d_model, EPSILON)
        self.mixer = (
            Mamba3Attention(config.d_model, config.attention_settings())
            if index in (config.attn_layer_idx or [])
            else Mamba3Mixer(config.d_model, config.mixer_settings())
        )
        mlp: nn.Module | None = None
        if index in (config.moe_layer_idx or []):
            settings: dict[str, Any] = {"hidden_size": config.d_model}
            settings |= vars(config.expert_settings()) | {"experts_implementation": "eager"}
            mlp = nemotron.NemotronHMoE(transformers.NemotronHConfig(**settings))
        elif config.d_intermediate:
            mlp = Mamba3Mlp(config.d_model, round_up(config.d_intermediate, MLP_MULTIPLE))
        if mlp is not None:
            self.norm2 = nn.RMSNorm(config.d_model, EPSILON)
        self.mlp = mlp

    def forward(self, hidden: Tensor, positions: Tensor) -> Tensor:
        dtype = self.norm.weight.dtype
        others = [positions] if isinstance(self.mixer, Mamba3Attention) else []
        output: Tensor = hidden + self.mixer(self.norm(hidden.to(dtype)), *others)
        if self.mlp is not None:
            output = output + self.mlp(self.norm2(output.to(dtype)))
        return output


class Mamba3Backbone(nn.Module):
    def __init__(self, config: Mamba3Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        self.layers = nn.ModuleList(Mamba3Layer(config, it) for it in range(config.n_layer))
        self.norm_f = nn.RMSNorm(config.d_model, EPSILON)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        if self.config.residual_in_fp32:
            hidden = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        for layer in self.layers:
            hidden = layer(hidden, positions)
        output: Tensor = self.norm_f(hidden.to(self.norm_f.weight.dtype))
        return output


class Mamba3ForCausalLM(transformers.PreTrainedModel):
    config_class = Mamba3Config
    base_model_prefix = "backbone"
    _tied_weights_keys = {"lm_head.weight": "backbone.embedding.weight"}

    def __init__(self, config: Mamba3Config) -> None:
        super().__init__(config)
        self.backbone = Mamba3Backbone(config)
        self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.embedding

    def _init_weights(self, module: nn.Module) -> None:
        """For tests; this is not the authors' recipe for training."""
        super()._init_weights(module)
        if isinstance(module, Mamba3Mixer):
            for parameter in module.parameters(recurse=False):
                init.ones_(parameter)
            init.uniform_(module.dt_bias, math.log(0.001), math.log(0.1))
        elif isinstance(module, nemotron.NemotronHExperts | nemotron.NemotronHTopkRouter):
            for parameter in module.parameters():
                init.normal_(parameter, std=self.config.initializer_range)
            for bias in module.buffers():
                init.zeros_(bias)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_cache: bool | None = False,
    ) -> CausalLMOutput:
        require(not use_cache, "use_cache=False")
        require(attention_mask is None or attention_mask.all(), "sequences without padding")
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1])[None]
        return CausalLMOutput(logits=self.lm_head(self.backbone(input_ids, position_ids)))


transformers.AutoConfig.register(Mamba3Config.model_type, Mamba3Config)
transformers.AutoModelForCausalLM.register(Mamba3Config, Mamba3ForCausalLM)
