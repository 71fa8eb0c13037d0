"""Tiny tokenizers in GGUF files, and what other libraries make of awkward texts and templates."""

import base64
import io
import json
import random
import re
import tempfile
import zlib
from pathlib import Path
from typing import Any

import gguf
import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, GemmaTokenizer, Qwen3_5Tokenizer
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
    make_gemma_4(folder / "gemma4.gguf", corpus)


def make_gemma_4(path: Path, corpus: list[str]) -> None:
    tokenizer = Tokenizer(models.BPE())
    # As in the real vocabulary, no token has both a newline and another character.
    tokenizer.pre_tokenizer = pre_tokenizers.Split("\n", "contiguous")
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=[*MARKERS, "<unk>", *fallback])
    seen = (text.replace(" ", "▁") for text in corpus if not {"🦊", "京"} & set(text))
    tokenizer.train_from_iterator(seen, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    kinds = dict.fromkeys([*MARKERS, "<unk>"], 3) | dict.fromkeys(fallback, 6)
    write_vocabulary(
        path,
        tokenizer_model="gemma4",
        token_list=tokens,
        token_types=[kinds.get(token, 1) for token in tokens],
        token_merges=[" ".join(pair) for pair in model["merges"]],
        bos_token_id=0,
    )


def gemma(tokens: list[str], merges: list[str], **special: Any) -> Any:
    """The tokenizer that transformers builds for Gemma."""
    pairs: Any = [tuple(merge.split(" ")) for merge in merges]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    usual: dict[str, Any] = {"bos_token": "<s>", "add_bos_token": True}
    usual |= dict.fromkeys(["eos_token", "pad_token", "mask_token"], "</s>")
    return GemmaTokenizer(vocabulary, pairs, **usual, **special)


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
    get = GgufModel(folder / "gemma4.gguf").get
    lists = get("tokenizer.ggml.tokens"), get("tokenizer.ggml.merges")
    encoders["sentencepiece"] = by_sentencepiece
    encoders["gemma4"] = gemma(*lists, extra_special_tokens=MARKERS[2:]).encode
    checksums = {
        name: "".join(f"{zlib.crc32(str(encode(text)).encode()) % 4096:03x}" for text in texts)
        for name, encode in encoders.items()
    }
    return {"texts": texts, "checksums": checksums, "folders": expected_folders()}


def saved_folders() -> dict[str, dict[str, Any]]:
    """The files of each form in which transformers, old or new, saves a tokenizer."""
    words = ["<s>", "</s>", *"abc<>1", "Ġ", "Ã", "©", "ab", "11", "Ġa"]
    vocabulary = {word: id for id, word in enumerate(words)}
    merges = [("a", "b"), ("1", "1"), ("Ġ", "a")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>"])
    fast = {"tokenizer.json": json.loads(tokenizer.to_str())}
    lines = "".join(f"{left} {right}\n" for left, right in merges)
    slow = {"vocab.json": vocabulary, "merges.txt": f"#version: 0.2\n{lines}"}
    listed = {
        0: {"content": "<s>", "special": True, "rstrip": True},
        1: {"content": "</s>", "special": True},
        14: {"content": "<a>", "special": True, "lstrip": True},
        15: {"content": "<b>"},
    }
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    older = {
        "added_tokens.json": {"<b>": 15, "<a>": 14},
        "special_tokens_map.json": {
            "bos_token": "<s>",
            "eos_token": {"content": "<c>", "lstrip": True},
            "additional_special_tokens": ["</s>"],
        },
    }

    def folder(files: dict[str, Any], name: str = "PreTrainedTokenizerFast", **config: Any) -> Any:
        template = "{{ bos_token }}{{ messages[0].content }}{{ image_token }}{{ eos_token }}"
        usual = {"tokenizer_class": name, "chat_template": template}
        return files | {"tokenizer_config.json": usual | config}

    whole: dict[str, Any] = {"added_tokens_decoder": listed, **ends}
    whole |= {"unk_token": None, "pad_token": None}
    turns = ["<|turn>", "<turn|>"]
    pieces = ["<s>", "</s>", "<unk>", *turns, *"abc<>1▁", "<0xC3>", "<0xA9>", "ab", "11", "▁a"]
    gemma_4 = gemma(pieces, ["a b", "1 1", "▁ a"], extra_special_tokens=turns)
    qwen_class: Any = Qwen3_5Tokenizer
    qwen = qwen_class(vocabulary, merges)

    def saved(built: Any) -> dict[str, Any]:
        return {"tokenizer.json": json.loads(built.backend_tokenizer.to_str())}

    return {
        "listed": folder(fast, **whole),
        "listed with a gap": folder(fast, added_tokens_decoder={20: listed[15], 17: listed[14]}),
        "listed over older files": folder(fast | older, **whole),
        "older files": folder(fast | older, **ends),
        "named": folder(
            fast, **ends, pad_token="<c>", image_token="<b>", additional_special_tokens=["<a>"]
        ),
        "named in an object": folder(fast, extra_special_tokens={"image_token": "<a>"}),
        "GPT-2": folder(slow, "GPT2Tokenizer", add_bos_token=True, add_prefix_space=True, **whole),
        "GPT-NeoX": folder(slow, "GPTNeoXTokenizer", add_eos_token=True, **whole),
        "Qwen2": folder(slow, "Qwen2Tokenizer", **whole | {"bos_token": None}),
        "Qwen3.5": folder(saved(qwen), **ends),
        "Gemma 4": folder(saved(gemma_4), **ends),
        "Tekken": folder({"tekken.json": tekken()}, add_bos_token=True, **ends),
    }


def tekken() -> dict[str, Any]:
    """Its last token lies beyond the size of the vocabulary, as many do in Mistral's files."""
    words = [*(bytes([byte]) for byte in "abc<>1 é".encode()), b" <", b"ab", b"11", b" a"]
    spelt = [base64.b64encode(word).decode() for word in words]
    special = ["<unk>", "<s>", "</s>"]
    return {
        "config": {
            "pattern": PATTERNS["tekken"][0],
            "default_vocab_size": len(words) + 4,
            "default_num_special_tokens": 5,
            "version": "v13",
        },
        "vocab": [{"rank": rank, "token_bytes": it} for rank, it in enumerate(spelt)],
        "special_tokens": [{"rank": rank, "token_str": it} for rank, it in enumerate(special)],
    }


def expected_folders() -> dict[str, Any]:
    text, expected = "ab<s> a <a> <b> <c>11</s>é", {}
    for name, files in saved_folders().items():
        with tempfile.TemporaryDirectory() as folder:
            for file, contents in files.items():
                saved = contents if isinstance(contents, str) else json.dumps(contents)
                Path(folder, file).write_text(saved, "utf-8")
            tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        tokens, turns = tokenizer.encode(text), [{"role": "user", "content": text}]
        expected[name] = {
            "files": files,
            "text": text,
            "tokens": tokens,
            "decoded": tokenizer.decode(tokens, skip_special_tokens=True),
            "chat": tokenizer.apply_chat_template(turns, return_dict=False),
        }
    return expected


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
