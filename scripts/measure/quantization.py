"""Measures calibrated files against llama-quantize's, with llama-perplexity as the judge."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from matplotlib import rc_context
from matplotlib.figure import Figure

from scripts.common import FIXTURES, ROOT, build, machine, markdown_table, publish, run
from scripts.llama_tools import figure, llama_perplexity

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
QUANTS = ["Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_M"]
KINDS = ["prose", "code", "chat", "german"]
BUILT_IN = ROOT / "engine/quantize/text"
# With an importance matrix, llama-quantize's recipe drops the extra bits of the first layers.
SAME_SIZE = {"IQ4_XS": ["--tensor-type", "ffn_down=iq4_xs"]}
WINDOWS = 4
MIB = 1 << 20


@dataclass
class File:
    size: int
    seconds: float
    divergences: list[float]


@dataclass
class Study:
    """One model's files. What is in `folder` already is not made again."""

    model: str
    tokscope: Path
    tools: Path
    text: Path
    folder: Path

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self.folder / name
        if not path.exists():
            print(f"making {path}", file=sys.stderr, flush=True)
            self.folder.mkdir(parents=True, exist_ok=True)
            make(partial := path.with_name(f"partial-{name}"))
            partial.replace(path)
        return path

    def original(self) -> Path:
        command = [self.tokscope, "quantize", "-m", self.model, "-q", "F16", "-o"]
        return self.made("F16.gguf", lambda out: run(*command, out))

    def perplexity(self, model: Path, kind: str, *options: object) -> str:
        text = FIXTURES / f"held-out/{kind}.txt"
        program = self.tools / "llama-perplexity"
        return llama_perplexity(program, model, text, "--chunks", WINDOWS, *options)

    def divergence(self, model: Path, kind: str) -> float:
        flag = "--kl-divergence-base"
        base = self.made(
            f"{kind}.kld", lambda out: self.perplexity(self.original(), kind, flag, out)
        )
        return figure(self.perplexity(model, kind, flag, base, "--kl-divergence"), r"Mean\s+KLD")[0]

    def judged(self, name: str, command: Callable[[Path], list[object]]) -> File:
        def judge(out: Path) -> None:
            model = self.folder / f"{name}.gguf"
            words = command(model)
            start = time.monotonic()
            run(*words)
            seconds = time.monotonic() - start
            divergences = [self.divergence(model, kind) for kind in KINDS]
            out.write_text(json.dumps(vars(File(model.stat().st_size, seconds, divergences))))

        return File(**json.loads(self.made(f"{name}.json", judge).read_text()))

    def ours(self, name: str, *options: object) -> File:
        command = [self.tokscope, "quantize", "-m", self.original(), *options]
        return self.judged(f"tokscope-{name}", lambda out: [*command, "-o", out])

    def recipe(self, quant: str, *options: str) -> File:
        flags = ["-q", quant, "--calibrate", self.text, *SAME_SIZE.get(quant, []), *options]
        return self.ours("".join([quant, *options]), *flags)

    def theirs(self, quant: str, *, with_built_in: bool) -> File:
        name = "mixed" if with_built_in else "only-text"

        def collect(out: Path) -> None:
            parts = [self.text.read_text()]
            if with_built_in:
                chats = json.loads((BUILT_IN / "chats.json").read_text())
                parts += [*map("\n".join, chats), (BUILT_IN / "mixed.txt").read_text()]
            (text := self.folder / f"{name}.txt").write_text("\n\n".join(parts))
            options = ["-m", self.original(), "-f", text, "--no-ppl", "--no-escape", "-o", out]
            run(self.tools / "llama-imatrix", *options)

        imatrix = self.made(f"{name}.imatrix.gguf", collect)
        command = [self.tools / "llama-quantize", "--imatrix", imatrix, self.original()]
        return self.judged(f"llama-{name}-{quant}", lambda out: [*command, out, quant])


Pairs = dict[str, tuple[File, File]]


