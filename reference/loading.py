"""Finds a model's configuration, tokenizer and weights, and builds it in transformers."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer

from gguf_model import GgufModel
from problems import InputError, reading
from unpickle import read_pickle

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

ARCHITECTURES = ["llama", "mistral", "ministral", "qwen2", "qwen3", "phi3"]
ARCHITECTURES += ["gemma", "gemma2", "gemma3_text", "mixtral", "qwen3_moe", "mamba", "jamba"]
NOT_FOR_TEXT = re.compile(r"(^|\.)(vision_tower|multi_modal_projector)\.|rotary_emb\.inv_freq$")


@dataclass
class Checkpoint:
    """The files of a Hugging Face model: a local folder or a repository on the hub."""

    location: str
    chosen: Path | None = None

    def file(self, name: str) -> Path:
        if Path(self.location).is_dir():
            return Path(self.location, name)
        with reading(self.location, f"{name} from the hub"):
            return Path(hf_hub_download(self.location, name))

    def json(self, name: str) -> Any:
        path = self.file(name)
        with reading(path, "JSON"):
            return json.loads(path.read_text(encoding="utf-8-sig"))

    def has(self, name: str) -> bool:
        try:
            return self.file(name).exists()
        except InputError:
            return False

    def weight_files(self) -> list[Path]:
        for single in ["model.safetensors", "pytorch_model.bin"]:
            if self.has(single) and (self.chosen is None or self.chosen.name == single):
                return [self.file(single)]
            if self.has(index := f"{single}.index.json"):
                names = sorted(set(self.json(index)["weight_map"].values()))
                if self.chosen is None or self.chosen.name in names:
                    return [self.file(name) for name in names]
        found = [self.chosen] if self.chosen else list(Path(self.location).glob("*.safetensors"))
        if len(found) != 1:
            raise InputError(f"{self.location}: found neither model.safetensors nor an index")
        return found

    def state(self) -> dict[str, torch.Tensor]:
        state: dict[str, torch.Tensor] = {}
        for path in self.weight_files():
            with reading(path, "safetensors weights"):
                state |= read_pickle(path) if path.suffix == ".bin" else load_file(path)
        return {
            name.removeprefix("language_model.").replace(".language_model.", "."): tensor
            for name, tensor in state.items()
            if not NOT_FOR_TEXT.search(name)
        }


@dataclass
class Source:
    config: Any
    files: Checkpoint | GgufModel
    weights: Checkpoint | GgufModel

    def encode(self, text: str, tokenizer_file: Path | None) -> list[int]:
        """Uses the tokenizers library itself: AutoTokenizer may swap in another pre-tokenizer."""
        if tokenizer_file is not None:
            tokenizer = read_tokenizer(tokenizer_file)
        elif isinstance(self.files, GgufModel):
            return self.files.encode(text)
        else:
            tokenizer = read_tokenizer(self.files.file("tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return list(tokenizer.encode(text).ids)

    def load(self) -> Any:
        """The model in f32."""
        state = self.weights.state()
        is_mamba = self.config.model_type == "mamba"
        embedding = "backbone.embeddings.weight" if is_mamba else "model.embed_tokens.weight"
        if "backbone.embedding.weight" in state:
            state[embedding] = state.pop("backbone.embedding.weight")
        if self.config.tie_word_embeddings and embedding not in state and "lm_head.weight" in state:
            state[embedding] = state.pop("lm_head.weight")
        # A converted file may store a copy of a tied matrix, and is then what runs.
        if "lm_head.weight" in state:
            self.config.tie_word_embeddings = False
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        model, report = model_class.from_pretrained(
            None,
            config=self.config,
            state_dict=state,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        for kind in ["missing", "unexpected", "mismatched"]:
            if names := sorted(report[f"{kind}_keys"]):
                raise InputError(
                    f"{self.weights.weight_files()[0]}: "
                    f"{len(names)} {kind} tensors, such as {names[0]}; "
                    "check that the weights and the configuration are from the same model"
                )
        # GGUF holds Llama 3's scaling as these divisors, for which transformers has no setting.
        if isinstance(self.files, GgufModel) and (each := self.files.vector("rope_freqs.weight")):
            model.model.rotary_emb.inv_freq /= torch.tensor(each)
        return model.eval()


def read_tokenizer(path: Path) -> Tokenizer:
    with reading(path, "a tokenizer"):
        return Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))


def open_model(name: str, weights: Path | None = None) -> Source:
    """`weights` is a GGUF file whose tensors replace the model's own."""
    path = Path(name)
    files: Checkpoint | GgufModel
    if path.is_file() and path.suffix.lower() not in (".safetensors", ".bin"):
        files = GgufModel(path)
        settings = files.settings()
    else:
        files = find_checkpoint(name)
        settings = files.json("config.json")
    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if kind == "gemma3":
        kind = "gemma3_text"
        settings = settings.get("text_config") or {}
    elif kind == "mistral" and "layer_types" in settings:
        kind = "ministral"
    if kind not in ARCHITECTURES:
        raise InputError(f"{name}: the model type is {kind!r}, expected one of {ARCHITECTURES}")
    with reading(name, "the configuration"):
        config = transformers.AutoConfig.for_model(**settings | {"model_type": kind})
    if weights is None:
        return Source(config, files, files)
    converted = GgufModel(weights)
    # Converters drop the embedding's padding rows, or add more.
    config.vocab_size = converted.vocab_size()
    if (config.pad_token_id or 0) >= config.vocab_size:
        config.pad_token_id = None
    return Source(config, files, converted)


def find_checkpoint(name: str) -> Checkpoint:
    path = Path(name)
    if path.is_file():
        return Checkpoint(str(path.parent), path)
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not name.endswith(
        (".gguf", ".safetensors")
    )
    if path.is_dir() or is_hub_id:
        return Checkpoint(name)
    if ":" in name:
        raise InputError(
            f"{name}: this script does not quantize; make the file with `tokscope quantize` and "
            "pass it as --weights, or let `tokscope verify` do both"
        )
    raise InputError(f"{name}: no such file or folder, and not a hub id of the form owner/name")
