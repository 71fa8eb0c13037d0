"""Holds every form of checkpoint and of GGUF file against transformers' own logits."""

import argparse
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from family_fixtures import family_model
from loading import open_model
from recording import record
from scripts.checks.gguf_forms import GGUF_FORMS, GgufForm
from scripts.checks.saved_forms import FORMS, Form
from scripts.common import build, listed, run, run_json
from trace_file import describe, write_trace

LIMIT = 1e-4
TOKENS = [index * index * 7 % 101 for index in range(1, 41)]


def logits_of(model: Any) -> torch.Tensor:
    if "moe" in model.config.model_type:
        # The grouped kernel needs aligned sizes.
        model.set_experts_implementation("eager")
    logits: torch.Tensor = model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0]
    return logits


def check(tokscope: Path, path: Path, expected: torch.Tensor, *options: object) -> None:
    """The engine and the reference each give these logits, and `verify` passes."""
    ours, theirs = (path.with_name(f"{path.name}-{it}.safetensors") for it in ["ours", "theirs"])
    run(tokscope, "trace", "-m", path, "--tokens", listed(TOKENS), "--exact", "-t", 1, "-o", ours)
    model = open_model(str(path)).load()
    metadata = describe(model, path.name, None, "f32")
    write_trace(theirs, TOKENS, None, record(model, TOKENS), metadata)
    for name, trace in [("the engine", ours), ("the reference", theirs)]:
        gap = load_file(trace)["logits"] - expected
        if not (error := (gap.norm(dim=1) / expected.norm(dim=1)).max()) <= LIMIT:
            raise SystemExit(f"{name} is {error:.1e} off on {path.name}")
    report = run_json(tokscope, "verify", "-m", path, "--reference", theirs, "-t", 1, *options)
    if report["verdict"] != "pass":
        raise SystemExit(f"verify fails on {path.name}: {report['first_failure']}")


def check_checkpoint(tokscope: Path, form: Form, scratch: Path) -> None:
    folder, file = scratch / "checkpoint", scratch / "converted.gguf"
    form.write(family_model(form.family, **form.settings), folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **form.options
    )
    expected = logits_of(model)
    check(tokscope, folder, expected)
    if form.fits_gguf:
        run(tokscope, "quantize", "-m", folder, "-q", "F32", "-o", file)
        check(tokscope, file, expected, "--base", folder)


def check_gguf(tokscope: Path, form: GgufForm, scratch: Path) -> None:
    folder, ours, theirs = (scratch / name for name in ["checkpoint", "ours.gguf", "theirs.gguf"])
    model = family_model(form.family, **form.settings)
    model.set_attn_implementation("eager")
    for name, parameter in model.named_parameters():
        if form.zeroed and name.endswith(form.zeroed):
            parameter.zero_()
    model.save_pretrained(folder)
    run(tokscope, "quantize", "-m", folder, "-q", "F32", "-o", ours)
    form.write(ours, theirs)
    check(tokscope, theirs, logits_of(model))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", dest="pattern", default="", help="only forms whose names match this")
    arguments = parser.parse_args()
    tokscope, failures = build(), 0
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    forms: dict[str, Form | GgufForm] = {**FORMS}
    forms |= {f"GGUF, {name}": form for name, form in GGUF_FORMS.items()}
    for name in filter(re.compile(arguments.pattern).search, forms):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                if isinstance(form := forms[name], Form):
                    check_checkpoint(tokscope, form, Path(scratch))
                else:
                    check_gguf(tokscope, form, Path(scratch))
                print(f"ok   {name}", flush=True)
            except (SystemExit, Exception) as problem:
                failures += 1
                print(f"FAIL {name}: {problem!r}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
