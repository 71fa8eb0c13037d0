"""Holds real vocabularies against llama-tokenize, and real chat templates against transformers."""

import argparse
import json
import sys
import tempfile
from itertools import groupby
from pathlib import Path

from jinja2 import TemplateError

from common import build, markdown_table, publish, run
from text_fixtures import CONVERSATIONS, awkward_texts, render

COUNT = 4000
# Each vocabulary, a token that separates the texts, and others to put in them.
VOCABULARIES = {
    "llama-spm": ("</s>", ["<s>", "<unk>"]),
    "phi-3": ("<|endoftext|>", ["<s>", "<|user|>", "<|end|>"]),
    "llama-bpe": ("<|end_of_text|>", ["<|eot_id|>", "<|begin_of_text|>"]),
    "qwen2": ("<|endoftext|>", ["<|im_start|>", "<|im_end|>"]),
    "gpt-2": ("<|endoftext|>", ["<|end"]),
    "mpt": ("<|endoftext|>", ["<|padding|>"]),
    "starcoder": ("<|endoftext|>", ["<fim_prefix>"]),
    "deepseek-coder": ("<｜end▁of▁sentence｜>", ["<｜begin▁of▁sentence｜>"]),
}


def compare_vocabulary(tokscope: Path, program: Path, file: Path, name: str, folder: Path) -> int:
    """The number of texts whose ids differ."""
    (separator, markers), prompt = VOCABULARIES[name], folder / "texts.txt"
    # A prompt file's CRLF is read as a newline.
    texts = [text.replace("\r\n", "\r \n") for text in awkward_texts(COUNT, markers)]
    prompt.write_bytes("".join(text + separator for text in texts).encode())
    ours = json.loads(f"[{run(tokscope, 'tokenize', '--tokenizer', file, '-f', prompt)}]")
    theirs = json.loads(
        run(program, "-m", file, "-f", prompt, "--ids", "--no-escape", "--log-disable")
    )
    ours, theirs = (
        [list(ids) for is_end, ids in groupby(all_ids, theirs[-1].__eq__) if not is_end]
        for all_ids in [ours, theirs]
    )
    if len(theirs) != COUNT:
        raise SystemExit(f"{name}: {separator} does not separate the texts")
    differing = [text for text, a, b in zip(texts, ours, theirs, strict=True) if a != b]
    print(name, *map(repr, differing[:5]), file=sys.stderr)
    return len(differing)


def renders_alike(tokscope: Path, template: Path, folder: Path) -> bool:
    """Both must give the same text, or both refuse."""
    tokens, file = {"bos_token": "<s>", "eos_token": "</s>"}, folder / "messages.json"
    options = [f"--template-var={name}={token}" for name, token in tokens.items()]
    for turns in CONVERSATIONS:
        file.write_text(json.dumps([{"role": role, "content": text} for role, text in turns]))
        command = ["tokenize", "--template", template, "--messages", file, *options, "--json"]
        ours = json.loads(run(tokscope, *command, allowed=(0, 2)) or "{}").get("text")
        try:
            theirs = render(template.read_text("utf-8"), turns, **tokens)
        except TemplateError:
            theirs = None
        except TypeError:
            # It crashes transformers unless it is given tools.
            continue
        if ours != theirs:
            print(template.name, repr(ours)[-200:], repr(theirs)[-200:], file=sys.stderr)
            return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="llama-tokenize")
    parser.add_argument("models", type=Path, help="the models/ folder of llama.cpp's source")
    parser.add_argument("-o", "--output", type=Path, help="also write the report here")
    arguments = parser.parse_args()
    tokscope, templates = build(), sorted(arguments.models.glob("templates/*.jinja"))
    with tempfile.TemporaryDirectory() as scratch:
        folder, differing = Path(scratch), {}
        for name in VOCABULARIES:
            file = arguments.models / f"ggml-vocab-{name}.gguf"
            differing[name] = compare_vocabulary(tokscope, arguments.program, file, name, folder)
        unlike = [it.stem for it in templates if not renders_alike(tokscope, it, folder)]
    rows = [[name, str(COUNT), str(count)] for name, count in differing.items()]
    text = f"""# Tokenizers and chat templates

`python scripts/check_text.py LLAMA_TOKENIZE LLAMA_SOURCE/models`, on the real vocabularies and
templates that llama.cpp's source carries for its tests.

{markdown_table(["Vocabulary", "Generated texts", "Differ from llama-tokenize"], rows)}
Of {len(templates)} chat templates, {len(templates) - len(unlike)} render one turn and several as
transformers does, except where they crash it. Unlike it: {", ".join(unlike) or "none"}.
"""
    publish(arguments.output, text)
    return int(bool(unlike) or any(differing.values()))


if __name__ == "__main__":
    sys.exit(main())
