"""Runs a model in transformers and writes its activations as a tokscope trace."""

import argparse
import sys
from pathlib import Path

# Running this file through runpy or with -I would otherwise hide its neighbours.
sys.path.insert(0, str(Path(__file__).parent))

from output_file import refuse_inputs
from problems import InputError, exit_status


def numbers(text: str) -> list[int]:
    try:
        values = [int(part) for part in text.split(",")]
    except ValueError:
        values = [-1]
    if min(values) < 0:
        raise argparse.ArgumentTypeError(f"found {text!r}, expected numbers such as 1,2,3")
    return values


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-m", "--model", required=True, help="a hub id, a folder, or a .safetensors or .gguf file"
    )
    text = parser.add_mutually_exclusive_group(required=True)
    text.add_argument("-p", "--prompt", help="the text to run")
    text.add_argument("--tokens", type=numbers, help="token ids instead, such as 1,2,3")
    parser.add_argument(
        "--last-positions",
        type=numbers,
        default=[],
        help="positions for the last few tokens, so that a short trace reaches far ones",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the trace to write")
    parser.add_argument(
        "--weights", type=Path, help="a GGUF file whose dequantized weights replace the model's"
    )
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json (default: the model's)")
    parser.add_argument(
        "--precision",
        choices=["f64", "f32", "f16", "bf16"],
        default="f32",
        help="the type that PyTorch computes in (default f32)",
    )
    return parser.parse_args()


def dump(arguments: argparse.Namespace) -> None:
    # Imported late: they take seconds, which --help and a typing mistake should not wait for.
    from loading import open_model
    from recording import record
    from trace_file import describe, describe_files, write_trace

    named = Path(arguments.model)
    folder = named.parent if named.suffix in (".safetensors", ".bin") else named
    source = open_model(arguments.model, arguments.weights)
    files = [named, *source.weights.weight_files(), *filter(None, [arguments.tokenizer])]
    if named.is_file():
        files += source.files.weight_files()
    refuse_inputs(arguments.output, files, [folder] if folder.is_dir() else [])
    tokens = arguments.tokens or source.encode(arguments.prompt, arguments.tokenizer)
    check_tokens(tokens, source.config.vocab_size)
    positions = positions_of(len(tokens), arguments.last_positions)
    model = source.load()
    metadata = describe(model, arguments.model, arguments.prompt, arguments.precision)
    metadata |= describe_files(source.weights.weight_files())
    hooks = record(model, tokens, positions, arguments.precision)
    write_trace(arguments.output, tokens, positions, hooks, metadata)
    print(f"wrote {len(hooks)} hooks for {len(tokens)} tokens", file=sys.stderr)


def check_tokens(tokens: list[int], vocab_size: int) -> None:
    if not tokens:
        raise InputError("the prompt has no tokens; give some text")
    if max(tokens) >= vocab_size:
        raise InputError(f"found token {max(tokens)}, expected ids from 0 to {vocab_size - 1}")


def positions_of(count: int, last: list[int]) -> list[int] | None:
    if len(last) > count:
        raise InputError(f"found {len(last)} positions for {count} tokens")
    return [*range(count - len(last)), *last] if last else None


def main() -> int:
    arguments = parse_arguments()
    return exit_status(lambda: dump(arguments))


if __name__ == "__main__":
    sys.exit(main())
