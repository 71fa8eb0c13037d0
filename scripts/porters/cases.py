"""The list of cases. Everything about a case follows from its id."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from scripts.common import SMOLLM
from scripts.porters.family_faults import FAULTS
from scripts.porters.llama import Schedule
from scripts.porters.llama_faults import PLANTED
from scripts.porters.port import Fault
from scripts.porters.styles import LLAMA_STYLES, STYLES, Style

HEALTHY_RUNS = 100
CACHES = ["flat", "paged", "ring"]


@dataclass(frozen=True)
class Recipe:
    id: str
    # "families", "llama" or "timed".
    part: str
    model: str
    model_seed: int
    # Chooses the tokens and the names.
    seed: int
    length: int
    style: Style
    precision: str = "f32"
    fault: Fault | None = None
    cause: str | None = None
    schedule: Schedule | None = None


def seed_of(name: str) -> int:
    return zlib.crc32(name.encode())


def label(fault: Fault) -> str:
    return fault.switch.replace(":", "-").replace("_", "-")


def family_faults() -> list[Recipe]:
    recipes = []
    for family, faults in FAULTS.items():
        for fault in faults:
            name = f"{family}-{label(fault)}"
            seed = seed_of(name)
            common = ("families", family, seed % 3, seed, 16 + seed % 33, STYLES[family])
            recipes += [Recipe(f"{name}-{p}", *common, p, fault) for p in ["f32", "bf16"]]
    return recipes


def family_healthy() -> list[Recipe]:
    recipes = []
    lengths = np.random.default_rng(0).permutation(np.linspace(5, 70, HEALTHY_RUNS).astype(int))
    for index, length in enumerate(lengths.tolist()):
        turn, place = divmod(index, len(STYLES))
        family = list(STYLES)[place]
        precision = ["f32", "bf16"][(turn + place) % 2]
        name = f"{family}-healthy-{turn}-{precision}"
        common = (family, turn % 3, seed_of(name), length, STYLES[family], precision)
        recipes.append(Recipe(name, "families", *common))
    return recipes


def llama(name: str, model: str, index: int, cache: str | None = None) -> Recipe:
    """Each prompt has three chunks or more, of which the last is short, and then some decode."""
    seed = seed_of(name)
    prompt, chunk = [(27, 8), (29, 12), (37, 16), (33, 10), (26, 7)][seed % 5]
    schedule = Schedule(cache or CACHES[seed % 3], prompt, chunk)
    style = LLAMA_STYLES[index % len(LLAMA_STYLES)]
    return Recipe(name, "llama", model, 0, seed, prompt + 6 + seed % 7, style, schedule=schedule)


def llama_cases() -> list[Recipe]:
    recipes = []
    for index, case in enumerate(PLANTED):
        recipe = llama(f"llama-{label(case.fault)}", case.model, index, case.cache)
        recipes.append(replace(recipe, fault=case.fault, cause=case.cause))
    models = ["llama"] * 8 + ["llama-massive", "llama-sharp", "llama-huge"]
    for index, model in enumerate(models):
        recipes.append(llama(f"{model}-healthy-{index}", model, index, CACHES[index % 3]))
    return recipes


def timed() -> list[Recipe]:
    schedule = Schedule("paged", 56, 16, used=False)
    healthy = Recipe("smollm2-healthy", "timed", SMOLLM, 0, 0, 64, LLAMA_STYLES[0])
    healthy = replace(healthy, schedule=schedule)
    case = PLANTED[0]
    name = f"smollm2-{label(case.fault)}"
    return [healthy, replace(healthy, id=name, fault=case.fault, cause=case.cause)]


def recipes() -> list[Recipe]:
    return [*family_faults(), *family_healthy(), *llama_cases(), *timed()]
