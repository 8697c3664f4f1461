"""A failure ends the request that caused it, and nothing else."""

import asyncio
import itertools
import logging
import multiprocessing
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import foretree
from foretree.runtime.drafters.lookup.suffix import SuffixDrafter
from foretree.runtime.engines.cpu import span_of
from foretree.runtime.model import internals_of
from foretree.runtime.policy.constants import MAX_DRAFTER_NAMES
from foretree.runtime.request.results import result_of
from support import (
    PROMPT,
    Oracle,
    fix_latency,
    interrupted_at,
    on_every_backend,
    outcome,
    random_tokens,
    together,
    watch_passes,
)

OPTIONS = {"max_tokens": 20, "ignore_eos": True, "temperature": 0.8, "seed": 5}
TREE = {"drafter": "model", "tree": (2, 1)}
POISON = 299  # a token that the tokenizer lacks, and that OPTIONS never lead to


@pytest.fixture
def shared(bundle, backend):
    with foretree.load(bundle, backend=backend, max_sequences=3, threads=1) as loaded:
        yield loaded


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a generator that is being freed
@pytest.mark.parametrize("stride", [61, pytest.param(7, marks=pytest.mark.slow)])
def test_ctrl_c_on_any_line_spares_the_model_and_its_other_requests(bundle, stride):
    other = {**OPTIONS, "max_tokens": 5, "frequency_penalty": 1, "regex": "[a-z]{40}", "stop": "zz", "logprobs": 1}
    other |= {"drafter": ["model", "suffix", "history"], "tree": (1, 1)}
    pinned, own = random_tokens(40), {**OPTIONS, **TREE, "max_tokens": 3}
    with foretree.load(bundle, threads=1, max_sequences=2) as model:
        internals = internals_of(model)
        expected = outcome(model.generate(PROMPT, **other)), outcome(model.generate([*pinned, 7], **own))
        model.pin_prefix(pinned)
        for line in itertools.count(0, stride):
            internals.scheduler.submit(neighbour := internals.requests.build(PROMPT, other))
            if not interrupted_at(line, lambda: (model.generate([5, 6], **own), model.score([8, 9]))):
                break
            after = model.generate([*pinned, 7], **own)
            assert (outcome(result_of(internals.scheduler.run(neighbour))), outcome(after)) == expected, line
            assert after.stats.reused_tokens == 40
    assert line > 2000


def test_an_applications_timeout_reaches_its_caller(model):
    def time_out(*_):
        raise TimeoutError

    class Slow(Oracle):
        def after(self, node):
            signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            model.generate(PROMPT, drafter=Slow([]), tree=(1,), **OPTIONS)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(model.generate(PROMPT, **OPTIONS).tokens) == 20


@on_every_backend
@pytest.mark.parametrize(
    "error", [foretree.EngineError("a fault"), ZeroDivisionError("a fault"), MemoryError("a fault")]
)
def test_a_failing_pass_ends_only_the_request_that_makes_it_fail(shared, caplog, error):
    def fail(rows):
        if any(row.cache.pending.tokens[row.slot] == POISON for row in rows):
            raise error

    expected = outcome(shared.generate(PROMPT, **OPTIONS))
    watch_passes(shared, then=fail)
    wrong = {"drafter": Oracle([POISON] * 20), "tree": (1,)}
    calls = (PROMPT, OPTIONS | TREE), ([5, POISON, 6], OPTIONS), (PROMPT, OPTIONS | wrong)
    first, failed, guessing = together(shared, *calls)
    assert (outcome(first), outcome(guessing)) == (expected, expected)
    assert isinstance(failed, foretree.EngineError) and "a fault" in str(failed)
    assert [record.levelname for record in caplog.records] == ["ERROR"]


def poison_embedding(model, role="target"):
    """As if the token overflowed: its rows get NaN keys, values and logits."""
    runner = internals_of(model).runners[role]

    def poison(rows):
        if bad := [row for row in rows if row.cache.pending.tokens[row.slot] == POISON]:
            for tensor in runner.kv_cache.tensors.values():
                tensor.write(0, np.full(tensor.size, 0xFF, np.uint8))
            runner.buffers["logits"].write(0, np.full(runner.buffers["logits"].size, 0xFF, np.uint8))
        return bad

    watch_passes(model, role, poison)


