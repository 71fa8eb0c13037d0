"""Shows where a model carries a fact, by activation patching.

Two prompts differ in one word. The second is run with one of the first's activations in place, and
the table says how far that moves the answer back to the first's: 0% not at all, 100% all the way.

    python activation_patching.py [MODEL]
"""

from __future__ import annotations

import sys

from tokscope import LLM, Hook, patch

CLEAN, CORRUPTED = "The capital of France is", "The capital of Italy is"
ANSWERS = [" Paris", " Rome"]


def restored(llm: LLM, layer_step: int = 3) -> dict[str, list[float]]:
    """For the residual stream after some layers, the share that each position restores."""
    right, wrong = (llm.tokenize(text, add_special_tokens=False)[0] for text in ANSWERS)

    def preference(prompt: str, hooks: dict[str, Hook]) -> float:
        logits = llm.trace(prompt, "logits", hooks=hooks)["logits"][-1]
        return float(logits[right] - logits[wrong])

    clean = llm.trace(CLEAN, "layers.*.resid_post")
    high, low = preference(CLEAN, {}), preference(CORRUPTED, {})
    return {
        name: [
            (preference(CORRUPTED, {name: patch(clean, positions=position)}) - low) / (high - low)
            for position in range(len(clean.tokens))
        ]
        for name in list(clean)[::layer_step]
    }


if __name__ == "__main__":
    llm = LLM(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct", exact=True)
    print(" " * 22, *(f"{llm.detokenize([token]):>9}" for token in llm.tokenize(CLEAN)))
    for name, shares in restored(llm).items():
        print(f"{name:22}", *(f"{share:9.0%}" for share in shares))
