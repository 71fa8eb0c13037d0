"""Traces and hooks, against PyTorch's own."""

import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import tokscope
from tokscope import LLM, Capture, SamplingParams, ablate, patch

IDS = [3, 1, 4, 1, 5, 9, 2, 6]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max(), rtol=0)


@pytest.fixture(scope="module")
def small(fixtures):
    return LLM(fixtures / "llama-biased", exact=True)


def test_a_trace_is_pytorchs(llm, fixtures):
    reference = load_file(fixtures / "builtin/trace.safetensors")
    trace = llm.trace(reference["tokens"][:20])
    assert set(trace) == set(llm.hooks()) == set(reference) - {"tokens", "positions"}
    for name, array in trace.items():
        assert (array.dtype, array.shape) == (np.float32, (20, llm.hooks()[name]))
        close(array, reference[name][:20])
    some = llm.trace(trace.tokens, ["layers.{0,1}.q", "embed"])
    assert list(some) == ["embed", "layers.0.q", "layers.1.q"]
    assert np.array_equal(some["layers.1.q"], trace["layers.1.q"])
    assert pickle.loads(pickle.dumps(some)).tokens == trace.tokens


def in_place(name, x):
    x[:, 24:48] = 0


@pytest.mark.parametrize(
    "hook",
    [
        ablate(slice(24, 48)),
        ablate(range(24, 48), positions=range(8)),
        in_place,
        lambda name, x: x * (np.arange(144) // 24 != 1),
        lambda name, x: torch.tensor(x, requires_grad=True) * (torch.arange(144) // 24 != 1),
    ],
)
def test_an_ablated_head_gives_pytorchs_logits(small, torch_model, hook):
    def theirs(_, inputs):
        inputs[0][..., 24:48] = 0

    with (
        torch.no_grad(),
        torch_model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(theirs),
    ):
        expected = torch_model(torch.tensor([IDS])).logits[0].numpy()
    trace = small.trace(IDS, hooks={"layers.1.attn": hook})
    close(trace["logits"], expected)
    assert not trace["layers.1.attn"][:, 24:48].any()
    assert np.abs(small.trace(IDS)["logits"] - expected).max() > 0.01


def test_a_long_trace_calls_each_hook_once(llm):
    shapes = []
    llm.trace([5] * 200, "embed", hooks={"{layers.0.q,logits}": lambda _, x: shapes.append(len(x))})
    assert shapes == [200, 200]


def test_hooks_during_generation_see_and_change_what_a_trace_does(llm):
    capture = Capture()
    hooks = {"layers.0.attn": ablate(positions=[1, 4]), "layers.*.resid_post": capture}
    done = llm.generate(["The fox", "Once upon a time"], GREEDY, hooks=hooks)
    assert done[0].tokens != llm.generate("The fox", GREEDY)[0].tokens
    for index, it in enumerate(done):
        fed = it.prompt_tokens + it.tokens[:-1]
        trace = llm.trace(fed, hooks={"layers.0.attn": ablate(positions=[1, 4])})
        assert trace["logits"][-6:].argmax(-1).tolist() == it.tokens
        for name, array in capture.of_prompt(index).items():
            assert np.array_equal(array, trace[name])
    assert list(capture) == list(llm.hooks("layers.*.resid_post"))


def test_a_hook_is_told_its_rows(llm):
    seen = []

    def hook(name, x, positions, tokens, prompt_index):
        seen.extend(zip([prompt_index] * len(x), positions, tokens))

    [_, done] = llm.generate([[7], IDS], GREEDY, hooks={"embed": hook})
    assert [it[1:] for it in seen if it[0] == 1] == list(enumerate(IDS + done.tokens[:-1]))


def test_replaced_logits_choose_the_token(llm):
    only = lambda name, x: np.where(np.arange(x.shape[1]) == 77, 1.0, 0) + 0 * x  # noqa: E731
    assert llm.generate("The", GREEDY, hooks={"logits": only})[0].tokens == [77] * 6


def test_a_patch_takes_the_other_runs_rows(llm):
    source, name = llm.trace(IDS), "layers.0.resid_post"
    plain = llm.trace(IDS[::-1])[name]
    patched = llm.trace(IDS[::-1], hooks={name: patch(source, [0, 2], positions=[1, -1])})[name]
    for row in [1, -1]:
        plain[row, [0, 2]] = source[name][row, [0, 2]]
    assert np.array_equal(patched, plain)
    whole = llm.trace(IDS[::-1], hooks={name: patch(source)})
    assert np.array_equal(whole["logits"], source["logits"])


@pytest.mark.parametrize(
    ("positions", "rows"),
    [
        (3, [3]),
        ([0, -1], [0, 7]),
        (np.array(IDS) == 1, [1, 3]),
        ([token == 9 for token in IDS], [5]),
        (torch.tensor(2), [2]),
        (slice(6, None), [6, 7]),
        (slice(-3, -1), [5, 6]),
        (slice(None, None, 4), [0, 4]),
    ],
)
def test_positions_are_chosen_as_numpy_does(llm, positions, rows):
    plain, zeros = llm.trace(IDS, "embed")["embed"], {"embed": np.zeros((8, 256))}
    for hook in [ablate(positions=positions), patch(zeros, positions=positions)]:
        capture = Capture()
        hook = pickle.loads(pickle.dumps(hook))
        llm.generate(IDS, SamplingParams(max_tokens=1), hooks={"embed": hook, "emb*": capture})
        for found in [llm.trace(IDS, "embed", hooks={"embed": hook}), capture]:
            assert np.flatnonzero((found["embed"] != plain).any(1)).tolist() == rows


def test_a_patch_from_the_end_joins_prompts_of_different_lengths(llm):
    source = llm.trace(IDS)
    for other in [[9, 9], [9] * 20]:
        patched = llm.trace(other, hooks={"final_norm": patch(source, positions=-1)})
        assert np.array_equal(patched["logits"][-1], source["logits"][-1])
        assert np.array_equal(patched["logits"][:-1], llm.trace(other)["logits"][:-1])


def test_a_batchs_capture_patches_prompt_by_prompt_from_each_prompts_end(llm):
    clean, prompts = Capture(), [IDS, IDS[:3]]
    expected = llm.generate(prompts, GREEDY, hooks={"final_norm": clean})
    assert expected[0].tokens[0] != expected[1].tokens[0]
    hooks = {"final_norm": patch(clean, positions=slice(-1, None))}
    patched = llm.generate([[9] * 5, [9] * 12], GREEDY, hooks=hooks)
    assert [it.tokens for it in patched] == [it.tokens for it in expected]


def test_a_patch_leaves_what_a_slice_excludes(llm):
    ones = {"embed": np.ones((11, 256))}
    found = llm.trace(IDS, hooks={"embed": patch(ones, positions=slice(None, -1))})["embed"]
    assert (found == 1).all(1).tolist() == [True] * 7 + [False]
    with pytest.raises(tokscope.HookError, match="-50"):
        llm.generate(IDS, hooks={"embed": ablate(positions=-50)})


def test_an_array_that_was_kept_stays_as_it_was(llm):
    kept = []
    llm.trace(IDS, hooks={"embed": lambda name, x: kept.append(x), "emb?d": ablate()})
    assert np.array_equal(kept[0], llm.trace(IDS)["embed"])


def test_an_open_stream_does_not_write_into_a_later_capture(llm):
    capture = Capture()
    hooks = {"embed": capture, "layers.0.q": capture}
    earlier = llm.stream([7], GREEDY, hooks=hooks)
    llm.trace(IDS, hooks=hooks)
    list(earlier)
    assert np.array_equal(capture["embed"], llm.trace(IDS)["embed"]) and len(capture) == 2


def test_a_capture_knows_its_positions_and_holds_one_run(llm):
    capture = Capture()
    llm.generate([IDS, IDS], GREEDY, hooks={"final_norm": capture})
    [done] = llm.generate(IDS, GREEDY, hooks={"final_norm": capture})
    assert capture.positions("final_norm").tolist() == list(range(7, 13))
    fed = IDS + done.tokens
    again = llm.trace(fed, "logits", hooks={"final_norm": patch(capture)})
    assert np.array_equal(again["logits"], llm.trace(fed)["logits"])
    with pytest.raises(tokscope.ArgumentError, match="prompt 1"):
        capture.of_prompt(1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ablate(slice(9000, 9064)),
        lambda: ablate(slice(250, 260)),
        lambda: ablate(positions=8),
        lambda: ablate(positions=1.5),
        lambda: ablate(positions=[]),
        lambda: ablate(positions=[True, False]),
        lambda: ablate(value=None),
        lambda: ablate([1, 2], value=[1, 2, 3]),
        lambda: patch({"embed": np.ones((2, 256))}, positions=5),
    ],
)
def test_a_choice_that_misses_is_an_error(llm, make):
    with pytest.raises(tokscope.TokscopeError, match="`(columns|positions|value)`"):
        llm.trace(IDS, hooks={"embed": make()})


def test_hooks_in_the_place_of_names_are_refused(llm):
    with pytest.raises(tokscope.ArgumentError, match="hooks="):
        llm.trace(IDS, {"embed": ablate()})


def test_a_hooks_stop_iteration_does_not_pass_for_the_end(llm):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(llm.stream("The", hooks={"embed": lambda name, x: next(iter([]))}))


def test_an_interrupt_in_another_requests_hook_reaches_the_caller(llm):
    def hook(name, x, positions):
        if positions[0] > 0:
            raise KeyboardInterrupt

    other = llm.stream("The", GREEDY, hooks={"embed": hook})
    next(other)
    with pytest.raises(KeyboardInterrupt):
        llm.generate("The", GREEDY)
    with pytest.raises(tokscope.HookError, match="interrupted"):
        list(other)


def test_a_stream_in_a_cycle_is_collected(llm):
    class Owner:
        def hook(self, name, x):
            pass

    owner = Owner()
    owner.stream = llm.stream("The", hooks={"embed": owner.hook})
    next(owner.stream)
    watched = weakref.ref(owner)
    del owner
    gc.collect()
    assert watched() is None


class Mine(Exception):
    pass


@pytest.mark.parametrize("method", ["trace", "generate", "stream"])
@pytest.mark.parametrize("exception", [Mine("mine"), KeyboardInterrupt()])
def test_a_hooks_exception_is_passed_on_and_the_model_goes_on(llm, method, exception):
    def hook(name, x):
        x[:] = 9
        raise exception

    before = llm.generate("Once upon", GREEDY)[0].tokens
    with pytest.raises(type(exception)) as caught:
        list(getattr(llm, method)("Once upon", hooks={"layers.1.k": hook}))
    assert caught.value is exception
    assert "hook" in [entry.name for entry in caught.traceback]
    assert llm.generate("Once upon", GREEDY)[0].tokens == before


def test_one_prompts_exception_ends_its_batch(llm):
    calls = []

    def hook(name, x, prompt_index):
        calls.append(prompt_index)
        if prompt_index == 2:
            raise Mine

    with pytest.raises(Mine):
        llm.generate(["a", "b", "c"], SamplingParams(ignore_eos=True), hooks={"embed": hook})
    llm.generate("The", GREEDY)
    assert calls == [0, 1, 2]


def test_a_stream_that_has_failed_is_over(llm):
    stream = llm.stream("The", hooks={"embed": lambda name, x: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        next(stream)
    assert list(stream) == []


@pytest.mark.parametrize(
    ("hooks", "error", "words"),
    [
        ({"layers.99.attn": ablate()}, tokscope.ArgumentError, "matches no hook"),
        ({"embed": 0}, tokscope.ArgumentError, "a function"),
        ([ablate()], tokscope.ArgumentError, "a dict"),
        ({"embed": lambda name, x: x[0]}, tokscope.HookError, r"embed returned .* shape \[256\]"),
        ({"embed": lambda name, x: "text"}, tokscope.HookError, "'text'"),
        ({"embed": lambda name, x: [[1], [2, 3]]}, tokscope.HookError, "embed"),
        ({"embed": lambda name, x, positions=(2,): x}, tokscope.ArgumentError, "rename"),
        ({"embed": patch({})}, tokscope.HookError, "has no embed"),
    ],
)
def test_a_bad_hook_is_named(llm, hooks, error, words):
    with pytest.raises(error, match=words):
        llm.trace(IDS, hooks=hooks)


def test_a_hook_may_tokenize_but_not_run_its_model(llm):
    words = []
    llm.trace("The", hooks={"embed": lambda name, x, tokens: words.append(llm.detokenize(tokens))})
    assert words == ["The"]
    for inner in [llm.trace, llm.generate, lambda _: llm.close()]:
        with pytest.raises(tokscope.BusyError):
            llm.generate("The", hooks={"embed": lambda name, x, inner=inner: inner("a")})
    assert llm.generate("Once upon", GREEDY)[0].text.startswith(" a time")


def test_threads_with_hooks_share_a_model(llm):
    expected = llm.generate("The fox", GREEDY, hooks={"layers.0.attn": ablate()})[0].tokens
    found = []

    def work():
        for _ in range(20):
            found.append(
                llm.generate("The fox", GREEDY, hooks={"layers.0.attn": ablate()})[0].tokens
            )
            llm.trace("Once", hooks={"layers.*.q": ablate()})

    threads = [threading.Thread(target=work, daemon=True) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert found == [expected] * 80
