"""Converts PyTorch .bin weights to safetensors. Code inside them is refused, never run."""

import argparse
import json
import pickle
import sys
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).parent))

from problems import InputError, exit_status, reading

if TYPE_CHECKING:
    import torch


def read_pickle(path: Path) -> "dict[str, torch.Tensor]":
    import torch

    with reading(path, "PyTorch weights"):
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as cause:
            raise InputError(
                f"{path}: it is damaged, or holds more than weights, and loading that could run "
                "code; use a safetensors copy"
            ) from cause
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise InputError(f"{path}: expected tensors by name, as save_pretrained writes them")
    return state


def convert(shards: list[Path], folder: Path) -> None:
    from safetensors.torch import save_file

    weight_map, config = {}, json.loads((shards[0].parent / "config.json").read_text("utf-8-sig"))
    is_tied = config.get("tie_word_embeddings", config["model_type"].startswith("gemma"))
    for number, shard in enumerate(shards, 1):
        state, name = read_pickle(shard), f"model-{number:05}-of-{len(shards):05}.safetensors"
        # Tied tensors share their memory, which safetensors cannot express.
        seen = set()
        embedding, output = state.get("model.embed_tokens.weight"), state.get("lm_head.weight")
        if is_tied and embedding is not None and output is not None and output.equal(embedding):
            del state["lm_head.weight"]
        for key, tensor in state.items():
            address = tensor.untyped_storage().data_ptr()
            state[key] = tensor.contiguous().clone() if address in seen else tensor.contiguous()
            seen.add(address)
            weight_map[key] = name
        save_file(state, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write")
    parser.add_argument("shards", type=Path, nargs="+", help="beside their config.json")
    arguments = parser.parse_args()
    return exit_status(lambda: convert(arguments.shards, arguments.folder))


if __name__ == "__main__":
    sys.exit(main())
