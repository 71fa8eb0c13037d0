"""Runs `verify --gradients` on every fixture that can be trained, and on a real model."""

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from gradients import record_with_gradients
from loading import open_model
from lora import adapt
from scripts.common import FIXTURES, SMOLLM, build, machine, markdown_table, publish, run_json
from scripts.training.pytorch import TRAINABLE, load, with_new_adapter
from trace_file import describe, write_trace

LIMIT = 1e-4
# Past a block of attention and a chunk of the loss, with repeats.
TOKENS = [(index * index * 7919 + index) % 61 for index in range(1, 137)]


def save_adapter(name: object, folder: Path) -> Path:
    """On every module that both sides can adapt, with neither matrix zero."""
    model, linear = load(name), (torch.nn.Linear, Conv1D)
    paths = [path for path, it in model.named_modules() if isinstance(it, linear)]
    paths = [it for it in paths if not re.search("kv_b_proj|router|vision_tower|lm_head", it)]
    model = with_new_adapter(model, paths, 4)
    for key, matrix in model.named_parameters():
        if ".lora_B" in key:
            torch.nn.init.normal_(matrix, std=0.02)
    model.save_pretrained(folder)
    return folder


def recorded(name: str, lora: Path | None, tokens: list[int], precision: str) -> tuple[Any, Any]:
    """A fixture's hooks with their gradients, and the trace's metadata."""
    model = open_model(str(FIXTURES / name)).load()
    metadata = describe(model, name, None, precision)
    if lora:
        adapt(model, lora)
    return record_with_gradients(model, tokens, None, precision), metadata


def write_gradients(
    name: str, lora: Path | None, tokens: list[int], precision: str, path: Path
) -> None:
    write_trace(path, tokens, None, *recorded(name, lora, tokens, precision))


def verify_fixture(name: str, folder: Path, adapted: bool, precision: str = "f32") -> Any:
    """As the command alone would, but with one start of PyTorch for all."""
    lora = save_adapter(FIXTURES / name, folder / "adapter") if adapted else None
    write_gradients(name, lora, TOKENS, precision, folder / "trace")
    flags = ["--gradients", "--reference", folder / "trace", *(["--lora", lora] if lora else [])]
    return run_json(build(), "verify", "-m", FIXTURES / name, *flags)


def own_drift(name: str) -> float:
    """How far PyTorch's gradients in f32 lie from its own in f64."""
    narrow, wide = (recorded(name, None, TOKENS, it)[0] for it in ["f32", "f64"])
    return max(float((narrow[key] - it).norm() / it.norm()) for key, it in wide.items())


def gradients_in(report: Any) -> list[Any]:
    return [it for it in report["hooks"] if it["hook"].endswith(".grad")]


def worst(report: Any, key: str) -> float:
    return float(max(it.get(key, 0) for it in gradients_in(report)))


def row(name: str, trained: str, report: Any) -> list[str]:
    load = max(it["error"] / it["limit"] for it in gradients_in(report) if it.get("limit"))
    drifts = [f"{worst(report, key):.1e}" for key in ["exact_drift", "fast_drift"]]
    return [
        name,
        trained,
        str(len(gradients_in(report))),
        report["verdict"],
        f"{load:.2f}",
        *drifts,
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="a Markdown file to write")
    output, reports = parser.parse_args().output, []
    with tempfile.TemporaryDirectory() as scratch:
        for name in TRAINABLE:
            for trained in ["all", "LoRA"]:
                reports.append(
                    (name, trained, verify_fixture(name, Path(scratch), trained != "all"))
                )
        adapter = ["--lora", save_adapter(SMOLLM, Path(scratch, "real"))]
        for quant, flags in [("", []), ("", adapter), (":Q4_K_M", adapter)]:
            report = run_json(build(), "verify", "-m", SMOLLM + quant, "--gradients", *flags)
            reports.append((Path(SMOLLM + quant).name, "LoRA" if flags else "all", report))
    header = ["Model", "Trained", "Gradients", "Verdict", "Load", "Exact drift", "Fast drift"]
    far = {
        name: worst(it, "exact_drift")
        for name, _, it in reports
        if worst(it, "exact_drift") > LIMIT
    }
    own = {name: own_drift(name) if name in TRAINABLE else 0 for name in far}
    remarks = [
        f"\n{name} is past {LIMIT:.0e}. There PyTorch in f32 lies {it:.1e} from PyTorch in f64.\n"
        for name, it in own.items()
    ]
    publish(
        output,
        f"# Gradients against PyTorch\n\n`python -m scripts.training.gradients`, on "
        f"{machine(build())}.\n\nThe load is the largest error of any one operation, in units of "
        "its limit. A drift is the largest relative distance of any\ngradient from PyTorch's, when "
        "both sides run freely from the tokens.\n\n"
        + markdown_table(header, [row(*it) for it in reports])
        + "".join(remarks),
    )
    # Two runs in f32 may each be that far from the truth.
    is_near = all(drift <= 2 * own[name] for name, drift in far.items())
    return 0 if is_near and all(it["verdict"] == "pass" for *_, it in reports) else 1


if __name__ == "__main__":
    raise SystemExit(main())
