"""Times llama-cpp-python, taking llama-bench's flags and printing its JSON.

This runs in whichever Python has llama-cpp-python, so it imports nothing from its neighbours.
"""

import argparse
import ctypes
import importlib
import itertools
import json
import os
import random
import statistics
import sys
import time
from typing import Any

# The values of ggml_type and of llama_flash_attn_type.
CACHE_TYPES = {"f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "bf16": 30}
FLASH_ATTENTION = {"auto": -1, "0": 0, "off": 0, "1": 1, "on": 1}


def counts(text: str) -> list[int]:
    values = [int(part) for part in text.split(",")]
    if min(values) < 0:
        raise ValueError(text)
    return values


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-p", "--n-prompt", type=counts, default=[512])
    parser.add_argument("-n", "--n-gen", type=counts, default=[128])
    parser.add_argument("-d", "--n-depth", type=counts, default=[0])
    parser.add_argument("-t", "--threads", type=counts, default=[os.cpu_count() or 1])
    parser.add_argument("-r", "--repetitions", type=int, default=5)
    parser.add_argument("-fa", "--flash-attn", choices=FLASH_ATTENTION, default="auto")
    parser.add_argument("-ctk", "--cache-type-k", choices=CACHE_TYPES, default="f16")
    parser.add_argument("-ctv", "--cache-type-v", choices=CACHE_TYPES, default="f16")
    parser.add_argument("-ngl", "--n-gpu-layers", type=int, choices=[0], default=0)
    parser.add_argument("-o", "--output", choices=["json"], default="json")
    arguments = parser.parse_args()
    if min(arguments.repetitions, *arguments.threads) < 1:
        parser.error("-r and -t must be at least 1")
    return arguments


class Peer:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.llama: Any = importlib.import_module("llama_cpp")
        self.llama.llama_backend_init()
        settings = self.llama.llama_model_default_params()
        settings.n_gpu_layers = 0
        self.model = self.llama.llama_model_load_from_file(os.fsencode(arguments.model), settings)
        if not self.model:
            raise SystemExit(f"llama.cpp cannot load {arguments.model}")
        vocabulary = self.llama.llama_model_get_vocab(self.model)
        self.vocab_size = self.llama.llama_vocab_n_tokens(vocabulary)

    def new_context(self, threads: int, length: int) -> Any:
        settings = self.llama.llama_context_default_params()
        settings.n_ctx = length
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = FLASH_ATTENTION[self.arguments.flash_attn]
        settings.type_k = CACHE_TYPES[self.arguments.cache_type_k]
        settings.type_v = CACHE_TYPES[self.arguments.cache_type_v]
        # Even with no layer there, a GPU would be given the larger matmuls.
        settings.op_offload = settings.offload_kqv = False
        context = self.llama.llama_init_from_model(self.model, settings)
        if not context:
            raise SystemExit("llama.cpp refused these settings; a quantized -ctv needs -fa 1")
        return context

    def seconds(self, context: Any, count: int, batch_size: int) -> float:
        """The time to decode `count` random tokens, which are drawn before the clock starts."""
        sizes = [min(batch_size, count - start) for start in range(0, count, batch_size)]
        drawn = (random.choices(range(self.vocab_size), k=size) for size in sizes)
        arrays = [(self.llama.llama_token * len(ids))(*ids) for ids in drawn]
        batches = [self.llama.llama_batch_get_one(array, len(array)) for array in arrays]
        started = time.perf_counter()
        for batch in batches:
            if status := self.llama.llama_decode(context, batch):
                raise SystemExit(f"llama_decode returned {status}")
        self.llama.llama_synchronize(context)
        return time.perf_counter() - started

    def test(self, threads: int, depth: int, prompt: int, generated: int) -> dict[str, Any]:
        count, context = prompt + generated, self.new_context(threads, depth + prompt + generated)
        largest = self.llama.llama_n_batch(context)
        self.seconds(context, prompt or 1, largest)
        speeds = []
        for _ in range(self.arguments.repetitions):
            # A recurrent model cannot forget only its latest tokens.
            self.llama.llama_memory_clear(self.llama.llama_get_memory(context), False)
            self.seconds(context, depth, largest)
            speeds.append(count / self.seconds(context, count, largest if prompt else 1))
        self.llama.llama_free(context)
        description = ctypes.create_string_buffer(256)
        self.llama.llama_model_desc(self.model, description, len(description))
        return {
            "build_commit": f"llama-cpp-python {self.llama.__version__}",
            "cpu_info": self.llama.llama_print_system_info().decode(),
            "gpu_info": "",
            "model_filename": self.arguments.model,
            "model_type": description.value.decode(),
            "model_n_params": self.llama.llama_model_n_params(self.model),
            "type_k": self.arguments.cache_type_k,
            "type_v": self.arguments.cache_type_v,
            "n_gpu_layers": 0,
            "flash_attn": FLASH_ATTENTION[self.arguments.flash_attn],
            "n_threads": threads,
            "n_prompt": prompt,
            "n_gen": generated,
            "n_depth": depth,
            "avg_ts": statistics.mean(speeds),
            "stddev_ts": statistics.stdev(speeds) if len(speeds) > 1 else 0,
            "samples_ts": speeds,
        }


def main() -> int:
    arguments = parse_arguments()
    peer = Peer(arguments)
    prefills = [(count, 0) for count in arguments.n_prompt if count]
    decodes = [(0, count) for count in arguments.n_gen if count]
    cells = itertools.product(arguments.threads, arguments.n_depth, prefills + decodes)
    rows = [peer.test(threads, depth, *work) for threads, depth, work in cells]
    print(json.dumps(rows, indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
