"""Generating, against PyTorch's trace of the built-in model and against the command."""

import gc
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydantic
import pytest
import torch
from safetensors.numpy import load_file

import tokscope
from tokscope import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=12)
PROMPTS = ["Once upon", "The fox", "A long time ago, a", "Once upon a time there"]
HELLO = [{"role": "user", "content": "Hello"}]

pytestmark = pytest.mark.filterwarnings("ignore:the model has no chat template")


def test_tokens_are_the_commands(llm, builtin, environment):
    flags = ["--exact", "--seed", "7", "-n", "20", "--json", "-p", "The fox"]
    command = [sys.executable, "-m", "tokscope", "run", "-m", builtin, *flags]
    theirs = json.loads(subprocess.check_output(command, env=environment))
    [ours] = llm.generate("The fox", SamplingParams(seed=7, max_tokens=20))
    assert (ours.text, ours.tokens) == (theirs["text"], theirs["tokens"])
    assert ours.prompt_tokens == theirs["prompt_tokens"] == llm.tokenize("The fox")
    assert (ours.finish_reason, ours.seed) == ("length", 7)


def test_log_probabilities_are_pytorchs(llm, fixtures):
    reference = load_file(fixtures / "builtin/trace.safetensors")
    # The trace's last tokens are at far positions.
    tokens = reference["tokens"][:20]
    expected = torch.tensor(reference["logits"][:20]).log_softmax(-1).numpy()
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=3, prompt_logprobs=0)
    [done] = llm.generate(tokens, params)
    assert [it.token for it in done.prompt_logprobs] == tokens[1:].tolist()
    found = [it.logprob for it in done.prompt_logprobs]
    np.testing.assert_allclose(found, expected[np.arange(19), tokens[1:]], atol=1e-4)
    [first] = done.logprobs
    assert [it.token for it in first.top] == np.argsort(-expected[-1])[:3].tolist()
    assert first.logprob == first.top[0].logprob == pytest.approx(expected[-1].max(), abs=1e-4)


def test_a_batch_and_threads_give_what_each_prompt_does_alone(llm):
    alone = [llm.generate(prompt, GREEDY)[0].tokens for prompt in PROMPTS]
    assert len({tuple(it) for it in alone}) == len(PROMPTS)
    assert [it.tokens for it in llm.generate(PROMPTS * 10, GREEDY)] == alone * 10
    with ThreadPoolExecutor(4) as pool:
        together = pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0].tokens, PROMPTS * 10)
        assert list(together) == alone * 10


def test_prompts_come_in_many_forms(llm):
    ids = llm.tokenize("The fox")
    expected = llm.generate("The fox", GREEDY)[0].tokens
    arrays = [np.array(ids), np.array([ids]), torch.tensor([ids]), list(np.array(ids))]
    for form in [ids, [ids], tuple(ids), iter(["The fox"]), [np.array(ids)], *arrays]:
        assert [it.tokens for it in llm.generate(form, GREEDY)] == [expected]
    assert llm.generate([]) == []
    each = [SamplingParams(max_tokens=np.int64(count), ignore_eos=True) for count in [1, 3]]
    assert [len(it.tokens) for it in llm.generate(PROMPTS[:2], each)] == [1, 3]
    assert llm.detokenize(llm.tokenize("naïve 灯台")) == "naïve 灯台"


def test_a_completions_seed_repeats_it(llm):
    params = SamplingParams(temperature=2, max_tokens=30)
    first, second = llm.generate(["The", "The"], params)
    assert first.tokens != second.tokens
    params.seed = second.seed
    assert llm.generate("The", params)[0].tokens == second.tokens


def test_stops_and_biases(llm):
    [plain] = llm.generate("Once upon", GREEDY)
    [cut] = llm.generate("Once upon", SamplingParams(temperature=0, stop=" time"))
    assert (cut.text, cut.finish_reason) == (" a", "stop")
    [ended] = llm.generate("Once upon", SamplingParams(0, stop_token_ids=plain.tokens[1:2]))
    assert ended.tokens == plain.tokens[:2]
    banned = SamplingParams(0, 1, logit_bias={plain.tokens[0]: -np.inf})
    assert llm.generate("Once upon", banned)[0].tokens != plain.tokens[:1]


class Lamp(pydantic.BaseModel):
    on: bool
    level: int = pydantic.Field(ge=1, le=5)


@pytest.mark.parametrize(
    "schema", [Lamp, Lamp.model_json_schema(), json.dumps(Lamp.model_json_schema())]
)
def test_an_answer_follows_its_schema(llm, schema):
    params = SamplingParams(json_schema=schema, seed=1)
    for done in [*llm.generate(PROMPTS, params), *llm.chat(HELLO, params)]:
        Lamp.model_validate_json(done.text)
        assert done.finish_reason == "stop"


def test_other_constraints(llm):
    each = [SamplingParams(regex="[0-9]{3}"), SamplingParams(choices=["red", "blue"])]
    digits, colour = llm.generate(PROMPTS[:2], each)
    assert digits.text.isdigit() and len(digits.text) == 3 and colour.text in ["red", "blue"]


