"""What the measurements of speed share."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median


def ratios(tops: Sequence[float], bottoms: Sequence[float]) -> list[float]:
    """One for each turn, from the lowest."""
    return sorted(top / bottom for top, bottom in zip(tops, bottoms, strict=True))


def ratio_cell(tops: Sequence[float], bottoms: Sequence[float]) -> str:
    """The median ratio, with its quartiles."""
    found = ratios(tops, bottoms)
    quarter = len(found) // 4
    return f"{median(found):.2f} ({found[quarter]:.2f} to {found[-1 - quarter]:.2f})"


@contextmanager
def busy_neighbour(code: str = "while True: pass") -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", code]) as neighbour:
        try:
            yield
        finally:
            neighbour.kill()