def with_defaults(study: Study) -> Pairs:
    pairs = {it: (study.recipe(it), study.theirs(it, with_built_in=True)) for it in QUANTS}
    _, peer = pairs["Q4_K_M"]
    sized = study.ours("size", "--size", peer.size / MIB, "--calibrate", study.text)
    return pairs | {"--size": (sized, peer)}


def with_only_the_text(study: Study) -> Pairs:
    return {
        it: (study.recipe(it, "--only-text"), study.theirs(it, with_built_in=False))
        for it in QUANTS
    }


def table(pairs: Pairs) -> str:
    def against(ours: float, theirs: float) -> str:
        return f"{ours:.4f} / {theirs:.4f} ({ours / theirs - 1:+.0%})"

    rows = [
        [
            f"`{name}`",
            f"{ours.size:,} / {theirs.size:,}",
            *map(against, ours.divergences, theirs.divergences),
            against(mean(ours.divergences), mean(theirs.divergences)),
            f"{ours.seconds:.0f}",
        ]
        for name, (ours, theirs) in pairs.items()
    ]
    return markdown_table(["File", "Bytes", *KINDS, "Mean", "Our seconds"], rows)


def plot(results: dict[str, Pairs], path: Path) -> None:
    picture = Figure(figsize=(10, 4.5), layout="constrained")
    for index, (model, pairs) in enumerate(results.items()):
        axes = picture.add_subplot(1, len(results), index + 1)
        series = [
            ("llama-quantize --imatrix", "s", {it: pairs[it][1] for it in QUANTS}),
            ("tokscope --calibrate", "o", {it: pairs[it][0] for it in QUANTS}),
            ("tokscope --size", "*", {"": pairs["--size"][0]}),
        ]
        for label, marker, files in series:
            points = {name: (it.size / MIB, mean(it.divergences)) for name, it in files.items()}
            axes.plot(*zip(*points.values(), strict=True), marker, label=label, markersize=8)
            for name, point in points.items():
                axes.annotate(name, point, (7, -3), textcoords="offset points", fontsize=8)
        axes.margins(x=0.17)
        axes.set(title=model.split("/")[-1], xlabel="file size, MiB", ylabel="mean KL divergence")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        picture.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where llama.cpp's bin/ is")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--work", type=Path, default=ROOT / "target/quantization")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a Markdown file")
    arguments = parser.parse_args()
    tokscope, tools = build(), arguments.prefix / "bin"
    studies = [
        Study(model, tokscope, tools, arguments.text, arguments.work / model.split("/")[-1])
        for model in MODELS
    ]
    results = {study.model: with_defaults(study) for study in studies}
    version = subprocess.run([tools / "llama-cli", "--version"], capture_output=True, text=True)
    picture = arguments.output.with_suffix(".svg")
    parts = [
        "# Calibrated files against llama-quantize's\n",
        f"Made by `python -m scripts.measure.quantization PREFIX -o reports/quantization.md`\n"
        f"on {machine(tokscope)}, with llama.cpp {version.stderr.splitlines()[0]}.\n",
        "Each cell is tokscope's figure, then llama-quantize's with an importance matrix. The\n"
        "figures are llama-perplexity's mean KL divergence from the F16 file, on "
        f"{WINDOWS} windows of 512\ntokens of each model-written text in `fixtures/held-out/`.\n",
        f"The calibration text is `{arguments.text.name}`. tokscope mixes in a part of its "
        "built-in text, which has all four\nkinds but none of these passages, so llama-imatrix is "
        "given all of that too. `--size` is given the size\nof llama.cpp's Q4_K_M. Our IQ4_XS has "
        "`--tensor-type ffn_down=iq4_xs`, as their recipe has with an\nimportance matrix.\n",
        f"![KL divergence against size]({picture.name})\n",
        *(f"## {model}\n\n{table(pairs)}" for model, pairs in results.items()),
        f"## {MODELS[0]}, with `--only-text`\n",
        f"Both tools see `{arguments.text.name}` and nothing else.\n",
        table(with_only_the_text(studies[0])),
    ]
    publish(arguments.output, "\n".join(parts))
    plot(results, picture)


if __name__ == "__main__":
    main()
