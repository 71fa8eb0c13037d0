"""Tiny tokenizers in GGUF files, and what other libraries make of awkward texts and templates."""

import io
import json
import random
import re
import zlib
from pathlib import Path
from typing import Any

import gguf
import sentencepiece
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.utils.chat_template_utils import render_jinja_template

from gguf_model import GgufModel
from gguf_tokenizer import PATTERNS, encoder

MARKERS = ["<s>", "</s>", "<|turn|>"]
WORDS = ["the", "The", "THE", "tokenIzer", "it's", "I'LL", "we'd", "naïve", "Straße", "Привет"]
FRAGMENTS = [
    WORDS,
    ["0", "7", "42", "1234", "3.14159", "1,000", "²", "٣٤", "Ⅳ"],
    [" ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000"],
    ["東京", "の", "カタカナ", "한국어", "。", "ไทย", "हिन्दी"],
    ["🦊", "👩‍👩‍👧", "🇳🇿", "✅", "\U000e0041"],
    [".", "...", "!?", "//", "-", "(", '"', "'", "<", "$", "_", "\\"],
]
CONVERSATIONS = [
    [("user", " Hi <b> & 'é' 🦊\n")],
    [
        ("system", "Be brief."),
        ("user", "1"),
        ("assistant", "<think>\nx</think>\n\n2"),
        ("user", "3"),
    ],
]


def awkward_texts(count: int, more: list[str]) -> list[str]:
    chance, kinds = random.Random(0), [*FRAGMENTS, more]
    lengths = (chance.randint(1, 7) for _ in range(count))
    return ["".join(chance.choice(chance.choice(kinds)) for _ in range(n)) for n in lengths]


def write_vocabulary(path: Path, **settings: Any) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def make_tokenizers(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    corpus = awkward_texts(3000, WORDS)
    # Trained on uncut text, its merges cross every boundary, so each wrong cut shows.
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=MARKERS, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    # No merge leads to this one.
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "Ġtoken"]
    for family in PATTERNS:
        write_vocabulary(
            folder / f"{family}.gguf",
            tokenizer_model="gpt2",
            tokenizer_pre=family,
            token_list=tokens,
            token_types=[3 if token in MARKERS else 1 for token in tokens],
            token_merges=[" ".join(pair) for pair in model["merges"]],
            bos_token_id=0,
        )
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        # What it has not seen falls back to bytes.
        sentence_iterator=(text for text in corpus if not {"🦊", "京"} & set(text)),
        model_writer=trained,
        model_type="bpe",
        vocab_size=520,
        byte_fallback=True,
        control_symbols=MARKERS[2:],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    (folder / "sentencepiece.model").write_bytes(trained.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(len(pieces))
    kinds = {2: pieces.is_unknown, 3: pieces.is_control, 6: pieces.is_byte, 1: lambda _: True}
    write_vocabulary(
        folder / "sentencepiece.gguf",
        tokenizer_model="llama",
        token_list=[pieces.id_to_piece(id) for id in ids],
        token_scores=[pieces.get_score(id) for id in ids],
        token_types=[next(kind for kind, test in kinds.items() if test(id)) for id in ids],
    )


def expected_tokens(folder: Path) -> dict[str, Any]:
    """The ids of each text as one checksum, which keeps the file small."""
    texts = awkward_texts(2000, [*MARKERS, "<|turn", "e\u0301", " token"])
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / "sentencepiece.model"))

    def by_sentencepiece(text: str) -> list[int]:
        parts = re.split(f"({'|'.join(map(re.escape, MARKERS))})", text)
        each = ([pieces.piece_to_id(it)] if it in MARKERS else pieces.encode(it) for it in parts)
        return [pieces.bos_id(), *(id for ids in each for id in ids)]

    paths = {family: folder / f"{family}.gguf" for family in PATTERNS}
    encoders = {name: encoder(path, GgufModel(path).get) for name, path in paths.items()}
    checksums = {
        name: "".join(f"{zlib.crc32(str(encode(text)).encode()) % 4096:03x}" for text in texts)
        for name, encode in (encoders | {"sentencepiece": by_sentencepiece}).items()
    }
    return {"texts": texts, "checksums": checksums}


def render(template: str, conversation: list[tuple[str, str]], **variables: Any) -> str:
    messages = [{"role": role, "content": content} for role, content in conversation]
    rendered: Any = render_jinja_template(
        [messages], chat_template=template, add_generation_prompt=True, **variables
    )
    return str(rendered[0][0])


def expected_chats(folder: Path) -> dict[str, Any]:
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    rendered = {
        path.name: [render(path.read_text(), turns, **tokens) for turns in CONVERSATIONS]
        for path in sorted(folder.glob("*.jinja"))
    }
    return {"conversations": CONVERSATIONS, "rendered": rendered}