def test_a_tool_call_goes_back_into_the_conversation(llm):
    tools = [
        {"type": "function", "function": {"name": "lamp", "parameters": Lamp.model_json_schema()}}
    ]
    [done] = llm.chat(HELLO, SamplingParams(seed=1), tools=tools, tool_choice="lamp")
    [call] = done.tool_calls
    Lamp.model_validate_json(call.arguments)
    assert (call.name, done.finish_reason) == ("lamp", "tool_calls")
    done.message.update(refusal=None, annotations=[])
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is lit."}
    prompt = llm.detokenize(llm.tokenize([*HELLO, done.message, result]))
    assert "It is lit." in prompt and '"level"' in prompt


def test_a_stream_is_the_completion_in_pieces(llm):
    for prompt in ["The fox", HELLO]:
        [whole] = llm.generate(prompt, GREEDY)
        stream = llm.stream(prompt, GREEDY)
        chunks = list(stream)
        assert "".join(it.text for it in chunks) == stream.completion.text == whole.text
        assert [it.token for it in chunks] == whole.tokens
        assert list(stream) == []


def test_streams_take_turns(llm):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    streams = [llm.stream(prompt, params) for prompt in PROMPTS]
    columns = zip(*zip(*streams))
    expected = [it.tokens for it in llm.generate(PROMPTS, params)]
    assert [[chunk.token for chunk in column] for column in columns] == expected


@pytest.mark.parametrize("end", ["cancel", "with", "drop"])
def test_a_stream_that_is_left_stops_running(llm, end):
    calls = []
    stream = llm.stream(
        "The", SamplingParams(ignore_eos=True), hooks={"embed": lambda *_: calls.append(1)}
    )
    first = next(stream)
    if end == "drop":
        del stream
        gc.collect()
    else:
        stream.cancel() if end == "cancel" else stream.__exit__(None, None, None)
        assert list(stream) == []
        assert (stream.completion.finish_reason, stream.completion.tokens) == (
            "cancelled",
            [first.token],
        )
    llm.generate("The fox", GREEDY)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda llm: LLM("no/such/model.gguf"), tokscope.ModelError, "no/such/model.gguf"),
        (lambda llm: LLM("built-in", threads=0), tokscope.ArgumentError, "`threads` is 0"),
        (lambda llm: LLM("built-in", threads=-1), tokscope.ArgumentError, "threads"),
        (lambda llm: LLM("built-in", kernels="fast"), tokscope.ArgumentError, "fast"),
        (
            lambda llm: LLM("built-in", exact=True, kv_type="q8_0"),
            tokscope.ArgumentError,
            "only one",
        ),
        (lambda llm: SamplingParams(temperature=-1), tokscope.ArgumentError, "temperature"),
        (lambda llm: SamplingParams(top_p="high"), tokscope.ArgumentError, "top_p"),
        (lambda llm: SamplingParams(max_tokens=-5), tokscope.ArgumentError, "max_tokens"),
        (lambda llm: SamplingParams(regex="a", choices=["b"]), tokscope.ArgumentError, "give one"),
        (lambda llm: SamplingParams(json_schema="{"), tokscope.ConstraintError, "not JSON"),
        (
            lambda llm: llm.generate("a", SamplingParams(regex="(")),
            tokscope.ConstraintError,
            "constrain",
        ),
        (lambda llm: llm.generate(["a", "a " * 10**5]), tokscope.ContextFullError, "prompt 1"),
        (lambda llm: llm.generate([[1, 10**6]]), tokscope.ArgumentError, "1000000"),
        (lambda llm: llm.generate([[1.5]]), tokscope.ArgumentError, "token ids"),
        (lambda llm: llm.generate(b"bytes"), tokscope.ArgumentError, "token ids"),
        (lambda llm: llm.generate("\ud800"), tokscope.ArgumentError, "surrogate"),
        (lambda llm: llm.generate(PROMPTS, [GREEDY]), tokscope.ArgumentError, "4 prompts"),
        (
            lambda llm: llm.generate("a", {"max_tokens": 1}),
            tokscope.ArgumentError,
            "SamplingParams",
        ),
        (lambda llm: llm.chat([HELLO[0] | {"audio": 1}]), tokscope.ArgumentError, "audio"),
        (
            lambda llm: llm.generate("a", SamplingParams(stop_token_ids=[9999])),
            tokscope.ArgumentError,
            "9999",
        ),
        (lambda llm: llm.chat("Hello"), tokscope.ArgumentError, "role"),
        (lambda llm: llm.chat([{"role": "robot", "content": ""}]), tokscope.ArgumentError, "robot"),
        (lambda llm: llm.chat([{"role": "user"}]), tokscope.ArgumentError, "content"),
        (lambda llm: llm.stream("a", tools=[{"name": "f"}]), tokscope.ArgumentError, "messages"),
        (lambda llm: llm.detokenize([10**6]), tokscope.ArgumentError, "1000000"),
    ],
)
def test_bad_input_is_a_typed_error(llm, call, error, words):
    with pytest.raises(error, match=words):
        call(llm)
    assert llm.generate("Once upon", GREEDY)[0].text.startswith(" a time")


def test_a_closed_model_says_so():
    with LLM("built-in") as llm:
        stream = llm.stream("The")
    for call in [lambda: llm.generate("The"), lambda: llm.trace("The"), lambda: next(stream)]:
        with pytest.raises(tokscope.ArgumentError, match="closed"):
            call()
