"""Holds real vocabularies to llama.cpp and tokenizers, and chat templates to transformers."""

import argparse
import importlib
import importlib.util
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from gguf import TokenType
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from jinja2 import TemplateError
from tokenizers import Tokenizer

from scripts.common import build, markdown_table, publish, run
from text_fixtures import CONVERSATIONS, awkward_texts, render, write_vocabulary

COUNT = 4000
# Each repository, and llama.cpp's name for its pre-tokenizer.
ON_HUB = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "smollm",
    "HuggingFaceTB/SmolLM3-3B": "smaug-bpe",
    "openai-community/gpt2": "gpt-2",
    "EleutherAI/pythia-70m": "olmo",
    "ibm-granite/granite-4.0-350m": "dbrx",
}
# Each of llama.cpp's test vocabularies, a token to separate the texts, and others to put in them.
IN_CHECKOUT = {
    "llama-spm": ["</s>", "<s>", "<unk>"],
    "phi-3": ["<|endoftext|>", "<s>", "<|user|>", "<|end|>"],
    "llama-bpe": ["<|end_of_text|>", "<|eot_id|>", "<|begin_of_text|>"],
    "qwen2": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    "gpt-2": ["<|endoftext|>", "<|end"],
    "mpt": ["<|endoftext|>", "<|padding|>"],
    "starcoder": ["<|endoftext|>", "<fim_prefix>"],
    "refact": ["<|endoftext|>", "<fim_prefix>"],
    "deepseek-coder": ["<｜end▁of▁sentence｜>", "<｜begin▁of▁sentence｜>"],
    "deepseek-llm": ["<｜end▁of▁sentence｜>", "<｜begin▁of▁sentence｜>"],
}
# llama.cpp only approximates these families' patterns, and may cut texts with these differently.
MISREAD = {"tekken": "[\u0900-\u097f]", "deepseek-llm": "\u3000"}
# Each conversation, and the variables that go with it.
CHATS: list[tuple[list[tuple[str, str]], dict[str, bool]]] = [
    *((turns, {}) for turns in CONVERSATIONS),
    (CONVERSATIONS[1], {"enable_thinking": True, "thinking": True}),
    (CONVERSATIONS[1][1:], {"enable_thinking": False, "thinking": False}),
    ([("system", ""), ("user", "/no_think"), ("assistant", ""), ("user", "")], {}),
    ([("user", "1"), ("assistant", "<|channel>x<channel|>2"), ("tool", "3"), ("user", "4")], {}),
]

# From a GGUF file and a text file to ids.
Encoder = Callable[[Path, Path], list[int]]


@dataclass
class Vocabulary:
    name: str
    family: str
    file: Path
    separator: str
    markers: list[str]
    original: Tokenizer | None = None
    # What the file puts before a text, which the original need not.
    first: list[int] = field(default_factory=list)


def by_program(program: Path | str) -> Encoder:
    flags = ["--ids", "--no-escape", "--log-disable"]
    return lambda file, text: list(json.loads(run(program, "-m", file, "-f", text, *flags)))


def by_binding(file: Path, text: Path) -> list[int]:
    model = importlib.import_module("llama_cpp").Llama(str(file), vocab_only=True, verbose=False)
    return list(model.tokenize(text.read_bytes(), add_bos=True, special=True))


def find_llama_cpp(named: Path | None) -> tuple[str, Encoder] | None:
    """Its name for the report, and how to tokenize with it."""
    if named is not None:
        places = [named, named / "bin/llama-tokenize", named / "build/bin/llama-tokenize"]
        if program := next(filter(None, map(shutil.which, places)), None):
            return "llama-tokenize", by_program(program)
        if not (named / "models").is_dir():
            raise SystemExit(f"{named}: expected llama-tokenize, or a checkout of llama.cpp")
    if importlib.util.find_spec("llama_cpp"):
        return f"llama-cpp-python {importlib.import_module('llama_cpp').__version__}", by_binding
    return None


def download(repository: str) -> Path | None:
    files = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    try:
        folder = Path(snapshot_download(repository, allow_patterns=files))
    except (HfHubHTTPError, OSError) as error:
        print(f"{repository}: {error}", file=sys.stderr)
        return None
    return folder if (folder / "tokenizer.json").exists() else None


