"""Dumps real runs with each adapter, healthy and with a fault, and has `verify` judge them."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from adapters.torch_dump import Recorder
from scripts.common import (
    ROOT,
    SAMPLE_TEXT,
    SMOLLM,
    build,
    listed,
    markdown_table,
    model_file,
    publish,
    run,
    run_json,
)
from scripts.llama_tools import build_adapter

# Each model, the module whose weights the fault scales, and the hook that is then wrong.
FAULTS = {
    "distilbert/distilgpt2": ("transformer.h.3.mlp.c_fc", "layers.3.ffn_up"),
    SMOLLM: ("model.layers.3.mlp.up_proj", "layers.3.ffn_up"),
}
STEPS = [16, 12, 1, 1, 1]


@dataclass
class Case:
    name: str
    model: str
    dump: Path
    faulty_hook: str | None = None


class Step(torch.nn.Module):
    """A forward pass with plain tensors for arguments, as exporters lay it out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor
    ) -> Any:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        inputs = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache}
        return self.model(ids, **inputs).logits


def load(name: str, is_faulty: bool, dtype: torch.dtype = torch.float32) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")
    if is_faulty:
        model.get_parameter(f"{FAULTS[name][0]}.weight").data *= 1.25
    return model.eval()


def dump_torch(model: Any, tokens: list[int], path: Path) -> None:
    cache = DynamicCache(config=model.config)
    with torch.no_grad(), Recorder(model) as recorder:
        for ids in torch.tensor([tokens]).split(STEPS, dim=1):
            model(ids, past_key_values=cache, use_cache=True)
    recorder.save(path)


def dump_onnx(model: Any, tokens: list[int], path: Path) -> None:
    sample = torch.tensor([[1, 2, 3]])
    with torch.no_grad():
        layers = model(sample[:, :2], use_cache=True).past_key_values.layers
    past = [part.contiguous() for layer in layers for part in (layer.keys, layer.values)]
    names = [f"past_key_values.{at // 2}.{['key', 'value'][at % 2]}" for at in range(len(past))]
    free = torch.export.Dim.DYNAMIC
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "model.onnx")
        torch.onnx.export(
            Step(model).eval(),
            (sample, torch.ones(1, 5, dtype=torch.int64), torch.tensor([[2, 3, 4]]), *past),
            graph,
            input_names=["input_ids", "attention_mask", "position_ids", *names],
            output_names=["logits"],
            dynamic_shapes=({1: free}, {1: free}, {1: free}, tuple({2: free} for _ in past)),
            verbose=False,
        )
        ids = listed(tokens)
        run(sys.executable, ROOT / "adapters/onnx_dump.py", graph, "--tokens", ids, "-o", path)


def cases(tokscope: Path, name: str, folder: Path, llama: Path | None) -> Iterator[Case]:
    text = SAMPLE_TEXT.read_text()[:400]
    tokens = run_json(tokscope, "tokenize", "-m", name, "-p", text)["tokens"][: sum(STEPS)]
    stem = name.split("/")[1]
    has_onnx = all(find_spec(package) for package in ("onnx", "onnxruntime", "onnxscript"))
    if not has_onnx:
        print("SKIPPED ONNX Runtime: pip install onnx onnxruntime onnxscript")
    for state, hook in [("healthy", None), ("faulty", FAULTS[name][1])]:
        for label, dtype in [("f32", torch.float32), ("bf16", torch.bfloat16)]:
            path = folder / f"torch-{stem}-{label}-{state}.safetensors"
            dump_torch(load(name, hook is not None, dtype), tokens, path)
            yield Case(f"PyTorch in {label}, chunks and decode", name, path, hook)
        if has_onnx:
            path = folder / f"onnx-{stem}-{state}.npz"
            dump_onnx(load(name, hook is not None), tokens, path)
            yield Case("ONNX Runtime", name, path, hook)
    if llama is None:
        print("SKIPPED llama.cpp: give --llama")
        return
    gguf, path = model_file(tokscope, f"{name}:F16"), folder / f"llama.cpp-{stem}-F16.safetensors"
    path.unlink(missing_ok=True)
    run(build_adapter(llama.resolve(), folder), gguf, path, f"--tokens={listed(tokens)}")
    yield Case("llama.cpp, through the C header", f"{name}:F16", path)


def judge(tokscope: Path, case: Case) -> tuple[list[str], bool]:
    options = ["--reference", case.dump, "--names", "auto"]
    report = run_json(tokscope, "verify", "-m", case.model, *options)
    failure = report["first_failure"]
    verdict = "pass in part" if report["partial"] else "pass"
    if failure is not None:
        verdict = f"{', '.join(report['failures'][:3])} (`{failure['tensor']}`)"
    row = [case.name, case.model, case.faulty_hook or "none", str(len(report["hooks"])), verdict]
    return row, report["failures"] == [case.faulty_hook] if case.faulty_hook else failure is None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", choices=FAULTS, action="append")
    parser.add_argument("--llama", type=Path, help="where llama.cpp is: lib/ and include/")
    parser.add_argument("--keep", type=Path, help="leave the dumps in this folder")
    parser.add_argument("-o", "--output", type=Path, help="also write the table here")
    arguments = parser.parse_args()
    tokscope = build()
    with tempfile.TemporaryDirectory() as scratch:
        results = [
            judge(tokscope, case)
            for name in arguments.model or FAULTS
            for case in cases(tokscope, name, arguments.keep or Path(scratch), arguments.llama)
        ]
    header = ["engine", "model", "fault", "hooks matched", "verdict"]
    method = (
        f"`scripts/checks/check_adapters.py`: `verify --names auto` on {sum(STEPS)} tokens. "
        "The fault scales one matrix by 1.25."
    )
    table = markdown_table(header, [row for row, _ in results])
    publish(arguments.output, f"# Ready dumps\n\n{method}\n\n{table}")
    return 0 if all(is_right for _, is_right in results) else 1


if __name__ == "__main__":
    sys.exit(main())
