"""Times ONNX Runtime GenAI on its own export of a checkpoint, behind llama-bench's flags."""

import json
import os
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from scripts.peers import adapter, exports
from scripts.peers.adapter import Test, fail, random_tokens, require

# The builder's precision and options. Blocks have 32 weights, and activations are int8.
# As in llama.cpp's 4-bit files, the output matrix keeps more bits.
FORMATS = {
    "int4": ("int4", ["algo_config=rtn", "matmul_mixed_precision=last_matmul:int8"]),
    "int4-mixed": ("int4", ["algo_config=k_quant_mixed"]),
    "int8": ("int8", ["algo_config=rtn"]),
    "f32": ("fp32", []),
}
# f32 stands in for 16 bits, since the builder has no 16-bit model for a CPU.
BITS = {"int4": 5.0, "int8": 9.0, "f32": 16.0}
# Attention takes memory for all of a batch's scores, so a deep cache is filled in parts.
BATCH = 512


def export(checkpoint: Path, weights: str, folder: Path) -> None:
    precision, options = FORMATS[weights]
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
    command += ["-i", str(checkpoint), "-o", str(folder), "-c", str(folder.with_name("scratch"))]
    # Without pruning, it computes logits for every token of a prompt.
    command += ["-p", precision, "--extra_options", "prune_lm_head=true", "hf_token=false"]
    done = subprocess.run(command + options, capture_output=True, text=True, errors="replace")
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        fail(f"ONNX Runtime GenAI cannot export {checkpoint} as {weights}: {reason}")


class OnnxRuntime(adapter.Engine):
    def __init__(self, folder: Path, weights: str, threads: int) -> None:
        self.folder = folder
        self.weights = weights
        self.genai = require("onnxruntime_genai")
        self.genai.disable_telemetry_events()
        config = self.genai.Config(str(folder))
        session = {"intra_op_num_threads": threads, "inter_op_num_threads": 1}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self.model = self.genai.Model(config)
        stored = json.loads((folder / "genai_config.json").read_text())["model"]
        self.vocab_size = stored["vocab_size"]
        self.context_length = stored["context_length"]

    def describe(self) -> dict[str, Any]:
        return {
            "build_commit": f"{version('onnxruntime-genai')}, onnxruntime {version('onnxruntime')}",
            "model_format": self.weights,
            "model_size": sum(file.stat().st_size for file in self.folder.glob("model.onnx*")),
            "type_k": "f32",
            "type_v": "f32",
        }

    def generator(self, length: int) -> Any:
        if length > self.context_length:
            fail(f"{length} tokens exceed the model's context of {self.context_length}; lower -d")
        settings = self.genai.GeneratorParams(self.model)
        settings.set_search_options(max_length=length)
        return self.genai.Generator(self.model, settings)

    def seconds(self, generator: Any, count: int, batch_size: int) -> float:
        """Appending tokens runs the model, and samples nothing."""
        tokens = require("numpy").array(random_tokens(self.vocab_size, count), "int32")
        batches = [tokens[start : start + batch_size] for start in range(0, count, batch_size)]
        started = time.perf_counter()
        for batch in batches:
            generator.append_tokens(batch)
        return time.perf_counter() - started

    def speeds(self, test: Test, repetitions: int) -> list[float]:
        # One generator, so that the warm-up touches the cache that the samples use.
        generator = self.generator(test.depth + test.count)
        found = []
        for each in [test.warm_up(), *[test] * repetitions]:
            generator.rewind_to(0)
            self.seconds(generator, each.depth, BATCH)
            seconds = self.seconds(generator, each.count, BATCH if each.prompt else 1)
            found.append(each.count / seconds)
        return found[1:]

    def logits(self, tokens: list[int], first: int, width: int) -> Any:
        generator = self.generator(len(tokens) + 1)
        generator.append_tokens(tokens[:first])
        rows = []
        for token in tokens[first:]:
            generator.append_tokens([token])
            rows.append(generator.get_logits().reshape(-1).copy())
        return rows


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = adapter.new_parser(__doc__)
    exports.add_flags(parser, list(FORMATS))
    arguments = adapter.parse(parser)
    weights = exports.nearest_format(arguments, BITS)
    name = f"onnxruntime-genai-{require('onnxruntime_genai').__version__}-{weights}"
    folder = exports.cached(arguments, name, lambda to: export(arguments.checkpoint, weights, to))
    if not arguments.export_only:
        adapter.run(arguments, lambda threads: OnnxRuntime(folder, weights, threads))


if __name__ == "__main__":
    main()
