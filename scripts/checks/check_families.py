"""Holds each family's fixture against transformers, and its GGUF files against llama.cpp."""

import argparse
import json
import re
import sys
import tempfile
from fnmatch import fnmatch
from itertools import cycle
from pathlib import Path

import torch
from safetensors.torch import load_file

from family_fixtures import CONVERTED, FAMILIES, wide_model
from loading import open_model
from recording import record
from scripts.common import FIXTURES, build, listed, markdown_table, publish, run, run_json
from scripts.llama_tools import build_adapter
from trace_file import describe, write_trace

LIMIT = 1e-4
TOKENS = [index * index * 7 % 101 for index in range(1, 25)]
QUANTS = ["Q2_K", "Q3_K_S", "Q4_1", "Q5_1", "Q5_K_M", "IQ4_NL", "IQ4_XS", "Q3_K_L", "Q4_K_S"]
QUANTS += ["Q4_K_M", "Q4_0", "Q8_0", "Q6_K", "Q5_0", "Q4_K_M"]
QUANTS += ["Q8_0", "Q4_K_M", "Q8_0", "Q5_K_M", "Q8_0", "Q4_K_M"]
NOT_FOR_LLAMA_CPP = {
    "gemma3-images": "it ignores the attention scale",
    "qwen3-moe-mixed": "it has no dense layers here",
    "mamba-biased": "it needs the usual expansion",
    "gpt2-scaled": "it has no scale by layer",
    "gpt-neox-sequential": "it needs attention biases and an output matrix",
    "smollm3": "it leaves RoPE out of every fourth layer, whatever the file says",
    "deepseek4.gguf": "it needs an indexer of 64 channels or more",
    "mamba3": "it lacks the family",
    "mamba3-hybrid": "it lacks the family",
}
# The fixture has a setting that llama.cpp lacks, and its wider model does not.
ONLY_WIDER_FOR_LLAMA_CPP = {
    "qwen3-next-F32.gguf": "it needs keys and values of one size",
    "lfm2-F32.gguf": "it has no biases here",
    "lfm2-moe-F32.gguf": "it ignores the experts' scale",
    "mamba2-F32.gguf": "it has no biases here",
    "deepseek2-F32.gguf": "it ranks groups of experts as V3 does",
    "deepseek4-F32.gguf": "it compresses only by 4 and 128",
}
# Where llama.cpp computes something else: a label, the hook and the cause that verify must find.
OTHER_GELU = ("another GELU", "ffn_act", "the activation is GELU in its tanh form")
OTHER_EPSILON = ("another epsilon", "kv_norm", "the norm's epsilon is 3e-5 instead of 1e-6")
OTHER_L2_NORM = (
    "another epsilon",
    "ssm_scan",
    "the L2 norm of the queries and keys takes the model's epsilon, not 1e-6",
)
DIFFERENCES = {
    "qwen3-next.gguf": OTHER_L2_NORM,
    "gpt-neox": OTHER_GELU,
    "gpt-neox.gguf": OTHER_GELU,
    "deepseek2-lite-F32.gguf": OTHER_EPSILON,
    "deepseek2-lite.gguf": OTHER_EPSILON,
    "deepseek3-F32.gguf": OTHER_EPSILON,
    "deepseek3.gguf": OTHER_EPSILON,
}


def worst_error(tokscope: Path, model: Path, expected: Path, folder: Path) -> float:
    """Over every hook and token of a whole run in exact mode, as prefill and as decode."""
    theirs, errors, trace = load_file(expected), [], folder / "ours.safetensors"
    tokens, positions = (listed(theirs.pop(name).tolist()) for name in ["tokens", "positions"])
    for chunk in [99, 1]:
        options = ["--tokens", tokens, "--last-positions", positions, "--chunk", chunk, "--exact"]
        run(tokscope, "trace", "-m", model, *options, "-o", trace)
        ours = load_file(trace)
        errors += [
            ((ours[hook] - it).norm(dim=1) / it.norm(dim=1).clamp(min=1e-30)).max()
            for hook, it in theirs.items()
        ]
    return float(torch.stack(errors).max())


def verdict(tokscope: Path, model: Path, *options: object) -> str:
    report = run_json(tokscope, "verify", "-m", model, *options)
    failure = report["first_failure"]
    return f"FAIL {json.dumps(failure)}" if failure else f"pass ({len(report['hooks'])} hooks)"


def only_difference(
    tokscope: Path, model: Path, difference: tuple[str, str, str], *options: object
) -> str:
    label, role, change = difference
    report = run_json(tokscope, "verify", "-m", model, *options)
    found = [(failure["hook"], failure["cause"]) for failure in report["failure_details"]]
    cause = f"the trace matches when {change}"
    expected = [(it["hook"], cause) for it in report["hooks"] if it["hook"].endswith(role)]
    if not found or found != expected:
        return f"FAIL {json.dumps(found)}"
    return f"{label}; the other {len(report['hooks']) - len(found)} hooks pass"


