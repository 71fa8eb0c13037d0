"""Fuzzes the GGUF reader, starting from a minute file of each family. Needs cargo-fuzz."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from family_fixtures import FAMILIES, family_model
from scripts.common import ROOT, build, run

MINUTE = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
VOCABULARY = {token: id for id, token in enumerate(["<unk>", "<s>", "a", "b", "ab", "<0x20>"])}


def tokenizer(is_byte_level: bool) -> dict[str, Any]:
    model = {"type": "BPE", "vocab": VOCABULARY, "merges": ["a b"]}
    if not is_byte_level:
        return {"model": model | {"byte_fallback": True, "unk_token": "<unk>"}}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {"model": model, "pre_tokenizer": step, "decoder": step}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    seconds, tokscope, corpus = parser.parse_args().seconds, build(), ROOT / "target/fuzz/corpus"
    for index, name in enumerate(FAMILIES):
        with tempfile.TemporaryDirectory() as folder:
            family_model(name, **MINUTE).save_pretrained(folder)
            Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer(index % 2 == 0)))
            run(tokscope, "quantize", "-m", folder, "-q", "Q4_1", "-o", corpus / f"{name}.gguf")
    # The reader has no unsafe code, so it needs no sanitizer, and so no nightly compiler.
    command = ["cargo", "fuzz", "run", "--sanitizer=none", f"--target-dir={corpus.parent}"]
    limits = [f"-max_total_time={seconds}", "-timeout=5", "-malloc_limit_mb=200"]
    return subprocess.run([*command, "gguf", corpus, "--", *limits], cwd=ROOT / "engine").returncode


if __name__ == "__main__":
    sys.exit(main())
