"""Runs language models on a CPU, reads and replaces their activations, and verifies ports of them.

from tokscope import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
print(llm.generate(["Hello"], SamplingParams(temperature=0, max_tokens=8))[0].text)
attention = llm.trace("Hello")["layers.3.attn"]
"""

from ._errors import (
    ArgumentError,
    BusyError,
    ConstraintError,
    ContextFullError,
    DataError,
    DeviceError,
    HookError,
    InternalError,
    ModelError,
    TokscopeError,
    TokscopeWarning,
    TrainError,
    VerifyError,
)
from ._evaluate import evaluate
from ._hooks import Hook
from ._ingest import ingest
from ._llm import LLM
from ._native import VERSION
from ._outputs import Chunk, Completion, Logprob, ToolCall, TopLogprob
from ._ready_hooks import Capture, ReadyHook, ablate, patch
from ._report import Failure, Report
from ._requests import SamplingParams
from ._solutions import Candidate, Solution, Step
from ._stream import Stream
from ._sweeps import load_sweep
from ._trace import Trace
from ._train import train
from ._verify import diff, verify

__version__ = VERSION

__all__ = [
    "LLM",
    "ArgumentError",
    "BusyError",
    "Candidate",
    "Capture",
    "Chunk",
    "Completion",
    "ConstraintError",
    "ContextFullError",
    "DataError",
    "DeviceError",
    "Failure",
    "Hook",
    "HookError",
    "InternalError",
    "Logprob",
    "ModelError",
    "ReadyHook",
    "Report",
    "SamplingParams",
    "Solution",
    "Step",
    "Stream",
    "TokscopeError",
    "TokscopeWarning",
    "ToolCall",
    "TopLogprob",
    "Trace",
    "TrainError",
    "VerifyError",
    "ablate",
    "diff",
    "evaluate",
    "ingest",
    "load_sweep",
    "patch",
    "train",
    "verify",
]
