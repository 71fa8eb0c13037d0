"""Cuts any model's forward pass into steps, whose outputs are what an engine would dump."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dataflow import VIEWS, Value, survey
from listener import Site

MATMULS = {"matmul", "__matmul__", "bmm", "baddbmm", "einsum", "mm", "addmm", "linear", "conv1d"}
ACTIVATIONS = {"silu", "gelu", "relu"}
NAMED_FUNCTIONS = ACTIVATIONS | {"softplus", "sigmoid", "layer_norm", "rms_norm", "embedding"}
NAMED_FUNCTIONS |= {"clamp", "clamp_", "clip"}
FUSED_ATTENTION = "scaled_dot_product_attention"


@dataclass(eq=False)
class Step:
    site: Site
    token_axis: int
    # Its row has one value for each key, in each head.
    is_square: bool
    name: str = ""
    # The last function that computed anything. Without one, it only selects values of its input.
    function: str | None = None
    # It depends on neither the ids nor any weight, as RoPE's cosines do.
    is_table: bool = True
    inputs: list["Step"] = field(default_factory=list)
    # The modules whose output or input it also is.
    aliases: list[str] = field(default_factory=list)
    head_size: int | None = None
    # For queries and keys: which of the two, the likely numbers of rotated channels, the scale.
    operand: str | None = None
    rotated: set[int] = field(default_factory=set)
    scale: float | None = None
    # What happens between its inputs and its output: "bias", "activation", "norm", "matmul".
    holds: set[str] = field(default_factory=set)
    # The longest sum that it may hold.
    terms: int = 1
    # The scores among which it chooses experts: their site and token axis, and how many it takes.
    choices: list[tuple[Site, int, int]] = field(default_factory=list)


def is_activation(module: Any) -> bool:
    home = type(module).__module__
    is_stock = home in ("transformers.activations", "torch.nn.modules.activation")
    return (is_stock or "gelu" in type(module).__name__.lower()) and not list(module.parameters())


def activations_in(value: Value) -> list[Value]:
    return [it for it in value.inputs if it.is_float and it.reads_ids]


def attention_operands(value: Value) -> dict[str, Value]:
    """If the value is a product inside attention, its operands by role."""
    operands = activations_in(value)
    if value.site.op == FUSED_ATTENTION:
        return dict(zip(["queries", "keys", "values"], operands, strict=False))
    if value.site.op not in MATMULS or len(operands) < 2:
        return {}
    first, second = operands[-2:]
    if len(value.token_axes) == 2 and len(first.token_axes) == 1:
        return {"queries": first, "keys": second}
    return {"values": second} if len(first.token_axes) == 2 else {}


def helper_of(value: Value) -> tuple[str, int, int] | None:
    """The call, in `forward`, of the function that made the value."""
    site = value.site
    return (site.module, site.call, site.code[0]) if len(site.code) > 1 else None


def chosen_origins(values: list[Value]) -> tuple[set[Value], dict[Value, str]]:
    """The values worth recording, and the roles that some of them have in attention."""
    chosen: set[Value] = set()
    roles: dict[Value, str] = {}
    # For each value, the chosen ones that it is computed from.
    sources: dict[Value, frozenset[Value]] = {}
    for value in (it for it in values if it.is_float):
        op, operands = value.site.op, activations_in(value)
        behind = [
            frozenset([it.origin]) if it.origin in chosen else sources.get(it, frozenset())
            for it in operands
        ]
        sources[value] = frozenset().union(*behind)
        found = attention_operands(value)
        if op == "softmax" and len(value.token_axes) == 2:
            found["weights"] = value
        for role, operand in found.items():
            roles.setdefault(operand.origin, role)
        wanted = list(found.values())
        if op in ("input", "output") or "values" in found:
            wanted.append(value)
        elif value.reads_ids and not value.is_inside_leaf:
            if op in NAMED_FUNCTIONS or (op in MATMULS and value.weights):
                wanted.append(value)
            if value.is_part and not helper_of(value):
                wanted.append(value)
            # A sum or product of two branches, unlike the two terms of a rotation.
            if len(set(behind)) > 1:
                wanted += [value, *operands]
            # What a function such as apply_rotary_pos_emb is given, or gives back.
            wanted += [it for it in operands if helper_of(it) != helper_of(value)]
        chosen.update(it.origin for it in wanted)
    return chosen, roles


def module_names(views: list[Value]) -> Iterator[str]:
    """The outputs first, innermost first. A module that only passes the value on is left out."""
    boundaries = [it.site for it in views if it.site.op in ("input", "output")]
    sides = Counter((site.module, site.call) for site in boundaries)
    for side in ("output", "input"):
        for site in boundaries:
            if site.op == side and site.module and sides[site.module, site.call] == 1:
                call = f".call{site.call + 1}" if site.call else ""
                place = f".{side}{site.slot + 1}" if site.slot else f".{side}"
                yield f"{site.module}{call}{place}".removesuffix(".output")


def name_of(views: list[Value], role: str | None, step: Step) -> tuple[str, list[str]]:
    """The name, and the others that the value has."""
    names, origin = list(module_names(views)), views[0].site
    if any(it.site.op == "output" and not it.site.module for it in views):
        return "logits", names
    if names and not (role and re.search(r"\.(in|out)put\d*$", names[0])):
        return names[0], names[1:]
    made_by = step.function or "part"
    part = role or (f"{step.operand}_{made_by}" if step.operand else made_by)
    return f"{origin.module}.{part}".lstrip("."), names


def find_steps(model: Any) -> list[Step]:
    values = survey(model)
    chosen, roles = chosen_origins(values)
    views = defaultdict(list)
    for value in values:
        views[value.origin].append(value)
    steps: dict[Value, Step] = {}
    for value in values:
        origin, is_square = value.origin, roles.get(value.origin) == "weights"
        has_rows = len(value.token_axes) == (2 if is_square else 1) and 0 not in value.shape
        # An activation is heard as it ends, so that a replay can put another in its place.
        has_rows &= not (value.is_inside_leaf and is_activation(value.module))
        if origin in chosen and origin not in steps and has_rows and not value.follows_choice:
            step = Step(value.site, value.token_axes[0], is_square)
            step.head_size = next(filter(None, map(head_size, views[origin])), None)
            describe_computation(step, value, steps)
            steps[origin] = step
    for value in values:
        for role, operand in attention_operands(value).items():
            if role != "values":
                mark_operand(operand, role, getattr(value.module, "scaling", None), steps)
    taken: Counter[str] = Counter()
    for origin, step in steps.items():
        name, step.aliases = name_of(views[origin], roles.get(origin), step)
        taken[name] += 1
        step.name = name + (str(taken[name]) if taken[name] > 1 else "")
    return list(steps.values())


def head_size(value: Value) -> int | None:
    sizes = [size for axis, size in enumerate(value.shape) if axis not in value.token_axes]
    has_heads = len(value.token_axes) == 1 and sum(size > 1 for size in sizes) > 1
    return sizes[-1] if has_heads else None


def describe_computation(step: Step, end: Value, earlier: dict[Value, Step]) -> None:
    pending, seen = [end], {end}
    while pending:
        value = pending.pop()
        if source := earlier.get(value.origin):
            step.inputs += [source] if source not in step.inputs else []
            step.is_table &= source.is_table
            continue
        op, module = value.site.op, value.module
        step.function = step.function or (None if op in VIEWS else op.strip("_"))
        has_parameters = next(module.parameters(False), None) is not None
        step.is_table &= not (value.reads_ids or (value.weights and has_parameters))
        if value.weights and getattr(module, "bias", None) is not None:
            step.holds.add("bias")
        if op in ACTIVATIONS or (value.is_inside_leaf and is_activation(module)):
            step.holds.add("activation")
        if "norm" in type(module).__name__.lower() and op not in VIEWS:
            step.holds.add("norm")
        if op in MATMULS and value.weights:
            step.holds.add("matmul")
        operands = activations_in(value)
        if op in MATMULS or op.endswith("_norm") or op in ("mean", "sum", "var"):
            step.terms = max([step.terms, *(it.shape[-1] for it in operands if it.shape)])
        if op == "topk" and operands and len(operands[0].token_axes) == 1:
            scores = operands[0]
            step.choices.append((scores.site, scores.token_axes[0], value.shape[-1]))
        pending += [it for it in value.inputs if it not in seen]
        seen.update(value.inputs)


def mark_operand(operand: Value, role: str, scale: Any, steps: dict[Value, Step]) -> None:
    """Marks the steps from the projection of queries or keys to their product."""
    size = head_size(operand) or max(operand.shape[-2:])
    pending, seen = [operand], {operand}
    while pending:
        value = pending.pop()
        step = steps.get(value.origin)
        if step and "matmul" in step.holds:
            continue
        fresh = [it for it in activations_in(value) if it not in seen]
        pending += fresh
        seen.update(fresh)
    # A rotation of part of each head cuts that part out on the way.
    sizes = {it.shape[-1] for it in seen if it.token_axes and it.token_axes[0] < len(it.shape) - 1}
    for step in filter(None, (steps.get(it.origin) for it in seen)):
        step.operand, step.head_size = step.operand or role, step.head_size or size
        step.rotated = {it for it in sizes | {step.head_size} if it <= step.head_size}
        step.rotated -= {it for it in step.rotated if it < 4 or it % 2}
        step.scale = float(scale) if isinstance(scale, float) else None
