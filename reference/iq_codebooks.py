"""Writes the codebooks of GGUF's IQ2 and IQ3 types as Rust, from the gguf package."""

from pathlib import Path
from typing import Any

from gguf import quants

OUTPUT = Path(__file__).parents[1] / "engine/src/format/blocks/codebooks.rs"
HEADER = """\
//! The codebooks of the IQ2 and IQ3 types, written by `reference/iq_codebooks.py`.
//!
//! They are data from llama.cpp's `gguf` package (MIT, copyright the ggml authors). An entry holds
//! the ranks of its weights' magnitudes, first weight lowest: eight of two bits, or four of four.
"""
PER_LINE = 12


def table(kind: Any) -> str:
    kind.init_grid()
    entries, width = kind.grid_shape
    ranks = [[kind.grid_map.index(it) for it in row] for row in kind.grid.reshape(entries, width)]
    words = [sum(rank << 16 // width * at for at, rank in enumerate(row)) for row in ranks]
    lines = [
        "    " + " ".join(f"0x{word:04x}," for word in words[start : start + PER_LINE])
        for start in range(0, entries, PER_LINE)
    ]
    return "\n".join([f"\npub(super) static {kind.__name__}: [u16; {entries}] = [", *lines, "];\n"])


if __name__ == "__main__":
    kinds = [quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S]
    OUTPUT.write_text(HEADER + "".join(map(table, kinds)))
