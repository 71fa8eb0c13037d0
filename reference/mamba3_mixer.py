"""The mixer of Mamba-3 (Lahoti et al., arXiv:2603.15569), one token after another.

The state is complex, and each token turns it. The paper shows that a real state with B and C turned
by the accumulated angle gives the same output, which is how the authors' kernels compute it.
The activations, the order of channels and the tensors' names are those that their checkpoints need.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu, softplus

EPSILON = 1e-5


@dataclass(frozen=True)
class MixerSettings:
    """The keys of `ssm_cfg` that decide the result."""

    d_state: int = 128
    expand: float = 2
    headdim: int = 64
    ngroups: int = 1
    rope_fraction: float = 0.5
    A_floor: float = 1e-4
    is_outproj_norm: bool = False
    is_mimo: bool = False
    mimo_rank: int = 4

    @property
    def rank(self) -> int:
        return self.mimo_rank if self.is_mimo else 1

    @property
    def angles(self) -> int:
        return int(self.d_state * self.rope_fraction) // 2

    def inner(self, d_model: int) -> int:
        return int(self.expand * d_model)


def as_complex(channels: Tensor, is_mimo: bool) -> Tensor:
    """A single-input model pairs neighbours, and a multi-input model pairs the two halves."""
    if is_mimo:
        return torch.complex(*channels.chunk(2, -1))
    return torch.complex(channels[..., 0::2], channels[..., 1::2])


def scan(
    z: Tensor,  # [batch, tokens, heads, headdim]
    x: Tensor,  # [batch, tokens, heads, headdim]
    b: Tensor,  # [batch, tokens, rank, groups, d_state]
    c: Tensor,  # [batch, tokens, rank, groups, d_state]
    dt: Tensor,  # [batch, tokens, heads]
    a: Tensor,  # [batch, tokens, heads]
    trap: Tensor,  # [batch, tokens, heads]
    angles: Tensor,  # [batch, tokens, angles]
    dt_bias: Tensor,  # [heads]
    b_bias: Tensor,  # [heads, rank, d_state]
    c_bias: Tensor,  # [heads, rank, d_state]
    d: Tensor,  # [heads]
    mimo: tuple[Tensor, Tensor, Tensor] | None,  # x, z and o, each [heads, rank, headdim]
    norm_weight: Tensor | None,  # [heads * headdim]
    a_floor: float,
) -> Tensor:
    """From the parts of in_proj's output, B and C after their norms, to out_proj's input."""
    dtype = x.dtype
    # There is no complex arithmetic in 16 bits.
    wide = torch.promote_types(dtype, torch.float32)
    z, x, b, c, dt, a, trap, angles = (it.to(wide) for it in (z, x, b, c, dt, a, trap, angles))
    batch, tokens, heads, headdim = x.shape
    pairs = b.shape[-1] // 2

    # From here on: [batch, tokens, heads, rank, channels]. A single input is a rank of one.
    to_x, to_z, to_output = mimo or (1.0, 1.0, 1.0)
    x, z = x[..., None, :] * to_x, z[..., None, :] * to_z
    group = torch.arange(heads) // (heads // b.shape[3])
    b = as_complex(b.transpose(2, 3)[:, :, group] + b_bias, mimo is not None)
    c = as_complex(c.transpose(2, 3)[:, :, group] + c_bias, mimo is not None)

    # The continuous system's rate is A - iθ. The pairs that have no angle only decay.
    decay = -torch.where(a >= 0, 1 + a, 1 / (1 + a.abs())).clamp(min=a_floor)
    theta = nn.functional.pad(math.pi * angles.tanh(), (0, pairs - angles.shape[-1]))
    rate = decay[..., None] - 1j * theta[:, :, None]

    # The exponential-trapezoidal rule, where λ weighs the two ends of a step of length Δ.
    delta = softplus(dt + dt_bias)[..., None]
    share = trap.sigmoid()[..., None]
    alpha = (delta * rate).exp()
    beta = (1 - share) * delta * alpha
    gamma = share * delta

    state = previous = b.new_zeros(headdim, batch, heads, pairs)
    outputs = []
    for t in range(tokens):
        current = torch.einsum("bhrn,bhrp->pbhn", b[:, t], x[:, t].to(b.dtype))
        state = alpha[:, t] * state + beta[:, t] * previous + gamma[:, t] * current
        outputs.append(torch.einsum("bhrn,pbhn->bhrp", c[:, t].conj(), state).real)
        previous = current

    y = torch.stack(outputs, 1) + d[:, None, None] * x
    if norm_weight is not None:
        y = rms_norm(y, [headdim], eps=EPSILON) * norm_weight.view(heads, 1, headdim)
    return (y * silu(z) * to_output).sum(3).flatten(2).to(dtype)


class Mamba3Mixer(nn.Module):
    def __init__(self, d_model: int, settings: MixerSettings) -> None:
        super().__init__()
        self.settings = settings
        inner, rank = settings.inner(d_model), settings.rank
        heads = inner // settings.headdim
        selectors = rank * settings.ngroups * settings.d_state
        # The widths of in_proj's parts, in order.
        self.parts = {"z": inner, "x": inner, "b": selectors, "c": selectors}
        self.parts |= {"dt": heads, "a": heads, "trap": heads, "angles": settings.angles}
        self.in_proj = nn.Linear(d_model, sum(self.parts.values()), bias=False)
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.B_bias = nn.Parameter(torch.empty(heads, rank, settings.d_state))
        self.C_bias = nn.Parameter(torch.empty(heads, rank, settings.d_state))
        self.B_norm = nn.RMSNorm(settings.d_state, EPSILON)
        self.C_norm = nn.RMSNorm(settings.d_state, EPSILON)
        if settings.is_mimo:
            self.mimo_x = nn.Parameter(torch.empty(heads, rank, settings.headdim))
            self.mimo_z = nn.Parameter(torch.empty(heads, rank, settings.headdim))
            self.mimo_o = nn.Parameter(torch.empty(heads, rank, settings.headdim))
        self.D = nn.Parameter(torch.empty(heads))
        # This only holds the weight: the scan applies it to each head, before it sums the ranks.
        self.norm = nn.RMSNorm(inner, EPSILON) if settings.is_outproj_norm else None
        self.out_proj = nn.Linear(inner, d_model, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        settings = self.settings
        z, x, b, c, dt, a, trap, angles = self.in_proj(hidden).split([*self.parts.values()], -1)
        by_head = (-1, settings.headdim)
        by_group = (settings.rank, settings.ngroups, settings.d_state)
        scanned = scan(
            z.unflatten(-1, by_head),
            x.unflatten(-1, by_head),
            self.B_norm(b.unflatten(-1, by_group)),
            self.C_norm(c.unflatten(-1, by_group)),
            dt,
            a,
            trap,
            angles,
            self.dt_bias,
            self.B_bias,
            self.C_bias,
            self.D,
            (self.mimo_x, self.mimo_z, self.mimo_o) if settings.is_mimo else None,
            None if self.norm is None else self.norm.weight,
            settings.A_floor,
        )
        output: Tensor = self.out_proj(scanned)
        return output