def against_pytorch(tokscope: Path, model: Path, base: Path, folder: Path) -> str:
    """PyTorch reads the GGUF file by itself, settings included."""
    loaded, trace = open_model(str(model)).load(), folder / "pytorch.safetensors"
    last = min(4000, getattr(loaded.config, "n_positions", 4096) - 1)
    positions = [*range(len(TOKENS) - 1), last]
    metadata = describe(loaded, model.name, None, "f32")
    write_trace(trace, TOKENS, positions, record(loaded, TOKENS, positions), metadata)
    return verdict(tokscope, model, "--reference", trace, "--base", base)


def against_llama_cpp(tokscope: Path, adapter: Path, model: Path, name: str, folder: Path) -> str:
    if reason := NOT_FOR_LLAMA_CPP.get(name) or ONLY_WIDER_FOR_LLAMA_CPP.get(model.name):
        return f"not run: {reason}"
    # It ignores the windows of these, so the text stays inside them.
    tokens = TOKENS[:8] if name in ("mistral", "phi3", "smollm3-window") else TOKENS
    dump = Path(tempfile.mkdtemp(dir=folder), "dump")
    run(adapter, model, dump, f"--tokens={listed(tokens)}")
    options = ["--reference", dump, "--names", "llama.cpp"]
    if difference := DIFFERENCES.get(name) or DIFFERENCES.get(model.name):
        return only_difference(tokscope, model, difference, *options)
    return verdict(tokscope, model, *options)


def version_of(prefix: Path | None) -> str:
    if not prefix:
        return "left out"
    settings = (prefix / "lib/cmake/llama/llama-config.cmake").read_text()
    commits = re.findall(r"LLAMA_BUILD_COMMIT\s+(\w+)", settings)
    return f"at {commits[0]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, nargs="?", help="llama.cpp, with lib/ and include/")
    parser.add_argument("-o", "--output", type=Path, help="also write the table here")
    parser.add_argument("--only", default="*", help="a glob of the fixtures to check")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    tokscope, rows, passed = build(), [], True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        adapter = arguments.prefix and build_adapter(arguments.prefix.resolve(), folder)
        for name, quant in zip(FAMILIES, cycle(QUANTS)):
            if not fnmatch(name, arguments.only):
                continue
            expected, row = FIXTURES / f"traces/{name}.safetensors", [name]
            for source, recipe in [(FIXTURES / name, "F32"), (wide_model(name, folder), quant)]:
                file = folder / f"{name}-{recipe}.gguf"
                run(tokscope, "quantize", "-m", source, "-q", recipe, "-o", file)
                if recipe == "F32":
                    error = max(
                        worst_error(tokscope, it, expected, folder) for it in [source, file]
                    )
                    passed &= error <= LIMIT
                row.append(f"{error:.1e}" if recipe == "F32" else recipe)
                row.append(against_pytorch(tokscope, file, source, folder))
                row.append(
                    against_llama_cpp(tokscope, adapter, file, name, folder) if adapter else ""
                )
            passed &= not any(cell.startswith("FAIL") for cell in row)
            rows.append(row)
            print(*row, sep=" | ", file=sys.stderr)
        for name, (_, trace) in CONVERTED.items():
            if not fnmatch(name, arguments.only):
                continue
            file = FIXTURES / f"gguf/{name}.gguf"
            expected = FIXTURES / f"traces/{trace}.safetensors"
            error = worst_error(tokscope, file, expected, folder)
            cells = [
                verdict(tokscope, file, "--reference", expected),
                against_llama_cpp(tokscope, adapter, file, file.name, folder) if adapter else "",
            ]
            passed &= error <= LIMIT and not any(cell.startswith("FAIL") for cell in cells)
            rows.append([f"gguf/{file.name}", f"{error:.1e}", *cells, "", "", ""])
    header = [
        "Fixture",
        "Worst error",
        "F32 file: PyTorch",
        "llama.cpp",
        "Recipe",
        "PyTorch",
        "llama.cpp",
    ]
    text = f"""# Families

`python -m scripts.checks.check_families LLAMA_PREFIX`, on random weights, with
llama.cpp {version_of(arguments.prefix)}.

{markdown_table(header, rows)}
- The worst error is against transformers, over every hook and token of a whole run in exact mode:
  prefill and decode, from safetensors and from GGUF. The limit is {LIMIT}.
- The other cells are `tokscope verify` on a GGUF file that tokscope wrote, against a trace from
  that program. A recipe is tried on a wider model of the same family.
- The files in `gguf/` hold BF16 matrices, written by the gguf package as llama.cpp's converter
  lays them out.
- llama.cpp ignores the sliding windows of Mistral, Phi-3 and SmolLM3, so its text stays inside
  them.
- Mamba-3's reference is our own PyTorch model.
- llama.cpp runs GPT-NeoX with GELU's tanh form, where the model has the erf form. `verify` must
  fail each `ffn_act` with that cause, and nothing else.
- The same holds for DeepSeek's `kv_norm` and a delta net's L2 norm. llama.cpp gives them the
  model's epsilon, which is 3e-5 in three tiny fixtures, and transformers always 1e-6.
"""
    publish(arguments.output, text)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
