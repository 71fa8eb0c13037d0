"""Times llama-cpp-python, taking llama-bench's flags and printing its JSON."""

import argparse
import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scripts.peers import adapter
from scripts.peers.adapter import fail, random_tokens, require

# The values of ggml_type and of llama_flash_attn_type.
CACHE_TYPES = {"f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "bf16": 30}
FLASH_ATTENTION = {"auto": -1, "0": 0, "off": 0, "1": 1, "on": 1}


class LlamaCpp(adapter.Engine):
    def __init__(self, arguments: argparse.Namespace, threads: int) -> None:
        self.arguments = arguments
        self.threads = threads
        self.llama = require("llama_cpp")
        self.llama.llama_backend_init()
        settings = self.llama.llama_model_default_params()
        settings.n_gpu_layers = 0
        self.model = self.llama.llama_model_load_from_file(os.fsencode(arguments.model), settings)
        if not self.model:
            fail(f"llama.cpp cannot load {arguments.model}")
        vocabulary = self.llama.llama_model_get_vocab(self.model)
        self.vocab_size = self.llama.llama_vocab_n_tokens(vocabulary)

    def describe(self) -> dict[str, Any]:
        description = ctypes.create_string_buffer(256)
        self.llama.llama_model_desc(self.model, description, len(description))
        return {
            "build_commit": f"llama-cpp-python {self.llama.__version__}",
            "cpu_info": self.llama.llama_print_system_info().decode(),
            "gpu_info": "",
            "model_type": description.value.decode(),
            "model_n_params": self.llama.llama_model_n_params(self.model),
            "type_k": self.arguments.cache_type_k,
            "type_v": self.arguments.cache_type_v,
            "flash_attn": FLASH_ATTENTION[self.arguments.flash_attn],
        }

    @contextmanager
    def context(self, length: int) -> Iterator[Any]:
        settings = self.llama.llama_context_default_params()
        settings.n_ctx = length
        settings.n_threads = settings.n_threads_batch = self.threads
        settings.flash_attn_type = FLASH_ATTENTION[self.arguments.flash_attn]
        settings.type_k = CACHE_TYPES[self.arguments.cache_type_k]
        settings.type_v = CACHE_TYPES[self.arguments.cache_type_v]
        # Even with no layer there, a GPU would be given the larger matmuls.
        settings.op_offload = settings.offload_kqv = False
        context = self.llama.llama_init_from_model(self.model, settings)
        if not context:
            fail("llama.cpp refused these settings; a quantized -ctv needs -fa 1")
        yield context
        self.llama.llama_free(context)

    def forward(self, context: Any, batch: Any) -> None:
        if status := self.llama.llama_decode(context, batch):
            fail(f"llama_decode returned {status}")

    def seconds(self, context: Any, count: int, batch_size: int) -> float:
        """The time to decode `count` random tokens, which are drawn before the clock starts."""
        sizes = [min(batch_size, count - start) for start in range(0, count, batch_size)]
        arrays = [
            (self.llama.llama_token * size)(*random_tokens(self.vocab_size, size)) for size in sizes
        ]
        batches = [self.llama.llama_batch_get_one(array, len(array)) for array in arrays]
        started = time.perf_counter()
        for batch in batches:
            self.forward(context, batch)
        self.llama.llama_synchronize(context)
        return time.perf_counter() - started

    def speeds(self, test: adapter.Test, repetitions: int) -> list[float]:
        found = []
        with self.context(test.depth + test.count) as context:
            largest = self.llama.llama_n_batch(context)
            self.seconds(context, test.prompt or 1, largest)
            for _ in range(repetitions):
                # A recurrent model cannot forget only its latest tokens.
                self.llama.llama_memory_clear(self.llama.llama_get_memory(context), False)
                self.seconds(context, test.depth, largest)
                seconds = self.seconds(context, test.count, largest if test.prompt else 1)
                found.append(test.count / seconds)
        return found

    def logits(self, tokens: list[int], first: int, width: int) -> Any:
        array = (self.llama.llama_token * len(tokens))(*tokens)
        wanted = (ctypes.c_int8 * len(tokens))(*(at >= first for at in range(len(tokens))))
        batch = self.llama.llama_batch_get_one(array, len(array))
        batch.logits = wanted
        with self.context(len(tokens)) as context:
            self.forward(context, batch)
            rows = self.llama.llama_get_logits(context)
            shape = (len(tokens) - first, self.vocab_size)
            return require("numpy").ctypeslib.as_array(rows, shape).copy()


def main() -> None:
    parser = adapter.new_parser(__doc__)
    parser.add_argument("-fa", "--flash-attn", choices=FLASH_ATTENTION, default="auto")
    parser.add_argument("-ctk", "--cache-type-k", choices=CACHE_TYPES, default="f16")
    parser.add_argument("-ctv", "--cache-type-v", choices=CACHE_TYPES, default="f16")
    arguments = adapter.parse(parser)
    adapter.run(arguments, lambda threads: LlamaCpp(arguments, threads))


if __name__ == "__main__":
    main()
