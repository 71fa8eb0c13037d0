"""Writes fixtures/dumps: arrays as NumPy saves and views them, and a Llama dumped by a porter."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

FIXTURES = Path(__file__).parent.parent / "fixtures"
VIEWS = [
    "[0]",
    "[-1, 1:, ::2]",
    "[:, :, -4:-1]",
    ".T",
    ".transpose(1, 0, 2)[:2]",
    ".reshape(-1, 3, 2)[:, 1]",
    ".transpose(2, 0, 1).reshape(6, -1)[1:5:3] / 0.5",
]


def containers(folder: Path) -> None:
    array = np.arange(48, dtype=np.float32).reshape(2, 4, 6)
    arrays: dict[str, Any] = {"z": array, "fortran": np.asfortranarray(array.astype(np.float16))}
    np.savez(folder / "plain.npz", **arrays)
    np.savez_compressed(folder / "compressed.npz", **arrays)
    views = {text: eval(f"array{text}", {"array": array}) for text in VIEWS}
    lines = [json.dumps([text, it.shape, it.flatten().tolist()]) for text, it in views.items()]
    (folder / "views.jsonl").write_text("\n".join(lines) + "\n")


def ported_llama(folder: Path) -> None:
    """PyTorch's trace of `llama-biased`, with every layout that `--names auto` recognises."""
    trace = load_file(FIXTURES / "traces/llama-biased.safetensors")
    count, size = len(trace["tokens"]), 24
    dump: dict[str, Any] = {"prompt_ids": trace["tokens"].astype(np.int32), "start": trace["embed"]}

    def heads(rows: Any) -> Any:
        return rows.reshape(count, -1, size).transpose(1, 0, 2)

    def pairs(rows: Any) -> Any:
        return rows.reshape(count, -1, 2, size // 2).transpose(0, 1, 3, 2).reshape(count, -1)

    for layer in range(2):
        prefix = f"layers.{layer}."
        hook = {name.removeprefix(prefix): it for name, it in trace.items() if prefix in name}
        arrays = {
            "a": np.asfortranarray(hook["attn_norm"]),
            "b": np.concatenate([pairs(hook["q"]), pairs(hook["k"]), hook["v"]], 1),
            "c": heads(pairs(hook["q_rope"]))[None] * np.float32(size**-0.5),
            "d": np.pad(heads(pairs(hook["k_rope"])), [(0, 0), (0, 16 - count), (0, 0)]),
            "e": hook["attn"].flatten(),
            "f": hook["attn_out"].T.copy(),
            "g": np.stack([hook["ffn_gate"], hook["ffn_up"]], -1).reshape(count, -1),
            "h": hook["resid_post"],
            "mask": np.triu(np.full((count, count), -np.inf, np.float32), 1),
        }
        dump |= {f"blk{layer}_{name}": it for name, it in arrays.items()}
    dump["out"] = np.pad(trace["logits"][-1], (0, 20))
    np.savez(folder / "llama-biased.npz", **dict(sorted(dump.items())))


if __name__ == "__main__":
    containers(FIXTURES / "dumps")
    ported_llama(FIXTURES / "dumps")
