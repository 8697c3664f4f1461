"""Recurrent state cannot be cut back. Whatever is reused, rolled back or swapped, the text is that of a cold run."""

import random

import numpy as np
import pytest

import foretree
from foretree.export import export
from foretree.runtime.cache import hybrid, snapshots
from foretree.runtime.cache.keys import CacheKey
from foretree.runtime.model import internals_of
from support import (
    FAMILIES,
    RECURRENT,
    Oracle,
    RandomTrees,
    blurred,
    interrupted_at,
    on_every_backend,
    outcome,
    quick,
    random_tokens,
    save,
    tiny_model,
    together,
)

END = 0
OPTIONS = {"max_tokens": 20, "ignore_eos": True, "temperature": 1, "seed": 2, "logprobs": 1, "tree": (2, 1, 1)}
SYSTEM = [*random_tokens(70), END]


def turn(seed, length=30):
    return [*random_tokens(length, seed), END, 1, 9]


@pytest.fixture
def bundle(request, families):
    return families(getattr(request, "param", "qwen3_5_text"), "none")[1]


@pytest.fixture
def cold(bundle, backend):
    with foretree.load(bundle, backend=backend) as other:

        def generate(prompt, **changes):
            other.reset()
            return other.generate(prompt, **OPTIONS | {"drafter": "off", "tree": None} | changes)

        yield generate


def drafted(model, cold, prompt, **changes):
    """Checks the answer, and returns it."""
    expected = cold(prompt, **changes)
    result = model.generate(prompt, drafter=RandomTrees(expected.tokens), **OPTIONS | changes)
    assert outcome(result) == outcome(expected)
    return result


@on_every_backend
@pytest.mark.parametrize("bundle", quick(RECURRENT, "qwen3_5_text"), indirect=True)
def test_a_further_or_edited_turn_resumes_from_a_snapshot(model, cold):
    first = SYSTEM + turn(1)
    history = [*first, *drafted(model, cold, first).tokens, END]
    for prompt, reused in [
        (history + turn(2), len(history) - 2),  # the state is still there
        (history + turn(2), len(history) + 31),  # once more: from the end of the last message
        (history + turn(3), len(history)),  # that message is edited
        (first + turn(4), len(first) - 2),  # a template has dropped part of the answer
        (SYSTEM + turn(5), len(SYSTEM)),  # another conversation
        (SYSTEM[:50] + turn(6), 0),
        (SYSTEM[:50] + turn(7), 50),  # where prompts have parted before
    ]:
        assert drafted(model, cold, prompt).stats.reused_tokens == reused


@on_every_backend
def test_a_stop_inside_an_accepted_path_leaves_the_state_of_what_was_emitted(model, cold):
    answer = cold(SYSTEM).tokens
    options = OPTIONS | {"stop_token_ids": [answer[4]], "tree": (1,) * 12}
    result = model.generate(SYSTEM, drafter=Oracle(answer), **options)
    assert (result.tokens, result.stats.rounds) == (answer[:5], 2) and result.stats.drafted > 4
    assert drafted(model, cold, SYSTEM + result.tokens + turn(1)).stats.reused_tokens == len(SYSTEM) + 4


def test_a_grammar_with_its_forced_tokens(model, cold):
    options = {"regex": r"the (cat|mat) sat on [a-z]{4} then there", "ignore_eos": False, "max_tokens": 40}
    result = model.generate(SYSTEM, **OPTIONS | options | {"tree": None})
    assert outcome(result) == outcome(cold(SYSTEM, **options)) and result.text.endswith("then there")


@on_every_backend
@pytest.mark.parametrize("length", [1, 150])
def test_a_saved_prefix_serves_the_next_start(bundle, backend, model, cold, tmp_path, length):
    prefix = random_tokens(length)
    model.save_prefix(prefix, tmp_path / "prefix")
    with foretree.load(bundle, backend=backend, context=200) as later:
        later.load_prefix(tmp_path / "prefix")
        for seed in range(2 * snapshots.MOST if backend == "cpu" else 1):  # it is pinned, so these do not evict it
            later.generate(turn(seed + 1, 3), max_tokens=1)
        assert drafted(later, cold, [*prefix, 4, 5]).stats.reused_tokens == length
        assert drafted(later, cold, prefix).stats.reused_tokens == length - 1


@on_every_backend
def test_a_batch_shares_its_start_and_streams_are_preempted(bundle, backend, cold):
    prompts = [SYSTEM * 2 + turn(seed, 5 + 20 * seed) for seed in range(3)]
    expected = list(map(cold, prompts))
    with foretree.load(bundle, backend=backend, max_sequences=3) as shared:
        calls = (OPTIONS | {"drafter": RandomTrees(own.tokens)} for own in expected)
        results = together(shared, *zip(prompts, calls, strict=True))
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert sorted(result.stats.reused_tokens for result in results) == [0, 142, 142]
    with foretree.load(bundle, backend=backend) as single:
        streams = [single.stream(prompt, **OPTIONS | {"drafter": "off", "tree": None}) for prompt in prompts]
        by_step = [[chunk.tokens[0] for chunk in chunks] for chunks in zip(*streams, strict=True)]
    assert np.transpose(by_step).tolist() == [own.tokens for own in expected]


