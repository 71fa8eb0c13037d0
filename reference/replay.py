"""Replays a transformers model for `tokscope verify`: a line of JSON in, a line of JSON out.

A request has `tokens`, `positions` and a `job`. Arrays travel in safetensors files that it names.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any, TextIO

# Running this file through runpy or with -I would otherwise hide its neighbours.
sys.path.insert(0, str(Path(__file__).parent))

from problems import exit_status


class Server:
    def __init__(self, arguments: argparse.Namespace) -> None:
        # Imported late, so that a missing package is reported as one.
        from any_model import AnyModel
        from steps import find_steps

        source = AnyModel.named(arguments.model, arguments.trust_remote_code, arguments.revision)
        self.model = source.load()
        self.steps = find_steps(self.model)

    def answer(self, request: dict[str, Any]) -> Any:
        from safetensors.torch import load_file, save_file

        from mistakes import OTHER_ACTIVATIONS, mistaken
        from replaying import Replay, near_ties
        from trace_file import check_tokens

        tokens, positions = request["tokens"], request["positions"]
        check_tokens(tokens, self.model.get_input_embeddings().weight.shape[0])
        positions = None if positions == list(range(len(tokens))) else positions
        if request["job"] == "steps":
            return self.describe(Replay(self.model, self.steps, "f32").record(tokens, positions))
        values = load_file(request["values"])
        ties, first = [], None
        for run in request["runs"]:
            replay = Replay(self.model, self.steps, run["precision"], values, run["seed"])
            replay.activation = OTHER_ACTIVATIONS.get(run["mistake"])
            with mistaken(self.model, run["mistake"]):
                outputs = replay.record(tokens, positions)
            kept = outputs if request["keep"] is None else request["keep"]
            save_file({name: outputs[name] for name in kept if name in outputs}, run["output"])
            outputs.clear()
            first = first or replay
            ties.append({} if replay is first else near_ties(first, replay))
        return ties

    def describe(self, outputs: dict[str, Any]) -> Any:
        from mistakes import mistakes_for

        by_name = {step.name: step for step in self.steps}
        places = {name: place for place, name in enumerate(outputs)}
        config = self.model.config.get_text_config()
        context = getattr(config, "max_position_embeddings", None) or 1 << 24
        window = getattr(config, "sliding_window", None)
        window = window if isinstance(window, int) and 0 < window < context else None

        def inputs_of(step: Any) -> list[int]:
            """Past the steps that this run does not have."""
            found = (
                [places[it.name]] if it.name in places else inputs_of(it) for it in step.inputs
            )
            return [place for some in found for place in some]

        steps = [
            {
                "name": step.name,
                "aliases": step.aliases,
                "width": outputs[step.name].shape[1],
                "inputs": inputs_of(step),
                "head_size": len(outputs[step.name]) if step.is_square else step.head_size,
                "operand": step.operand,
                "rotated": sorted(step.rotated),
                "scale": step.scale,
                "needs_a_name": step.is_table,
                "is_part": step.function is None,
                "is_attention_weights": step.is_square,
                "has_matrix": "matmul" in step.holds,
                "terms": step.terms,
                "window": window if step.operand else None,
                "mistakes": mistakes_for(step.holds),
            }
            for step in map(by_name.__getitem__, outputs)
        ]
        return {"steps": steps, "context_length": context}


def serve(arguments: argparse.Namespace, answers: TextIO) -> None:
    server = Server(arguments)
    for line in sys.stdin:
        print(json.dumps(server.answer(json.loads(line))), file=answers, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True, help="a hub id or a folder")
    parser.add_argument("--revision", help="of a hub id")
    parser.add_argument("--trust-remote-code", action="store_true")
    arguments = parser.parse_args()
    # Whatever the model's code prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return exit_status(lambda: serve(arguments, answers))


if __name__ == "__main__":
    sys.exit(main())
