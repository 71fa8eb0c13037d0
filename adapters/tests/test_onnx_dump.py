"""The ONNX Runtime dump, on a small graph, against NumPy."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

SCRIPT = Path(__file__).resolve().parents[1] / "onnx_dump.py"
TABLE, PLACES, MATRIX = np.random.default_rng(0).normal(size=(3, 8, 8)).astype(np.float32)


def dump(folder, *options, past=("batch", "past", 8), mask="attention_mask"):
    node, info = onnx.helper.make_node, onnx.helper.make_tensor_value_info
    floats, integers = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
    nodes = [
        node("Gather", ["table", "input_ids"], ["/embed/rows"]),
        node("Gather", ["places", "position_ids"], ["file"]),
        node("Add", ["/embed/rows", "file"], ["x"]),
        node("Concat", ["past_key_values.0.key", "x"], ["present"], axis=1),
        node("Transpose", ["matrix"], ["of_weights"]),
        node("Cast", [mask], ["a_mask"], to=floats),
        node("Shape", ["x"], ["sizes"]),
        node("MatMul", ["present", "of_weights"], ["logits"]),
    ]
    inputs = [info(name, integers, ["batch", "n"]) for name in ("input_ids", "position_ids", mask)]
    weights = {"table": TABLE, "places": PLACES, "matrix": MATRIX}
    graph = onnx.helper.make_graph(
        nodes,
        "model",
        [*inputs, info("past_key_values.0.key", floats, past)],
        [info("logits", floats, None)],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 18)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, size_threshold=0)
    command = [sys.executable, SCRIPT, folder / "m.onnx", "-o", folder / "d.npz", *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_every_intermediate_is_saved_in_order(tmp_path):
    done = dump(tmp_path, "--tokens", "5,0,7")
    assert done.returncode == 0, done.stderr
    found, x = np.load(tmp_path / "d.npz"), TABLE[[5, 0, 7]] + PLACES[:3]
    assert list(found) == ["tokens", "/embed/rows", "file", "x", "present", "a_mask", "logits"]
    assert found["tokens"].tolist() == [5, 0, 7] and found["a_mask"].tolist() == [[1, 1, 1]]
    np.testing.assert_allclose(found["logits"], [x @ MATRIX.T], atol=1e-5)


def test_what_the_graph_leaves_open_is_asked_for(tmp_path):
    np.save(tmp_path / "odd.npy", np.array([[1, 0]]))
    for graph, option, value in [
        ({"past": ("batch", "past", "width")}, "--dim", "width=8"),
        ({"mask": "odd"}, "--input", f"odd={tmp_path / 'odd.npy'}"),
    ]:
        refused = dump(tmp_path, "--tokens", "1,2", **graph)
        assert refused.returncode == 2 and option in refused.stderr
        assert dump(tmp_path, "--tokens", "1,2", option, value, **graph).returncode == 0


def test_a_token_that_the_model_lacks_leaves_no_file(tmp_path):
    done = dump(tmp_path, "--tokens", "99")
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert not list(tmp_path.glob("*npz*"))
