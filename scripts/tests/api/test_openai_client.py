"""Drives the real server with OpenAI's client, and holds its answers against transformers."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from scripts.common import SMOLLM

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def client(exact_server):
    # Strict: every answer must fit the client's own types.
    return openai.OpenAI(base_url=exact_server.url, max_retries=0, _strict_response_validation=True)


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(model=SMOLLM, messages=messages, **options)


def test_models(client):
    assert [model.id for model in client.models.list()] == [SMOLLM]
    assert client.models.retrieve(SMOLLM).id == SMOLLM


def test_a_chat_and_its_log_probabilities_are_those_of_transformers(client, tokenizer, reference):
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = reference.single.generate(**prompt, max_new_tokens=12, **options)
    tokens = expected.sequences[0, prompt["input_ids"].shape[1] :]

    answer = chat(client, temperature=0, max_completion_tokens=12, logprobs=True, top_logprobs=3)
    assert answer.choices[0].message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert answer.usage.total_tokens == expected.sequences.shape[1]
    for entry, logits in zip(answer.choices[0].logprobs.content, expected.logits, strict=True):
        values, ids = logits[0].log_softmax(0).topk(3)
        assert [it.token for it in entry.top_logprobs] == [tokenizer.decode(id) for id in ids]
        assert [it.logprob for it in entry.top_logprobs] == pytest.approx(values.tolist(), abs=1e-3)


def test_streamed_choices_add_up_to_the_whole_answer(client):
    options = {"n": 2, "seed": 3, "max_tokens": 16, "presence_penalty": 0.5, "logprobs": True}
    whole = chat(client, **options)
    with client.chat.completions.stream(
        model=SMOLLM, messages=QUESTION, stream_options={"include_usage": True}, **options
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for first, second in zip(whole.choices, streamed.choices, strict=True):
        assert (first.message.content, first.finish_reason) == (
            second.message.content,
            second.finish_reason,
        )
        assert first.logprobs.content == second.logprobs.content
    assert whole.usage.total_tokens == streamed.usage.total_tokens


def test_a_later_turn_finds_the_earlier_ones_cached(client):
    first = chat(client, temperature=0, max_tokens=12)
    more = {"role": "user", "content": [{"type": "text", "text": "And of Spain?"}]}
    second = chat(client, [*QUESTION, first.choices[0].message, more], temperature=0, max_tokens=12)
    assert "Madrid" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_stop_and_are_the_same_among_others(client):
    def complete(prompt, **options):
        return client.completions.create(model=SMOLLM, prompt=prompt, seed=1, **options).choices

    prompts = [f"{number} things that I like:" for number in range(6)]
    alone = [complete(prompt)[0].text for prompt in prompts]
    with ThreadPoolExecutor(6) as pool:
        assert [choices[0].text for choices in pool.map(complete, prompts)] == alone
    assert [choice.text for choice in complete(prompts, logprobs=1)] == alone
    [stopped] = complete("1, 2, 3, 4,", temperature=0, stop=[", 7"])
    assert (stopped.text, stopped.finish_reason) == (" 5, 6", "stop")


def test_errors_have_their_classes_and_fields(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, extra_body={"no_such_field": 1})
    assert refusal.value.param == "no_such_field"
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, [{"role": "user", "content": "word " * 600}], stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
