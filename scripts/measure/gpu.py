"""Verifies a GPU, then measures its decode and prefill, and transformers' prefill in one run.

The models have random weights in Llama-3.2-1B's and Llama-3-8B's shapes, and take 45 GB of disk.
transformers needs a PyTorch that can use the same GPU, through CUDA, ROCm or Metal.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from scripts.common import ROOT, build, markdown_table, publish, run, run_json

PROMPT_TOKENS = 512
# Decode is also measured after so many tokens, where attention counts.
DEPTH = 1920
# Tokens a second of Q4_0 decode on an H100, and the share of transformers' prefill.
DECODE_TARGETS = {"llama-1b": 600, "llama-8b": 250}
PREFILL_TARGET = 0.5


def pytorch_prefill(folder: Path, device: str, tokens: int, repetitions: int) -> float:
    """The median tokens a second in bf16, with logits for the last token only, as in `bench`."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.to(device)
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=device)

    def seconds() -> float:
        started = time.perf_counter()
        with torch.inference_mode():
            model(ids, logits_to_keep=1).logits.cpu()
        return time.perf_counter() - started

    seconds()
    return tokens / statistics.median(seconds() for _ in range(repetitions))


def bench(tokscope: Path, model: str, *flags: object) -> Any:
    results = run_json(tokscope, "bench", "-m", model, "--profile", "--no-kl", *flags)
    for row in results["rows"]:
        if row["status"] != "ok":
            raise SystemExit(f"{model}: {row['status']}")
    return results


def profile(title: str, row: Any) -> str:
    lines = [[it["name"], f"{it['seconds'] * 1e6:.1f}"] for it in row["profile"]]
    return f"\n## {title}\n\n" + markdown_table(["operation", "µs a token"], lines)


def measure(tokscope: Path, shape: str, folder: Path, arguments: Any) -> tuple[list[str], str, Any]:
    """A line of the table, the profiles, and the GPU's ceilings."""
    layers, prompt, answer, depth, repetitions = (
        (["--layers", 1], 16, 2, 8, 1) if arguments.rehearse else ([], PROMPT_TOKENS, 128, DEPTH, 5)
    )
    maker = ROOT / "scripts/measure/make_random_model.py"
    run(sys.executable, maker, folder, "--shape", shape, *layers)
    common = ["--device", arguments.device, "-r", repetitions]
    results = bench(tokscope, f"{folder}:Q4_0", "-p", 0, "-n", answer, "-d", f"0,{depth}", *common)
    [decode, deeper] = results["rows"]
    [prefill] = bench(tokscope, f"{folder}:F16", "-p", prompt, "-n", 0, *common)["rows"]
    theirs = pytorch_prefill(folder, arguments.torch_device, prompt, repetitions)
    if arguments.torch_device.startswith("cuda"):
        torch.cuda.empty_cache()
    line = [
        shape,
        f"{decode['tok_s']:.0f} ({DECODE_TARGETS[shape]})",
        f"{deeper['tok_s']:.0f}",
        f"{prefill['tok_s']:.0f}",
        f"{theirs:.0f}",
        f"{prefill['tok_s'] / theirs:.2f} ({PREFILL_TARGET})",
    ]
    notes = "".join(f"\n{it}\n" for row in [decode, prefill] for it in row["warnings"])
    profiles = profile(f"{shape}: decode", decode) + profile(f"{shape}: prefill", prefill)
    return line, profiles + notes, results["gpu_ceilings"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu", help="as `tokscope devices` lists them")
    parser.add_argument("--torch-device", default="mps" if sys.platform == "darwin" else "cuda")
    parser.add_argument("--shape", choices=DECODE_TARGETS, action="append", help="(default: both)")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="try the script with one layer and a few tokens, on any adapter",
    )
    parser.add_argument("-o", "--output", type=Path, help="also write the report to this file")
    arguments = parser.parse_args()
    has_own = os.environ.get("TOKSCOPE")
    tokscope = build() if has_own else build(ROOT, "--package", "tokscope", "--features", "gpu")
    adapter = run_json(tokscope, "devices", "built-in", "--device", arguments.device)["adapter"]
    if adapter is None or (adapter["emulated"] and not arguments.rehearse):
        raise SystemExit(f"{arguments.device} is no real GPU; --rehearse tries the script anyway")
    try:
        torch.zeros(1, device=arguments.torch_device)
    except (AssertionError, RuntimeError) as cause:
        raise SystemExit(f"PyTorch cannot use {arguments.torch_device}: {cause}") from None
    for quant in ["F16", "Q4_0"]:
        report = run_json(tokscope, "verify", f"built-in:{quant}", "--device", arguments.device)
        if report["verdict"] != "pass" or any("other bits" in it for it in report["notes"]):
            raise SystemExit(
                f"verify built-in:{quant}: {report['first_failure'] or report['notes']}"
            )

    measured = []
    for shape in arguments.shape or DECODE_TARGETS:
        (ROOT / "target").mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=ROOT / "target") as scratch:
            os.environ["TOKSCOPE_CACHE"] = f"{scratch}/cache"
            measured.append(measure(tokscope, shape, Path(scratch, shape), arguments))
    ceilings = measured[0][2]
    header = ["shape", "Q4_0 decode (target)", f"after {DEPTH} tokens", "F16 prefill"]
    header += ["transformers", "share (target)"]
    publish(
        arguments.output,
        f"# {adapter['name']}, through {adapter['api']} ({adapter['driver']})\n\n"
        + ("**A rehearsal with one layer: no figure is a measurement.**\n\n" * arguments.rehearse)
        + f"It reads {ceilings['read_bytes_per_s'] / 1e9:.0f} GB/s, does "
        f"{ceilings['f32_macs_per_s'] / 1e9:.0f} G multiply-adds a second in f32, and takes "
        f"{ceilings['dispatch_seconds'] * 1e6:.1f} µs for a dispatch. Speeds are in tokens a "
        "second. The targets for decode are an H100's.\n\n"
        + markdown_table(header, [line for line, _, _ in measured])
        + "".join(profiles for _, profiles, _ in measured),
    )


if __name__ == "__main__":
    main()