@pytest.mark.parametrize("backend", ["onnx"], indirect=True)
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 5}, {"verify": "block"}], ids=str)
def test_nan_fails_its_request_and_leaves_the_cache(shared, options):
    expected, scores = outcome(shared.generate(PROMPT, **OPTIONS)), shared.score([5, 6, 7])
    poison_embedding(shared)
    long = [POISON, *random_tokens(200)]  # it strikes in a chunk that has no logits
    for prompt in [5, POISON], long:
        first, failed = together(shared, (PROMPT, OPTIONS | TREE), (prompt, OPTIONS | options))
        assert outcome(first) == expected
        assert isinstance(failed, foretree.EngineError) and "NaN" in str(failed)
    assert outcome(shared.generate(PROMPT, drafter=Oracle([POISON] * 20), tree=(1,), **OPTIONS)) == expected
    for call in shared.score, shared.pin_prefix:
        with pytest.raises(foretree.EngineError, match="NaN"):
            call(long)
        assert shared.score([5, 6, 7]) == scores


@pytest.mark.parametrize("quant", ["int4", "none"])
def test_nan_inside_our_kernels_reaches_the_caller(bundles, quant):
    with foretree.load(bundles(quant)) as model:
        engine = internals_of(model).engine
        weights = engine.graphs["target"].weights
        stored = next(tensor for name, tensor in weights.tensors.items() if name.endswith(".gain"))
        engine._files[weights.file][span_of(stored)][:4] = 0xFF
        with pytest.raises(foretree.EngineError, match="NaN"):
            model.generate(PROMPT, drafter="off")


@pytest.mark.parametrize("backend", ["onnx"], indirect=True)
def test_nan_in_the_drafts_cache_is_reported_and_cleared(model, caplog):
    before = model.generate(PROMPT, **OPTIONS, **TREE)
    poison_embedding(model, "draft")
    assert model.generate([POISON, *random_tokens(99)], **OPTIONS, **TREE).stats.drafter_failures == 1
    assert "NaN" in caplog.text
    caplog.clear()
    assert model.generate(PROMPT, **OPTIONS, **TREE).stats.accepted == before.stats.accepted


def test_a_built_in_drafters_failure_is_logged_and_counted_every_time(model, monkeypatch, caplog):
    expected = model.generate(PROMPT, **OPTIONS)
    monkeypatch.setattr(SuffixDrafter, "guess", lambda *_: 1 / 0)
    for _ in range(2):
        result = model.generate(PROMPT, drafter="suffix", tree=(1,), **OPTIONS)
        assert (outcome(result), result.stats.drafter_failures) == (outcome(expected), 1)
    assert [(record.name, record.levelno, record.exc_info[0]) for record in caplog.records] == [
        ("foretree", logging.ERROR, ZeroDivisionError)
    ] * 2
    caplog.clear()


def test_a_warning_that_is_an_error_hits_the_drafters_own_request(shared):
    (broken := Oracle([])).guess = lambda nodes: 1 / 0
    with warnings.catch_warnings(action="error"):
        driver, own = together(shared, (PROMPT, OPTIONS), (PROMPT, OPTIONS | {"drafter": broken, "tree": (1,)}))
    assert len(driver.tokens) == 20 and isinstance(own, RuntimeWarning)


class Lagging(Oracle):
    def __init__(self, lags):
        super().__init__([])
        self.lags, self.calls = lags, 0

    def lag_seconds(self, sequence):
        return self.lags(self.calls) if len(sequence.tokens) > sequence.prompt_length else 0

    def catch_up(self, sequence):
        self.calls += 1


