"""Loads any causal language model that transformers knows, with no code for its family."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from loading import Checkpoint, find_checkpoint, read_tokenizer
from problems import InputError, reading
from scaled_weights import settings_in


@dataclass
class AnyModel:
    files: Checkpoint
    trusts_code: bool = False
    revision: str | None = None

    @staticmethod
    def named(name: str, trusts_code: bool = False, revision: str | None = None) -> "AnyModel":
        return AnyModel(find_checkpoint(name), trusts_code, revision)

    def options(self) -> dict[str, Any]:
        return {"trust_remote_code": self.trusts_code, "revision": self.revision}

    def encode(self, text: str, tokenizer_file: Path | None) -> list[int]:
        if tokenizer_file is None and not self.files.has("tokenizer.json"):
            with reading(self.files.location, "a tokenizer (or give --tokens)"):
                older = transformers.AutoTokenizer.from_pretrained(
                    self.files.location, **self.options()
                )
            return list(older.encode(text))
        tokenizer = read_tokenizer(tokenizer_file or self.files.file("tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return list(tokenizer.encode(text).ids)

    def check_kind(self) -> None:
        settings, place = self.files.settings(), self.files.location
        if isinstance(settings, dict) and settings_in(self.files.json("config.json")):
            raise InputError(
                f"{place}: found a quantized checkpoint, which is read only in the engine's "
                "families; use the unquantized original"
            )
        kind = settings.get("model_type") if isinstance(settings, dict) else None
        known = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        has_code = isinstance(settings, dict) and bool(settings.get("auto_map"))
        if kind in list(known) or (has_code and self.trusts_code):
            return
        if has_code:
            raise InputError(
                f"{place}: the model type {kind!r} needs the Python code that comes with the "
                "model; read that code, and pass --trust-remote-code to run it"
            )
        raise InputError(
            f"{place}: the model type is {kind!r}, expected a causal language model that "
            f"transformers {transformers.__version__} knows; for a newer one, set TOKSCOPE_PYTHON "
            "to a Python with a newer transformers"
        )

    def load(self) -> Any:
        """The model in f32, with its attention and experts spelt out in plain operations."""
        self.check_kind()
        with reading(self.files.location, "the model"):
            loader: Any = transformers.AutoModelForCausalLM
            model, report = loader.from_pretrained(
                self.files.location,
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
                output_loading_info=True,
                **self.options(),
            )
        # transformers would fill them with random numbers.
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{self.files.location}: {len(missing)} missing tensors, such as {missing[0]}; "
                "check that the weights and the configuration are from the same model"
            )
        return model.eval()
