"""lm-eval's `local-completions` on a local task, against transformers."""

import pytest
from datasets import Dataset
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from scripts.common import SAMPLE_TEXT, SMOLLM

# The choices of a question share its start, so all but the first meet the prefix cache.
QUESTIONS = [
    ("The capital of France is", ["Paris", "a large banana", "Zürich, naturally"]),
    ("1, 2, 3, 4,", ["5, 6", "9", "five"]),
    ("def add(a, b):\n    return", ["a + b", "None", "日本語 🙂"]),
    # Longer than a page of the cache, and than a step of the prefill.
    (" ".join(SAMPLE_TEXT.read_text().split()[:150]), ["and then", "the end.<|im_end|>", "x"]),
]


def evaluate(server, questions, **task):
    rows = Dataset.from_list([{"question": it, "choices": choices} for it, choices in questions])
    task |= {"task": "local", "custom_dataset": lambda **_: {"test": rows}, "test_split": "test"}
    results = simple_evaluate(
        model="local-completions",
        model_args={"model": SMOLLM, "base_url": f"{server.url}/completions"},
        tasks=[task | {"doc_to_text": "question"}],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    return [it["filtered_resps"] for it in results["samples"]["local"]]


def test_log_likelihoods(exact_server, tokenizer, reference):
    task = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    found = evaluate(exact_server, QUESTIONS, **task, metric_list=[{"metric": "acc"}])
    greedy = set()
    for (question, choices), answers in zip(QUESTIONS, found, strict=True):
        start = len(tokenizer.encode(question))
        for choice, (likelihood, is_greedy) in zip(choices, answers, strict=True):
            tokens = tokenizer.encode(f"{question} {choice}")
            rows, tolerance = reference.log_probabilities(tokens)
            pairs = list(zip(rows[start - 1 : -1], tokens[start:], strict=True))
            expected = sum(row[token].item() for row, token in pairs)
            print(f"off by {abs(likelihood - expected):.1e}, of {tolerance * len(pairs):.1e}")
            assert likelihood == pytest.approx(expected, abs=tolerance * len(pairs))
            assert is_greedy == all(row.argmax() == token for row, token in pairs)
            greedy.add(is_greedy)
    assert greedy == {False, True}


def test_generate_until(exact_server, tokenizer, reference):
    task = {"output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    task |= {"generation_kwargs": {"until": [".", "8"], "max_gen_toks": 12}}
    found = evaluate(exact_server, QUESTIONS[:2], **task, metric_list=[{"metric": "exact_match"}])
    for (question, _), [text] in zip(QUESTIONS[:2], found, strict=True):
        expected = tokenizer.decode(reference.greedy(tokenizer.encode(question), 12))
        assert text == expected.split(".")[0].split("8")[0]