def converted(name: str, family: str, source: Path, folder: Path) -> Vocabulary:
    """A BPE tokenizer as a GGUF file, written by the gguf package."""
    original = Tokenizer.from_file(str(source / "tokenizer.json"))
    added = original.get_added_tokens_decoder()
    types = {
        index: TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        for index, token in added.items()
    }
    ids, file = range(original.get_vocab_size()), folder / f"{Path(name).name}.gguf"
    is_gemma = family == "gemma4"
    beginning = {"bos_token_id": original.get_vocab()["<bos>"]} if is_gemma else {}
    write_vocabulary(
        file,
        tokenizer_model=family if is_gemma else "gpt2",
        tokenizer_pre=family,
        token_list=[original.id_to_token(index) for index in ids],
        token_types=[types.get(index, TokenType.NORMAL) for index in ids],
        token_merges=[" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]],
        add_bos_token=is_gemma,
        **beginning,
    )
    separator, *others = [token.content for token in added.values() if token.special]
    unfinished = separator[:-1][:5]
    return Vocabulary(
        name, family, file, separator, [*others[:3], unfinished], original, [*beginning.values()]
    )


def template_in(source: Path) -> str | None:
    file, settings = source / "chat_template.jinja", source / "tokenizer_config.json"
    if file.exists():
        return file.read_text("utf-8")
    return json.loads(settings.read_bytes()).get("chat_template") if settings.exists() else None


def compare_vocabulary(
    tokscope: Path, llama_cpp: Encoder | None, vocabulary: Vocabulary, folder: Path
) -> list[int | None]:
    """How many texts' ids differ from llama.cpp's, and from the original tokenizer's."""
    # A prompt file's CRLF is read as a newline.
    texts = [text.replace("\r\n", "\r \n") for text in awkward_texts(COUNT, vocabulary.markers)]
    whole, prompt = "".join(text + vocabulary.separator for text in texts), folder / "texts.txt"
    prompt.write_bytes(whole.encode())
    ours = json.loads(
        f"[{run(tokscope, 'tokenize', '--tokenizer', vocabulary.file, '-f', prompt)}]"
    )

    def count_differing(theirs: list[int], excused: str | None = None) -> int:
        found, expected = (
            [list(ids) for is_end, ids in groupby(all_ids, theirs[-1].__eq__) if not is_end]
            for all_ids in [ours, theirs]
        )
        if len(expected) != COUNT:
            raise SystemExit(f"{vocabulary.name}: {vocabulary.separator} does not separate texts")
        differing = [text for text, a, b in zip(texts, found, expected, strict=True) if a != b]
        differing = [text for text in differing if not (excused and re.search(excused, text))]
        print(vocabulary.name, *map(repr, differing[:5]), file=sys.stderr)
        return len(differing)

    original = vocabulary.original
    return [
        count_differing(llama_cpp(vocabulary.file, prompt), MISREAD.get(vocabulary.family))
        if llama_cpp
        else None,
        count_differing(vocabulary.first + original.encode(whole, add_special_tokens=False).ids)
        if original
        else None,
    ]


def renders_alike(tokscope: Path, name: str, source: str, folder: Path) -> bool:
    """Both must give the same text, or both refuse."""
    tokens, file = {"bos_token": "<s>", "eos_token": "</s>"}, folder / "messages.json"
    template = folder / "template.jinja"
    template.write_bytes(source.encode())
    for turns, flags in CHATS:
        variables = tokens | {flag: json.dumps(value) for flag, value in flags.items()}
        options = [f"--template-var={variable}={value}" for variable, value in variables.items()]
        file.write_text(json.dumps([{"role": role, "content": text} for role, text in turns]))
        command = ["tokenize", "--template", template, "--messages", file, *options, "--json"]
        ours = json.loads(run(tokscope, *command, allowed=(0, 2)) or "{}").get("text")
        try:
            theirs = render(source, turns, **tokens, **flags)
        except TemplateError:
            theirs = None
        except TypeError:
            # It crashes transformers unless it is given tools.
            continue
        if ours != theirs:
            print(name, repr(ours)[-200:], repr(theirs)[-200:], file=sys.stderr)
            return False
    return True


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "llama_cpp",
        type=Path,
        nargs="?",
        help="llama-tokenize, or a checkout of llama.cpp (default: llama-cpp-python, if installed)",
    )
    parser.add_argument(
        "models",
        type=Path,
        nargs="?",
        help="a checkout's models/, for more vocabularies and templates",
    )
    parser.add_argument(
        "--folder",
        nargs=2,
        action="append",
        default=[],
        metavar=("FAMILY", "FOLDER"),
        help="llama.cpp's name for a pre-tokenizer, or gemma4, and a folder with a tokenizer.json",
    )
    parser.add_argument("--templates", type=Path, help="a folder of more .jinja files")
    parser.add_argument("-o", "--output", type=Path, help="also write the report here")
    arguments = parser.parse_args()
    for _, source in arguments.folder:
        if not Path(source, "tokenizer.json").is_file():
            parser.error(f"{source}: expected a folder with a tokenizer.json")
    if arguments.templates and not arguments.templates.is_dir():
        parser.error(f"{arguments.templates}: expected a folder of .jinja files")
    if arguments.models and not (arguments.models / "templates").is_dir():
        parser.error(f"{arguments.models}: expected the models/ folder of a llama.cpp checkout")
    if not arguments.models and arguments.llama_cpp and (arguments.llama_cpp / "models").is_dir():
        arguments.models = arguments.llama_cpp / "models"
    return arguments


