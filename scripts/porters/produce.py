"""Runs a recipe: makes its model, checks its healthy port, finds the truth and writes the dump."""

from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from scripts.common import SAMPLE_TEXT, SMOLLM
from scripts.porters import dumps, models
from scripts.porters.cases import Recipe
from scripts.porters.families import PORTS
from scripts.porters.llama import Llama
from scripts.porters.ops import Ids
from scripts.porters.port import Fault, Tensor
from scripts.porters.styles import EXTRAS


def model_and_tokens(recipe: Recipe, folder: Path) -> tuple[Path, Ids]:
    if recipe.model == SMOLLM:
        names = ["config.json", "model.safetensors", "tokenizer.json"]
        tokenizer = [hf_hub_download(SMOLLM, name) for name in names][-1]
        ids = Tokenizer.from_file(tokenizer).encode(SAMPLE_TEXT.read_text()).ids
        return Path(tokenizer).parent, np.array(ids[: recipe.length])
    model = folder / "models" / f"{recipe.model}-{recipe.model_seed}"
    if not model.exists():
        models.make(recipe.model, recipe.model_seed, model)
    return model, np.random.default_rng(recipe.seed).integers(3, models.VOCABULARY, recipe.length)


def first_wrong(healthy: list[Tensor], faulty: list[Tensor], length: int) -> tuple[int, float]:
    """The first tensor that differs outside padding, and its largest row's relative error."""
    for index, (right, found) in enumerate(zip(healthy, faulty, strict=True)):
        a, b = right.values[:length].astype(float), found.values[:length].astype(float)
        if right.role not in EXTRAS and not np.array_equal(a, b):
            return index, float((np.linalg.norm(a - b, axis=1) / np.linalg.norm(a, axis=1)).max())
    return 0, 0.0


def produce(recipe: Recipe, folder: Path) -> dict[str, Any]:
    """Returns the case's entry in cases.json."""
    model, ids = model_and_tokens(recipe, folder)

    def run(half: bool, fault: Fault | None) -> list[Tensor]:
        if recipe.schedule:
            return Llama(model, recipe.style, fault, recipe.schedule).run(ids)
        return PORTS[recipe.model](model, recipe.style, half, fault).run(ids)

    tensors = healthy = run(False, None)
    logits = next(tensor.values for tensor in healthy if tensor.role == "logits")
    port_error = models.check_logits(model, ids, logits)
    fault, half = recipe.fault, recipe.precision == "bf16"
    index, size = 0, 0.0
    if fault:
        tensors = run(False, fault)
        index, size = first_wrong(healthy, tensors, len(ids))
        if size < 1e-5:
            raise SystemExit(f"{recipe.id}: the first difference, {size:.1e}, is only rounding")
    if half:
        tensors = run(True, fault)
    (folder / "dumps").mkdir(exist_ok=True)
    stem = folder / "dumps" / recipe.id
    dump, names = dumps.write(stem, tensors, ids, recipe.style, half, recipe.seed)
    places = [t.role if t.layer is None else f"{t.role}, layer {t.layer}" for t in tensors]
    description = "healthy"
    if fault:
        description = fault.description + ("" if fault.layer is None else f" (layer {fault.layer})")
    return {
        "id": recipe.id,
        "part": recipe.part,
        "model": str(model),
        "dump": str(dump),
        "precision": recipe.precision,
        "truth": names[index] if fault else None,
        "description": description,
        "cause": recipe.cause,
        "tokens": len(ids),
        # None where the fault gives values that are not finite, too.
        "fault_size": size if fault and np.isfinite(size) else None,
        "port_error": port_error,
        "names": dict(zip(names, places, strict=True)),
    }
