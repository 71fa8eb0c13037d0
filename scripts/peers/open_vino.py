"""Times OpenVINO GenAI on its own export of a checkpoint, behind llama-bench's flags."""

import argparse
import sys
from pathlib import Path
from typing import Any

from scripts.peers import adapter, exports
from scripts.peers.adapter import Test, fail, random_tokens, require

BITS = {"int4": 4.5, "int8": 8.0, "f16": 16.0}
# The largest that divides the rows is used. The first is the exporter's default.
GROUP_SIZES = [128, 64, 32]


def export(checkpoint: Path, weights: str, folder: Path) -> None:
    intel = require("optimum.intel")
    config = exports.config_of(checkpoint)
    widths = [config.get("hidden_size", 0), config.get("intermediate_size", 0)]
    fitting = (size for size in GROUP_SIZES if all(width % size == 0 for width in widths))
    # int4 leaves the embedding and the output matrix at int8.
    compressions: dict[str, dict[str, float]] = {
        "int4": {"bits": 4, "group_size": next(fitting, -1), "ratio": 1.0},
        "int8": {"bits": 8},
    }
    compression = compressions.get(weights)
    try:
        require("optimum.exporters.openvino").main_export(
            str(checkpoint),
            folder.with_name("f16") if compression else folder,
            task="text-generation-with-past",
            ov_config=intel.OVConfig(dtype="fp16"),
        )
        if compression:
            intel.OVModelForCausalLM.from_pretrained(
                folder.with_name("f16"),
                compile=False,
                quantization_config=intel.OVWeightQuantizationConfig(**compression),
            ).save_pretrained(folder)
    except (ValueError, RuntimeError, OSError) as cause:
        fail(f"OpenVINO cannot export {checkpoint} as {weights}: {' '.join(str(cause).split())}")


class OpenVino(adapter.Engine):
    def __init__(
        self, arguments: argparse.Namespace, folder: Path, weights: str, threads: int
    ) -> None:
        self.arguments = arguments
        self.folder = folder
        self.weights = weights
        self.openvino = require("openvino")
        self.genai = require("openvino_genai")
        self.numpy = require("numpy")
        self.vocab_size = exports.config_of(folder)["vocab_size"]
        self.properties = {
            "INFERENCE_NUM_THREADS": threads,
            # Else it takes at most one thread a core, whatever was asked for.
            "ENABLE_HYPER_THREADING": True,
            "KV_CACHE_PRECISION": arguments.cache,
        }

    def describe(self) -> dict[str, Any]:
        return {
            "build_commit": self.genai.__version__,
            "model_format": self.weights,
            "model_size": (self.folder / "openvino_model.bin").stat().st_size,
            "type_k": self.arguments.cache,
            "type_v": self.arguments.cache,
        }

    def step_seconds(self, pipeline: Any, tokens: list[int], steps: int) -> list[float]:
        """The model's own time for the prompt and for each later step, without sampling."""
        ids = self.numpy.array([tokens], "int64")
        inputs = self.genai.TokenizedInputs(
            self.openvino.Tensor(ids), self.openvino.Tensor(self.numpy.ones_like(ids))
        )
        config = self.genai.GenerationConfig(max_new_tokens=steps, ignore_eos=True)
        times = pipeline.generate(inputs, config).perf_metrics.raw_metrics.token_infer_durations
        if len(times) != steps:
            fail(f"OpenVINO GenAI timed {len(times)} steps of {steps}")
        return [microseconds / 1e6 for microseconds in times]

    def speeds(self, test: Test, repetitions: int) -> list[float]:
        # Its default backend. It caches prefixes, which is how a prompt follows a depth.
        pipeline = self.genai.LLMPipeline(
            self.folder, "CPU", ATTENTION_BACKEND="PA", **self.properties
        )
        found = []
        for each in [test.warm_up(), *[test] * repetitions]:
            past = random_tokens(self.vocab_size, each.depth)
            if each.generated:
                times = self.step_seconds(
                    pipeline, past or random_tokens(self.vocab_size, 1), each.count + 1
                )
                found.append(each.count / sum(times[1:]))
                continue
            if past:
                cold = self.step_seconds(pipeline, past, 1)[0]
                if len(past) >= 512 and self.step_seconds(pipeline, past, 1)[0] > cold / 2:
                    fail(f"its prefix cache did not hold a depth of {len(past)}")
            prompt = past + random_tokens(self.vocab_size, each.count)
            found.append(each.count / self.step_seconds(pipeline, prompt, 1)[0])
        return found[1:]

    def logits(self, tokens: list[int], first: int, width: int) -> Any:
        """GenAI shows no logits, so these are from the runtime below it."""
        path = self.folder / "openvino_model.xml"
        request = self.openvino.compile_model(path, "CPU", self.properties).create_infer_request()
        # In two parts, so that the second reads the first from the cache.
        for start, end in [(0, first), (first, len(tokens))]:
            inputs = {
                "input_ids": self.numpy.array([tokens[start:end]], "int64"),
                "attention_mask": self.numpy.ones((1, end), "int64"),
                "position_ids": self.numpy.arange(start, end, dtype="int64")[None],
                "beam_idx": self.numpy.zeros(1, "int32"),
            }
            rows = request.infer(inputs)["logits"][0]
        return rows


def main() -> None:
    # OpenVINO and NNCF report their use, even on import, unless this package is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    parser = adapter.new_parser(__doc__)
    exports.add_flags(parser, list(BITS))
    parser.add_argument("--cache", choices=["u8", "f16"], default="u8", help="the KV cache's type")
    arguments = adapter.parse(parser)
    weights = exports.nearest_format(arguments, BITS)
    name = f"openvino-{require('openvino').__version__.partition('-')[0]}-{weights}"
    folder = exports.cached(arguments, name, lambda to: export(arguments.checkpoint, weights, to))
    if not arguments.export_only:
        adapter.run(arguments, lambda threads: OpenVino(arguments, folder, weights, threads))


if __name__ == "__main__":
    main()