@pytest.mark.parametrize("bundle", quick(["qwen3_5_text", "lfm3"], "qwen3_5_text"), indirect=True)
@pytest.mark.parametrize("sequences", [1, 2])
def test_any_order_of_prompts_pins_and_paused_streams(bundle, cold, monkeypatch, sequences):
    monkeypatch.setattr(hybrid, "PERIOD", 37)
    monkeypatch.setattr(snapshots, "MOST", 3)
    monkeypatch.setattr("foretree.runtime.cache.windows.KEPT_START", 32)
    monkeypatch.setattr("foretree.runtime.cache.windows.KEPT_STRETCH", 32)
    chooser, texts, paused, reused = random.Random(sequences), [SYSTEM], [], 0
    with foretree.load(bundle, max_sequences=sequences) as model:
        for step in range(50):
            earlier = chooser.choice(texts[-4:])
            prompt = earlier[: chooser.choice([200, chooser.randrange(200)])] + turn(step, chooser.randrange(40))
            if (action := chooser.random()) < 0.15:
                model.pin_prefix(prompt)
            elif action < 0.35:
                stream = model.stream(prompt, **OPTIONS)
                paused.append((prompt, list(next(stream).tokens), stream))
            else:
                result = drafted(model, cold, prompt)
                prompt, reused = prompt + result.tokens, reused + result.stats.reused_tokens
            texts.append(prompt)
        for prompt, tokens, stream in paused:
            assert tokens + [token for chunk in stream for token in chunk.tokens] == cold(prompt).tokens
    assert reused > 1000


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a generator that is being freed
@pytest.mark.parametrize("stride", quick([83, 11], 83))
def test_ctrl_c_on_any_line_leaves_no_wrong_state(bundle, cold, stride):
    first, second = SYSTEM[-9:] + turn(1, 4), SYSTEM[-9:] + turn(2, 4)
    options, line = OPTIONS | {"max_tokens": 4, "drafter": "off", "tree": None}, 0
    expected = [cold(prompt, max_tokens=4).tokens for prompt in (first, second)]
    with foretree.load(bundle, max_sequences=2) as model:
        while True:
            neighbour = model.stream(first, **options)
            tokens = list(next(neighbour).tokens)
            was_interrupted = interrupted_at(line := line + stride, lambda: model.generate(second, **options))
            assert tokens + [token for chunk in neighbour for token in chunk.tokens] == expected[0]
            assert model.generate(second, **options).tokens == expected[1]
            if not was_interrupted:
                break
            model.reset()
    assert line > 1000


def test_a_pass_that_fails_after_it_changed_the_state(model, cold):
    target, calls = internals_of(model).loop.target, iter(range(100))

    def fail_once(graph):
        graph()
        if next(calls) == 5:
            raise foretree.EngineError("planted")

    target._passes = [lambda graph=graph: fail_once(graph) for graph in target._passes]
    assert outcome(model.generate(SYSTEM, **OPTIONS | {"drafter": "off", "tree": None})) == outcome(cold(SYSTEM))


def test_the_snapshot_that_spares_least_for_its_age_makes_room(monkeypatch):
    monkeypatch.setattr(snapshots, "MOST", 3)
    kept, text = snapshots.Snapshots(1, 1, list), CacheKey(list(range(900)))
    for length in 500, 510, 700, 900:
        kept.add(snapshots.Snapshot(CacheKey(text.tokens[:length]), {}), lambda _: True)
    assert [snapshot.length for snapshot in kept.within(text, 900)] == [500, 700, 900]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("pair"), {"family": "qwen3_5_text", **FAMILIES["qwen3_5_text"]}
    target = tiny_model(**settings)
    checkpoints = save(target, folder / "target"), save(blurred(target, **settings), folder / "draft")
    options = {"quant": "none", "backend": "cpu,onnx", "precision": "fp32", "progress": False}
    return export(checkpoints[0], folder / "bundle", draft=checkpoints[1], **options)


@pytest.mark.slow
@on_every_backend
def test_a_recurrent_draft_guesses_from_the_state_of_each_path(pair, backend, cold):
    prompts, options = [SYSTEM + turn(seed) for seed in range(2)], OPTIONS | {"drafter": "model", "max_tokens": 60}
    with foretree.load(pair, backend=backend, max_sequences=2) as model:
        results = together(model, *((prompt, options) for prompt in prompts))
        draft = internals_of(model).runners["draft"]
        for cache in draft.kv_cache.sequences:
            tokens = [*cache.tokens, 5]
            draft.prefill(cache, [5], picks=1)
            warm = draft.buffers["logits"].fetch(0).copy()
            draft.kv_cache.rewind(cache, 0)
            draft.prefill(cache, tokens, picks=1)
            assert len(tokens) > 150
            np.testing.assert_allclose(warm, draft.buffers["logits"].fetch(0), atol=0 if backend == "cpu" else 1e-3)
    assert list(map(outcome, results)) == [outcome(cold(prompt, max_tokens=60)) for prompt in prompts]
    assert all(result.stats.accepted > 25 for result in results)