@pytest.mark.parametrize("lags", [lambda n: 1e-4, lambda n: 1 + n, lambda n: 1 + n % 2, lambda n: 1 / (n + 1)])
def test_a_drafter_that_never_catches_up_is_dismissed(shared, lags):
    expected = outcome(shared.generate(PROMPT, **OPTIONS))
    with pytest.warns(RuntimeWarning, match="does not work its lag off"):
        result = shared.generate(PROMPT, drafter=Lagging(lags), tree=(1,), **OPTIONS)
    assert outcome(result) == expected


def test_neighbours_decode_and_cancel_works_while_a_drafter_catches_up(shared):
    cancel, drafter, seen = threading.Event(), Lagging(lambda calls: 60 - calls), []
    watch_passes(shared, then=lambda rows: (seen.append(drafter.calls), drafter.calls == 9 and cancel.set()))
    lagging = OPTIONS | {"drafter": drafter, "tree": (1,), "cancel": cancel}
    stopped, other = together(shared, ([5], lagging), (PROMPT, OPTIONS | {"drafter": "off"}))
    assert (stopped.finish_reason, len(other.tokens), drafter.calls) == ("cancelled", 20, 9)
    assert set(seen) >= set(range(1, 10))


@pytest.mark.parametrize("ending", ["cancelled", "closed", "dropped", "failed", "model closed"])
def test_finish_is_called_once_however_a_request_ends(model, ending):
    finished, cancel = [], threading.Event()
    (drafter := Oracle([])).finish = finished.append
    dead_end = {"regex": "xyz", "logit_bias": {model.tokenize("z")[0]: -np.inf}} if ending == "failed" else {}
    stream = model.stream(PROMPT, drafter=drafter, tree=(), cancel=cancel, **OPTIONS, **dead_end)
    next(stream)
    if ending == "cancelled":
        cancel.set()
        list(stream)
    elif ending == "failed":
        with pytest.raises(foretree.GrammarError):
            list(stream)
    elif ending == "dropped":
        del stream
    else:
        (stream if ending == "closed" else model).close()
    assert len(finished) == 1
    model.close()
    assert len(finished) == 1


def test_many_threads_close_at_once(bundle):
    for _ in range(5):
        model = foretree.load(bundle, threads=1)
        with ThreadPoolExecutor(6) as pool:
            running = pool.submit(model.generate, PROMPT, ignore_eos=True)
            assert [future.result() for future in [pool.submit(model.close) for _ in range(5)]] == [None] * 5
        assert running.exception() is None or "closed" in str(running.exception())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_during_a_request_works(model):
    expected, stop = model.generate(PROMPT, **OPTIONS).tokens, threading.Event()

    async def streamed():
        return [token async for chunk in model.astream(PROMPT, **OPTIONS) for token in chunk.tokens]

    def child():
        same = model.generate(PROMPT, **OPTIONS).tokens == asyncio.run(streamed()) == expected
        model.close()
        sys.exit(not same)

    def work():
        while not stop.is_set():
            assert model.generate(PROMPT, **OPTIONS).tokens == asyncio.run(streamed()) == expected

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            for _ in range(4):
                (process := multiprocessing.get_context("fork").Process(target=child)).start()
                process.join(60)
                process.kill()
                assert process.exitcode == 0
        finally:
            stop.set()
        working.result()


def test_async_streams_share_one_thread(model):
    async def many():
        streams = [model.astream(PROMPT, **OPTIONS) for _ in range(30)]
        before = threading.active_count()
        await asyncio.gather(*map(anext, streams))
        return threading.active_count() - before

    assert asyncio.run(many()) <= 1


def test_what_is_kept_about_drafters_is_bounded(model, monkeypatch):
    fix_latency(monkeypatch, lambda rows: 1)
    for number in range(3 * MAX_DRAFTER_NAMES):
        drafter = type(f"Drafter{number}", (Oracle,), {})(random.Random(number).choices(range(9), k=9))
        model.generate([5], drafter=drafter, max_tokens=3, ignore_eos=True)
    pool = internals_of(model).loop.planner.pool
    assert len(pool.stats) == len(pool._acceptance._regressions) == MAX_DRAFTER_NAMES
    assert pool.drafting == {}
