"""The description of one planted fault, and of the models that faults are planted in."""

from dataclasses import dataclass
from fnmatch import fnmatch

from family_fixtures import FAMILIES
from scripts.common import FIXTURES, SMOLLM

MODELS = {
    "SmolLM2": SMOLLM,
    "SmolLM2 Q8_0": f"{SMOLLM}:Q8_0",
    "SmolLM2 Q4_K_M": f"{SMOLLM}:Q4_K_M",
    "built-in": str(FIXTURES / "builtin/model.gguf"),
    "built-in Q4_K_M": f"{FIXTURES / 'builtin/model.gguf'}:Q4_K_M",
    "biased": str(FIXTURES / "llama-biased"),
    "mixed": str(FIXTURES / "llama-mixed.gguf"),
    "odd": str(FIXTURES / "llama-odd"),
    **{name: str(FIXTURES / name) for name in FAMILIES},
    "built-in Q3_K_S": f"{FIXTURES / 'builtin/model.gguf'}:Q3_K_S",
    "built-in Q5_K_S": f"{FIXTURES / 'builtin/model.gguf'}:Q5_K_S",
}


@dataclass
class Fault:
    name: str
    model: str
    # Patterns for the hooks that hold the fault. Each must be blamed, and nothing else.
    hooks: list[str]
    # What a right cause says. None if the fault has no simple form, and any cause is wrong.
    cause: str | None

    def is_blamed_rightly(self, blamed: list[str]) -> bool:
        matches = [[fnmatch(hook, pattern) for pattern in self.hooks] for hook in blamed]
        every_pattern = all(any(column) for column in zip(*matches, strict=True))
        return bool(blamed) and matches[0][0] and every_pattern and all(map(any, matches))
