"""What stays cached: pinned prefixes, preempted streams, and prompts that are read beside other requests."""

import itertools
import random

import pytest

import foretree
from foretree.runtime.cache.keys import CacheKey
from support import (
    CONTEXT,
    fix_latency,
    on_every_backend,
    outcome,
    prefilled,
    quick,
    random_tokens,
    together,
    tokens_of,
    watch_passes,
)

OPTIONS = {"max_tokens": 12, "ignore_eos": True, "temperature": 1, "seed": 2, "logprobs": 1}
DRAFTED = OPTIONS | {"drafter": "model", "tree": (2, 1)}
FIRST, SECOND = random_tokens(100, seed=1), random_tokens(100, seed=2)


def reused(model, prompt):
    return model.generate([*prompt, 5], max_tokens=1, drafter="off").stats.reused_tokens


@on_every_backend
@pytest.mark.parametrize("max_sequences", [1, 2, 8])
@pytest.mark.parametrize("loaded", [False, True])
def test_a_pinned_prefix_survives_all_else(bundle, backend, model, tmp_path, max_sequences, loaded):
    expected = model.generate([*FIRST, 5], **DRAFTED)
    for name, prompt in ("first", FIRST), ("second", SECOND):
        model.save_prefix(prompt, tmp_path / name)
    with foretree.load(bundle, backend=backend, max_sequences=max_sequences) as shared:
        shared.load_prefix(tmp_path / "first") if loaded else shared.pin_prefix(FIRST)
        for other in (
            lambda: shared.load_prefix(tmp_path / "second"),
            lambda: shared.score(random_tokens(200)),
            lambda: [shared.generate(random_tokens(40, seed), **DRAFTED) for seed in range(10, 20)],
            lambda: shared.generate(FIRST[:70], **DRAFTED),
            lambda: shared.save_prefix(random_tokens(9), tmp_path / "third"),
        ):
            other()
            draft = watch_passes(shared, "draft")
            result = shared.generate([*FIRST, 5], **DRAFTED)
            assert (outcome(result), result.stats.reused_tokens) == (outcome(expected), 100)
            assert result.stats.accepted == expected.stats.accepted and prefilled(draft) < 15
        assert reused(shared, SECOND) == 100


def test_unpinning_and_resetting_let_a_prefix_go(model, caplog):
    for let_go in lambda: model.unpin_prefix(FIRST), model.unpin_prefix, model.reset:
        model.pin_prefix(FIRST)
        let_go()
        assert (reused(model, SECOND), reused(model, FIRST)) == (0, 0)
    assert caplog.messages == []
    model.unpin_prefix(SECOND)
    assert caplog.messages == ["no such prefix is pinned"]