def main() -> int:
    arguments = parse_arguments()
    peer, encoder = find_llama_cpp(arguments.llama_cpp) or ("llama.cpp", None)
    tokscope, vocabularies, templates = build(), [], {}
    unavailable = [] if encoder else ["llama.cpp (name it, or install llama-cpp-python)"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for repository, family in ON_HUB.items():
            if (source := download(repository)) is None:
                unavailable.append(repository)
                continue
            vocabularies.append(converted(repository, family, source, folder))
            if template := template_in(source):
                templates[repository] = template
        for family, source in arguments.folder:
            vocabularies.append(converted(Path(source).name, family, Path(source), folder))
        if arguments.templates:
            files = sorted(arguments.templates.glob("*.jinja"))
            templates |= {str(file): file.read_text("utf-8") for file in files}
        if arguments.models:
            for name, (separator, *markers) in IN_CHECKOUT.items():
                if (file := arguments.models / f"ggml-vocab-{name}.gguf").exists():
                    vocabularies.append(Vocabulary(name, name, file, separator, markers))
                else:
                    unavailable.append(file.name)
            files = sorted(arguments.models.glob("templates/*.jinja"))
            templates |= {file.stem: file.read_text("utf-8") for file in files}
        else:
            unavailable.append("the vocabularies and templates in a checkout of llama.cpp")
        differing = {
            it.name: compare_vocabulary(tokscope, encoder, it, folder) for it in vocabularies
        }
        unlike = [
            it for it, text in templates.items() if not renders_alike(tokscope, it, text, folder)
        ]
    rows = [
        [name, str(COUNT), *("not run" if count is None else str(count) for count in counts)]
        for name, counts in differing.items()
    ]
    header = ["Vocabulary", "Generated texts", f"Differ from {peer}", "Differ from tokenizers"]
    named = " LLAMA_TOKENIZE" * bool(arguments.llama_cpp) + " LLAMA_CHECKOUT/models" * bool(
        arguments.models
    )
    named += "".join(f" --folder {family} {Path(it).name}" for family, it in arguments.folder)
    named += " --templates TEMPLATES" * bool(arguments.templates)
    text = f"""# Tokenizers and chat templates

`python -m scripts.checks.check_text{named}`. tokscope and llama.cpp read each vocabulary
from a GGUF file, and the tokenizers library reads the original `tokenizer.json`.

{markdown_table(header, rows)}
Against llama.cpp, texts with Devanagari are not counted for `tekken`, nor those with U+3000 for
`deepseek-llm`: its patterns for these two are not the original ones.

Of {len(templates)} chat templates, {len(templates) - len(unlike)} render {len(CHATS)} conversations
as transformers does, except where they crash it. Unlike it: {", ".join(unlike) or "none"}.

Unavailable: {"; ".join(unavailable) or "nothing"}.
"""
    publish(arguments.output, text)
    for missing in unavailable:
        print(f"SKIPPED in the check of tokenizers, as unavailable: {missing}", file=sys.stderr)
    return int(bool(unlike) or any(map(any, differing.values())))


if __name__ == "__main__":
    sys.exit(main())
