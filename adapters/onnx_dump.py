"""Saves every float intermediate of an ONNX language model, as ONNX Runtime computes it.

    python onnx_dump.py model.onnx --tokens 1,2,3 -o dump.npz
    tokscope verify -m MODEL --reference dump.npz --names auto

It needs numpy, onnx and onnxruntime.
"""

import argparse
import os
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

Array = NDArray[Any]
FLOATS = {"tensor(float)", "tensor(float16)", "tensor(double)"}


class Refusal(Exception):
    pass


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and those of the nodes in its branches and loops."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from names_read(inner)


def intermediates(graph: onnx.GraphProto) -> list[str]:
    """In execution order. What follows from the weights alone, or from shapes, is left out."""
    varying = {it.name for it in graph.input} - {it.name for it in graph.initializer}
    found = []
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(names_read(node)):
            found += [name for name in node.output if name]
            varying.update(name for name in node.output if name)
    return found


def value_for(info: onnx.ValueInfoProto, tokens: list[int], sizes: dict[str, int]) -> Array:
    """What a graph's input is at the first step of one sequence."""
    name, dims = info.name, info.type.tensor_type.shape.dim
    dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)

    def row(values: object) -> Array:
        return np.array(values, dtype).reshape([1] * (len(dims) - 1) + [-1])

    if name in ("input_ids", "tokens", "ids", "idx"):
        return row(tokens)
    if name == "attention_mask" and len(dims) <= 2:
        return row([1] * len(tokens))
    if name in ("position_ids", "cache_position"):
        return row(range(len(tokens)))
    if name == "token_type_ids":
        return row([0] * len(tokens))
    if name == "use_cache_branch":
        return np.zeros([1] * len(dims), dtype)
    if "past" not in name:
        raise Refusal(f"the input {name!r} is of no known kind; give it with --input {name}=FILE")
    shape = [
        dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param) for dim in dims
    ]
    unknown = [axis for axis, size in enumerate(shape) if size is None]
    if len(unknown) > 2 or (len(unknown) == 2 and unknown[0] > 1):
        names = ", ".join(dims[axis].dim_param or "?" for axis in unknown)
        raise Refusal(f"{name} has the open sizes {names}; give those of heads with --dim NAME=N")
    # The last open axis is the past's length, and one before it is the batch.
    filled = dict(zip(reversed(unknown), (0, 1), strict=False))
    return np.zeros([filled.get(axis, size or 0) for axis, size in enumerate(shape)], dtype)


def record(
    path: Path, tokens: list[int], provider: str, given: dict[str, Array], sizes: dict[str, int]
) -> dict[str, Array]:
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    weights = {it.name for it in graph.initializer}
    inputs = [it for it in graph.input if it.name not in weights]
    feeds = given | {it.name: value_for(it, tokens, sizes) for it in inputs if it.name not in given}
    names, outputs = intermediates(graph), {it.name for it in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)
    if any(node.op_type in ("If", "Loop") and len(node.output) > 2 for node in graph.node):
        print("warning: what is computed inside If and Loop cannot be saved", file=sys.stderr)

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    folder_key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder_key, str(path.absolute().parent))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, [provider])
    floats = {it.name for it in session.get_outputs() if it.type in FLOATS}
    names = [name for name in names if name in floats]
    if not names:
        raise Refusal("no node gives float32, float16 or float64; export the model in one of those")
    arrays = zip(names, session.run(names, feeds), strict=True)
    return {"tokens": np.array(tokens)} | {name: it for name, it in arrays if it.size > 1}


def save(arrays: dict[str, Array], path: Path) -> None:
    """As numpy.savez does, which cannot take every name."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with zipfile.ZipFile(unfinished, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, np.ascontiguousarray(array))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def ids(text: str) -> list[int]:
    tokens = [int(word) for word in text.split(",")]
    if min(tokens) < 0:
        raise ValueError
    return tokens


def assignment(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="an .onnx file")
    parser.add_argument("--tokens", type=ids, required=True, metavar="1,2,3")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.npz")
    providers = onnxruntime.get_available_providers()
    parser.add_argument("--provider", default="CPUExecutionProvider", choices=providers)
    pairs: dict[str, Any] = {"type": assignment, "action": "append", "default": []}
    parser.add_argument("--input", metavar="NAME=FILE.npy", help="a further input", **pairs)
    parser.add_argument("--dim", metavar="NAME=N", help="an open size of the KV cache", **pairs)
    arguments = parser.parse_args()
    output = arguments.output
    if output.suffix != ".npz" or not output.absolute().parent.is_dir():
        parser.error(f"{output}: expected a name that ends in .npz, in a folder that exists")
    read = [arguments.model, *(Path(file) for _, file in arguments.input)]
    if output.resolve() in [path.resolve() for path in read]:
        parser.error(f"{output}: this file is an input; name another with -o")
    try:
        given = {name: np.load(file) for name, file in arguments.input}
        sizes = {name: int(size) for name, size in arguments.dim}
        arrays = record(arguments.model, arguments.tokens, arguments.provider, given, sizes)
        save(arrays, output)
    # The errors of ONNX Runtime and protobuf have no narrower class in common.
    except Exception as error:
        print(f"error: {arguments.model}: {error}", file=sys.stderr)
        return 2
    print(f"wrote {len(arrays) - 1} tensors to {output}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
