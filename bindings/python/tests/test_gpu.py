"""`device="gpu"`, against PyTorch's trace of the built-in model."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tokscope import LLM, DeviceError, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:.*is emulated on the CPU")


def test_a_gpu_traces_generates_and_takes_hooks(llm, builtin, fixtures):
    gpu = LLM(builtin, device="gpu", exact=True)
    assert (gpu.device, llm.device) == ("gpu:0", "cpu")
    reference = load_file(fixtures / "builtin/trace.safetensors")
    tokens = reference["tokens"][:20]
    np.testing.assert_allclose(gpu.trace(tokens)["logits"], reference["logits"][:20], atol=1e-3)

    greedy, prompts = SamplingParams(temperature=0, max_tokens=8), ["Once upon", "The fox"]
    for hooks in [None, {"layers.0.attn": lambda name, x: x * 0}]:
        found, expected = (it.generate(prompts, greedy, hooks=hooks) for it in [gpu, llm])
        assert [it.tokens for it in found] == [it.tokens for it in expected]
    with pytest.raises(DeviceError, match="choose from: gpu:0"):
        LLM(builtin, device="gpu:99")
