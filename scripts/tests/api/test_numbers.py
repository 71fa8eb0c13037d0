"""Embeddings, `echo` and `logit_bias` in exact mode, against transformers."""

import base64

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from scripts.api.answers import COMPLETIONS, EMBEDDINGS, ask, ask_all
from scripts.common import SAMPLE_TEXT

PROMPT = "The capital of France is"
# The last is longer than a page of the cache, and than a step of the prefill.
TEXTS = ["Hi", "Grüße aus 東京 🙂", " ".join(SAMPLE_TEXT.read_text().split()[:150])]


def embedding(tokens, dimensions=None):
    def of(model):
        hidden = model.model(torch.tensor([tokens])).last_hidden_state
        return normalize(hidden[0].mean(0)[:dimensions], dim=0)

    return of


def test_embeddings(exact_server, tokenizer, reference):
    tokens = [tokenizer.encode(text) for text in TEXTS]
    # The prefix cache now has this text, but not its hidden states.
    ask(exact_server, COMPLETIONS, {"prompt": TEXTS[-1], "max_tokens": 1})
    answers = ask_all(exact_server, EMBEDDINGS, {"input": TEXTS})
    for answer, ids in zip(answers, tokens, strict=True):
        expected, tolerance = reference.compute(embedding(ids))
        assert answer.numbers[0] == pytest.approx(expected.tolist(), abs=tolerance)
    assert answers[0].last["usage"]["prompt_tokens"] == sum(map(len, tokens))
    assert ask_all(exact_server, EMBEDDINGS, {"input": tokens}) == answers
    assert ask(exact_server, EMBEDDINGS, {"input": tokens[1]}) == answers[1]


def test_a_shortened_embedding_in_base64(exact_server, tokenizer, reference):
    body = {"input": PROMPT, "dimensions": 64, "encoding_format": "base64"}
    found = np.frombuffer(base64.b64decode(ask(exact_server, EMBEDDINGS, body).numbers[0]), "<f4")
    expected, tolerance = reference.compute(embedding(tokenizer.encode(PROMPT), 64))
    assert found.tolist() == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize("more", [0, 3])
@pytest.mark.parametrize("prompt", TEXTS, ids=["one token", "split characters", "long"])
def test_echo(exact_server, tokenizer, reference, prompt, more):
    tokens = tokenizer.encode(prompt)
    tokens += reference.greedy(tokens, more) if more else []
    rows, tolerance = reference.log_probabilities(tokens)
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": more, "temperature": 0}
    answer = ask(exact_server, COMPLETIONS, body)
    assert answer.text == tokenizer.decode(tokens, skip_special_tokens=True)
    expected = [row[token].item() for row, token in zip(rows, tokens[1:], strict=False)]
    assert answer.numbers == pytest.approx([None, *expected], abs=tolerance)
    logprobs = answer.last["choices"][0]["logprobs"]
    assert {len(it) for it in logprobs.values()} == {len(tokens)}
    best = [top and max(top.values()) for top in logprobs["top_logprobs"]]
    assert best == pytest.approx([None, *rows[:-1].amax(1).tolist()], abs=tolerance)
    if answer.text.isascii():
        places = zip(logprobs["tokens"], logprobs["text_offset"], strict=True)
        assert all(answer.text.startswith(token, offset) for token, offset in places)
    assert ask(exact_server, COMPLETIONS, body | {"stream": True}) == answer


def test_a_bias_is_added_to_the_logit(exact_server, tokenizer, reference):
    rows, _ = reference.log_probabilities(tokenizer.encode(PROMPT))
    (high, low), (first, second) = (it.tolist() for it in rows[-1].topk(2))
    for token, bias, winner in [
        (second, high - low - 0.01, first),
        (second, high - low + 0.01, second),
        (first, -100, second),
        (9999, 100, 9999),
    ]:
        body = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logit_bias": {token: bias}}
        assert ask(exact_server, COMPLETIONS, body).text == tokenizer.decode(winner)


def test_a_bias_holds_at_every_step(exact_server, tokenizer, reference):
    tokens = tokenizer.encode(PROMPT)
    bias = dict.fromkeys(reference.greedy(tokens, 6), -5.0)
    expected = reference.greedy(tokens, 10, sequence_bias={(it,): bias[it] for it in bias})
    body = {"prompt": PROMPT, "max_tokens": 10, "temperature": 0, "logit_bias": bias}
    found = ask(exact_server, COMPLETIONS, body).text
    assert found == tokenizer.decode(expected, skip_special_tokens=True)