def test_past_the_room_the_least_recently_used_pin_goes_and_is_logged(model, caplog):
    prompts = [random_tokens(CONTEXT // 3, seed) for seed in range(5)]
    for prompt in prompts:
        model.pin_prefix(prompt)
    assert "unpinned, for lack of room" in caplog.text
    assert [reused(model, prompts[at]) for at in (4, 3, 2, 0)] == [100, 100, 100, 0]


def test_an_empty_cache_is_used_before_any_text_is_evicted(bundle):
    with foretree.load(bundle, max_sequences=3) as model:
        model.generate(FIRST, **OPTIONS)
        model.score(SECOND)
        model.generate(random_tokens(30, seed=3), **OPTIONS)
        assert reused(model, FIRST) == 100


@on_every_backend
def test_streams_that_are_read_in_turn_are_prefilled_once(model):
    options = OPTIONS | {"max_tokens": 150, "drafter": "model", "tree": (1,)}
    expected = [model.generate(prompt, **options).tokens for prompt in (FIRST, SECOND)]
    model.reset()
    target, draft = watch_passes(model), watch_passes(model, "draft")
    rounds = list(itertools.zip_longest(model.stream(FIRST, **options), model.stream(SECOND, **options)))
    assert [tokens_of(filter(None, chunks)) for chunks in zip(*rounds, strict=True)] == expected
    assert prefilled(target) == 2 * 99
    assert prefilled(draft) < 2 * 99 + 2 * len(rounds) + 60


def test_a_paused_stream_is_not_prefilled_again_after_a_score(model):
    stream = model.stream(FIRST, drafter="off", **OPTIONS)
    start = next(stream).tokens
    model.score(SECOND)
    passes = watch_passes(model)
    assert start + tokens_of(stream) == model.generate(FIRST, **OPTIONS).tokens
    assert prefilled(passes) == 0


@on_every_backend
@pytest.mark.parametrize(
    ("seconds", "chunk"), [(lambda rows: max(4, rows), 32), (lambda rows: 1, 128 - 5)], ids=["cpu-like", "gpu-like"]
)
def test_a_prompt_is_read_in_the_passes_of_a_decoding_neighbour(bundle, backend, model, monkeypatch, seconds, chunk):
    calls = [([5, 6], DRAFTED | {"max_tokens": 60}), (random_tokens(280), DRAFTED)]
    expected = [outcome(model.generate(prompt, **options)) for prompt, options in calls]
    fix_latency(monkeypatch, seconds)
    with foretree.load(bundle, backend=backend, max_sequences=2) as shared:
        passes = watch_passes(shared)
        assert list(map(outcome, together(shared, *calls))) == expected
    assert [(prefilled([rows]), len(rows)) for rows in passes[1:3]] == [(chunk, chunk + 5)] * 2


def test_a_short_prompt_does_not_wait_for_a_long_one(bundle):
    with foretree.load(bundle, max_sequences=2) as model:
        passes = watch_passes(model)
        together(model, (random_tokens(280), OPTIONS), ([5, 6], OPTIONS))
    assert len(passes[0]) == 2


def test_keys_with_other_digests_share_nothing():
    assert CacheKey([1, 2, 3], b"a").shared_length(CacheKey([1, 2, 4, 5], b"a")) == 2
    assert CacheKey([1, 2, 3], b"a").shared_length(CacheKey([1, 2, 3], b"b")) == 0


@on_every_backend
@pytest.mark.parametrize("max_sequences", quick([1, 3], 3))
def test_no_order_of_calls_changes_a_result(bundle, backend, model, tmp_path, max_sequences):
    chooser, stems, streams = random.Random(max_sequences), [random_tokens(200, seed) for seed in range(3)], []

    def prompt():
        return chooser.choice(stems)[: chooser.randrange(1, 200)] + random_tokens(chooser.randrange(3), seed=9)

    def cold(tokens, **changes):
        model.reset()
        return model.generate(tokens, **OPTIONS | changes, drafter="off")

    with foretree.load(bundle, backend=backend, max_sequences=max_sequences) as shared:
        shared.save_prefix(stems[0][:77], tmp_path / "prefix")
        for _ in range(120):
            match chooser.choice(["generate"] * 3 + ["read"] * 4 + ["stream", "pin", "unpin", "score", "load"]):
                case "generate":
                    assert outcome(shared.generate(tokens := prompt(), **DRAFTED)) == outcome(cold(tokens))
                case "stream":
                    stream = shared.stream(tokens := prompt(), **DRAFTED | {"max_tokens": 70})
                    streams.append((stream, cold(tokens, max_tokens=70).tokens))
                case "read" if streams:
                    stream, left = chooser.choice(streams)
                    read = tokens_of(itertools.islice(stream, 9))
                    assert read == left[: len(read)] and (read or not left)
                    del left[: len(read)]
                case "pin":
                    shared.pin_prefix(prompt())
                case "unpin":
                    shared.unpin_prefix()
                case "score":
                    shared.score(prompt())
                case "load":
                    shared.load_prefix(tmp_path / "prefix")
