"""Holds tokscope and llama.cpp against each other: quantized files, perplexity, activations."""

import argparse
import sys
import tempfile
from pathlib import Path

from scripts.common import (
    SAMPLE_TEXT,
    SMOLLM,
    build,
    markdown_table,
    model_file,
    publish,
    run,
    run_json,
)
from scripts.llama_tools import build_adapter, figure, llama_perplexity

QUANTS = ["F16", "BF16", "Q8_0", "Q6_K", "Q5_0", "Q4_K_M", "Q4_0"]


def verdicts(tokscope: Path, adapter: Path, model: Path, folder: Path) -> list[str]:
    """A short prompt, and one long enough for llama.cpp to switch to its batch kernels."""
    found = []
    for length, attention in [(100, []), (700, ["flash"])]:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            dump, text = Path(scratch, "dump"), SAMPLE_TEXT.read_text()[:length]
            run(adapter, model, dump, text, *attention)
            options = ["--reference", dump, "--names", "llama.cpp", "-p", text]
            report = run_json(tokscope, "verify", "-m", model, *options)
            found.append(f"{report['verdict']} ({len(report['hooks'])} hooks)")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where llama.cpp is: bin/, lib/ and include/")
    parser.add_argument(
        "--perplexity",
        type=Path,
        help="another llama-perplexity. One with a BLAS library scores in f32, not on the int8 "
        "kernels that llama.cpp generates with, and so shows a lower KL divergence",
    )
    parser.add_argument("-m", "--model", default=SMOLLM)
    parser.add_argument("-q", "--quants", default=",".join(QUANTS))
    parser.add_argument("-f", "--file", type=Path, default=SAMPLE_TEXT, help="the text to predict")
    parser.add_argument("-o", "--output", type=Path, help="also write the table here")
    arguments = parser.parse_args()
    tokscope, prefix, text = build(), arguments.prefix.resolve(), arguments.file
    scorer = arguments.perplexity or prefix / "bin/llama-perplexity"
    base = model_file(tokscope, f"{arguments.model}:F16")
    rows, divergences, passed = [], [], True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        adapter, ours, theirs = build_adapter(prefix, folder), folder / "a.gguf", folder / "b.gguf"
        logits = ["--kl-divergence-base", folder / "base.logits"]
        llama_perplexity(scorer, base, text, *logits)
        for quant in arguments.quants.split(","):
            run(tokscope, "quantize", "-m", arguments.model, "-q", quant, "-o", ours)
            run(prefix / "bin/llama-quantize", base, theirs, quant)
            inspected = [run_json(tokscope, "inspect", "-m", file) for file in [ours, theirs]]
            same_types = inspected[0]["tensors"] == inspected[1]["tensors"]
            of_ours, _ = figure(llama_perplexity(scorer, ours, text), "PPL")
            log = llama_perplexity(scorer, theirs, text, *logits, "--kl-divergence")
            of_theirs, _ = figure(log, r"Mean PPL\(Q\)")
            kl, kl_error = figure(log, r"Mean\s+KLD")
            evaluated = run_json(tokscope, "eval", "-m", theirs, "--base", base, "-f", text)
            figures = [of_ours, evaluated["perplexity"]]
            checks = verdicts(tokscope, adapter, theirs, folder)
            shown = [f"{value:.3f} ({value / of_theirs - 1:+.2%})" for value in figures]
            rows.append([quant, "yes" if same_types else "NO", f"{of_theirs:.3f}", *shown, *checks])
            ours_kl = f"{evaluated['kl_mean']:.5f} ± {evaluated['kl_mean_error']:.5f}"
            divergences.append([quant, ours_kl, f"{abs(kl):.5f} ± {kl_error:.5f}"])
            print(*rows[-1], *divergences[-1], file=sys.stderr)
            # Each side against its own F16 run; its log has six decimals.
            passed &= evaluated["kl_mean"] <= kl + 2 * kl_error + 1e-6
            passed &= same_types and all(abs(value / of_theirs - 1) < 0.01 for value in figures)
            passed &= all(check.startswith("pass") for check in checks)
    header = [
        "type",
        "same tensor types",
        "llama-quantize's file, by llama-perplexity",
        "our file, by llama-perplexity",
        "llama-quantize's file, by `eval`",
        "`verify` of llama.cpp",
        "the same, with flash attention",
    ]
    method = (
        f"`scripts/checks/check_llama_cpp.py` on {arguments.model}, with `{text.name}` as the text "
        f"({evaluated['tokens']} tokens scored). Percentages are against the third column."
    )
    accuracy = (
        "## KL divergence\n\nEach engine on llama-quantize's file, against its own run of the F16 "
        "file: the mean in nats, and its standard error.\n\n"
        + markdown_table(["type", "tokscope", "llama.cpp"], divergences)
    )
    table = markdown_table(header, rows)
    publish(arguments.output, f"# Against llama.cpp\n\n{method}\n\n{table}\n{accuracy}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
