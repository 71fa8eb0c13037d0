"""Makes fixtures/imatrix/: a tiny Llama, and llama.cpp's Q4_0 of it with an importance matrix.

The importances are random and as uneven as a real model's worst, so that llama-quantize clips
weights and gives up whole blocks, as it does there. Beside them are llama-imatrix's files for the
built-in model, in both formats.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch

from family_fixtures import COMMON, random_model

FOLDER = Path(__file__).resolve().parent.parent / "fixtures/imatrix"
SHAPE = {"hidden_size": 96, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 16}


def write_importances(model: Path, path: Path) -> None:
    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["random"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(model).tensors:
        if len(tensor.shape) == 2 and tensor.name.startswith("blk."):
            importances = random.lognormal(0, 4, (1, int(tensor.shape[0])))
            writer.add_tensor(f"{tensor.name}.in_sum2", importances.astype(np.float32))
            writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def collect_with_llama_cpp(llama_imatrix: Path) -> None:
    # The files record the text's name, so that is given without a folder.
    text = ["-f", "prose.txt", "--chunks", "2", "--no-ppl"]
    command = [str(llama_imatrix.resolve()), "-m", "../builtin/model.gguf", *text]
    for form in ["gguf", "dat"]:
        output = ["--output-format", form, "-o", str(FOLDER / f"built-in.imatrix.{form}")]
        subprocess.run([*command, *output], check=True, cwd=FOLDER.parent / "held-out")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokscope", type=Path, help="the command, which converts the model")
    parser.add_argument("llama_quantize", type=Path, help="with llama-imatrix beside it")
    arguments = parser.parse_args()
    collect_with_llama_cpp(arguments.llama_quantize.with_name("llama-imatrix"))
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        random_model("llama", **COMMON | SHAPE).save_pretrained(folder)
        base, importances = FOLDER / "F16.gguf", Path(folder, "imatrix.gguf")
        convert = ["quantize", "-m", folder, "-q", "F16", "-o", str(base)]
        subprocess.run([arguments.tokscope, *convert], check=True)
        write_importances(base, importances)
        # The file records the name of its importance matrix, so that is given without a folder.
        quantize = ["--imatrix", importances.name, str(base), str(FOLDER / "Q4_0.gguf"), "Q4_0"]
        subprocess.run([arguments.llama_quantize.resolve(), *quantize], check=True, cwd=folder)


if __name__ == "__main__":
    main()
