"""No Rust module imports one above it. A crate's lib.rs lists its modules from the bottom up."""

import re
from graphlib import TopologicalSorter

import pytest

from scripts.common import ROOT

CRATES = sorted(path.parent for path in ROOT.glob("[beh]*/**/src/lib.rs"))
LAYERED = [
    ROOT / "engine/src",
    ROOT / "engine/cluster/src",
    ROOT / "engine/ingest/src",
    ROOT / "engine/quantize/src",
    ROOT / "engine/reason/src",
    ROOT / "engine/train/src",
    ROOT / "harness/src",
    ROOT / "bindings/common/src",
]


def modules_of(source):
    return re.findall(r"^(?:pub )?mod (\w+);", (source / "lib.rs").read_text(), re.MULTILINE)


def imports_of(source, module):
    """The names after `crate::` in a module's code, without its comments and its unit tests."""
    found = set()
    for path in [*source.glob(f"{module}.rs"), *source.glob(f"{module}/**/*.rs")]:
        if "tests" in path.relative_to(source).with_suffix("").parts:
            continue
        code = re.sub(r"//.*", "", path.read_text().split("#[cfg(test)]\nmod tests {")[0])
        found.update(re.findall(r"\bcrate::(\w+)", code))
        for group in re.findall(r"\bcrate::(\{[^;]*\})", code):
            found.update(re.findall(r"[{,]\s*(\w+)", re.sub(r"::\{[^}]*\}", "", group)))
    return found - {module}


@pytest.mark.parametrize("source", LAYERED, ids=lambda path: path.parent.name)
def test_a_module_uses_only_those_listed_before_it(source):
    modules = modules_of(source)
    assert any(imports_of(source, module) for module in modules)
    for place, module in enumerate(modules):
        assert imports_of(source, module) <= set(modules[:place]), module


@pytest.mark.parametrize("source", CRATES, ids=lambda path: path.parent.name)
def test_no_crate_has_a_cycle_of_modules(source):
    modules = modules_of(source)
    text = (source / "lib.rs").read_text()
    # A name that lib.rs re-exports stands for the module that defines it.
    homes = {
        name: module
        for module, names in re.findall(r"^pub use (\w+)::([^;]*);", text, re.MULTILINE)
        for name in re.findall(r"\w+", names)
    } | {module: module for module in modules}
    imports = {
        module: {homes.get(name) for name in imports_of(source, module)} & set(modules) - {module}
        for module in modules
    }
    TopologicalSorter(imports).prepare()
