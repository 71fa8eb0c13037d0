"""`verify` and `diff`, for arrays in memory."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, Union

from . import _dumps, _native, _subprocess
from ._arrays import is_torch, token_ids
from ._errors import ArgumentError, VerifyError
from ._llm import LLM
from ._paths import AnyPath
from ._report import Report
from ._requests import IdArray, to_json


class TorchModule(Protocol):
    def named_modules(self) -> Any: ...


Activations = Union[Mapping[str, Any], TorchModule, AnyPath]
Names = Union[Mapping[str, Any], AnyPath, None]
Tokens = Union[Iterable[int], IdArray, None]

PRESETS = ("auto", "transformers", "llama.cpp", "tokscope")
# Those of an LLM's options that bear on a verdict.
SHARED_OPTIONS = (
    "exact",
    "threads",
    "kv_type",
    "kernels",
    "device",
    "gpu_memory",
    "lora",
    "tokenizer",
    "offline",
)


def verify(
    model: LLM | AnyPath,
    activations: Activations | None = None,
    *,
    tokens: Tokens = None,
    prompt: str | None = None,
    names: Names = None,
    ignore: str | Iterable[str] = (),
    precision: str | None = None,
    base: AnyPath | None = None,
    gradients: bool = False,
    pytorch: bool = False,
    trust_remote_code: bool = False,
) -> Report:
    """Judges each operation of a port of `model`, and names the first that is wrong.

    `activations` are a dict of NumPy or torch arrays under any names, a torch module to run, or
    the path of a dump. Without them, tokscope's own engine is checked against PyTorch. `tokens` or
    `prompt` is what the port ran. Each other option means what the command's flag does.
    """
    if tokens is not None and prompt is not None:
        raise ArgumentError("found both `tokens` and `prompt`; give one")
    ids = None if tokens is None else token_ids(tokens)
    options: dict[str, object]
    if isinstance(model, LLM):
        options = {name: model._options.get(name) for name in SHARED_OPTIONS}
        options["model"], folder = model._source, model._folder
    elif isinstance(model, (str, os.PathLike)):
        options, folder = {"model": model}, None
    else:
        raise ArgumentError(f"`model` is {type(model).__name__}, expected a model's name or an LLM")

    if is_torch(activations, "nn.Module"):
        if ids is None:
            text = _native.PROBE_TEXT if prompt is None else prompt
            ids, prompt = tokenized(model, text), None
        names = "auto" if names is None else names
    with tempfile.TemporaryDirectory(prefix=_subprocess.SCRATCH_PREFIX) as name:
        scratch = Path(name).resolve()
        if activations is not None:
            options["reference"] = dump_of(activations, ids, scratch / "activations")
        options |= dump_options(names, ignore, precision, scratch) | {
            "tokens": ids and ",".join(map(str, ids)),
            "prompt": prompt,
            "base": base and absolute_if_there(base),
            "gradients": gradients,
            "pytorch": pytorch,
            "trust_remote_code": trust_remote_code,
        }
        return judge(["verify"], options, scratch, folder)


def diff(
    reference: Activations,
    candidate: Activations,
    *,
    tokens: Tokens = None,
    names: Names = None,
    ignore: str | Iterable[str] = (),
    precision: str | None = None,
    limit: float | None = None,
) -> Report:
    """Compares two runs' activations, of which `reference` is taken to be right. It needs no model.

    Each is a trace, a dict of arrays, a torch module or a path. A side without `tokens` of its own
    gets those that are given, or else the other side's.
    """
    sides = {"reference": reference, "candidate": candidate}
    known = [tokens, *(_dumps.own_tokens(it) for it in sides.values() if isinstance(it, Mapping))]
    ids = next((token_ids(found) for found in known if found is not None), None)
    if tokens is not None and any(it is not None and token_ids(it) != ids for it in known):
        raise ArgumentError("`tokens` differ from those that a side has; leave them out")
    if ids is None and isinstance(reference, Mapping) and isinstance(candidate, Mapping):
        # Nothing is run, so only their number matters.
        ids = list(range(_dumps.token_count(reference)))
    if names is None and sum(is_torch(side, "nn.Module") for side in sides.values()) == 1:
        names = "auto"
    with tempfile.TemporaryDirectory(prefix=_subprocess.SCRATCH_PREFIX) as name:
        scratch = Path(name).resolve()
        files = [str(dump_of(side, ids, scratch / role)) for role, side in sides.items()]
        options = dump_options(names, ignore, precision, scratch) | {"limit": limit}
        return judge(["diff", *files], options, scratch, None)


def tokenized(model: LLM | AnyPath, text: str) -> list[int]:
    if isinstance(model, LLM):
        return model.tokenize(text)
    try:
        output = _subprocess.run(["tokenize"], {"model": model, "prompt": text})
    except VerifyError as error:
        raise VerifyError(f"{error}; give the ids to run as tokens=") from None
    return [int(token) for token in output.split(",")]


def dump_of(side: Activations, tokens: list[int] | None, stem: Path) -> Path:
    if isinstance(side, (str, os.PathLike)):
        return Path(side).absolute()
    if isinstance(side, Mapping):
        return _dumps.write(side, tokens, stem)
    if not is_torch(side, "nn.Module"):
        raise ArgumentError(
            f"`{stem.name}` is {type(side).__name__}, expected a dict, a torch module or a path"
        )
    if tokens is None:
        raise ArgumentError(f"`{stem.name}` is a module; give the ids to run as tokens=")
    return _dumps.write(_dumps.record(side, tokens), tokens, stem)


def absolute_if_there(name: AnyPath) -> AnyPath:
    """The command may run in another folder."""
    return Path(name).absolute() if Path(name).exists() and name not in PRESETS else name


def dump_options(
    names: Names, ignore: str | Iterable[str], precision: str | None, scratch: Path
) -> dict[str, object]:
    if isinstance(names, Mapping):
        (scratch / "names.json").write_text(to_json(names), encoding="utf-8")
        names = scratch / "names.json"
    elif names is not None:
        names = absolute_if_there(names)
    globs = [ignore] if isinstance(ignore, str) else list(ignore)
    return {"names": names, "ignore": globs, "precision": precision}


def judge(
    words: list[str], options: dict[str, object], scratch: Path, folder: Path | None
) -> Report:
    def cleaned(text: str) -> str:
        """With an argument's name for its scratch file, however text, JSON and HTML spell that."""
        prefix = f"{scratch}{os.sep}"
        for spelling in [prefix, json.dumps(prefix)[1:-1], prefix.replace("/", "&#x2f;")]:
            text = re.sub(re.escape(spelling) + r"(\w+)(\.(npz|safetensors|json))?", r"\1", text)
        return text

    written = scratch / "report"
    try:
        text = _subprocess.run(words, options | {"output": written}, folder)
    except VerifyError as error:
        raise VerifyError(cleaned(str(error))) from None
    data, page = (
        cleaned((written / it).read_text("utf-8")) for it in ["report.json", "index.html"]
    )
    return Report(json.loads(data), cleaned(text).rstrip(), page)
